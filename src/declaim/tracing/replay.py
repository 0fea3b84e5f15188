"""Replay of a program's model and tool calls from a recorded trace."""

import asyncio
import builtins
import threading
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, Self

from declaim.core import errors
from declaim.core.atomic_write import StrPath
from declaim.core.errors import ConfigurationError, DeclaimError, LMError, ReplayError
from declaim.runtime.calls import Call, Observer, current_interceptors, current_observers
from declaim.runtime.sync_bridge import get_running_loop_or_none
from declaim.runtime.thread_context import close_scope, leave_ended_scopes, open_scope
from declaim.tracing.replay_diff import explain_request_mismatch, explain_tool_mismatch
from declaim.tracing.request_keys import (
    as_cached_reply,
    compute_lineage,
    get_replay_key,
    get_tool_key,
    snapshot_call_inputs,
)
from declaim.tracing.snapshot import snapshot_result
from declaim.tracing.trace import ErrorRecord, LMCallRecord, ToolRun, Trace

type ReplayMode = Literal["strict", "until_divergence"]

# These errors are properties of the recorded run, not results of the model or tool.
_UNREPLAYED_ERRORS = frozenset({"CancelledError", "GeneratorExit", "KeyboardInterrupt", "ReplayError", "SystemExit"})
# The recorded span that the previous call on this task or thread matched.
_last_matched_span_id: ContextVar[str | None] = ContextVar("declaim.last_matched_span", default=None)


def replay(trace: Trace | StrPath, mode: ReplayMode = "strict", *, run_tools: bool = False) -> Replay:
    """Serve the model and tool calls in a `with` block from a trace.

    Args:
        trace: The trace, or the path of a trace file.
        mode: With "strict", no request is sent, and an unrecorded call raises `ReplayError` with a diff. With
            "until_divergence", that call and all that follow it run live; other rows of a batch are still served.
        run_tools: Whether to run tools instead of serving their results, for tools whose side effects later calls need.
    """
    if mode not in ("strict", "until_divergence"):
        raise ConfigurationError(f"mode must be 'strict' or 'until_divergence', got {mode!r}.")
    if not isinstance(trace, Trace):
        trace = Trace.load(trace)
    return Replay(trace, mode, run_tools)


@dataclass(slots=True)
class _RecordedCall:
    step: LMCallRecord | ToolRun
    span_ids: tuple[str, ...]  # of the enclosing spans, innermost first
    predecessor_id: str | None  # the span that ended before the innermost one started
    lineage: int
    is_used: bool = False


@dataclass(slots=True)
class _CallSequence:
    """Calls that run sequentially, so that a change in one can affect the next."""

    has_diverged: bool = False


@dataclass(slots=True)
class _ReplayFrame:
    """A module call in progress, and the recorded span that it has matched."""

    parent: _ReplayFrame | None
    lineage: int
    sequence: _CallSequence
    predecessor_id: str | None
    span_id: str | None = None

    def iterate_stack(self) -> Iterator[_ReplayFrame]:
        frame: _ReplayFrame | None = self
        while frame:
            yield frame
            frame = frame.parent


type _CallQueue = deque[_RecordedCall]


class Replay(Observer):
    """The result of `replay`. `served` and `live` count model and tool calls, and `errors` lists the mismatches."""

    mismatch_hint = "Record it again, or replay with mode='until_divergence'."

    def __init__(self, trace: Trace, mode: ReplayMode, run_tools: bool) -> None:
        self.served = 0
        self.live = 0
        self.errors: list[ReplayError] = []
        self._is_strict = mode == "strict"
        self._run_tools = run_tools
        self._is_trace_complete = trace.complete
        self._lock = threading.Lock()
        self._frames: dict[Call | None, _ReplayFrame] = {}
        self._root_sequence = _CallSequence()
        self._recorded_calls = sorted(_iterate_recorded_calls(trace), key=lambda recorded: recorded.step.started)
        # Keyed by call key, lineage and the ID of an enclosing span. None matches any value.
        self._calls_by_span: defaultdict[tuple[Hashable, int | None, str | None], _CallQueue] = defaultdict(deque)
        self._calls_by_predecessor: defaultdict[tuple[Hashable, int, str | None], _CallQueue] = defaultdict(deque)
        for recorded in self._recorded_calls:
            self._index_call(recorded)

    def _index_call(self, recorded: _RecordedCall) -> None:
        step = recorded.step
        if isinstance(step, LMCallRecord):
            key: Hashable = get_replay_key(step.endpoint, step.request)
        else:
            key = get_tool_key(step.name, step.arguments)
        if recorded.predecessor_id:
            self._calls_by_predecessor[key, recorded.lineage, recorded.predecessor_id].append(recorded)
        for lineage, span_id in product((recorded.lineage, None), (*recorded.span_ids, None)):
            self._calls_by_span[key, lineage, span_id].append(recorded)

    def __enter__(self) -> Self:
        self._entering_task = _get_task_or_thread()
        leave_ended_scopes()
        self._observers_token = current_observers.set((*current_observers.get(), self))
        self._interceptors_token = current_interceptors.set((*current_interceptors.get(), self))
        open_scope(self)
        return self

    def __exit__(self, *_: object) -> None:
        close_scope(self)
        current_observers.reset(self._observers_token)
        current_interceptors.reset(self._interceptors_token)

    def __repr__(self) -> str:
        return f"Replay(served={self.served}, live={self.live})"

    def call_started(self, call: Call) -> None:
        parent = self._frames.get(call.parent)
        if parent and call.kind != "module":
            self._frames[call] = parent
            return
        inputs = snapshot_call_inputs(call) if call.kind == "module" else {}
        lineage = compute_lineage(parent.lineage if parent else 0, inputs)
        if parent:
            sequence = parent.sequence
        elif _get_task_or_thread() == self._entering_task:
            sequence = self._root_sequence
        else:  # a row of a batch, which is independent of the other rows
            sequence = _CallSequence(self._root_sequence.has_diverged)
        self._frames[call] = _ReplayFrame(parent, lineage, sequence, _last_matched_span_id.get())

    def call_ended(self, call: Call) -> None:
        frame = self._frames.pop(call, None)
        if frame is None or frame is self._frames.get(call.parent):
            return
        _last_matched_span_id.set(frame.span_id)
        # The only task of a loop, as under `asyncio.run`, is not a row of a batch: its calls are sequential.
        if (
            frame.sequence.has_diverged
            and not frame.parent
            and get_running_loop_or_none()
            and len(asyncio.all_tasks()) == 1
        ):
            self._root_sequence.has_diverged = True

    async def intercept_call(self, call: Call, live: Callable[[], Awaitable[Any]]) -> Any:
        """Return or raise the recorded result of `call`, or await `live` if the replay has diverged."""
        recorded = self._match_call(call)
        if recorded is None:
            return await live()
        step = recorded.step
        if step.error:
            raise rebuild_error(step.error, None if call.kind == "tool" else call.owner.model)
        if isinstance(step, LMCallRecord):
            return step.reply and as_cached_reply(step.reply)
        return step.result and snapshot_result(step.result)

    def _match_call(self, call: Call) -> _RecordedCall | None:
        frame = self._frames[call]
        is_tool = call.kind == "tool"
        if is_tool:
            key: Hashable = get_tool_key(call.owner.name, call.inputs)
        else:
            key = get_replay_key(call.owner.identity, call.inputs)
        with self._lock:
            recorded = None
            if not (is_tool and self._run_tools):
                if not frame.sequence.has_diverged:
                    recorded = self._consume_recorded_call(key, frame)
                if recorded is None:
                    self._handle_divergence(call, key, frame)
            if recorded is None:
                self.live += 1
            else:
                self.served += 1
        return recorded

    def _consume_recorded_call(self, key: Hashable, frame: _ReplayFrame) -> _RecordedCall | None:
        """Use the earliest call with `key`, preferring the same predecessor, then the same lineage, then span."""
        matched_ids = [ancestor.span_id for ancestor in frame.iterate_stack() if ancestor.span_id]
        recorded = _find_first_unused(self._calls_by_predecessor.get((key, frame.lineage, frame.predecessor_id)))
        if recorded is None or not all(span_id in recorded.span_ids for span_id in matched_ids):
            for lineage, span_id in product((frame.lineage, None), (*matched_ids, None)):
                recorded = _find_first_unused(self._calls_by_span.get((key, lineage, span_id)))
                if recorded:
                    break
        if recorded:
            recorded.is_used = True
            for ancestor, span_id in zip(frame.iterate_stack(), recorded.span_ids, strict=False):
                ancestor.span_id = span_id
        return recorded

    def _handle_divergence(self, call: Call, key: Hashable, frame: _ReplayFrame) -> None:
        if self._is_strict:
            error = ReplayError(self._explain_mismatch(call, key))
            self.errors.append(error)
            raise error
        frame.sequence.has_diverged = True
        if call.kind == "tool":  # its side effects may change the result of any tool, in any row
            self._run_tools = True

    def _explain_mismatch(self, call: Call, key: Hashable) -> str:
        steps = [recorded.step for recorded in sorted(self._recorded_calls, key=lambda recorded: recorded.is_used)]
        is_tool = call.kind == "tool"
        if (key, None, None) in self._calls_by_span:
            subject = f"This call of {call.owner.name}" if is_tool else f"This request to {call.owner.model}"
            problem = f"{subject} is made more often than it was recorded."
        elif is_tool:
            tool_runs = [step for step in steps if isinstance(step, ToolRun)]
            problem = explain_tool_mismatch(call.owner.name, call.inputs, tool_runs)
        else:
            exchanges = [step for step in steps if isinstance(step, LMCallRecord)]
            problem = explain_request_mismatch(call.owner.identity, call.inputs, exchanges)
        truncation_note = "" if self._is_trace_complete else "The recording is truncated. "
        return f"{problem}\n{truncation_note}{self.mismatch_hint}"


def _iterate_recorded_calls(trace: Trace) -> Iterator[_RecordedCall]:
    ancestry_by_span_id: dict[str | None, tuple[int, tuple[str, ...]]] = {}
    for span in trace.spans:
        parent_lineage, ancestor_ids = ancestry_by_span_id.get(span.parent_id, (0, ()))
        lineage = compute_lineage(parent_lineage, span.inputs)
        span_ids = (span.id, *ancestor_ids)
        ancestry_by_span_id[span.id] = (lineage, span_ids)
        steps: list[LMCallRecord | ToolRun] = [*span.exchanges, *span.tool_runs]
        for step in steps:
            outcome = step.reply if isinstance(step, LMCallRecord) else step.result
            if outcome or (step.error and step.error.type not in _UNREPLAYED_ERRORS):
                yield _RecordedCall(step, span_ids, span.after_id, lineage)


def _find_first_unused(queue: _CallQueue | None) -> _RecordedCall | None:
    while queue and queue[0].is_used:
        queue.popleft()
    return queue[0] if queue else None


def _get_task_or_thread() -> object:
    return asyncio.current_task() if get_running_loop_or_none() else threading.get_ident()


def rebuild_error(record: ErrorRecord, model: str | None) -> Exception:
    """Rebuild a recorded error. Only declaim's and built-in exception classes are used, so a file cannot run code."""
    error_class = vars(errors).get(record.type) or vars(builtins).get(record.type)
    if not (isinstance(error_class, type) and issubclass(error_class, Exception)):
        if model:
            return LMError(str(record), model=model, status=record.status)
        return DeclaimError(str(record))
    if issubclass(error_class, LMError):
        return error_class(record.message, model=model, status=record.status)
    try:
        return error_class(record.message)
    except TypeError:  # UnicodeDecodeError and ExceptionGroup require more arguments
        return DeclaimError(str(record))
