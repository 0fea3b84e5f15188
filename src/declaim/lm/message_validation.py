"""Validation of user-supplied chat messages, in declaim's or OpenAI's format."""

from collections.abc import Sequence
from typing import cast

from declaim.core.errors import InputError
from declaim.core.messages import Message


def validate_messages(messages: Sequence[object]) -> list[Message]:
    """Return copies of `messages` in declaim's format, or raise `InputError`."""
    if isinstance(messages, str | dict) or not messages:
        raise InputError("messages must be a non-empty list of dicts, each with a 'role' and a 'content'.")
    converted_messages = [_convert_openai_message(message) for message in messages]
    return [_validate_message(index, message) for index, message in enumerate(converted_messages)]


def _validate_message(index: int, message: object) -> Message:
    if not isinstance(message, dict) or message.get("role") not in ("system", "user", "assistant", "tool"):
        raise InputError(f"messages[{index}] must be a dict whose 'role' is system, user, assistant or tool.")
    if not _is_valid_content(message.get("content")):
        raise InputError(
            f"The content of messages[{index}] must be a str, or a list of parts such as "
            "{'type': 'text', 'text': ...} and {'type': 'image', 'mime_type': ..., 'data': BASE64}."
        )
    if message["role"] == "tool" and not isinstance(message.get("tool_call_id"), str):
        raise InputError(f"messages[{index}] has the role 'tool', so it requires a str 'tool_call_id'.")
    tool_calls = message.get("tool_calls", [])
    if not (isinstance(tool_calls, list) and all(map(_is_valid_tool_call, tool_calls))):
        raise InputError(
            f"The tool_calls of messages[{index}] must each have str values for 'id', 'name' and 'arguments'."
        )
    return cast(Message, message)


def _convert_openai_message(message: object) -> object:
    if not isinstance(message, dict):
        return message
    converted = {key: value for key, value in message.items() if value is not None}
    if converted.get("role") == "developer":
        converted["role"] = "system"
    if isinstance(converted.get("content"), list):
        converted["content"] = list(map(_convert_openai_part, converted["content"]))
    if isinstance(converted.get("tool_calls"), list):
        converted["tool_calls"] = list(map(_convert_openai_tool_call, converted["tool_calls"]))
        converted.setdefault("content", "")
    return converted


def _convert_openai_part(part: object) -> object:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            from declaim.core.media import Image

            return Image.from_url(url).as_part()
    return part


def _convert_openai_tool_call(call: object) -> object:
    match call:
        case {"id": call_id, "function": dict(function)}:
            return {"id": call_id, **function}
    return call


def _is_valid_tool_call(call: object) -> bool:
    return isinstance(call, dict) and all(isinstance(call.get(key), str) for key in ("id", "name", "arguments"))


def _is_valid_content(content: object) -> bool:
    if isinstance(content, list):
        return all(map(_is_valid_part, content))
    return isinstance(content, str)


def _is_valid_part(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    if part.get("type") == "text":
        return isinstance(part.get("text"), str)
    return part.get("type") in ("image", "audio", "file") and "mime_type" in part and ("data" in part or "url" in part)
