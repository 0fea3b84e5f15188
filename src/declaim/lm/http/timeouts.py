"""`asyncio.timeout` with a grace period for I/O that completed while the event loop was blocked."""

import asyncio
from contextvars import Context
from types import TracebackType
from typing import Self

_GRACE_SECONDS = 0.005


class GracefulTimeout:
    """Raise `TimeoutError` from an `async with` block shortly after its deadline.

    If synchronous code blocks the loop past the deadline, `asyncio.timeout` cancels the task even though its response
    is already in the socket buffer. The grace period starts when the loop resumes, so that response is read first.

    Args:
        seconds: Time until the deadline. May be infinite.
    """

    __slots__ = ("_deadline", "_loop", "_seconds", "_timeout", "_timer")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._timeout = asyncio.timeout(None)

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        self.reset_deadline()
        self._start_timer()
        return self

    async def __aexit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._timer.cancel()
        await self._timeout.__aexit__(error_type, error, traceback)

    def reset_deadline(self) -> None:
        """Move the deadline to `seconds` from now. The timer is not replaced, since a stream calls this per chunk."""
        self._deadline = self._loop.time() + self._seconds
        if self._timeout.when() is not None and not self._timeout.expired():  # in the grace period
            self._timeout.reschedule(None)
            self._start_timer()

    def _start_timer(self) -> None:
        # A cancelled timer stays in the loop's heap. An empty context stops it from retaining the call's variables.
        self._timer = self._loop.call_at(self._deadline, self._check_deadline, context=Context())

    def _check_deadline(self) -> None:
        if self._deadline > self._timer.when():
            self._start_timer()
        else:
            self._timeout.reschedule(self._loop.time() + _GRACE_SECONDS)
