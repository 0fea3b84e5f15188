"""One aiohttp session per event loop, closed together with the loop."""

import asyncio
import os
import sys
from contextlib import suppress
from contextvars import ContextVar
from weakref import WeakSet

from aiohttp import ClientRequest, ClientSession, ClientTimeout, DummyCookieJar, TCPConnector
from aiohttp.connector import Connection
from aiohttp.tracing import Trace

from declaim.runtime.sync_bridge import get_running_loop_or_none

# Whether the current task's latest request used a keep-alive connection.
connection_was_reused: ContextVar[bool] = ContextVar("declaim.connection_was_reused", default=False)


class _ReuseTrackingConnector(TCPConnector):
    def __init__(self) -> None:
        super().__init__(limit=0)
        self._used_protocols: WeakSet[object] = WeakSet()

    async def connect(self, req: ClientRequest, traces: list[Trace], timeout: ClientTimeout) -> Connection:
        connection = await super().connect(req, traces, timeout)
        is_reused = connection.protocol in self._used_protocols
        if not is_reused:
            self._used_protocols.add(connection.protocol)
        connection_was_reused.set(is_reused)
        return connection

    def __del__(self, _warnings: object = None) -> None:
        """Do not warn or modify the selector, which a forked child shares. Sockets close when they are collected."""


class _LoopSession:
    """A session stored on its loop instead of in a global table, so that an unclosed loop can be garbage collected.

    asyncio has no hook for loop shutdown, and callers often omit `shutdown_asyncgens`, so this wraps `loop.close`.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.pid = os.getpid()
        self.session = ClientSession(connector=_ReuseTrackingConnector(), cookie_jar=DummyCookieJar())
        self.original_close = loop.close
        vars(loop).update(declaim_session=self, close=self.close_loop)
        _loop_sessions.add(self)

    def close_loop(self) -> None:
        loop = self.loop
        can_run = not (loop.is_running() or loop.is_closed() or get_running_loop_or_none() or sys.is_finalizing())
        if can_run and self.pid == os.getpid():
            with suppress(RuntimeError):  # raised if a `loop.stop()` was pending
                loop.run_until_complete(self.session.close())
        self.original_close()
        self.session.detach()

    def __del__(self) -> None:
        self.session.detach()


_loop_sessions: WeakSet[_LoopSession] = WeakSet()


def _discard_inherited_sessions() -> None:
    for loop_session in _loop_sessions:
        vars(loop_session.loop).pop("declaim_session", None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_discard_inherited_sessions)


def get_session() -> ClientSession:
    """Return the running loop's session, creating it on first use."""
    loop = asyncio.get_running_loop()
    return (getattr(loop, "declaim_session", None) or _LoopSession(loop)).session
