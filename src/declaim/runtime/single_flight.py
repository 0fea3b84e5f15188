"""De-duplication of concurrent work by key, across threads and event loops.

The first caller for a key is the leader and does the work. Followers wait for the outcome that it publishes.
"""

import asyncio
import threading
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import suppress
from math import inf
from time import monotonic

from declaim.runtime.sync_bridge import get_running_loop_or_none, run_on_event_loop

LEADER_CHECK_SECONDS = 2.0


class Flight[T]:
    """One leader's work on `key`. An `outcome` of None means that the followers must retry."""

    __slots__ = ("key", "leader_loop", "outcome")

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.leader_loop = get_running_loop_or_none()
        self.outcome: Future[T | None] = Future()
        self.outcome.set_running_or_notify_cancel()  # a cancelled follower must not cancel it for the others


class SingleFlight[T]:
    """Track the work in progress by key.

    Args:
        retain_outcomes: Whether a published outcome is also returned to later callers with the same key.
    """

    def __init__(self, *, retain_outcomes: bool = False) -> None:
        self._retain_outcomes = retain_outcomes
        self._flights: dict[Hashable, Flight[T]] = {}

    def join_flight(self, key: Hashable) -> tuple[Flight[T], bool]:
        """Return the flight for `key`, and whether the caller is its leader and must call `publish_outcome`."""
        new_flight: Flight[T] = Flight(key)
        flight = self._flights.setdefault(key, new_flight)
        return flight, flight is new_flight

    def publish_outcome(self, flight: Flight[T], outcome: T | None) -> None:
        """Complete `flight` and wake its followers. With an `outcome` of None, one of them becomes the next leader."""
        if outcome is None or not self._retain_outcomes:
            self._remove_flight(flight)
        flight.outcome.set_result(outcome)

    async def wait_for_outcome(self, flight: Flight[T], deadline: float = inf) -> T | None:
        """Return the outcome of `flight`, or None if the caller must call `join_flight` again.

        Args:
            flight: A flight that another caller leads.
            deadline: The monotonic time at which to raise `TimeoutError`.
        """
        if flight.outcome.done():
            return flight.outcome.result()
        return await run_on_event_loop(self._wait_while_leader_runs(flight, deadline))

    def discard_flights(self) -> None:
        """Remove all flights. A forked child calls this, because their leaders exist only in the parent."""
        self._flights.clear()

    async def _wait_while_leader_runs(self, flight: Flight[T], deadline: float) -> T | None:
        outcome = asyncio.wrap_future(flight.outcome)
        leader_heartbeat = threading.Event()
        leader_heartbeat.set()
        try:
            # The leader's loop may have stopped, or may be blocked by the synchronous call that is waiting here.
            while leader_heartbeat.is_set():
                if flight.leader_loop:
                    leader_heartbeat.clear()
                    with suppress(RuntimeError):
                        flight.leader_loop.call_soon_threadsafe(leader_heartbeat.set)
                await asyncio.wait([outcome], timeout=min(LEADER_CHECK_SECONDS, deadline - monotonic()))
                if outcome.done():
                    return outcome.result()
                if monotonic() >= deadline:
                    raise TimeoutError
        finally:
            outcome.cancel()
        self._remove_flight(flight)
        return None

    def _remove_flight(self, flight: Flight[T]) -> None:
        if self._flights.get(flight.key) is flight:
            self._flights.pop(flight.key, None)
