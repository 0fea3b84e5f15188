"""The spend of a search, the number of rollouts that its budget still allows, and the initial estimate."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from math import ceil, inf
from typing import Any

from declaim.agents.base import tools_of
from declaim.core.errors import BudgetExceeded
from declaim.core.messages import Reply
from declaim.modules.module import Module
from declaim.runtime.budget import Budget, BudgetUsage, count_request, current_budgets

# The fraction of tokens, cost and time to reserve. Longer prompts consume them faster than a rollout count predicts.
RESERVED_FRACTION = 0.3
ESTIMATED_CALLS_PER_AGENT = 3  # Used until the calls of real rollouts have been counted.

_INTEGER_LIMITS = ("lm_calls", "tokens")
_REPLAYED_LIMITS = (*_INTEGER_LIMITS, "usd")


class BudgetTracker:
    """Track the spend of a search. A reply from the run directory is charged as it was when it was first requested.

    A resumed search therefore makes the same decisions as the first run, and each limit applies to all runs together.

    Args:
        budget: The optimizer's `budget` option. Enclosing budgets apply too.
        calls_per_rollout: The initial estimate of the model calls in one rollout.
    """

    def __init__(self, budget: Budget | None, calls_per_rollout: float) -> None:
        self._option_budget = budget
        self._user_budgets = [*current_budgets.get(), *filter(None, [budget])]
        tightest_limits = {}
        for name in _REPLAYED_LIMITS:
            limits = [getattr(user_budget, name) for user_budget in self._user_budgets]
            tightest_limits[name] = min((limit for limit in limits if limit is not None), default=None)
        # Only these are charged for replayed replies. The first covers the search, and the others one phase each.
        self._search_budgets = [Budget(**tightest_limits)]
        self.calls_per_rollout = calls_per_rollout
        self.rollout_count = 0
        self.excluded_rollout_count = 0
        self.resumed_calls = 0
        self.out_of_budget = False

    @contextmanager
    def enforce_budgets(self) -> Iterator[None]:
        """Apply the search's budgets to all calls in the block."""
        with self._option_budget or nullcontext(), self._search_budgets[0]:
            yield

    @property
    def spent(self) -> BudgetUsage:
        return self._search_budgets[0].spent

    def charge_replayed_reply(self, reply: Reply) -> None:
        """Charge a reply that was served from the run directory."""
        count_request(self._search_budgets)
        self.resumed_calls += 1
        for budget in self._search_budgets:
            budget.charge(tokens=reply.usage.total_tokens, usd=reply.usage.cost)

    def get_remaining(self, limit_name: str) -> float:
        """Return the smallest remaining amount of `limit_name` among all budgets, or infinity."""
        amounts = (getattr(budget.remaining, limit_name) for budget in (*self._user_budgets, *self._search_budgets))
        return min((amount for amount in amounts if amount is not None), default=inf)

    @property
    def is_exhausted(self) -> bool:
        """Whether any limit of any budget has been reached."""
        return not all(map(self.get_remaining, BudgetUsage._fields))

    @property
    def remaining_rollouts(self) -> float:
        """The number of rollouts that the budgets still allow, at the mean cost so far."""
        remaining = self.get_remaining("lm_calls") / self.calls_per_rollout
        for name in ("tokens", "usd", "seconds"):
            used = getattr(self.spent, name)
            if self.rollout_count and used:
                remaining = min(remaining, self.get_remaining(name) * self.rollout_count / used)
        return remaining

    def check_affordable(self, rollout_count: float) -> bool:
        """Return whether the budgets allow `rollout_count` more rollouts, and set `out_of_budget` if they do not."""
        is_affordable = rollout_count <= self.remaining_rollouts
        if not is_affordable:
            self.out_of_budget = True
        return is_affordable

    @contextmanager
    def exclude_rollouts(self) -> Iterator[None]:
        """Omit the block's rollouts, which send no new requests, from the mean cost of a rollout."""
        rollout_count = self.rollout_count
        calls_per_rollout = self.calls_per_rollout
        try:
            yield
        finally:
            self.excluded_rollout_count += self.rollout_count - rollout_count
            self.rollout_count = rollout_count
            self.calls_per_rollout = calls_per_rollout

    @contextmanager
    def stop_on_exhaustion(self, *, reserved_rollouts: int = 0) -> Iterator[None]:
        """Exit the block without an error when the budget, less `reserved_rollouts`, is exhausted."""
        self._search_budgets.append(self._build_phase_budget(reserved_rollouts))
        try:
            with self._search_budgets[-1]:
                yield
        except BudgetExceeded:
            if not self.is_exhausted:
                raise  # Raised by a budget inside the program.
            self.out_of_budget = True
        finally:
            self._search_budgets.pop()

    def _build_phase_budget(self, reserved_rollouts: int) -> Budget:
        if not reserved_rollouts:
            return Budget()
        amounts = {name: self.get_remaining(name) * (1 - RESERVED_FRACTION) for name in BudgetUsage._fields}
        reserved_calls = ceil(reserved_rollouts * self.calls_per_rollout)
        amounts["lm_calls"] = max(self.get_remaining("lm_calls") - reserved_calls, 0)
        limits: dict[str, Any] = {}
        for name, amount in amounts.items():
            if amount < inf:
                limits[name] = int(amount) if name in _INTEGER_LIMITS else amount
        return Budget(**limits)


def estimate_calls_per_rollout(program: Module) -> float:
    """Estimate the model calls in one run of `program`."""
    return sum(ESTIMATED_CALLS_PER_AGENT if tools_of(predictor) else 1 for predictor in program.predictors())


def format_plan(
    optimizer_name: str, expected_calls: int, max_calls: float, programs: Iterable[Module], *, has_approver: bool
) -> str:
    """State the expected number of model calls, and the tools of `programs` that rollouts will execute."""
    amount = f"about {expected_calls:,}"
    if max_calls <= expected_calls:
        amount = f"up to the budget's {int(max_calls):,}"
    sentences = [f"{optimizer_name} expects to make {amount} model calls."]
    tools = {name: tool for program in programs for name, tool in tools_of(program).items() if tool.func}
    if not tools:
        sentences.append("No predictor has tools.")
    unguarded_names = [name for name, tool in tools.items() if not tool.is_approval_required()]
    if unguarded_names:
        sentences.append(f"Rollouts will run these tools for real: {', '.join(unguarded_names)}.")
    guarded_names = [name for name, tool in tools.items() if tool.is_approval_required()]
    if guarded_names:
        handling = "go to your approving() function" if has_approver else "will be declined"
        sentences.append(f"Calls that need approval {handling}: {', '.join(guarded_names)}.")
    return " ".join(sentences)
