"""Run the app on uvicorn, in one process or in several."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from declaim.core.errors import ConfigurationError
from declaim.core.optional_dependencies import require_extra
from declaim.core.validation import require_int
from declaim.modules.module import Module
from declaim.serving.app import ServedApp, create_app
from declaim.serving.store import IN_MEMORY, SqliteStore, Store, StoreError, get_default_path

with require_extra("serve", "Serving"):
    import uvicorn

    from declaim.serving.auth import is_loopback
    from declaim.serving.metrics import share_metrics_between_processes
    from declaim.serving.monitoring import access_logger
    from declaim.serving.otel_export import export_spans, require_otlp_exporter
    from declaim.serving.workers import run_workers

BACKLOG = 2048


def serve(
    module: Module,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    drain_seconds: int = 300,
    workers: int = 1,
    access_log: bool = False,
    otel: bool = False,
    **options: Any,
) -> None:
    """Serve `module` until SIGTERM or Ctrl-C, then finish the runs in progress. The address is printed on stderr.

    Args:
        module: The module to serve.
        host: The address to bind. A non-loopback address requires `token`.
        port: The port to bind. 0 selects a free port.
        drain_seconds: The shutdown timeout, after which remaining runs and connections are cancelled.
        workers: The number of processes. More than one requires `os.fork` and the main thread.
        access_log: Whether to print a line of JSON for each request on stdout. It contains no input or output.
        otel: Whether to export spans to the OTLP collector that the `OTEL_*` environment variables configure.
        **options: The keyword arguments of `create_app`.
    """
    if not is_loopback(host) and not options.get("token"):
        raise ConfigurationError(f"host={host!r} is not loopback, so it requires a bearer token. Pass token=.")
    require_int("workers", workers)
    if workers > 1 and not (hasattr(os, "fork") and _is_main_thread()):
        raise ConfigurationError(f"workers={workers} requires os.fork and the main thread. Start several servers.")
    if otel:
        require_otlp_exporter()
    with ExitStack() as stack:
        if workers > 1:
            stack.enter_context(share_metrics_between_processes())
        if access_log:
            stack.enter_context(_print_access_log())
        app = create_app(module, **options)
        if workers > 1 and isinstance(app.store, SqliteStore) and app.store.path == IN_MEMORY:
            raise ConfigurationError(f"workers={workers} cannot share store={IN_MEMORY!r}. Use a file.")
        with closing(app.store):  # a connection must not cross a fork
            _open_store(app.store)
        listener = stack.enter_context(_bind_socket(host, port))
        url_host = f"[{host}]" if ":" in host else host
        address_line = f"Serving on http://{url_host}:{listener.getsockname()[1]}"
        announce = partial(print, address_line, file=sys.stderr, flush=True)
        if workers > 1:
            run_workers(workers, partial(_run_server, app, listener, drain_seconds, otel), listener, announce)
        else:
            _run_server(app, listener, drain_seconds, otel, announce)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _open_store(store: Store) -> None:
    """Open `store`, to report a wrong location early and to delete expired entries. Leave the default uncreated."""
    default_path = get_default_path()
    if isinstance(store, SqliteStore) and store.path == default_path and not os.access(default_path, os.W_OK):
        return
    try:
        store.open()
    except StoreError as error:
        raise ConfigurationError(str(error)) from None


def _run_server(
    app: ServedApp, listener: socket.socket, drain_seconds: int, otel: bool, on_ready: Callable[[], object]
) -> None:
    with ExitStack() as stack:
        _open_store(stack.enter_context(closing(app.store)))
        config = uvicorn.Config(
            stack.enter_context(export_spans(app)) if otel else app,
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=drain_seconds,
        )
        server = uvicorn.Server(config)
        if _is_main_thread():
            # uvicorn re-raises the signal after draining, and the default handler would exit with a failure status.
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, server.handle_exit))
        on_ready()
        server.run([listener])


@contextmanager
def _print_access_log() -> Iterator[None]:
    handler = logging.StreamHandler(sys.stdout)
    previous_level = access_logger.level
    access_logger.addHandler(handler)
    access_logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        access_logger.removeHandler(handler)
        access_logger.setLevel(previous_level)


def _bind_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise ConfigurationError(f"Cannot listen on {host} port {port}: {error}") from None
    # Connections inherit this. Without it, a response body is delayed until the headers are acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
