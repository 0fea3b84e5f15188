"""Provider-independent request and reply types. Messages are JSON data."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TypedDict

from pydantic_core import to_json

from declaim.core.usage import Usage

if TYPE_CHECKING:
    from _hashlib import HASH

type JsonObject = dict[str, Any]


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class MediaPart(TypedDict):
    """A media attachment: either base64 `data`, or a `url` that the provider fetches."""

    type: Literal["image", "audio", "file"]
    mime_type: str
    data: NotRequired[str]
    url: NotRequired[str]
    filename: NotRequired[str]


class ToolCall(TypedDict):
    id: str
    name: str
    arguments: str  # the model's raw JSON text, which may be malformed


class NativeTurn(TypedDict):
    """An assistant turn in its provider's wire format. It is sent back unmodified, and only to that provider."""

    origin: str
    turn: Any


class Message(TypedDict):
    """One chat message.

    Args:
        role: The author of the message.
        content: A string, or a list of text and media parts.
        tool_calls: The tool calls that an assistant message requests.
        native: An assistant message in its provider's wire format.
        tool_call_id: The ID of the call that a tool message answers.
        name: The name of the tool that produced a tool message.
        is_error: Whether a tool message reports a failure.
    """

    role: Literal["system", "user", "assistant", "tool"]
    content: str | list[TextPart | MediaPart]
    tool_calls: NotRequired[list[ToolCall]]
    native: NotRequired[NativeTurn]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    is_error: NotRequired[bool]


class ToolSpec(TypedDict):
    name: str
    description: str
    parameters: JsonObject


def get_message_text(message: Message) -> str:
    """Return the text of `message`, without its media parts."""
    content = message["content"]
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


class Prefix:
    """The immutable leading part that many requests share. Values derived from it are computed once.

    Args:
        messages: The system message and the demo messages.
        schema: The JSON Schema for constrained decoding. `messages` also describes the output format, so a provider
            that cannot enforce the schema omits it and sets `Reply.constrained` to False.
        tools: The tools that the model may call.
        needs_thinking_summary: Whether `Reply.thinking` is used as an output, so that the provider must request it.
    """

    __slots__ = ("_derived", "messages", "needs_thinking_summary", "schema", "tools")

    def __init__(
        self,
        messages: Sequence[Message] = (),
        schema: JsonObject | None = None,
        tools: Sequence[ToolSpec] = (),
        needs_thinking_summary: bool = False,
    ) -> None:
        self.messages = tuple(messages)
        self.schema = schema
        self.tools = tuple(tools)
        self.needs_thinking_summary = needs_thinking_summary
        self._derived: dict[Hashable, Any] = {}

    def get_or_compute[T](self, key: Hashable, build: Callable[[Prefix], T]) -> T:
        """Return `build(self)`, memoized by `key`. A key must be a simple value that contains no credentials."""
        if key not in self._derived:
            self._derived[key] = build(self)
        value: T = self._derived[key]
        return value

    def __reduce__(self) -> tuple[object, ...]:
        return Prefix, (self.messages, self.schema, self.tools, self.needs_thinking_summary)


def _hash_messages(prefix: Prefix) -> HASH:
    import hashlib

    digest = hashlib.sha256(to_json([prefix.schema, prefix.tools]))
    digest.update(b"".join([to_json(message) for message in prefix.messages]))
    return digest


class Delta(TypedDict):
    """A chunk of a streamed reply. `restart` invalidates the earlier chunks, because the request is being retried."""

    kind: Literal["text", "thinking", "restart"]
    text: str


@dataclass(slots=True)
class Request:
    """One request to a model.

    Args:
        prefix: The leading messages, output schema and tools, which are shared with other requests.
        messages: The messages that follow the prefix.
        options: The request options, such as `temperature`.
        on_delta: Receives each chunk of the reply. The provider streams only if this is set.
    """

    prefix: Prefix
    messages: Sequence[Message]
    options: Mapping[str, Any]
    on_delta: Callable[[Delta], None] | None = None

    @property
    def chat(self) -> list[Message]:
        """All messages of the request, including those of the prefix."""
        return [*self.prefix.messages, *self.messages]

    def digest(self, endpoint: str) -> str:
        """Hash the endpoint, options and content. The result does not depend on where the prefix ends.

        Args:
            endpoint: A string that identifies the provider and the model.
        """
        digest = self.prefix.get_or_compute("digest", _hash_messages).copy()
        digest.update(b"".join([*map(to_json, self.messages), to_json([endpoint, sorted(self.options.items())])]))
        return digest.hexdigest()[:32]


class TokenAlternative(TypedDict):
    """A token and the natural logarithm of its probability."""

    token: str
    logprob: float


class TokenLogprob(TokenAlternative):
    """A generated token. `top_logprobs` lists the most likely tokens at its position."""

    top_logprobs: list[TokenAlternative]


@dataclass(slots=True)
class Reply:
    """One assistant turn. Model refusals and failures are raised as exceptions, never returned as replies.

    Args:
        text: The generated text.
        usage: The usage of the request, including that of `others`.
        finish_reason: The reason that generation ended.
        thinking: The model's reasoning text.
        tool_calls: The tool calls that the model requested.
        native: The turn in its provider's wire format.
        constrained: Whether the provider was sent the schema to enforce.
        others: The additional choices when `n` > 1.
        model: The name of the model that replied. Set by `LM.send`.
        cached: Whether the reply came from a cache or a recording. Set by `LM.send`.
        logprobs: The generated tokens with their log probabilities, if the request had `logprobs=True`.
    """

    text: str
    usage: Usage
    finish_reason: Literal["stop", "length", "tool_calls"] = "stop"
    thinking: str = ""
    tool_calls: Sequence[ToolCall] = ()
    native: NativeTurn | None = None
    constrained: bool = False
    others: Sequence[Reply] = ()
    model: str = ""
    cached: bool = False
    logprobs: Sequence[TokenLogprob] = ()

    @property
    def message(self) -> Message:
        """This reply as an assistant message."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = list(self.tool_calls)
        if self.native:
            message["native"] = self.native
        return message


# While this is set, serializing a `Media` value adds its tag and part here, keyed by `id()`, and outputs only the tag.
current_attachments: ContextVar[dict[int, tuple[str, MediaPart]] | None] = ContextVar(
    "declaim.attachments", default=None
)


def append_text(message: Message, text: str) -> Message:
    """Return a copy of `message` with `text` appended to its content."""
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": content + text}
    return {**message, "content": [*content, {"type": "text", "text": text}]}
