"""Reserve the estimated tokens and cost of each request in flight, so that concurrency cannot overspend a budget."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from math import inf
from time import monotonic

from declaim.runtime import budget as budget_module
from declaim.runtime.budget import Budget, check_remaining_budget, count_request
from declaim.runtime.sync_bridge import get_running_loop_or_none, run_on_event_loop

POLL_SECONDS = 0.5
STALLED_LOOP_SECONDS = 2.0


class Reservation:
    """The estimated usage of one request, held from `acquire` until `release`.

    Args:
        budgets: The active budgets.
        estimate_usage: Returns the request's estimated tokens and cost in US dollars.
    """

    def __init__(self, budgets: Sequence[Budget], estimate_usage: Callable[[], tuple[int, float]]) -> None:
        self.budgets = budgets
        self._limited_budgets = {budget for budget in budgets if budget.limits_usage}
        self._estimate_usage = estimate_usage
        self._loop = get_running_loop_or_none()
        self._pinged_at = inf
        self._tokens = 0
        self._usd = 0.0

    async def acquire(self, deadline: float = inf, *, can_wait: bool = True) -> None:
        """Count the request, after waiting while the requests in flight may use up a budget. Loop-free.

        Args:
            deadline: The monotonic time at which waiting raises `TimeoutError`.
            can_wait: False for a request made by another request's provider, which would wait for itself.
        """
        if type(self.budgets[0]) is not Budget:
            check_remaining_budget(self.budgets)
            await self.budgets[0].reserve_remote_request()
        if not self._limited_budgets:
            count_request(self.budgets)
            return
        while True:
            self._tokens, self._usd = self._estimate_usage()
            with budget_module.lock:
                check_remaining_budget(self.budgets)
                budget = next(filter(self._must_wait_for, self._limited_budgets), None)
                if budget is None or not can_wait:
                    count_request(self.budgets)
                    self._add_to_budgets()
                    return
                released: Future[None] = Future()
                released.set_running_or_notify_cancel()
                budget.in_flight.waiters.append(released)
            await run_on_event_loop(_wait_for_release(budget, released, deadline))

    def _must_wait_for(self, budget: Budget) -> bool:
        """Return whether this request and those in flight may exceed `budget`. A request that is alone never waits."""
        in_flight = budget.in_flight
        if not in_flight.reservations:
            return False
        remaining = budget.remaining
        if remaining.tokens is not None and in_flight.tokens + self._tokens > remaining.tokens:
            return True
        return remaining.usd is not None and in_flight.usd + self._usd > remaining.usd

    def _add_to_budgets(self) -> None:
        for budget in self._limited_budgets:
            budget.in_flight.reservations.add(self)
            budget.in_flight.tokens += self._tokens
            budget.in_flight.usd += self._usd

    def release(self) -> None:
        """Return the estimate to the budgets, after the actual usage is charged. A second call does nothing."""
        for budget in self._limited_budgets:
            with budget_module.lock:
                in_flight = budget.in_flight
                if self not in in_flight.reservations:
                    continue
                in_flight.reservations.remove(self)
                in_flight.tokens -= self._tokens
                in_flight.usd -= self._usd
                waiters, in_flight.waiters = in_flight.waiters, []
            for waiter in waiters:
                waiter.set_result(None)

    def release_if_stalled(self) -> None:
        """Release the reservation if its event loop has stopped responding.

        That loop may be waiting for the caller, as it is in a paused stream or during a sync call from async code.
        """
        if self._loop is None or self._loop is get_running_loop_or_none():
            return
        if self._pinged_at == inf:
            self._pinged_at = monotonic()
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(setattr, self, "_pinged_at", inf)
        elif monotonic() - self._pinged_at > STALLED_LOOP_SECONDS:
            self.release()


async def _wait_for_release(budget: Budget, released: Future[None], deadline: float) -> None:
    waiter = asyncio.wrap_future(released)
    try:
        while not waiter.done():
            if monotonic() >= deadline:
                raise TimeoutError
            await asyncio.wait([waiter], timeout=min(POLL_SECONDS, deadline - monotonic()))
            if not waiter.done():
                for reservation in budget.in_flight.reservations.copy():
                    reservation.release_if_stalled()
    finally:
        waiter.cancel()
