"""Dispatch of a streamed reply's deltas to listeners."""

import asyncio
from collections.abc import Callable, Sequence

from declaim.core.messages import Delta, Reply

type DeltaListener = Callable[[Delta], None]


class DeltaDispatcher:
    """Forward deltas to `listeners`.

    The text sent since the last restart delta equals the reply's text, across retries, fallbacks and cache hits.
    """

    def __init__(self, listeners: Sequence[DeltaListener]) -> None:
        self._listeners = listeners
        self._dispatched_kinds: set[str] = set()
        self._current_attempt: object = None

    def __call__(self, delta: Delta) -> None:
        self._dispatched_kinds.add(delta["kind"])
        for listener in self._listeners:
            listener(delta)

    def restart_stream(self) -> None:
        """Send a restart delta if any delta has been sent."""
        if self._dispatched_kinds:
            self({"kind": "restart", "text": ""})
            self._dispatched_kinds.clear()

    def start_attempt(self) -> DeltaListener:
        """Return the listener for one attempt. After `end_attempt` it raises, which stops the provider's thread."""
        self.restart_stream()
        attempt = object()
        self._current_attempt = attempt

        def forward_delta(delta: Delta) -> None:
            if self._current_attempt is not attempt:
                raise asyncio.CancelledError
            self(delta)

        return forward_delta

    def end_attempt(self) -> None:
        """Invalidate the current attempt's listener."""
        self._current_attempt = None

    def flush_reply(self, reply: Reply) -> None:
        """Send each part of `reply` that was not streamed as a single delta."""
        if reply.thinking and "thinking" not in self._dispatched_kinds:
            self({"kind": "thinking", "text": reply.thinking})
        if reply.text and "text" not in self._dispatched_kinds:
            self({"kind": "text", "text": reply.text})
