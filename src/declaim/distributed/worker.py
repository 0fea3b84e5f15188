"""The Ray actor. It runs rows as tasks on one event loop, with the same code as a local run."""

import asyncio
import itertools
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar
from math import inf
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import ray

from declaim.core.errors import DataError, InputError
from declaim.core.messages import Delta
from declaim.distributed.protocol import (
    BudgetCharged,
    CallEnded,
    CallStarted,
    CancelRow,
    DeltaReceived,
    DriverMessage,
    DriverQuery,
    DriverScopes,
    QueryTopic,
    RowFinished,
    SerializedProgram,
    StartRow,
    WorkerMessage,
    WorkerReport,
)
from declaim.distributed.serialization import SharedObjectRegistry, WorkerSecrets
from declaim.lm.rate_limiter import rate_limit_fraction
from declaim.modules.forward_wrapper import module_overrides
from declaim.modules.prompt_cache import critic_advice
from declaim.modules.ray_options import ClusterError
from declaim.modules.state.params import current_overlay
from declaim.runtime.budget import Budget, current_budgets
from declaim.runtime.call_log import CallLog
from declaim.runtime.calls import Call, Observer, current_call, current_interceptors, current_observers
from declaim.runtime.settings import configure, current_rollout, setting_overrides
from declaim.runtime.sync_bridge import run_on_event_loop
from declaim.runtime.thread_context import create_scope_variable
from declaim.tools.approval import Approval, Decision, PendingCall, current_approver
from declaim.tracing.capture import TraceRecorder

is_on_worker: ContextVar[bool] = create_scope_variable("declaim.distributed.on_worker", False)
_previous_call_id: ContextVar[str | None] = ContextVar("declaim.distributed.previous_call_id", default=None)


class _LoadedProgram(NamedTuple):
    function: Callable[..., Awaitable[object]]
    scope_values: tuple[Any, ...]
    registry: SharedObjectRegistry


class RayWorker:
    """The actor class. `thread_count` is the number of CPU threads that an embedded model may use."""

    def __init__(self, thread_count: int) -> None:
        os.environ.setdefault("DECLAIM_LOCAL_THREADS", str(thread_count))  # The default is every core.
        self._has_ray_working_directory = bool(ray.get_runtime_context().runtime_env.get("working_dir"))
        self._initial_environment = dict(os.environ)
        self._programs: dict[int, _LoadedProgram | ClusterError] = {}
        self._rows: dict[int, tuple[_RowExecution, asyncio.Task[None]]] = {}
        self._reports: SimpleQueue[WorkerReport] = SimpleQueue()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_event_loop, daemon=True).start()

    def _run_event_loop(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # Raised in a task, these also stop the loop.
                self._loop.run_forever()

    def receive_messages(self, messages: list[tuple[int, DriverMessage]], secrets: dict[int, WorkerSecrets]) -> None:
        """Schedule a batch of the driver's messages. `secrets` is keyed by index in `messages`."""
        for index, (attempt_id, message) in enumerate(messages):
            self._loop.call_soon_threadsafe(self._handle_message, attempt_id, message, secrets.get(index))

    def take_reports(self) -> list[WorkerReport]:
        """Block until there is a report, then return all queued reports."""
        reports = [self._reports.get()]
        with suppress(Empty):
            while True:
                reports.append(self._reports.get_nowait())
        return reports

    def _handle_message(self, attempt_id: int, message: DriverMessage, secrets: WorkerSecrets | None) -> None:
        if secrets:
            self._update_environment(secrets.environment)
        if isinstance(message, SerializedProgram):
            self._load_program(message, secrets)
        elif isinstance(message, StartRow):
            self._start_row(attempt_id, message, secrets)
        elif attempt_id in self._rows:
            row, task = self._rows[attempt_id]
            if isinstance(message, CancelRow):
                task.cancel()
            elif message.query_id in row.pending_queries:
                row.pending_queries.pop(message.query_id).set_result(message.data)

    def _update_environment(self, variables: dict[str, str | None]) -> None:
        for name, driver_value in variables.items():
            value = driver_value or self._initial_environment.get(name)
            if value:
                os.environ[name] = value
            else:
                os.environ.pop(name, None)

    def _start_row(self, attempt_id: int, message: StartRow, secrets: WorkerSecrets | None) -> None:
        row = _RowExecution(attempt_id, message.scopes, self._reports.put)
        task = self._loop.create_task(row.run_program(self._programs[message.program_id], message.arguments, secrets))
        self._rows[attempt_id] = (row, task)
        task.add_done_callback(lambda _: self._finish_row(attempt_id))

    def _finish_row(self, attempt_id: int) -> None:
        row, _ = self._rows.pop(attempt_id)
        self._reports.put((attempt_id, row.outcome, True))

    def _load_program(self, program: SerializedProgram, secrets: WorkerSecrets | None) -> None:
        for program_id in self._programs.keys() - program.live_ids:
            del self._programs[program_id]
        sys.path += [entry for entry in program.import_path if entry not in sys.path and os.path.exists(entry)]
        if not self._has_ray_working_directory:
            with suppress(OSError):  # The directory may not exist on this machine.
                os.chdir(program.working_directory)
        try:
            value, registry = SharedObjectRegistry().deserialize_on_worker(program.data, secrets)
            _, defaults, function, scope_values = value
            configure(**defaults)  # For threads that the program starts, which do not inherit scopes.
            self._programs[program.id] = _LoadedProgram(function, scope_values, registry)
        except ClusterError as error:
            self._programs[program.id] = error
        except BaseException as error:  # noqa: BLE001 - importing a user's module runs its code
            self._programs[program.id] = ClusterError(
                f"A Ray worker could not load the program ({type(error).__name__}: {error}). "
                "Every module that it imports must be installed on the worker, or sent with Ray's runtime_env."
            )


class _RowExecution(Observer):
    """Runs one row, as a proxy for the driver's observers, interceptors, approver and budgets."""

    def __init__(self, attempt_id: int, scopes: DriverScopes, send_report: Callable[[WorkerReport], None]) -> None:
        self.attempt_id = attempt_id
        self.scopes = scopes
        self.streams = scopes.has_stream_observers
        self.registry = SharedObjectRegistry()
        self.pending_queries: dict[int, Future[bytes]] = {}
        self.outcome = b""
        self._send_report = send_report
        self._query_ids = itertools.count()
        # A closed capture records nothing. `untraced` removes it from the observers, which marks a call as untraced.
        self._trace_marker = TraceRecorder(include_untraced=False)
        self._trace_marker.is_closed = True

    async def run_program(
        self, program: _LoadedProgram | ClusterError, data: bytes, secrets: WorkerSecrets | None
    ) -> None:
        """Call `program` with the arguments pickled in `data`, and store the pickled result or error in `outcome`."""
        try:
            if isinstance(program, ClusterError):
                raise program.with_traceback(None)
            try:
                arguments, self.registry = program.registry.deserialize_on_worker(data, secrets)
            except Exception as error:
                raise InputError(f"A Ray worker could not load this row: {error!r}") from error
            self._enter_scopes(*program.scope_values)
            if self.scopes.has_budget or self.registry.has_budget:
                _DriverBudgetProxy(self).__enter__()  # It stays active until this task's context is discarded.
            self.outcome = self._serialize_result(await program.function(*arguments))
        except BaseException as error:  # noqa: BLE001 - raised on the driver
            self.outcome = self.registry.dumps_outcome(RowFinished(None, error))

    def _enter_scopes(
        self,
        settings: dict[str, Any],
        params_overlay: Any,
        prompt_advice: Any,
        rollout_options: Any,
        override_pairs: list[tuple[object, Any]],
    ) -> None:
        is_on_worker.set(True)
        setting_overrides.set(settings)
        current_overlay.set(params_overlay)
        critic_advice.set(prompt_advice)
        current_rollout.set(rollout_options)
        driver_overrides = {id(original): override for original, override in override_pairs}
        imported_overrides = {
            imported_id: driver_overrides.get(id(predictor), predictor)
            for imported_id, predictor in self.registry.module_overrides.items()
        }
        module_overrides.set(imported_overrides | driver_overrides)
        rate_limit_fraction.set(self.scopes.rate_limit_share)
        current_observers.set((self, self._trace_marker))
        current_interceptors.set((self,))
        current_approver.set(self._request_approval if self.scopes.has_approver else None)

    def _serialize_result(self, value: object) -> bytes:
        try:
            return self.registry.dumps_outcome(RowFinished(value, None))
        except Exception as error:
            raise DataError(f"The result cannot be pickled, so a Ray worker cannot return it: {error}") from error

    def send_message(self, message: WorkerMessage) -> None:
        self._send_report((self.attempt_id, self.registry.dumps(message), False))

    async def query_driver(self, topic: QueryTopic, payload: object) -> object:
        """Send a query, then return the driver's value or raise its error."""
        query_id = next(self._query_ids)
        response: Future[bytes] = Future()
        response.set_running_or_notify_cancel()  # The response may arrive after this task is cancelled.
        self.pending_queries[query_id] = response
        self.send_message(DriverQuery(query_id, topic, payload))
        value, error = self.registry.loads(await run_on_event_loop(_await_future(response)))
        if error is not None:
            raise error
        return value

    def call_started(self, call: Call) -> None:
        owner = call.owner
        can_send_owner = owner in self.registry or (self.scopes.has_observers and self.registry.is_picklable(owner))
        needs_inputs = call.kind != "module" or self.scopes.has_observers
        message = CallStarted(
            call_id=call.id,
            parent_id=call.parent.id if call.parent else None,
            previous_id=_previous_call_id.get(),
            kind=call.kind,
            owner=owner if can_send_owner else _OwnerPlaceholder(call),
            inputs=call.inputs if needs_inputs else {},
            args=call.args if needs_inputs else (),
            is_traced=self._trace_marker in call.observers,
        )
        _previous_call_id.set(call.id)
        try:
            self.send_message(message)
        except Exception:  # noqa: BLE001 - a program's intermediate values need not be picklable
            inputs = self.registry.make_values_picklable(call.get_named_inputs())
            self.send_message(message._replace(inputs=inputs, args=()))

    def delta_arrived(self, call: Call, delta: Delta) -> None:
        self.send_message(DeltaReceived(call.id, delta))

    def call_ended(self, call: Call) -> None:
        _previous_call_id.set(call.id)
        output = call.output if call.kind == "lm" or self.scopes.has_observers else None
        error = None if call.error is None else self.registry.make_error_picklable(call.error)
        message = CallEnded(call.id, output, error, call.usage if call.kind == "lm" else {})
        try:
            self.send_message(message)
        except Exception:  # noqa: BLE001 - a program's intermediate values need not be picklable
            self.send_message(message._replace(output=self.registry.make_output_picklable(output)))

    async def intercept_call(self, call: Call, live: Callable[[], Awaitable[object]]) -> object:
        # The driver must know of a tool call before it starts, or it could repeat the call if this worker dies.
        if call.kind != "tool" and not self.scopes.has_interceptors:
            return await live()
        recorded = await self.query_driver("recorded_result", call.id)
        return await live() if recorded is None else recorded

    async def _request_approval(self, call: PendingCall) -> Approval:
        decision = await self.query_driver("approval", call)
        return decision if isinstance(decision, Decision) else False


async def _await_future(future: Future[bytes]) -> bytes:
    return await asyncio.wrap_future(future)


class _DriverBudgetProxy(Budget):
    """Reserves each request from the driver's budgets, so that no worker holds an unused share."""

    def __init__(self, row: _RowExecution) -> None:
        scopes = row.scopes
        seconds = None if scopes.remaining_seconds == inf else scopes.remaining_seconds
        super().__init__(usd=inf if scopes.has_usd_budget else None, seconds=seconds)
        self._row = row

    async def reserve_remote_request(self) -> None:
        call = current_call.get()
        await self._row.query_driver("reserve_request", (call and call.id, self._get_program_budgets()))

    def charge(self, *, lm_calls: int = 0, tokens: int = 0, usd: float | None = 0.0) -> None:
        self._row.send_message(BudgetCharged(tokens, usd, self._get_program_budgets()))

    def _get_program_budgets(self) -> list[Budget]:
        """Return the active budgets that were sent with the program. The driver counts for all of their copies."""
        return [budget for budget in current_budgets.get() if budget in self._row.registry]


class _OwnerPlaceholder:
    """Represents, on the driver, the owner of a call when that owner exists only on the worker."""

    def __init__(self, call: Call) -> None:
        owner = call.owner
        self.__name__ = getattr(owner, "__name__", type(owner).__name__)
        if call.kind == "lm":
            self.model = owner.model
            self.identity = owner.identity
            self.request_scope = owner.request_scope
            self.binding = None
            self._history = CallLog()
        elif call.kind == "tool":
            self.name = owner.name
            self.repeatable = owner.repeatable

    def get_module_paths(self, predictor: object) -> dict[int, str]:
        return {}

    def input_names(self) -> list[str]:
        return []
