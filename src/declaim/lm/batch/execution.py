"""One execution of a row whose requests travel in batches.

A batch can take hours and hold 50,000 rows, which is too many for a thread or a coroutine each. So a row that needs a
reply is unwound with `RowSuspended`, and runs again from its start after the batch has ended. Its completed LM and tool
calls are then answered from its memo, so that each is made only once.
"""

import asyncio
import json
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import sha256
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from declaim.core.errors import ConfigurationError, DeclaimError, LMError
from declaim.core.messages import Reply, Request
from declaim.core.usage import Usage
from declaim.lm.accounting import BATCH_PRICING, estimate_request_usage, record_usage_and_cost
from declaim.lm.batch.request_queue import BatchQueue, BatchRequest
from declaim.lm.wire.codec import RequestTemplate
from declaim.lm.wire.http_provider import HttpProvider
from declaim.runtime.budget import Budget, check_remaining_budget, current_budgets, get_remaining_seconds
from declaim.runtime.calls import Call, get_current_call
from declaim.runtime.sync_bridge import run_on_event_loop
from declaim.runtime.thread_context import use_context_value
from declaim.tracing.request_keys import get_request_key, get_tool_key

if TYPE_CHECKING:
    from declaim.lm.lm import LM

# A row is suspended after this many idle intervals, so that its concurrent requests join the same batch.
_IDLE_INTERVAL_SECONDS = 0.001
_IDLE_INTERVAL_COUNT = 3
_MAX_SIBLING_WAIT_SECONDS = 60.0  # for the row's tools and direct requests, which may depend on a waiting call
_REPEAT_WAIT_SECONDS = 1.0  # for a concurrent branch to repeat the request that the row was suspended on
_MAX_RESENDS = 3

type _CallKey = tuple[Hashable, int]  # the hash of a call's arguments, and the number of equal calls before it


class RowSuspended(BaseException):
    """Unwinds a row that waits for a batch. It is not an `Exception`, so that programs do not handle it."""


class _CallOutcome(NamedTuple):
    result: object
    error: Exception | None
    nested_usage: tuple[tuple[str, Usage], ...]


@dataclass(slots=True)
class RowState:
    """The state of a row that persists between its executions."""

    number: int
    memo: dict[_CallKey, _CallOutcome] = field(default_factory=dict)
    awaited_keys: tuple[_CallKey, ...] = ()
    charged_ids: tuple[str, ...] = ()  # results that an unfinished call has received, such as the first of n samples
    is_irreproducible: bool = False


@dataclass(slots=True)
class _ActiveCall:
    key: _CallKey
    request_counts: Counter[str] = field(default_factory=Counter)  # by request key
    received_ids: list[str] = field(default_factory=list)
    is_waiting: bool = False  # whether it, or a call inside it, waits for a batch
    is_direct: bool = True  # whether it is a tool call or a request that bypasses batches

    @property
    def is_running(self) -> bool:
        """Whether suspending the row now would interrupt work that is billed or has side effects."""
        return self.is_direct and not self.is_waiting


class BatchRowExecution:
    """Intercept the calls of one execution of a row.

    Args:
        row: The row's state, which this object mutates.
        queue: Receives the requests that have no result yet.
        has_irreproducible_rows: Whether another row has failed to repeat its request, so that this one need not wait.
    """

    def __init__(self, row: RowState, queue: BatchQueue, *, has_irreproducible_rows: bool) -> None:
        self.is_suspended = False
        self._row = row
        self._queue = queue
        self._repeat_wait_seconds = 0.0 if has_irreproducible_rows else _REPEAT_WAIT_SECONDS
        self._has_resumed = not row.awaited_keys
        self._awaited_keys = row.awaited_keys
        self._call_counts: Counter[Hashable] = Counter()
        self._active_calls: dict[Call, _ActiveCall] = {}
        self._waiting_requests: list[tuple[_CallKey, Callable[[], None]]] = []
        self._lock = threading.Lock()
        self._event_count = 0

    async def intercept_call(self, call: Call, live: Callable[[], Awaitable[Any]]) -> Any:
        """Return the outcome that `call` had in an earlier execution, or else await `live` and memoize it."""
        if self.is_suspended:  # the program caught `RowSuspended`
            raise RowSuspended
        key = self._get_call_key(call)
        self._event_count += 1
        self._has_resumed = self._has_resumed or key in self._awaited_keys
        if key in self._row.memo:
            return self._replay_outcome(call, self._row.memo[key])
        active_call = self._active_calls[call] = _ActiveCall(
            key, is_direct=call.kind == "tool" or not getattr(call.owner, "batch", False)
        )
        try:
            result = await live()
        except Exception as error:
            # The copy has no traceback, which would retain the row's frames.
            self._memoize_outcome(call, active_call, None, copy(error) if isinstance(error, DeclaimError) else error)
            raise
        else:
            self._memoize_outcome(call, active_call, result, None)
            return result
        finally:
            del self._active_calls[call]
            self._event_count += 1

    def _get_call_key(self, call: Call) -> _CallKey:
        arguments_key: Hashable
        if call.kind == "tool":
            arguments_key = get_tool_key(call.owner.name, call.inputs)
        else:
            try:
                arguments_key = get_request_key(call.owner, call.inputs)
            except ValueError:  # an option without a JSON form, which only a custom provider accepts
                arguments_key = get_request_key(call.owner, replace(call.inputs, options={}))
        self._call_counts[arguments_key] += 1
        return arguments_key, self._call_counts[arguments_key]

    def _memoize_outcome(self, call: Call, active_call: _ActiveCall, result: object, error: Exception | None) -> None:
        if self.is_suspended and active_call.is_waiting:
            return  # a tool caught `RowSuspended`, so this is not its real outcome
        self._row.memo[active_call.key] = _CallOutcome(result, error, tuple(call.usage.items()))
        if active_call.received_ids:
            # The reply log is an inner interceptor, so it has stored the reply by now.
            self._queue.store.delete_requests(active_call.received_ids)
            self._row.charged_ids = tuple(set(self._row.charged_ids).difference(active_call.received_ids))

    def _replay_outcome(self, call: Call, outcome: _CallOutcome) -> object:
        usages = [usage for _, usage in outcome.nested_usage]
        if isinstance(outcome.result, Reply):
            usages.append(outcome.result.usage)
        for budget in self._get_inner_budgets():  # each execution enters them anew
            for usage in filter(lambda usage: usage.requests, usages):
                budget.charge(lm_calls=usage.requests, tokens=usage.total_tokens, usd=usage.cost)
        for model, usage in outcome.nested_usage:
            call.add_usage(model, usage)
        if outcome.error:
            raise copy(outcome.error) if isinstance(outcome.error, DeclaimError) else outcome.error
        return outcome.result

    def _get_inner_budgets(self) -> tuple[Budget, ...]:
        return tuple(budget for budget in current_budgets.get() if budget not in self._queue.budgets)

    async def send_request(self, lm: LM, request: Request) -> Reply:
        """Return the reply to `request` from a finished batch, or suspend the row."""
        provider = lm.provider
        assert isinstance(provider, HttpProvider)
        call = get_current_call()
        request = replace(request, on_delta=None)
        resend_count = 0
        while True:
            try:
                reply = await provider.chat(request, partial(self._get_response_body, lm, provider, request))
            except LMError as error:
                if error.usage:  # a model refusal is billed like any other reply
                    error.usage = self._charge_reply(lm, request, Reply("", error.usage)).usage
                    call.add_usage(lm.model, error.usage)
                # A resend omits the field that the provider rejected.
                if not getattr(error, "resend", False) or resend_count == _MAX_RESENDS:
                    raise
                resend_count += 1
            else:
                return self._charge_reply(lm, request, reply)

    def _charge_reply(self, lm: LM, request: Request, reply: Reply) -> Reply:
        """Price the latest result of the current call, and charge it to each budget that has not counted it."""
        custom_id = self._active_calls[get_current_call()].received_ids[-1]
        inner_budgets = self._get_inner_budgets()
        for budget in inner_budgets:
            budget.charge(lm_calls=1)
        if custom_id not in self._row.charged_ids:
            self._row.charged_ids += (custom_id,)
            return record_usage_and_cost(lm, _add_batch_pricing(request), reply)
        with use_context_value(current_budgets, inner_budgets):
            return record_usage_and_cost(lm, _add_batch_pricing(request), reply)

    async def _get_response_body(
        self, lm: LM, provider: HttpProvider, request: Request, template: RequestTemplate, body: bytes
    ) -> bytes:
        if template.is_streaming:  # a codec streams long replies, which a batch neither needs nor accepts
            fields = json.loads(body)
            del fields["stream"]
            body = json.dumps(fields).encode()
        active_call = self._active_calls[get_current_call()]
        route = self._queue.register_route(lm, provider, template.path, len(body))
        key = sha256(route.encode() + body).hexdigest()[:32]
        # Equal bodies are separate samples, whether they come from several rows, several calls or one call.
        active_call.request_counts[key] += 1
        owner = repr((self._row.number, *active_call.key, active_call.request_counts[key]))
        stored_request = self._queue.store.claim_request(key, owner)
        if stored_request and stored_request.result is not None:
            active_call.received_ids.append(stored_request.custom_id)
            if isinstance(stored_request.result, LMError):
                raise stored_request.result
            return stored_request.result
        budgets = current_budgets.get()
        if not stored_request or get_remaining_seconds(budgets) <= 0:
            check_remaining_budget(budgets)
        if stored_request:
            enqueue = partial(self._queue.add_job, stored_request.job_token)
        else:
            limiting_budgets = [budget for budget in self._queue.budgets if budget.limits_usage]
            tokens, usd = estimate_request_usage(lm, _add_batch_pricing(request), limiting_budgets)
            enqueue = partial(self._queue.add_request, BatchRequest(route, key, owner, body, tokens, usd))
        return await self._suspend_row(active_call.key, enqueue)

    async def _suspend_row(self, key: _CallKey, enqueue: Callable[[], None]) -> NoReturn:
        """Wait for the row's concurrent calls, then queue the requests of all that are waiting, and unwind."""
        self._waiting_requests.append((key, enqueue))
        for ancestor in get_current_call().iter_call_stack():
            if ancestor in self._active_calls:
                self._active_calls[ancestor].is_waiting = True
        try:
            await run_on_event_loop(self._wait_until_idle())
            if not self._has_resumed:
                self._row.is_irreproducible = True
                raise ConfigurationError(
                    "With batch=True, a row runs again after each batch, and must repeat its requests. This row made "
                    "a different one. Remove timestamps, random values and mutable state from its prompts, or pass "
                    "them as inputs."
                )
            with self._lock:
                if not self.is_suspended:
                    self.is_suspended = True
                    self._row.awaited_keys = tuple(key for key, _ in self._waiting_requests)
                    for _, enqueue_request in list(self._waiting_requests):
                        enqueue_request()
        finally:
            self._waiting_requests.remove((key, enqueue))
        raise RowSuspended

    async def _wait_until_idle(self) -> None:
        started_at = monotonic()
        idle_count = 0
        while idle_count < _IDLE_INTERVAL_COUNT and not self.is_suspended:
            event_count = self._event_count
            await asyncio.sleep(_IDLE_INTERVAL_SECONDS)
            elapsed_seconds = monotonic() - started_at
            has_running_call = any(call.is_running for call in list(self._active_calls.values()))
            is_busy = (
                event_count != self._event_count
                or (has_running_call and elapsed_seconds < _MAX_SIBLING_WAIT_SECONDS)
                or (not self._has_resumed and elapsed_seconds < self._repeat_wait_seconds)
            )
            idle_count = 0 if is_busy else idle_count + 1


def _add_batch_pricing(request: Request) -> Request:
    return replace(request, options={**request.options, **BATCH_PRICING})
