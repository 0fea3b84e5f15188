"""Re-emits a worker's calls on the driver as they happen.

Captures, callbacks, replays, run directories, approvers and budgets stay on the driver, and observe ordinary calls.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial

from declaim.core.errors import DeclaimError
from declaim.distributed.protocol import (
    BudgetCharged,
    CallEnded,
    CallStarted,
    DeltaReceived,
    DriverQuery,
    QueryResponse,
    WorkerMessage,
)
from declaim.distributed.serialization import SharedObjectRegistry
from declaim.lm.accounting import estimate_request_usage, record_reply_size
from declaim.lm.history import record_lm_call
from declaim.lm.lm import LM
from declaim.lm.messages import measure_request
from declaim.runtime.budget import Budget, count_request, current_budgets
from declaim.runtime.calls import Call, current_call
from declaim.runtime.concurrency import cancel_tasks
from declaim.runtime.reservations import Reservation
from declaim.tools.approval import request_approval
from declaim.tracing.capture import suspend_capture


@dataclass(slots=True)
class _OpenCall:
    call: Call
    context: Context  # One per call, because a row's calls can overlap.
    ended: asyncio.Future[None] | None = None  # Awaited by an interceptor that stores the live result.
    interceptor_task: asyncio.Task[None] | None = None
    reservation: Reservation | None = None


class CallForwarder:
    """Handles the messages of one row attempt on the driver.

    Args:
        registry: The objects that the driver and the worker share.
        send_response: Sends the response to a query to the worker.
        report_failure: Fails the row with an error that occurred on the driver.
    """

    def __init__(
        self,
        registry: SharedObjectRegistry,
        send_response: Callable[[QueryResponse], None],
        report_failure: Callable[[Exception], None],
    ) -> None:
        self.started_tool_name: str | None = None  # The last tool that the worker ran and that is not repeatable.
        self._registry = registry
        self._send_response = send_response
        self._report_failure = report_failure
        self._open_calls: dict[str | None, _OpenCall] = {}
        self._contexts: dict[str | None, Context] = {None: copy_context()}
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None

    def handle_message(self, message: WorkerMessage) -> None:
        match message:
            case CallStarted():
                self._start_call(message)
            case DeltaReceived(call_id, delta) if call_id in self._open_calls:
                call = self._open_calls[call_id].call
                for observer in call.observers:
                    if observer.streams:
                        observer.delta_arrived(call, delta)
            case CallEnded():
                self._end_call(message)
            case BudgetCharged(tokens, usd, program_budgets):
                for budget in {*current_budgets.get(), *program_budgets}:
                    budget.charge(tokens=tokens, usd=usd)
            case DriverQuery(query_id, "reserve_request", (call_id, program_budgets)):
                self._create_task(
                    self._answer_query(query_id, partial(self._reserve_request, call_id, program_budgets))
                )
            case DriverQuery(query_id, "approval", pending_call):
                self._create_task(self._answer_query(query_id, partial(request_approval, pending_call)))
            case DriverQuery(query_id, "recorded_result", call_id):
                entry = self._open_calls[call_id]
                coroutine = self._run_interceptors(query_id, entry)
                entry.interceptor_task = self._create_task(coroutine, entry.context.copy())

    def _start_call(self, message: CallStarted) -> None:
        parent = self._open_calls.get(message.parent_id)
        # Traces and replays distinguish concurrent branches by the context that the previous call left.
        context = self._contexts.get(message.previous_id, self._contexts[None]).copy()
        self._contexts[message.call_id] = context
        context.run(current_call.set, parent.call if parent else current_call.get())
        self._open_calls[message.call_id] = _OpenCall(context.run(_enter_call, message), context)

    def _end_call(self, message: CallEnded) -> None:
        entry = self._open_calls.pop(message.call_id)
        call = entry.call
        call.output = message.output
        call.error = message.error
        for model, usage in message.usage.items():
            call.add_usage(model, usage)
        if call.kind == "lm" and call.output is not None:
            record_lm_call(call, call.inputs, call.output, measure_request(call.inputs)[0])
        if entry.reservation:
            if call.output is not None:
                record_reply_size(call.owner, call.inputs, call.output.usage, entry.reservation.budgets)
            entry.reservation.release()
        if entry.ended and not entry.ended.done() and isinstance(call.error, Exception | None):
            entry.ended.set_result(None)
        elif entry.interceptor_task:
            entry.interceptor_task.cancel()
        entry.context.run(call.__exit__, None, message.error, None)

    async def _reserve_request(self, call_id: str | None, program_budgets: list[Budget]) -> None:
        """Count one attempt of a call, and reserve its estimated usage until the next attempt or the call's end."""
        budgets = (*current_budgets.get(), *program_budgets)
        entry = self._open_calls.get(call_id)
        if entry is None or not budgets or not isinstance(entry.call.owner, LM):
            count_request(budgets)
            return
        if entry.reservation:
            entry.reservation.release()
        call = entry.call
        reservation = Reservation(budgets, partial(estimate_request_usage, call.owner, call.inputs, budgets))
        entry.reservation = reservation
        await reservation.acquire(can_wait=not call.is_made_by_provider)
        if call_id not in self._open_calls or entry.reservation is not reservation:  # superseded while it waited
            reservation.release()

    def _create_task(
        self, coroutine: Coroutine[object, object, None], context: Context | None = None
    ) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(coroutine, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _send_result(self, query_id: int, value: object, error: Exception | None = None) -> None:
        if not self._registry.is_picklable(error):
            error = DeclaimError(f"{type(error).__name__}: {error}")
        if not self._registry.is_picklable(value):
            value = self._registry.make_output_picklable(value)
        self._send_response(QueryResponse(query_id, self._registry.dumps((value, error))))

    async def _answer_query(self, query_id: int, get_value: Callable[[], Awaitable[object]]) -> None:
        try:
            self._send_result(query_id, await get_value())
        except Exception as error:  # noqa: BLE001 - raised on the worker, where a local run would raise it
            self._send_result(query_id, None, error)

    async def _run_interceptors(self, query_id: int, entry: _OpenCall) -> None:
        """Respond with the call's recorded result, or with None to make the worker run the call."""

        async def run_on_worker() -> object:
            if entry.call.kind == "tool" and not entry.call.owner.repeatable:
                self.started_tool_name = entry.call.owner.name
            entry.ended = asyncio.get_running_loop().create_future()
            self._send_result(query_id, None)
            await entry.ended
            if entry.call.error is not None:
                raise entry.call.error
            return entry.call.output

        try:
            result = await entry.call.run_with_interceptors(run_on_worker)
        except Exception as error:  # noqa: BLE001 - raised on the worker or by the row
            if not entry.ended:
                self._send_result(query_id, None, error)
            elif error is not entry.call.error:  # Storing the result failed, after the worker continued.
                self._failure = error
                self._report_failure(error)
        else:
            if not entry.ended:
                self._send_result(query_id, result)

    async def flush_results(self) -> None:
        """Wait until the interceptors have stored the results of the row's last calls."""
        open_tasks = {entry.interceptor_task for entry in self._open_calls.values()}
        storing_tasks = self._tasks - open_tasks
        if storing_tasks:
            await asyncio.wait(storing_tasks, timeout=1)
        if self._failure:
            raise self._failure

    async def close_calls(self, error: BaseException) -> None:
        """End each call that is still open with `error`."""
        for call_id in reversed([*self._open_calls]):
            self._end_call(CallEnded(str(call_id), None, error, {}))
        if self._tasks:
            await asyncio.sleep(0)  # Let the interceptors store any reply that has already arrived.
            await cancel_tasks([*self._tasks])


def _enter_call(message: CallStarted) -> Call:
    with nullcontext() if message.is_traced else suspend_capture():
        call = Call(message.kind, message.owner, message.inputs, message.args)
    call.id = message.call_id
    return call.__enter__()
