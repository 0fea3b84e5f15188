"""The path of a test's recording, and the guard against LM calls that would bypass the recording."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from zlib import crc32

from declaim.core.errors import ReplayError
from declaim.runtime.callbacks import BaseCallback
from declaim.runtime.calls import Call
from declaim.runtime.settings import configure, get_setting
from declaim.runtime.thread_context import create_scope_variable, use_context_value

_in_recording_scope: ContextVar[bool] = create_scope_variable("declaim.recording", False)


def get_recording_path(test_file: Path, test_name: str) -> Path:
    """Return a path that is valid on any file system, and unique to the test even if the file system ignores case."""
    stem = re.sub(r"[^a-z0-9_]+", "-", test_name.lower()).strip("-")[:80]
    if stem != test_name:
        stem += f"-{crc32(test_name.encode()):08x}"
    return test_file.parent / "recordings" / test_file.stem / f"{stem}.jsonl"


class _UnscopedCallGuard(BaseCallback):
    def call_started(self, call: Call) -> None:
        if call.kind == "lm" and not _in_recording_scope.get():
            raise ReplayError(
                f"{call.owner.model} was called from a thread outside the scope of lm_recording, "
                "so no request was sent. Use module.batch, or run the thread's target with "
                "contextvars.copy_context().run."
            )


@contextmanager
def reject_unscoped_calls() -> Iterator[None]:
    """Reject LM calls from threads that do not inherit this context, which would send a request on every run."""
    guard = _UnscopedCallGuard()
    configure(callbacks=(*get_setting("callbacks"), guard))
    try:
        with use_context_value(_in_recording_scope, True):
            yield
    finally:
        configure(callbacks=tuple(callback for callback in get_setting("callbacks") if callback is not guard))
