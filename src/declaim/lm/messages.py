"""Request sizes, token estimates and capability checks."""

from collections.abc import Iterable

from declaim.core.errors import LMUnsupportedFeatureError
from declaim.core.messages import Message, Prefix, Reply, Request, get_message_text
from declaim.lm.provider import Capabilities

CHARACTERS_PER_TOKEN = 4
_NO_MEDIA: frozenset[str] = frozenset()


def measure_request(request: Request) -> tuple[int, frozenset[str]]:
    """Return the character count of `request`, including encoded media, and the media types that it contains."""
    prefix_size, prefix_media_types = request.prefix.get_or_compute("size", _measure_prefix)
    size, media_types = _measure_messages(request.messages)
    if prefix_media_types:
        media_types |= prefix_media_types
    return prefix_size + size, media_types


def _measure_prefix(prefix: Prefix) -> tuple[int, frozenset[str]]:
    return _measure_messages(prefix.messages)


def _measure_messages(messages: Iterable[Message]) -> tuple[int, frozenset[str]]:
    size = 0
    media_types = _NO_MEDIA
    for message in messages:
        content = message["content"]
        if isinstance(content, str):
            size += len(content)
            continue
        for part in content:
            if part["type"] == "text":
                size += len(part["text"])
            else:
                size += len(part.get("data", ""))
                media_types |= {part["type"]}
    return size, media_types


def check_capabilities(request: Request, capabilities: Capabilities, model: str) -> None:
    """Raise `LMUnsupportedFeatureError` if `request` uses a media type or tools that `capabilities` lacks."""
    _, media_types = measure_request(request)
    unsupported_types = media_types - capabilities.media
    if unsupported_types:
        raise LMUnsupportedFeatureError(
            f"{model} does not support {' or '.join(sorted(unsupported_types))} input. "
            "Use another model, or pass text.",
            model=model,
        )
    if request.prefix.tools and not capabilities.tools:
        raise LMUnsupportedFeatureError(
            f"{model} does not support native tool calls. "
            "Use another model, or ReAct, which describes tools in the prompt.",
            model=model,
        )


def estimate_prompt_tokens(request: Request) -> int:
    """Estimate the prompt tokens of `request` from the length of its text."""
    size, media_types = measure_request(request)
    if media_types:
        size = sum(len(get_message_text(message)) for message in request.chat)
    return size // CHARACTERS_PER_TOKEN + 1


def estimate_completion_tokens(reply: Reply) -> int:
    """Estimate the completion tokens of all choices in `reply` from their length."""
    size = 0
    for choice in (reply, *reply.others):
        size += len(choice.text) + len(choice.thinking)
        size += sum(len(call["arguments"]) for call in choice.tool_calls)
    return size // CHARACTERS_PER_TOKEN + 1
