"""Recording of the calls in a block as a `Trace`."""

import itertools
import os
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from time import perf_counter, time

from declaim.core.atomic_write import StrPath
from declaim.core.example import Example
from declaim.core.messages import Message, Request
from declaim.runtime.calls import Call, Observer, current_observers
from declaim.runtime.thread_context import close_scope, leave_ended_scopes, open_scope, use_context_value
from declaim.tracing.request_keys import snapshot_call_inputs
from declaim.tracing.snapshot import snapshot_fields, snapshot_result, snapshot_value
from declaim.tracing.trace import ErrorRecord, LMCallRecord, Span, ToolRun, Trace
from declaim.tracing.trace_file import TraceWriter

_NULL_CONTEXT = nullcontext()
_last_ended_span_id: ContextVar[str | None] = ContextVar("declaim.last_span", default=None)


def capture(path: StrPath | None = None, *, include_untraced: bool = False) -> AbstractContextManager[Trace, None]:
    """Record every module, model and tool call in a `with` block, whose target is the `Trace`.

    Args:
        path: A file to replace with the trace. Each span is appended when it ends, so the file loads after a crash.
        include_untraced: Whether to record the calls of judges and of optimizers' proposers too.
    """
    if path is None:
        return TraceRecorder(include_untraced)
    return _FileTraceRecorder(Path(path), include_untraced)


def suspend_capture() -> AbstractContextManager[None]:
    """Return a scope whose calls the enclosing captures omit, unless they set `include_untraced`."""
    active_observers = current_observers.get()
    for observer in active_observers:
        if isinstance(observer, TraceRecorder):
            return use_context_value(current_observers, tuple(filter(_observes_untraced_calls, active_observers)))
    return _NULL_CONTEXT


def _observes_untraced_calls(observer: Observer) -> bool:
    return getattr(observer, "include_untraced", True)


def _snapshot_message(message: Message) -> Message:
    if len(message) == 2 and type(message["content"]) is str:
        return message.copy()
    copied: Message = snapshot_value(message)
    return copied


def _snapshot_messages(messages: Sequence[Message], span: Span) -> list[Message]:
    """Copy `messages`, reusing the copies in the span's previous exchange: an agent resends its chat at each step."""
    previous = span.exchanges[-1].request.messages if span.exchanges else None
    if previous and messages[: len(previous)] == previous:
        return [*previous, *map(_snapshot_message, messages[len(previous) :])]
    return [*map(_snapshot_message, messages)]


class TraceRecorder(Observer):
    """Record calls in memory, as `trace`."""

    def __init__(self, include_untraced: bool) -> None:
        self.include_untraced = include_untraced
        self.trace = Trace()
        self.is_closed = False
        # For each call in progress: its span, its exchange or tool run, and its start time.
        self._active_calls: dict[Call | None, tuple[Span, LMCallRecord | ToolRun | None, float]] = {}

    def __enter__(self) -> Trace:
        leave_ended_scopes()
        self._token = current_observers.set((*current_observers.get(), self))
        open_scope(self)
        return self.trace

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        close_scope(self)
        current_observers.reset(self._token)
        self.is_closed = True  # a task started in the block may outlive it

    def call_started(self, call: Call) -> None:
        if self.is_closed:
            return
        owner = call.owner
        now = time()
        parent_entry = self._active_calls.get(call.parent)
        span = parent_entry[0] if parent_entry else None
        step: LMCallRecord | ToolRun | None = None
        if call.kind == "module":
            parent_id = span.id if span else None
            span = Span(call.id, parent_id, "predictor", snapshot_call_inputs(call), now, owner)
            if not getattr(owner, "is_predictor", False):
                span.kind = "module"
                span.name = getattr(owner, "__name__", type(owner).__name__)
            self._start_span(span)
        else:
            if span is None:
                name = owner.model if call.kind == "lm" else owner.name
                span = Span(call.id, None, call.kind, {}, now, name=name)
                self._start_span(span)
            if call.kind == "lm":
                request = call.inputs
                options = snapshot_fields(request.options) if request.options else {}
                messages = _snapshot_messages(request.messages, span)
                step = LMCallRecord(owner.identity, Request(request.prefix, messages, options), now)
                span.exchanges.append(step)
            else:
                step = ToolRun(owner.name, snapshot_value(call.inputs), now)
                span.tool_runs.append(step)
        self._active_calls[call] = (span, step, perf_counter())

    def call_ended(self, call: Call) -> None:
        entry = self._active_calls.pop(call, None)
        if entry is None:
            return
        span, step, started_at = entry
        record = step or span
        output = call.output
        record.seconds = perf_counter() - started_at
        if call.error is not None:
            record.error = ErrorRecord.from_exception(call.error)
        elif step is None:
            span.outputs = snapshot_fields(vars(output) if isinstance(output, Example) else {"value": output})
        elif isinstance(step, LMCallRecord):
            step.reply = output
        else:
            step.result = snapshot_result(output)
        if span.id == call.id:
            span.seconds = record.seconds
            span.error = record.error
            span.usage_by_model = call.usage
            _last_ended_span_id.set(span.id)
            self._end_span(span)

    def _start_span(self, span: Span) -> None:
        span.after_id = _last_ended_span_id.get()
        self.trace._spans.append(span)

    def _end_span(self, span: Span) -> None: ...


class _FileTraceRecorder(TraceRecorder):
    """Also append each span to `path` when it ends."""

    def __init__(self, path: Path, include_untraced: bool) -> None:
        super().__init__(include_untraced)
        self._path = path
        self._lock = threading.Lock()
        self._pid = os.getpid()  # a forked child does not write to the file
        self._positions = itertools.count()
        self._unwritten_spans: dict[str, tuple[Span, int]] = {}
        self._write_error: OSError | None = None

    def __enter__(self) -> Trace:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._writer = TraceWriter(self._path.open("wb"))
        self._writer.file.flush()
        return super().__enter__()

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        super().__exit__(_type, error, _traceback)
        if os.getpid() != self._pid:
            return
        for span, _ in list(self._unwritten_spans.values()):
            self._end_span(span)
        with self._lock:
            if self._write_error is None:
                with self._writer.file:
                    self._writer.write_end_marker()
                return
        with suppress(OSError):
            self._writer.file.close()
        if error is None:
            self._write_error.add_note(
                f"{self._path} is truncated. The trace in memory is complete: save it to another path."
            )
            raise self._write_error

    def _start_span(self, span: Span) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            super()._start_span(span)
            self._unwritten_spans[span.id] = (span, next(self._positions))

    def _end_span(self, span: Span) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            entry = self._unwritten_spans.pop(span.id, None)
            if entry and self._write_error is None and not self._writer.file.closed:
                self.trace.spans  # noqa: B018 - reading the property assigns the span names
                try:
                    self._writer.write_span(*entry)
                    self._writer.file.flush()
                except OSError as error:  # deferred, so that a full disk does not discard a billed reply
                    self._write_error = error
