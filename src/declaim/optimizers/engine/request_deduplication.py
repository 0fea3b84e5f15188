"""De-duplication of equal requests among the rollouts of one row.

Candidates for a multi-step program often have identical first steps. Sending those requests once reduces cost, and
removes their sampling noise from the comparison.
"""

import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from declaim.core.errors import BudgetExceeded, is_fatal
from declaim.core.messages import Reply
from declaim.optimizers.engine.budget_tracker import BudgetTracker
from declaim.runtime.calls import Call, use_interceptor
from declaim.runtime.single_flight import SingleFlight
from declaim.tracing.request_keys import as_cached_reply, get_request_key


class RequestDeduplicator:
    """Share replies among the rollouts of one search.

    Args:
        budget_tracker: The search's budget tracker, which determines whether `BudgetExceeded` ends the search.
    """

    def __init__(self, budget_tracker: BudgetTracker) -> None:
        self.budget_tracker = budget_tracker
        self.lock = threading.Lock()
        self.request_count = 0  # requests of completed rollouts, including de-duplicated ones
        self._replies: SingleFlight[Reply] = SingleFlight(retain_outcomes=True)

    @contextmanager
    def deduplicate_rollout(self, inputs_hash: bytes) -> Iterator[None]:
        """De-duplicate the requests in a block with those of other rollouts that have the same `inputs_hash`.

        An error that ends the search is raised when the block exits, even if the program caught it.
        """
        interceptor = _RolloutInterceptor(self, inputs_hash)
        try:
            with use_interceptor(interceptor):
                yield
        except Exception:
            if interceptor.fatal_error is None:
                raise
        if interceptor.fatal_error:
            raise interceptor.fatal_error
        with self.lock:  # an aborted rollout is not counted, because its progress depends on timing
            self.request_count += interceptor.request_counts.total()

    async def fetch_reply(self, key: Hashable, live: Callable[[], Awaitable[Reply]]) -> Reply:
        """Return the reply that another rollout received for `key`, or else await `live`."""
        while True:
            flight, is_leader = self._replies.join_flight(key)
            if is_leader:
                break
            shared_reply = await self._replies.wait_for_outcome(flight)
            if shared_reply:
                return as_cached_reply(shared_reply)
        reply = None
        try:
            reply = await live()
        finally:
            self._replies.publish_outcome(flight, reply)
        return reply


class _RolloutInterceptor:
    def __init__(self, deduplicator: RequestDeduplicator, inputs_hash: bytes) -> None:
        self.deduplicator = deduplicator
        self.inputs_hash = inputs_hash
        self.request_counts: Counter[Hashable] = Counter()  # a request repeated in one rollout yields separate samples
        self.fatal_error: Exception | None = None

    async def intercept_call(self, call: Call, live: Callable[[], Awaitable[Any]]) -> Any:
        if call.kind != "lm":
            return await live()
        # Within one process, the binding also distinguishes provider instances that declare no identity.
        request_id = (call.owner.binding, get_request_key(call.owner, call.inputs))
        with self.deduplicator.lock:
            self.request_counts[request_id] += 1
            key = (self.inputs_hash, request_id, self.request_counts[request_id])
        try:
            return await self.deduplicator.fetch_reply(key, live)
        except Exception as error:
            if self._ends_search(error):
                self.fatal_error = error
            raise

    def _ends_search(self, error: Exception) -> bool:
        if isinstance(error, BudgetExceeded):  # the program may have its own budget, and handle this error
            return self.deduplicator.budget_tracker.is_exhausted
        return is_fatal(error)
