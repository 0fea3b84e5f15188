"""The codec base class and shared helpers. Codecs do no I/O: they encode a `Request` and decode a `Reply`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic_core import PydanticSerializationError, from_json, to_json

from declaim.core.errors import LMInvalidRequestError, LMUnsupportedFeatureError
from declaim.core.messages import (
    Delta,
    JsonObject,
    MediaPart,
    Message,
    Prefix,
    Reply,
    Request,
    ToolCall,
    get_message_text,
)
from declaim.core.usage import Usage
from declaim.lm.wire import schema_dialects
from declaim.lm.wire.models import Traits

GENERATED_ID_PREFIX = "declaim_"  # marks a tool call ID that did not come from the provider
EMPTY_TURN_PLACEHOLDER = "(empty)"  # for APIs that reject a turn without text
# The model parameters that only Ollama's native API reads.
OLLAMA_MODEL_OPTIONS = frozenset(
    {"num_ctx", "num_predict", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap"}
    | {"top_k", "min_p", "typical_p", "repeat_last_n", "repeat_penalty"}
)
_MAX_CACHED_TEMPLATES = 16
_THINKING_BUDGETS = {"minimal": 1024, "low": 1024, "medium": 4096, "high": 16_000}

# A turn or content part in a provider's format. It is read-only because it may be the caller's own dict.
type WireObject = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class CodecTarget:
    """The model that a codec encodes requests for.

    Args:
        host: "openai", "azure", "ollama" and so on, or "compatible" for an unidentified server.
        model: The model name, without the provider prefix.
        origin: Identifies the API, server and model. A native turn is sent back only to its origin.
        traits: The features that the model supports.
        api_version: The Azure API version.
    """

    host: str
    model: str
    origin: str
    traits: Traits
    api_version: str = "v1"


class RequestTemplate(NamedTuple):
    """The URL path, and the encoded body before (`head`) and after (`tail`) the turns of a single call."""

    path: str
    head: bytes
    tail: bytes
    is_constrained: bool
    is_streaming: bool


class StreamAccumulator(ABC):
    """Assemble stream events into a non-streaming response body, so that both share one decoder."""

    def __init__(self) -> None:
        self.pending_deltas: list[Delta] = []  # the caller dispatches and clears these
        self.is_finished = False  # whether the API's final event has been received
        self.has_end_marker = False  # whether `[DONE]` has been received

    def emit_delta(self, kind: Literal["text", "thinking"], text: str | None) -> None:
        """Append a delta to `pending_deltas`.

        Args:
            kind: The part of the reply that `text` belongs to.
            text: The new text. Nothing is appended if it is empty.
        """
        if text:
            self.pending_deltas.append({"kind": kind, "text": "" + text})  # raises TypeError for a non-str value

    @abstractmethod
    def add_event(self, event: JsonObject) -> None:
        """Process one stream event.

        Args:
            event: The event's parsed data.
        """

    @abstractmethod
    def build_body(self) -> JsonObject | None:
        """Return the response body, or None if the stream was incomplete."""

    @abstractmethod
    def get_usage(self) -> Usage | None:
        """Return the usage that the stream has reported so far."""


class Codec(ABC):
    """Translate between provider-independent messages and the wire format of one API.

    Args:
        target: The model to encode requests for.
    """

    api_name: ClassVar[str]
    turns_key: ClassVar[str] = "messages"
    supported_media: ClassVar[frozenset[str]]
    sampling_options: ClassVar[frozenset[str]]  # the supported subset of "temperature", "seed" and "n"
    renamed_options: ClassVar[Mapping[str, str]] = {}
    unsupported_options: ClassVar[frozenset[str]] = frozenset()
    unsupported_option_hint: ClassVar[str] = "Remove it."

    def __init__(self, target: CodecTarget) -> None:
        self.target = target
        self._template_cache_key = repr(target)  # a str caches its hash
        self._rejected_fields: frozenset[str] = frozenset()  # fields that the codec added and the server rejected

    def encode_request(self, request: Request, *, constrain: bool) -> tuple[RequestTemplate, bytes]:
        """Return the template and the body of a request. The encoded prefix is cached across calls.

        Args:
            request: The request to encode.
            constrain: Whether to send the prefix's schema, if the API can express it.
        """
        prefix = request.prefix
        messages = request.messages
        if not prefix.messages and len(messages) > 1 and messages[0]["role"] == "system":
            system_messages, messages = split_system_messages(messages)
            prefix = Prefix(system_messages, prefix.schema, prefix.tools, prefix.needs_thinking_summary)
        templates: dict[tuple[bytes, bool, bool, bool], RequestTemplate]
        templates = prefix.get_or_compute(self._template_cache_key, lambda _: {})
        stream = request.on_delta is not None
        is_multi_turn = len(messages) > 1
        try:
            encoded_options = to_json(request.options) if request.options else b""
            key = (encoded_options, constrain, stream, is_multi_turn)
            template = templates.get(key)
            if template is None:
                if len(templates) >= _MAX_CACHED_TEMPLATES:
                    templates.clear()
                template = self._build_template(prefix, request.options, constrain, stream, is_multi_turn)
                templates[key] = template
            turns = to_json(self.encode_turns(messages))
        except PydanticSerializationError as error:
            raise LMInvalidRequestError(f"The request is not JSON-serializable: {error}") from None
        separator = b"," if len(turns) > 2 and not template.head.endswith(b"[") else b""
        return template, b"".join((template.head, separator, turns[1:-1], template.tail))

    def _build_template(
        self, prefix: Prefix, request_options: Mapping[str, object], constrain: bool, stream: bool, is_multi_turn: bool
    ) -> RequestTemplate:
        options: JsonObject = {name: value for name, value in request_options.items() if value is not None}
        extra_body = options.pop("extra_body", {})
        if options.get("n") == 1:  # the default in every API; some newer models reject it when it is explicit
            del options["n"]
        if isinstance(options.get("stop"), str):
            options["stop"] = [options["stop"]]
        self._validate_options(options)
        may_call_tools = prefix.tools and options.get("tool_choice") != "none"
        if "response_format" in options or (may_call_tools and not self.target.traits.schema_with_tools):
            constrain = False
        stream = stream or self.requires_streaming(options)
        path = self.get_path(options, stream=stream)
        turns, fields = self.encode_prefix(prefix, options, stream=stream, is_multi_turn=is_multi_turn)
        options.pop("api_version", None)  # part of the path
        schema_fields = self.encode_schema(prefix) if constrain and prefix.schema else None
        option_fields = {self.renamed_options.get(name, name): value for name, value in options.items()}
        if prefix.tools and isinstance(option_fields.get("tools"), list):  # the provider's built-in tools
            option_fields["tools"] = [*fields["tools"], *option_fields["tools"]]
        fields = deep_merge(fields, schema_fields or {}, option_fields, extra_body)
        head = b'{"%s":%s' % (self.turns_key.encode(), to_json(turns)[:-1])
        tail = b"]," + to_json(fields)[1:] if fields else b"]}"
        return RequestTemplate(path, head, tail, schema_fields is not None, stream)

    def _validate_options(self, options: JsonObject) -> None:
        for name in options:
            if name in self.unsupported_options:
                raise LMUnsupportedFeatureError(
                    f"{self.api_name} does not support the option {name!r}. {self.unsupported_option_hint}"
                )
            if name == "api_version" and self.target.host != "azure":
                raise LMUnsupportedFeatureError("api_version requires the azure/ prefix. Use that prefix or remove it.")
            if name in ("model", "stream", self.turns_key):
                raise LMInvalidRequestError(f"{name!r} is set by the library and is not a valid option. Remove it.")

    def _omit_rejected_field(self, field: str) -> None:
        """Record that the server rejects `field`, and invalidate the cached templates."""
        self._rejected_fields |= {field}
        self._template_cache_key = repr((self.target, sorted(self._rejected_fields)))

    def _get_native_turn(self, message: Message) -> Any:
        """Return the turn in the provider's own format if this codec's target generated it, or None."""
        native = message.get("native")
        if native and native["origin"] == self.target.origin:
            return native["turn"]
        return None

    def _require_text(self, message: Message) -> str:
        """Return the text of a message for whose role the API accepts no media."""
        content = message["content"]
        if isinstance(content, str):
            return content
        if any(part["type"] != "text" for part in content):
            raise LMUnsupportedFeatureError(f"{self.api_name} accepts only text in a {message['role']} message.")
        return get_message_text(message)

    def _make_media_error(self, part: MediaPart, hint: str) -> LMUnsupportedFeatureError:
        source = " by URL" if "url" in part else ""
        return LMUnsupportedFeatureError(
            f"{self.api_name} does not accept {part['type']} input of type {part['mime_type']}{source}. {hint}"
        )

    def requires_streaming(self, options: JsonObject) -> bool:
        """Return whether the request must be streamed even if it has no `on_delta` callback.

        Args:
            options: The request's options.
        """
        return False

    def adapt_after_rejection(self, error_message: str, request: Request) -> bool:
        """Change the encoding to avoid a rejection, and return whether a resend may succeed.

        Args:
            error_message: The server's error message, in lower case.
            request: The rejected request.
        """
        return False

    def is_silently_truncated(self, reply: Reply, request: Request) -> bool:
        """Return whether a reply reached the token limit although the server reported it as complete.

        Args:
            reply: The decoded reply.
            request: The request that set the limit.
        """
        return False

    def build_headers(self, api_key: str | None) -> dict[str, str]:
        """Return the API's authentication and version headers.

        Args:
            api_key: The key to send, if any.
        """
        if not api_key:
            return {}
        if self.target.host == "azure":
            return {"api-key": api_key}
        return {"Authorization": f"Bearer {api_key}"}

    @abstractmethod
    def get_path(self, options: JsonObject, *, stream: bool) -> str:
        """Return the request path, relative to the base URL.

        Args:
            options: The request's options. Those that go into the path are removed, except `api_version`.
            stream: Whether the response is streamed.
        """

    @abstractmethod
    def encode_prefix(
        self, prefix: Prefix, options: JsonObject, *, stream: bool, is_multi_turn: bool
    ) -> tuple[list[WireObject], JsonObject]:
        """Return the prefix's turns and the other fields of the body.

        Args:
            prefix: The fixed messages and tools.
            options: The request's options. Translated ones are removed; the caller copies the rest into the body.
            stream: Whether the response is streamed.
            is_multi_turn: Whether more than one message follows the prefix.
        """

    @abstractmethod
    def encode_schema(self, prefix: Prefix) -> JsonObject | None:
        """Return the body fields that request constrained JSON, or None if the API cannot express the schema.

        Args:
            prefix: A prefix with a schema.
        """

    @abstractmethod
    def encode_turns(self, messages: Sequence[Message]) -> list[WireObject]:
        """Return `messages` in the API's format.

        Args:
            messages: The messages to encode.
        """

    @abstractmethod
    def decode_response(self, body: JsonObject) -> Reply:
        """Return the reply in a response, or raise the `LMError` that the response reports.

        Args:
            body: The parsed response body.
        """

    @abstractmethod
    def create_accumulator(self) -> StreamAccumulator:
        """Return a new accumulator for one streamed response."""


def get_dialect_schema(dialect: schema_dialects.SchemaDialect, prefix: Prefix) -> JsonObject | None:
    """Return the cached rewrite of a prefix's schema, or None if `dialect` cannot express it.

    Args:
        dialect: The target dialect.
        prefix: The prefix that holds the schema and the cache.
    """
    return prefix.get_or_compute(dialect, lambda _: schema_dialects.rewrite_schema(prefix.schema or {}, dialect))


def combine_choices(choices: list[Reply]) -> Reply:
    """Return the first choice, with the remaining choices in `others`.

    Args:
        choices: The decoded choices, each with the usage of the whole response. Only the first keeps it.
    """
    if len(choices) > 1:
        choices[0].others = [replace(choice, usage=Usage()) for choice in choices[1:]]
    return choices[0]


def deep_merge(*mappings: Mapping[str, object]) -> JsonObject:
    """Merge nested dicts, so that an option can extend a field that the codec also sets.

    Args:
        *mappings: The mappings, in increasing order of precedence.
    """
    result: JsonObject = {}
    for mapping in mappings:
        for name, value in mapping.items():
            if isinstance(value, dict) and isinstance(result.get(name), dict):
                result[name] = deep_merge(result[name], value)
            else:
                result[name] = value
    return result


def split_system_messages(messages: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
    """Return the leading system messages and the remaining messages.

    Args:
        messages: The messages to split.
    """
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    return messages[:count], messages[count:]


def get_thinking_budget(effort: str) -> int:
    """Return the thinking budget in tokens, for models that accept a budget instead of an effort level.

    Args:
        effort: The value of `reasoning_effort`.
    """
    if effort not in _THINKING_BUDGETS:
        raise LMUnsupportedFeatureError(
            f"This model does not support reasoning_effort={effort!r}. "
            f"Expected one of: none, {', '.join(_THINKING_BUDGETS)}."
        )
    return _THINKING_BUDGETS[effort]


def parse_tool_arguments(call: ToolCall) -> JsonObject:
    """Return a tool call's arguments as an object, for APIs that do not accept a string.

    Args:
        call: A tool call, possibly with malformed arguments from another model.
    """
    try:
        arguments = from_json(call["arguments"] or "{}", allow_inf_nan=False)
    except ValueError:
        arguments = None
    return arguments if isinstance(arguments, dict) else {"malformed_arguments": call["arguments"]}


def serialize_tool_arguments(arguments: JsonObject | str) -> str:
    """Return a tool call's arguments as a JSON string.

    Args:
        arguments: An object, or a string that is returned unchanged.
    """
    return arguments if isinstance(arguments, str) else to_json(arguments).decode()


def generate_tool_call_id(response_id: object, index: int) -> str:
    """Return an ID that is unique within a conversation, and equal for streamed and non-streamed responses.

    Args:
        response_id: The provider's ID for the response. Random bytes are used if it is missing.
        index: The position of the tool call in the response.
    """
    import hashlib
    import os

    seed = str(response_id).encode() if response_id else os.urandom(8)
    return f"{GENERATED_ID_PREFIX}{hashlib.sha256(seed).hexdigest()[:16]}_{index}"


def get_forced_tool_name(tool_choice: object) -> str | None:
    """Return the name of the tool that `tool_choice` forces, or None.

    Args:
        tool_choice: The option's value, in Chat Completions format.
    """
    if isinstance(tool_choice, dict) and "function" in tool_choice:
        name: str = tool_choice["function"]["name"]
        return name
    return None
