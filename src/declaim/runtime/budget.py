"""Limits on the requests, tokens, cost and time of a block of code."""

import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from declaim.core.errors import BudgetExceeded, ConfigurationError
from declaim.runtime.thread_context import close_scope, create_scope_variable, leave_ended_scopes, open_scope

current_budgets: ContextVar[tuple[Budget, ...]] = create_scope_variable("declaim.budgets", ())

lock = threading.RLock()  # shared by all budgets, so that a request is counted by every enclosing budget or by none


def _reset_after_fork() -> None:
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


class BudgetUsage(NamedTuple):
    """The usage counted against a budget. `usd` is None if the price of any request is unknown."""

    lm_calls: int
    tokens: int
    usd: float | None
    seconds: float


class RemainingBudget(NamedTuple):
    """The unused part of each limit of a budget, or None for a limit that is not set."""

    lm_calls: int | None
    tokens: int | None
    usd: float | None
    seconds: float | None


@dataclass(slots=True)
class InFlightUsage:
    """The estimated usage of a budget's requests in flight. `runtime/reservations.py` maintains it under `lock`."""

    tokens: int = 0
    usd: float = 0.0
    reservations: set[Any] = field(default_factory=set)
    waiters: list[Future[None]] = field(default_factory=list)
    # By model: the most tokens that a request has used beyond the estimate for its prompt.
    max_extra_tokens: dict[str, int] = field(default_factory=dict)
    process_id: int = field(default_factory=os.getpid)


class Budget:
    """Limit the LM requests in a `with` block. Once a limit is reached, the next request raises `BudgetExceeded`.

    Cached and replayed replies are not counted. Budgets nest. A budget may be entered repeatedly, or by concurrent
    tasks, and its totals accumulate. A request waits while its estimated usage and that of the requests in flight
    exceed the remaining `tokens` or `usd`.

    Args:
        lm_calls: The maximum number of requests, including retries and repair turns. This limit is exact.
        tokens: The maximum number of tokens. The last request can exceed it.
        usd: The maximum cost in US dollars. The last request can exceed it.
        seconds: The maximum time during which the budget is entered. At this limit, requests in flight are cancelled.
    """

    _in_flight: InFlightUsage | None = None

    def __init__(
        self,
        *,
        lm_calls: int | None = None,
        tokens: int | None = None,
        usd: float | None = None,
        seconds: float | None = None,
    ) -> None:
        self.lm_calls = lm_calls
        self.tokens = tokens
        self.usd = usd
        self.seconds = seconds
        for name, limit in self._get_limits().items():
            _validate_limit(name, limit)
        self._lm_call_count = 0
        self._token_count = 0
        self._spent_usd: float | None = 0.0
        self._elapsed_seconds = 0.0
        self._entry_count = 0
        self._entered_at = 0.0

    def __enter__(self) -> Self:
        with lock:
            if not self._entry_count:
                self._entered_at = time.monotonic()
            self._entry_count += 1
        leave_ended_scopes()
        current_budgets.set((*current_budgets.get(), self))
        open_scope(self)
        return self

    def __exit__(self, *_: object) -> None:
        close_scope(self)
        entered = list(current_budgets.get())
        if self in entered:
            entered.remove(self)
            current_budgets.set(tuple(entered))
        with lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._elapsed_seconds += time.monotonic() - self._entered_at

    @property
    def spent(self) -> BudgetUsage:
        """The usage so far: `lm_calls`, `tokens`, `usd` and `seconds`."""
        running = time.monotonic() - self._entered_at if self._entry_count else 0.0
        return BudgetUsage(self._lm_call_count, self._token_count, self._spent_usd, self._elapsed_seconds + running)

    @property
    def remaining(self) -> RemainingBudget:
        """The unused part of each limit, or None for a limit that is not set."""
        limits = (self.lm_calls, self.tokens, self.usd, self.seconds)
        pairs = zip(limits, self.spent, strict=True)
        return RemainingBudget._make(None if limit is None else max(limit - (used or 0), 0) for limit, used in pairs)

    @property
    def exhausted(self) -> bool:
        """Whether the next request would raise `BudgetExceeded`."""
        return 0 in self.remaining

    @property
    def limits_usage(self) -> bool:
        """Whether `tokens` or `usd` is set, in which case requests reserve an estimate."""
        return self.tokens is not None or self.usd is not None

    @property
    def in_flight(self) -> InFlightUsage:
        """The reservations of this process. A forked child does not wait for its parent's requests."""
        with lock:
            if self._in_flight is None or self._in_flight.process_id != os.getpid():
                self._in_flight = InFlightUsage()
            return self._in_flight

    def charge(self, *, lm_calls: int = 0, tokens: int = 0, usd: float | None = 0.0) -> None:
        """Add usage that the library did not observe, such as that of another process.

        Args:
            lm_calls: The number of requests to add.
            tokens: The number of tokens to add.
            usd: The cost to add in US dollars, or None if it is unknown.
        """
        with lock:
            self._lm_call_count += lm_calls
            self._token_count += tokens
            if usd is not None and self._spent_usd is not None:
                self._spent_usd = round(self._spent_usd + usd, 12)  # so that 10 * 0.1 reaches a limit of 1
            elif self.usd is None:
                self._spent_usd = None

    async def reserve_remote_request(self) -> None:
        """Reserve one request from the remote budget, in a subclass that is a proxy for one. Loop-free."""

    def _get_limits(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in BudgetUsage._fields if getattr(self, name) is not None}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_entry_count": 0, "_in_flight": None, "_elapsed_seconds": self.spent.seconds}

    def __repr__(self) -> str:
        return f"Budget({', '.join(f'{name}={limit}' for name, limit in self._get_limits().items())})"


def _validate_limit(name: str, limit: object) -> None:
    # Unlike `require_int`, this accepts an integral float, such as tokens=1e6.
    is_count = name in ("lm_calls", "tokens")
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not limit >= 0 or (is_count and limit % 1):
        expected = "an integer" if is_count else "a number"
        raise ConfigurationError(f"Budget {name} must be {expected} >= 0, got {limit!r}.")


def check_remaining_budget(active_budgets: Sequence[Budget]) -> None:
    """Raise `BudgetExceeded` if any of `active_budgets` has reached a limit."""
    for budget in active_budgets:
        remaining = budget.remaining
        if 0 in remaining:
            index = remaining.index(0)
            raise BudgetExceeded(
                f"{budget!r} is exhausted: spent.{BudgetUsage._fields[index]} is {round(budget.spent[index] or 0, 6)}. "
                "Increase the limit, or catch BudgetExceeded to keep the completed results."
            )


def count_request(active_budgets: Sequence[Budget]) -> None:
    """Count one request against all of `active_budgets` atomically, or raise `BudgetExceeded` and count nothing."""
    with lock:
        check_remaining_budget(active_budgets)
        for budget in set(active_budgets):
            budget._lm_call_count += 1


def get_remaining_seconds(active_budgets: Sequence[Budget]) -> float:
    """Return the minimum remaining time of `active_budgets` in seconds, or infinity if none has a time limit."""
    remaining = (budget.seconds - budget.spent.seconds for budget in active_budgets if budget.seconds is not None)
    return min(remaining, default=float("inf"))
