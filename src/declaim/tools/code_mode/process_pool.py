"""The pool of JavaScript worker processes, and the enforcement of a script's time limit."""

import asyncio
import atexit
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from declaim.core.messages import JsonObject
from declaim.core.optional_dependencies import require_extra
from declaim.runtime.sync_bridge import run_in_thread, run_on_event_loop
from declaim.tools.code_mode.script_run import ScriptError

with require_extra("code", "Code mode"):
    import _quickjs

MAX_IDLE_WORKERS = 4


class JavaScriptWorker:
    """A process that has no environment variables, and runs each script in a new engine context."""

    def __init__(self) -> None:
        script_path = Path(__file__).with_name("js_worker.py")
        engine_directory = Path(_quickjs.__file__).parent
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", script_path, engine_directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # The interpreter may need these variables to start.
            env={name: os.environ[name] for name in ("SYSTEMROOT", "LD_LIBRARY_PATH") if name in os.environ},
        )
        self.is_idle = False  # True after a script has finished.
        self.elapsed_seconds = 0.0  # The current script's running time.

    async def send_message(self, message: object, timeout: float) -> JsonObject:
        """Send `message` and return the response. Raise if the script's total time exceeds `timeout` seconds."""
        self.is_idle = False
        start_time = time.monotonic()
        remaining_seconds = timeout - self.elapsed_seconds
        try:
            line = await run_on_event_loop(
                asyncio.wait_for(run_in_thread(lambda: self._write_and_read(message)), remaining_seconds)
            )
        except TimeoutError:
            raise ScriptError(f"The script passed its time limit of {timeout:g} s and was stopped.") from None
        self.elapsed_seconds += time.monotonic() - start_time
        if not line.endswith(b"\n"):
            raise ScriptError("The script crashed the JavaScript engine.")
        response: JsonObject = json.loads(line)
        self.is_idle = "calls" not in response
        return response

    def _write_and_read(self, message: object) -> bytes:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # The caller detects a dead worker by its empty response.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
        return self._process.stdout.readline()

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


_idle_workers: list[JavaScriptWorker] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_workers.clear)


@atexit.register
def _kill_idle_workers() -> None:
    while _idle_workers:
        _idle_workers.pop().kill()


def _get_idle_or_new_worker() -> JavaScriptWorker:
    with suppress(IndexError):
        while True:
            worker = _idle_workers.pop()
            if worker.is_alive():
                return worker
            worker.kill()
    return JavaScriptWorker()


@contextmanager
def acquire_worker() -> Iterator[JavaScriptWorker]:
    """Provide a worker for one script. It is killed if the script has not finished when the block exits."""
    worker = _get_idle_or_new_worker()
    worker.elapsed_seconds = 0.0
    try:
        yield worker
    finally:
        if worker.is_idle and len(_idle_workers) < MAX_IDLE_WORKERS:
            _idle_workers.append(worker)
        else:
            worker.kill()
