"""Connects to a Ray cluster, or starts one that uses only loopback. No other module uses `ray._private`."""

import logging
import os
import pkgutil
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any
from unittest.mock import patch

import ray

from declaim.modules.ray_options import ClusterError

OBJECT_STORE_BYTES = 256 * 2**20  # It holds only messages in transit. Ray's default is 30% of the machine's memory.
FIXED_SIZE_RESOURCE = "declaim_local"  # Marks a cluster that this module started, which has no autoscaler.

_startup_lock = threading.Lock()


def ensure_connected() -> None:
    """Use the cluster that this process has joined, or the one at RAY_ADDRESS, or else start a local one."""
    with _startup_lock:
        if ray.is_initialized():
            return
        started: Future[None] = Future()
        threading.Thread(target=_run_cluster_thread, args=(started,), name="declaim-ray", daemon=True).start()
        try:
            started.result()
        except ClusterError:
            raise
        except Exception as error:
            raise ClusterError(f"Ray could not start: {error}") from error


def _run_cluster_thread(started: Future[None]) -> None:
    try:
        _redirect_worker_logs()
        if os.environ.get("RAY_ADDRESS", "local") in ("", "local"):
            _start_local_cluster()
        else:
            ray.init(logging_level=logging.ERROR)
    except Exception as error:  # noqa: BLE001 - raised by `ensure_connected`
        started.set_exception(error)
    else:
        started.set_result(None)
        threading.Event().wait()  # Linux kills Ray's processes when the thread that started them exits.


def _get_private_name(path: str) -> Any:
    """Return the object at `path` in `ray._private`, or raise `ClusterError` if this version of Ray lacks it."""
    try:
        return pkgutil.resolve_name(f"ray._private.{path}")
    except (AttributeError, ImportError) as error:
        raise ClusterError(
            f"Ray {ray.__version__} has no ray._private.{path}, which declaim requires to start Ray. "
            "Install a supported version with `pip install 'declaim[ray]'`, or call ray.init() first."
        ) from error


def _patch_private_name(path: str, value: object) -> Any:
    _get_private_name(path)
    return patch(f"ray._private.{path}", value)


def _redirect_worker_logs() -> None:
    """Send workers' output to stderr. Ray prints it after a delay, when stdout may be in use for data."""
    print_logs = _get_private_name("worker.print_worker_logs")
    if getattr(print_logs, "func", None) is not _print_logs_to_stderr:
        _get_private_name("worker").print_worker_logs = partial(_print_logs_to_stderr, print_logs)


def _print_logs_to_stderr(
    print_logs: Callable[..., None], data: dict[str, str], print_file: object, ignore_prefix: bool = False
) -> None:
    print_logs(data, sys.stderr, ignore_prefix)


def _start_local_cluster() -> None:
    with (
        # Ray replaces a node address of 127.0.0.1 with a public one, except in its single-machine mode.
        _patch_private_name("ray_constants.ENABLE_RAY_CLUSTER", False),
        # Under `uv run`, Ray would copy the working directory, and have uv reinstall its packages for the workers.
        _patch_private_name("ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # Even with the dashboard and usage statistics disabled, the API server queries three cloud metadata
        # endpoints. Ray has no option to disable it.
        _patch_private_name("node.Node.start_api_server", lambda *args, **kwargs: None),
    ):
        # Ray's subprocesses read the single-machine mode from this variable.
        os.environ[_get_private_name("ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR")] = "0"
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            resources={"TPU": 0, FIXED_SIZE_RESOURCE: 1},  # TPU detection queries Google's metadata server.
            logging_level=logging.ERROR,
            # Ray makes its directory world-accessible, and its logs contain the program's output, so the parent is
            # private. The name is short because socket paths have a length limit.
            _temp_dir=os.path.join(tempfile.mkdtemp(prefix="ray"), "r"),
        )
