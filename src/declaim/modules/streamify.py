"""`streamify`: the events of `Module.stream`, filtered by listeners and converted to DSPy's chunk types."""

import json
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from contextlib import aclosing
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from typing import Any

from declaim.adapters.streaming_parser import StreamingFieldParser
from declaim.core.errors import ConfigurationError
from declaim.core.example import Example
from declaim.core.messages import Reply
from declaim.core.serialization import format_cell, to_strict_json_value
from declaim.modules.function_module import module
from declaim.modules.module import Module, invoke_module
from declaim.modules.streaming import FieldText, Restart, StreamObserver, stream_call_batches
from declaim.modules.traversal import named_predictors
from declaim.runtime.calls import Call
from declaim.runtime.sync_bridge import flatten_batches, iterate_batches_sync
from declaim.signatures.fields import Field
from declaim.signatures.validator import FieldSetValidator

THOUGHT_FIELD = "next_thought"  # an agent's text before each tool call


@dataclass(frozen=True, slots=True)
class StreamResponse:
    """The next chunk of one output field.

    Args:
        predict_name: The path of the predictor.
        signature_field_name: The name of the field.
        chunk: The text, which is not validated yet. The last chunk may be empty.
        is_last_chunk: Whether the field is complete.
    """

    predict_name: str
    signature_field_name: str
    chunk: str
    is_last_chunk: bool


@dataclass(frozen=True, slots=True)
class StatusMessage:
    """A progress message from a `StatusMessageProvider`.

    Args:
        message: The text.
    """

    message: str


class StatusMessageProvider:
    """Create the status messages of a stream. Each method returns a message or None. By default, tools have one."""

    def module_start_status_message(self, instance: Any, inputs: dict[str, Any]) -> str | None:
        return None

    def module_end_status_message(self, outputs: Any) -> str | None:
        return None

    def lm_start_status_message(self, instance: Any, inputs: dict[str, Any]) -> str | None:
        return None

    def lm_end_status_message(self, outputs: Any) -> str | None:
        return None

    def tool_start_status_message(self, instance: Any, inputs: dict[str, Any]) -> str | None:
        return f"Running {instance.name}."

    def tool_end_status_message(self, outputs: Any) -> str | None:
        return "The tool call finished."


@dataclass(frozen=True, eq=False)
class StreamListener:
    """Select an output field for `streamify`. A listener has no state, so concurrent streams can share it.

    Args:
        signature_field_name: The name of the output field, or "next_thought" for an agent's text before a tool call.
        predict: Selects only the predictors of this module. By default, every predictor with the field is selected.
        predict_name: The name to report for `predict`. Without `predict`, the path of the predictor to select.
        allow_reuse: Whether to stream every call of a predictor, and not only its first.
    """

    signature_field_name: str
    predict: Module | None = None
    predict_name: str | None = None
    allow_reuse: bool = False

    def matches_predictor(self, path: str, predictor: Any) -> bool:
        """Return whether this listener applies to `predictor`, whose path is `path`."""
        name = self.signature_field_name
        if name not in predictor.signature.output_fields and not (name == THOUGHT_FIELD and predictor.tool_loop):
            return False
        if self.predict is not None:
            return any(predictor is candidate for _, candidate in named_predictors(self.predict))
        return self.predict_name in (None, path, path.removesuffix(".predict"))


@dataclass(slots=True)
class _PredictorStream:
    """The state of one predictor call."""

    path: str
    listeners: dict[str, StreamListener]  # by field name
    open_field: str | None = None
    streamed_fields: set[str] = field(default_factory=set)

    def create_chunk(self, name: str, text: str, *, is_last: bool) -> StreamResponse:
        self.streamed_fields.add(name)
        return StreamResponse(self.listeners[name].predict_name or self.path, name, text, is_last)

    def close_field(self) -> list[StreamResponse]:
        name = self.open_field
        self.open_field = None
        return [self.create_chunk(name, "", is_last=True)] if name else []


class _ListenerObserver(StreamObserver):
    def __init__(self, root: object, listeners: list[StreamListener], provider: StatusMessageProvider) -> None:
        super().__init__(root)
        self._listeners = listeners
        self._provider = provider
        self._streams: dict[Call | None, _PredictorStream] = {}
        self._used_listeners: set[tuple[StreamListener, int]] = set()  # each with the id of a predictor

    def _open_stream(self, call: Call) -> None:
        predictor = call.owner
        path = self._get_path(predictor)
        listeners = {}
        for listener in self._listeners or map(StreamListener, predictor.signature.output_fields):
            key = (listener, id(predictor))
            if listener.matches_predictor(path, predictor) and key not in self._used_listeners:
                listeners[listener.signature_field_name] = listener
                if self._listeners and not listener.allow_reuse:
                    self._used_listeners.add(key)
        self._streams[call] = _PredictorStream(path, listeners)

    def _emit_call_events(self, call: Call, events: list[Any]) -> None:
        stream = self._streams.get(call.parent)
        if stream is None:
            return
        items: list[object] = []
        for event in events:
            if isinstance(event, Restart) and stream.streamed_fields - {THOUGHT_FIELD}:
                items += [*stream.close_field(), event]
                stream.streamed_fields &= {THOUGHT_FIELD}
            elif isinstance(event, FieldText):
                if event.field != stream.open_field:
                    items += stream.close_field()
                if event.field in stream.listeners:
                    stream.open_field = event.field
                    items.append(stream.create_chunk(event.field, event.text, is_last=False))
        self._emit_events(items)

    def _emit_status(self, hook: str, *arguments: object) -> None:
        if message := getattr(self._provider, hook)(*arguments):
            self._emit_events([StatusMessage(message)])

    def _emit_thought(self, stream: _PredictorStream, reply: Reply) -> None:
        listener = stream.listeners.get(THOUGHT_FIELD)
        if listener and (listener.allow_reuse or THOUGHT_FIELD not in stream.streamed_fields):
            thought = _get_thought(reply)
            if thought:
                self._emit_events([stream.create_chunk(THOUGHT_FIELD, thought, is_last=True)])

    def _close_stream(self, stream: _PredictorStream, outputs: object) -> None:
        """End the open field, and emit each output that did not arrive as text, such as an argument of `finish`."""
        items = stream.close_field()
        if isinstance(outputs, Example):
            for name in stream.listeners:
                if name in outputs and name not in stream.streamed_fields:
                    items.append(stream.create_chunk(name, format_cell(outputs[name]), is_last=True))
        self._emit_events(items)

    def call_started(self, call: Call) -> None:
        if call.kind == "module" and getattr(call.owner, "is_predictor", False):
            self._open_stream(call)
        super().call_started(call)
        self._emit_status(f"{call.kind}_start_status_message", call.owner, call.get_named_inputs())

    def call_ended(self, call: Call) -> None:
        super().call_ended(call)
        stream = self._streams.pop(call, None)
        if call.error is not None:
            return
        if stream:
            self._close_stream(stream, call.output)
        elif call.kind == "lm" and call.parent and call.parent in self._streams and call.parent.owner.tool_loop:
            self._emit_thought(self._streams[call.parent], call.output)
        self._emit_status(f"{call.kind}_end_status_message", call.get_plain_output())


@cache
def _get_thought_validator() -> FieldSetValidator:
    return FieldSetValidator("Step", [Field(THOUGHT_FIELD, str)])


def _get_thought(reply: Reply) -> str:
    if reply.tool_calls:
        return reply.text.strip() or reply.thinking
    parser = StreamingFieldParser(_get_thought_validator())
    return "".join(text for _, text in [*parser.feed(reply.text), *parser.close()])


def streamify(
    program: Callable[..., object],
    status_message_provider: StatusMessageProvider | None = None,
    stream_listeners: Iterable[StreamListener] | None = None,
    include_final_prediction_in_output_stream: bool = True,
    is_async_program: bool = False,
    async_streaming: bool = True,
) -> Callable[..., Any]:
    """Return a function that calls `program` and yields `StreamResponse` and `StatusMessage` items, then the result.

    A `Restart` item means that a reply was rejected, and that its predictor's chunks so far must be discarded.

    Args:
        program: A module or a function.
        status_message_provider: Creates the status messages.
        stream_listeners: The fields to stream. By default, every output of every predictor.
        include_final_prediction_in_output_stream: Whether to yield the result.
        is_async_program: Has no effect, because an async program is detected.
        async_streaming: Whether the function returns an async generator or a sync one.
    """
    root = program if isinstance(program, Module) else module(program)
    listeners = list(stream_listeners or ())
    _validate_listeners(root, listeners)
    provider = status_message_provider or StatusMessageProvider()
    create_observer = partial(_ListenerObserver, listeners=listeners, provider=provider)

    def stream_program(*args: object, **kwargs: object) -> object:
        batches = stream_call_batches(root, lambda: invoke_module(root, args, kwargs), create_observer)
        if not include_final_prediction_in_output_stream:
            batches = _drop_result(batches)
        return flatten_batches(batches) if async_streaming else iterate_batches_sync(batches)

    return stream_program


async def _drop_result(batches: AsyncGenerator[list[Any]]) -> AsyncGenerator[list[Any]]:
    async with aclosing(batches):
        async for batch in batches:
            yield [item for item in batch if isinstance(item, StreamResponse | StatusMessage | Restart)]


def _validate_listeners(root: Module, listeners: list[StreamListener]) -> None:
    predictors = named_predictors(root)
    if not predictors:  # the program creates its predictors during a call
        return
    for listener in listeners:
        if not any(listener.matches_predictor(path, predictor) for path, predictor in predictors):
            outputs = "; ".join(f"{path}: {', '.join(item.signature.output_fields)}" for path, item in predictors)
            raise ConfigurationError(
                f"The listener for {listener.signature_field_name!r} matches no predictor. The outputs are {outputs}."
            )


async def streaming_response(streamer: AsyncIterable[object]) -> AsyncGenerator[str]:
    """Yield server-sent events: a JSON object with the key `chunk`, `status`, `restart` or `prediction`, then [DONE].

    Args:
        streamer: The result of calling a function from `streamify`.
    """
    try:
        async for item in streamer:
            yield f"data: {json.dumps(_to_event_data(item))}\n\n"
        yield "data: [DONE]\n\n"
    finally:
        if isinstance(streamer, AsyncGenerator):
            await streamer.aclose()  # cancels the call when the client disconnects


def _to_event_data(item: object) -> dict[str, object]:
    match item:
        case StreamResponse():
            return {"chunk": asdict(item)}
        case StatusMessage(message):
            return {"status": message}
        case Restart(predictor):
            return {"restart": predictor}
    return {"prediction": to_strict_json_value(item)}
