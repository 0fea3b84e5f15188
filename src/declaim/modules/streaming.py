"""Expose a module call as a stream of events. The call itself runs exactly as it does without streaming."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from declaim.adapters.streaming_parser import StreamingFieldParser
from declaim.core.example import Prediction, metadata_of
from declaim.core.messages import Delta
from declaim.core.metadata import CLASSIFIER_MODEL, ToolResult
from declaim.modules.module import invoke_module
from declaim.modules.traversal import named_modules
from declaim.runtime.calls import Call, Observer, current_observers, use_observer
from declaim.runtime.concurrency import cancel_tasks
from declaim.runtime.sync_bridge import get_running_loop_or_none

if TYPE_CHECKING:
    from declaim.modules.predict import Predict

# Building a partial output is linear in the reply's length so far, so geometric spacing keeps the total linear.
PARTIAL_OUTPUT_GROWTH_FACTOR = 1.125


@dataclass(frozen=True, slots=True)
class StreamEvent:
    """The base class of every item of a stream except the last, which is the call's result.

    Args:
        predictor: The path of the predictor that produced the event.
    """

    predictor: str


@dataclass(frozen=True, slots=True)
class FieldText(StreamEvent):
    """The next chunk of one output field's text.

    Args:
        field: The field's name.
        text: The chunk.
    """

    field: str
    text: str


@dataclass(frozen=True, slots=True)
class PartialOutput(StreamEvent):
    """The outputs received so far.

    Args:
        values: Unvalidated JSON data, by field name.
    """

    values: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Thinking(StreamEvent):
    """The next chunk of a reasoning model's thinking.

    Args:
        text: The chunk.
    """

    text: str


@dataclass(frozen=True, slots=True)
class Restart(StreamEvent):
    """The predictor started a new reply after a retry, a repair or a tool call. Discard its earlier text."""


@dataclass(frozen=True, slots=True)
class ToolStarted(StreamEvent):
    """A tool call started.

    Args:
        name: The tool's name.
        arguments: The call's arguments.
    """

    name: str
    arguments: Any


@dataclass(frozen=True, slots=True)
class ToolFinished(StreamEvent):
    """A tool call finished.

    Args:
        result: The call's result.
    """

    result: ToolResult


class _StreamingReply:
    """The parsing state of one reply that is being received."""

    def __init__(self, path: str, predictor: Predict) -> None:
        self.path = path
        self.has_emitted = False
        self._parser = StreamingFieldParser(predictor.signature.compiled.outputs)
        self._length = 0
        self._next_partial_length = 0.0
        self._last_partial: dict[str, object] = {}

    def parse_chunk(self, text: str | None) -> list[StreamEvent]:
        """Return the events for the next chunk of the reply, or for its end if `text` is None."""
        chunks = self._parser.close() if text is None else self._parser.feed(text)
        events: list[StreamEvent] = [FieldText(self.path, name, chunk) for name, chunk in chunks if chunk]
        self._length += len(text or "")
        if text is None or (events and self._length >= self._next_partial_length):
            self._next_partial_length = self._length * PARTIAL_OUTPUT_GROWTH_FACTOR
            partial = self._parser.get_partial_values()
            if partial != self._last_partial:
                self._last_partial = partial
                events.append(PartialOutput(self.path, partial))
        if events:
            self.has_emitted = True
        return events


class StreamObserver(Observer):
    """Convert the calls under one module to stream events."""

    streams = True

    def __init__(self, root: object) -> None:
        self.events_available = asyncio.Event()
        self._root = root
        self._skimmed_paths = {id(module): path for path, module in named_modules(root, skip_data=True)}
        self._replies: dict[Call, _StreamingReply] = {}  # keyed by the predictor's call
        self._events: list[StreamEvent] = []
        self._event_loop = asyncio.get_running_loop()

    @cached_property
    def _all_paths(self) -> dict[int, str]:
        return {id(module): path for path, module in named_modules(self._root)}

    def _get_caller_path(self, call: Call) -> str:
        return self._get_path(call.parent and call.parent.owner)

    def _get_path(self, owner: object) -> str:
        path = self._skimmed_paths.get(id(owner)) or self._all_paths.get(id(owner))
        return path or getattr(owner, "name", None) or type(owner).__name__

    def _emit_events(self, events: list[Any]) -> None:
        if not events:
            return
        self._events.extend(events)
        if get_running_loop_or_none() is self._event_loop:
            self.events_available.set()
        else:
            self._event_loop.call_soon_threadsafe(self.events_available.set)

    def _emit_call_events(self, call: Call, events: list[Any]) -> None:
        """Emit the events that `call` produced. A subclass may convert or drop them."""
        self._emit_events(events)

    def drain_events(self) -> list[StreamEvent]:
        """Remove and return the buffered events."""
        self.events_available.clear()
        events = self._events.copy()
        del self._events[: len(events)]  # not `clear`, since other threads may be appending
        return events

    def _start_reply(self, call: Call) -> None:
        caller = call.parent
        if caller and getattr(caller.owner, "is_predictor", False):
            previous = self._replies.get(caller)
            if previous and previous.has_emitted:
                self._emit_call_events(call, [Restart(previous.path)])
            self._replies[caller] = _StreamingReply(self._get_caller_path(call), caller.owner)

    def call_started(self, call: Call) -> None:
        if call.kind == "lm":
            self._start_reply(call)
        elif call.kind == "tool":
            self._emit_call_events(call, [ToolStarted(self._get_caller_path(call), call.owner.name, call.inputs)])

    def delta_arrived(self, call: Call, delta: Delta) -> None:
        reply = self._replies.get(call.parent) if call.parent else None
        if reply is None:
            return
        if delta["kind"] == "text":
            self._emit_call_events(call, reply.parse_chunk(delta["text"]))
        elif delta["kind"] == "thinking":
            reply.has_emitted = True
            self._emit_call_events(call, [Thinking(reply.path, delta["text"])])
        else:
            self._start_reply(call)

    def _emit_classifier_answer(self, call: Call) -> None:
        """Emit a classifier's answer as one complete reply, because no model streams it."""
        if getattr(call.owner, "is_predictor", False) and isinstance(call.output, Prediction):
            metadata = metadata_of(call.output)
            if metadata.model == CLASSIFIER_MODEL:
                reply = _StreamingReply(self._get_path(call.owner), call.owner)
                outputs = call.owner.signature.compiled.outputs
                values = {name: call.output[name] for name in outputs.fields}
                text = json.dumps(
                    {outputs.fields[name].key: value for name, value in outputs.dump_values(values).items()}
                )
                self._emit_call_events(call, [*reply.parse_chunk(text), *reply.parse_chunk(None)])

    def call_ended(self, call: Call) -> None:
        if call.kind == "module":
            self._replies.pop(call, None)
            self._emit_classifier_answer(call)
        elif call.error is None and call.kind == "tool":
            self._emit_call_events(call, [ToolFinished(self._get_caller_path(call), call.output)])
        elif call.error is None and call.parent in self._replies:
            self._emit_call_events(call, self._replies[call.parent].parse_chunk(None))


def discard_buffered_events() -> None:
    """Discard the unread events of the outermost stream that the caller runs in."""
    for observer in current_observers.get():
        if isinstance(observer, StreamObserver):
            observer.drain_events()
            return


def stream_event_batches(
    module: object, args: tuple[object, ...], kwargs: dict[str, object]
) -> AsyncGenerator[list[Any]]:
    """Yield lists of events, then a list with the result. The call uses the current context, not the reader's."""
    return stream_call_batches(module, lambda: invoke_module(module, args, kwargs))


def stream_call_batches(
    module: object,
    start: Callable[[], Awaitable[object]],
    create_observer: Callable[[object], StreamObserver] = StreamObserver,
) -> AsyncGenerator[list[Any]]:
    """Yield the batches of `stream_event_batches` for `start()`, a call that runs the predictors of `module`."""
    return _generate_event_batches(module, start, copy_context(), create_observer)


async def _generate_event_batches(
    module: object,
    start: Callable[[], Awaitable[object]],
    context: Context,
    create_observer: Callable[[object], StreamObserver],
) -> AsyncGenerator[list[Any]]:
    observer = create_observer(module)

    async def call_module() -> object:
        with use_observer(observer):
            return await start()

    task = asyncio.create_task(call_module(), context=context)
    task.add_done_callback(lambda _: observer.events_available.set())
    try:
        while not task.done():
            await observer.events_available.wait()
            yield observer.drain_events()
        yield observer.drain_events()
        yield [task.result()]
    finally:
        await cancel_tasks([task])
        if not task.cancelled():
            task.exception()  # marks it as retrieved, in case the reader closed the stream early
