"""The driver's handles to its workers: they send and receive messages, and replace actors that die."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import ray
from ray.exceptions import RayError

from declaim.distributed.protocol import CancelRow, DriverMessage, QueryResponse, SerializedProgram, StartRow
from declaim.distributed.ray_startup import FIXED_SIZE_RESOURCE, ensure_connected
from declaim.distributed.serialization import WorkerSecrets
from declaim.distributed.worker import RayWorker
from declaim.modules.ray_options import ClusterError
from declaim.runtime.thread_pool import submit_task

MAX_CONSECUTIVE_FAILED_STARTS = 2


@dataclass(eq=False)
class ProgramPayload:
    """A program and its secrets. Workers may discard the program once this object has been garbage collected."""

    program: SerializedProgram
    secrets: WorkerSecrets | None


@dataclass(eq=False)
class RowAttempt:
    """One attempt to run one row.

    Args:
        id: A unique, increasing identifier.
        payload: The program to run.
        make_start_message: Called at send time, so that the message has the budget's current remaining seconds.
        secrets: The secrets of the LMs in the row's arguments.
        is_exclusive: Whether the row must be the only one on its worker.
        on_message: Receives each pickled message, None if the worker died, or a fatal error.
    """

    id: int
    payload: ProgramPayload
    make_start_message: Callable[[], StartRow]
    secrets: WorkerSecrets | None
    is_exclusive: bool
    on_message: Callable[[bytes | ClusterError | None], None]


type _OutboxItem = RowAttempt | tuple[int, QueryResponse | CancelRow]


class _ActorState:
    """The state of one actor, from its creation to its death."""

    def __init__(self) -> None:
        self.actor: Any = None
        self.running: dict[int, RowAttempt] = {}
        self.outbox: list[_OutboxItem] = []
        self.sent_programs: WeakValueDictionary[int, ProgramPayload] = WeakValueDictionary()
        self.is_sending = False
        self.is_receiving = False


class WorkerHandle:
    """A handle to one worker. It outlives batches so that models stay loaded, and uses no thread while idle."""

    def __init__(self, create_actor: Callable[[], Any], connection_id: str) -> None:
        self._create_actor = create_actor
        self._connection_id = connection_id
        self._lock = threading.Lock()
        self._state = _ActorState()
        self._queued: deque[RowAttempt] = deque()
        self._failed_start_count = 0
        self._keep_alive = True
        self.last_attempt_id = -1

    @property
    def attempt_count(self) -> int:
        """The number of running and queued attempts."""
        return len(self._state.running) + len(self._queued)

    def submit_attempt(self, attempt: RowAttempt) -> None:
        with self._lock:
            self.last_attempt_id = attempt.id
            self._queued.append(attempt)
            self._start_queued_attempts()

    def send_message(self, attempt: RowAttempt, message: QueryResponse | CancelRow) -> None:
        """Send `message` to a running attempt. A queued attempt can only be cancelled, so it is removed."""
        with self._lock:
            if attempt.id in self._state.running:
                self._add_to_outbox((attempt.id, message))
            elif attempt in self._queued:
                self._queued.remove(attempt)
                self._start_queued_attempts()

    def set_keep_alive(self, keep_alive: bool) -> None:
        """Set whether the actor keeps running while it has no rows."""
        with self._lock:
            self._keep_alive = keep_alive
            self._release_idle_actor()

    def _release_idle_actor(self) -> None:
        if not self._keep_alive and not self._state.running and self._state.actor is not None:
            submit_task(partial(self._kill_actor, self._state))
            self._state = _ActorState()

    def _start_queued_attempts(self) -> None:
        running = self._state.running
        while self._queued:
            if running and (self._queued[0].is_exclusive or next(iter(running.values())).is_exclusive):
                return
            attempt = self._queued.popleft()
            running[attempt.id] = attempt
            self._add_to_outbox(attempt)

    def _add_to_outbox(self, item: _OutboxItem) -> None:
        state = self._state
        state.outbox.append(item)
        if not state.is_sending:
            state.is_sending = True
            submit_task(partial(self._run_with_failure_handling, self._send_outbox, state))

    def _send_outbox(self, state: _ActorState) -> None:
        """Send one batch at a time, which preserves the order and makes batches larger under load."""
        if state.actor is None:
            self._check_connection()
            actor = self._create_actor()
            self._call_actor(actor.__ray_ready__)
            state.actor = actor
            self._failed_start_count = 0
        while True:
            with self._lock:
                items = state.outbox
                state.outbox = []
                if not items or state is not self._state:
                    state.is_sending = False
                    return
                if state.running and not state.is_receiving:
                    state.is_receiving = True
                    submit_task(partial(self._run_with_failure_handling, self._receive_reports, state))
            messages, secrets = _build_message_batch(items, state.sent_programs)
            self._call_actor(state.actor.receive_messages, messages, secrets)

    def _receive_reports(self, state: _ActorState) -> None:
        while True:
            reports = self._call_actor(state.actor.take_reports)
            with self._lock:
                if state is not self._state:
                    return
                for attempt_id, data, is_last in reports:
                    attempt = state.running.get(attempt_id)
                    if attempt is None:  # A task that outlives its row can still send messages.
                        continue
                    if is_last:
                        del state.running[attempt_id]
                    attempt.on_message(data or None)
                self._start_queued_attempts()
                if not state.running:
                    state.is_receiving = False
                    self._release_idle_actor()
                    return

    def _call_actor(self, method: Any, *arguments: object) -> Any:
        self._check_connection()
        future = method.remote(*arguments).future()  # A daemon thread blocked in `ray.get` can crash at exit.
        while True:
            try:
                return future.result(timeout=1)
            except TimeoutError:
                self._check_connection()

    def _check_connection(self) -> None:
        # Without this check, Ray would implicitly start a new cluster with its own defaults.
        if _get_connection_id() != self._connection_id:
            raise ClusterError("Ray was shut down during the run.")

    def _run_with_failure_handling(self, function: Callable[[_ActorState], None], state: _ActorState) -> None:
        try:
            function(state)
        except Exception as error:  # noqa: BLE001 - reported to each running attempt
            self._handle_worker_failure(state, error)

    def _handle_worker_failure(self, state: _ActorState, error: Exception) -> None:
        with self._lock:
            if state is not self._state:
                return
            self._state = _ActorState()
            if state.actor is None:
                self._failed_start_count += 1
            fatal_error = None
            if isinstance(error, ClusterError):
                fatal_error = error
            elif self._failed_start_count >= MAX_CONSECUTIVE_FAILED_STARTS or not isinstance(error, RayError):
                fatal_error = ClusterError(f"Ray could not start or reach a worker: {error}")
            for attempt in state.running.values():
                attempt.on_message(fatal_error)
            self._start_queued_attempts()
        self._kill_actor(state)  # An unreachable actor may still be alive and sending LM requests.

    def _kill_actor(self, state: _ActorState) -> None:
        if state.actor is not None and _get_connection_id() == self._connection_id:
            ray.kill(state.actor)


def _build_message_batch(
    items: list[_OutboxItem], sent_programs: WeakValueDictionary[int, ProgramPayload]
) -> tuple[list[tuple[int, DriverMessage]], dict[int, WorkerSecrets]]:
    """Return the messages for `items`, and the secrets of those messages by index.

    The secrets are a separate argument: Ray sends a small argument directly, and a large one through its object store.
    """
    messages: list[tuple[int, DriverMessage]] = []
    secrets_by_index: dict[int, WorkerSecrets] = {}

    def add_message(attempt_id: int, message: DriverMessage, secrets: WorkerSecrets | None = None) -> None:
        if secrets:
            secrets_by_index[len(messages)] = secrets
        messages.append((attempt_id, message))

    for item in items:
        if not isinstance(item, RowAttempt):
            add_message(*item)
            continue
        program = item.payload.program
        if program.id not in sent_programs:
            add_message(item.id, program._replace(live_ids=frozenset(sent_programs)), item.payload.secrets)
            sent_programs[program.id] = item.payload
        add_message(item.id, item.make_start_message(), item.secrets)
    return messages, secrets_by_index


def _get_connection_id() -> str:
    """Return a string that distinguishes the current connection to Ray from earlier ones."""
    if not ray.is_initialized():
        return ""
    context = ray.get_runtime_context()
    return f"{context.get_node_id()} {context.get_job_id()}"


class _PoolKey(NamedTuple):
    connection_id: str
    options: str
    reserves_resources: bool


_pools: dict[_PoolKey, list[WorkerHandle]] = {}
_module_specs: dict[str, object] = {}
_pools_lock = threading.Lock()


def _detect_module_reload() -> bool:
    """Return whether any module was reloaded since the previous call, as notebooks do after an edit."""
    reloaded = False
    for name, module in sys.modules.copy().items():
        # `getattr` would make a lazy module load.
        spec = vars(module).get("__spec__") if type(module) is ModuleType else None
        if spec:
            reloaded |= _module_specs.get(name, spec) is not spec
            _module_specs[name] = spec
    return reloaded


def _get_required_resources(options: Mapping[str, Any]) -> dict[str, float]:
    amounts = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    amounts.update(options.get("resources") or {})
    return {name: amount for name, amount in amounts.items() if amount}


def get_workers(requested_count: int | None, options: Mapping[str, Any]) -> list[WorkerHandle]:
    """Return `requested_count` workers with these actor options, or as many as fit. Blocks while Ray starts."""
    ensure_connected()
    # By default an idle worker reserves no resources that other jobs on the cluster could use.
    actor_options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **options, "max_concurrency": 2, "max_restarts": 0}
    try:
        actor_class = ray.remote(RayWorker).options(**actor_options)
    except (TypeError, ValueError) as error:
        raise ClusterError(f"Ray rejected the options in ray=: {error}") from error
    resources = ray.cluster_resources()
    required = _get_required_resources(options)
    cpu_count = resources.get("CPU") or os.cpu_count() or 1
    capacity = int(min((resources.get(name, 0) / amount for name, amount in required.items()), default=cpu_count))
    min_count = requested_count or 1
    can_autoscale = requested_count is not None and FIXED_SIZE_RESOURCE not in resources
    if required and capacity < min_count and not can_autoscale:
        available = {name: resources.get(name, 0) for name in required}
        raise ClusterError(f"The Ray cluster has {available}, but ray= requires {min_count} times {required}.")
    worker_count = requested_count or capacity
    thread_count = max(1, int(options.get("num_cpus") or cpu_count / worker_count))
    create_actor = partial(actor_class.remote, thread_count)
    key = _PoolKey(_get_connection_id(), repr(sorted(options.items())), bool(required))
    with _pools_lock:
        _release_conflicting_workers(key)
        pool = _pools.setdefault(key, [])
        while len(pool) < worker_count:
            pool.append(WorkerHandle(create_actor, key.connection_id))
        return pool[:worker_count]


def _release_conflicting_workers(key: _PoolKey) -> None:
    """Release workers that have outdated code, or whose reserved resources could block the pool `key` forever."""
    is_stale = _detect_module_reload()
    for other_key, pool in _pools.items():
        if is_stale or (key.reserves_resources and other_key.reserves_resources):
            for worker in pool:
                worker.set_keep_alive(other_key == key and not is_stale)
    if is_stale:
        _pools.clear()
