"""Delivery of the images, audio and files in tool results. Every provider accepts them in a user turn."""

from collections.abc import Container, Iterable

from declaim.core.messages import MediaPart, Message, TextPart
from declaim.core.metadata import ToolResult
from declaim.tools.result_formatting import OMITTED_MEDIA_NOTICE, create_media

_LABEL_INFIX = "> in the result of "


def has_result_media(messages: Iterable[Message]) -> bool:
    """Return whether `attach_media` added media to any of `messages`."""
    parts = (part for message in messages if not isinstance(message["content"], str) for part in message["content"])
    return any(part["type"] == "text" and _LABEL_INFIX in part["text"] for part in parts)


def format_result_text(result: ToolResult, media_types: Container[str]) -> str:
    """Return the text of `result`, with a notice if it has media of a type outside `media_types`."""
    if all(part["type"] in media_types for part in result.media):
        return result.text
    return f"{result.text}\n{OMITTED_MEDIA_NOTICE}"


def build_observation(result: ToolResult, media_types: Container[str]) -> object:
    """Return `result` as the value of an input: its text, or a list of its text and media values."""
    text = format_result_text(result, media_types)
    media = [create_media(part) for part in result.media if part["type"] in media_types]
    return [text, *media] if media else text


def attach_media(turn: Message, results: Iterable[ToolResult], media_types: Container[str]) -> Message:
    """Return `turn` followed by the media of `results` whose type is in `media_types`, each with a label."""
    parts: list[TextPart | MediaPart] = []
    for result in results:
        for number, part in enumerate(result.media, 1):
            if part["type"] in media_types:
                call = f"{result.name} (call {result.id})" if result.id else result.name
                parts += [{"type": "text", "text": f"\n<{part['type']} {number}{_LABEL_INFIX}{call}:"}, part]
    if not parts:
        return turn
    content = turn["content"]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    return {**turn, "content": [*content, *parts]}
