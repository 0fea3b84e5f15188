"""Submits the rows of one program to workers, and retries a row when its worker dies."""

import asyncio
import itertools
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from declaim.core.errors import DataError, InputError
from declaim.distributed.actor_pool import ProgramPayload, RowAttempt, WorkerHandle, get_workers
from declaim.distributed.call_forwarding import CallForwarder
from declaim.distributed.protocol import (
    CancelRow,
    DriverScopes,
    RowFinished,
    SerializedProgram,
    StartRow,
    WorkerMessage,
)
from declaim.distributed.serialization import SerializedValue, SharedObjectRegistry
from declaim.distributed.state_transfer import ProviderRegistrations
from declaim.lm.rate_limiter import rate_limit_fraction
from declaim.modules.forward_wrapper import module_overrides
from declaim.modules.prompt_cache import critic_advice
from declaim.modules.ray_options import ClusterError, WorkerLostError
from declaim.modules.state.params import current_overlay
from declaim.runtime.budget import current_budgets, get_remaining_seconds
from declaim.runtime.calls import current_interceptors, current_observers
from declaim.runtime.settings import current_rollout, get_all_settings, get_setting, setting_overrides
from declaim.runtime.sync_bridge import run_in_thread, run_on_event_loop
from declaim.tools.approval import current_approver

# Whether each attempt runs as the only row on its worker. A row that crashes a worker also fails the other rows on
# it, and only an exclusive attempt identifies the cause.
ATTEMPT_EXCLUSIVITY = (False, False, True, True)

_id_counter = itertools.count()


class RayExecutor:
    """Runs calls of one async function on Ray workers.

    Args:
        function: The function. It is pickled once, with the current settings.
        worker_count: The number of workers, or None for as many as fit in the cluster.
        options: Ray actor options.
    """

    def __init__(self, function: Callable[..., object], worker_count: int | None, options: Mapping[str, Any]) -> None:
        self._worker_count = worker_count
        self._options = options
        self._workers: list[WorkerHandle] | ClusterError = []
        self._lock = threading.Lock()
        try:
            serialized = _serialize_program(function)
        except ClusterError:
            raise
        except Exception as error:
            raise ClusterError(
                f"The program, its metric or its LM cannot be pickled, so it cannot be sent to Ray: {error}. "
                "Create objects such as connections and locks inside `forward`."
            ) from error
        self._registry = serialized.registry
        import_path = [os.path.abspath(directory) for directory in sys.path]
        program = SerializedProgram(next(_id_counter), serialized.data, import_path, os.getcwd())
        self._payload = ProgramPayload(program, serialized.secrets)

    async def run_row(self, *arguments: object) -> Any:
        """Call the function with `arguments` on a worker, and return its result."""
        try:
            row = self._registry.serialize_for_worker(arguments)
        except ClusterError:
            raise
        except Exception as error:
            raise InputError(f"This row cannot be pickled, so it cannot be sent to Ray: {error}") from error
        workers = self._workers or await run_in_thread(self._acquire_workers)
        if isinstance(workers, ClusterError):
            raise workers
        for is_exclusive in ATTEMPT_EXCLUSIVITY:
            finished = await run_on_event_loop(self._run_attempt(workers, row, is_exclusive))
            if finished is None:
                continue
            if finished.error is not None:
                raise finished.error
            return finished.value
        raise WorkerLostError(
            f"A Ray worker died in each of the {len(ATTEMPT_EXCLUSIVITY)} attempts of this row, twice with no other "
            "row on it. The row may crash the process or exhaust its memory: run it without ray= to diagnose it."
        )

    def _acquire_workers(self) -> list[WorkerHandle] | ClusterError:
        with self._lock:
            try:
                self._workers = self._workers or get_workers(self._worker_count, self._options)
            except ClusterError as error:
                self._workers = error  # Cached, so that each row in flight does not repeat the failed startup.
            return self._workers

    async def _run_attempt(
        self, workers: list[WorkerHandle], row: SerializedValue, is_exclusive: bool
    ) -> RowFinished | None:
        """Run `row` on the least loaded worker. Return None if that worker died and the row can run again."""
        loop = asyncio.get_running_loop()
        active_budgets = current_budgets.get()
        scopes = _describe_scopes(len(workers))
        inbox: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()

        def enqueue_item(item: bytes | Exception | None) -> None:
            with suppress(RuntimeError):  # The row was cancelled, and its event loop is closed.
                loop.call_soon_threadsafe(inbox.put_nowait, item)

        def make_start_message() -> StartRow:
            current_scopes = scopes._replace(remaining_seconds=get_remaining_seconds(active_budgets))
            return StartRow(self._payload.program.id, row.data, current_scopes)

        with self._lock:
            worker = min(workers, key=lambda handle: (handle.attempt_count, handle.last_attempt_id))
            attempt = RowAttempt(
                next(_id_counter), self._payload, make_start_message, row.secrets, is_exclusive, enqueue_item
            )
            worker.submit_attempt(attempt)
        forwarder = CallForwarder(row.registry, partial(worker.send_message, attempt), inbox.put_nowait)
        closing_error: BaseException = WorkerLostError("The Ray worker died.")
        try:
            while (item := await inbox.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                message = _load_message(row.registry, item)
                if isinstance(message, RowFinished):
                    await forwarder.flush_results()
                    return message
                forwarder.handle_message(message)
            if forwarder.started_tool_name:
                raise WorkerLostError(
                    f"A Ray worker died after this row called the tool {forwarder.started_tool_name!r}. The row was "
                    "not retried, because that could repeat the call. Set repeatable=True on a tool that may run twice."
                )
            return None
        except BaseException as error:
            closing_error = error
            worker.send_message(attempt, CancelRow())
            raise
        finally:
            await forwarder.close_calls(closing_error)


def _serialize_program(function: Callable[..., object]) -> SerializedValue:
    settings = get_all_settings()
    del settings["callbacks"]  # they run on the driver
    defaults = {name: None if name in setting_overrides.get() else value for name, value in settings.items()}
    scope_values = (settings | {"callbacks": ()}, current_overlay.get(), critic_advice.get(), current_rollout.get())
    override_pairs = []
    overrides_by_id = module_overrides.get()
    if overrides_by_id:
        # The overrides are keyed by id(), so a first pickling pass finds the modules that have those ids.
        first_pass = SharedObjectRegistry().serialize_for_worker((function, scope_values, [*overrides_by_id.values()]))
        for module in first_pass.registry.objects:
            if id(module) in overrides_by_id:
                override_pairs.append((module, overrides_by_id[id(module)]))
    program = (ProviderRegistrations(), defaults, function, (*scope_values, override_pairs))
    return SharedObjectRegistry().serialize_for_worker(program)


def _describe_scopes(worker_count: int) -> DriverScopes:
    active_observers = (*current_observers.get(), *get_setting("callbacks"))
    active_budgets = current_budgets.get()
    limits_usage = any(budget.limits_usage for budget in active_budgets)  # the driver estimates each request
    return DriverScopes(
        has_observers=bool(active_observers or current_interceptors.get() or limits_usage),
        has_stream_observers=any(observer.streams for observer in active_observers),
        has_interceptors=bool(current_interceptors.get()),
        has_approver=current_approver.get() is not None,
        has_budget=bool(active_budgets),
        has_usd_budget=any(budget.usd is not None for budget in active_budgets),
        remaining_seconds=get_remaining_seconds(active_budgets),
        rate_limit_share=rate_limit_fraction.get() / worker_count,
    )


def _load_message(registry: SharedObjectRegistry, data: bytes) -> WorkerMessage:
    try:
        message: WorkerMessage = registry.loads(data)
    except Exception as error:
        raise DataError(f"A Ray worker's message for this row cannot be unpickled: {error!r}") from error
    return message
