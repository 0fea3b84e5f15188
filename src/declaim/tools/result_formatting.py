"""Conversion of tool results to JSON data and to the text that a model receives."""

import dataclasses
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from declaim.core.errors import InputError
from declaim.core.messages import JsonObject, MediaPart, current_attachments
from declaim.core.metadata import ToolResult
from declaim.core.serialization import to_json_value
from declaim.runtime.thread_context import use_context_value

if TYPE_CHECKING:
    from declaim.core.media import Media

OMITTED_MEDIA_NOTICE = "[Images, audio and files in a result cannot be shown here.]"
MAX_RESULT_CHARS = 20_000
MIN_ERROR_CHARS = 1000  # A small `max_result_chars` must not truncate the explanation of an error.


def serialize_tool_value(value: object) -> Any:
    """Convert `value` to JSON data. A value without a JSON form becomes its `str`."""
    return to_json_value(value, on_unknown=str, on_error=str)


def format_tool_value(value: object, max_chars: int | None) -> str:
    """Format `value` as text only. Text longer than `max_chars` is truncated and ends with a notice."""
    text, media = _encode_value(value)
    return _truncate_text(f"{text}\n{OMITTED_MEDIA_NOTICE}" if media else text, max_chars)


def make_tool_result(call_id: str, name: str, arguments: object, value: object, max_chars: int | None) -> ToolResult:
    """Create the result of a call that returned `value`."""
    text, media = _encode_value(value)
    return ToolResult(call_id, name, arguments, value, _truncate_text(text, max_chars), media=media)


def _truncate_text(text: str, max_chars: int | None) -> str:
    if max_chars is not None and len(text) > max_chars:
        text = f"{text[:max_chars]}\n[Cut off: this is the first {max_chars:,} of {len(text):,} characters.]"
    # File names and subprocess output can contain lone surrogates, which cannot be encoded in a request.
    return text.encode(errors="backslashreplace").decode()


def _encode_value(value: object) -> tuple[str, tuple[MediaPart, ...]]:
    """Return `value` as text in which a tag replaces each media value, and the media."""
    if isinstance(value, str):
        return value, ()
    attachments: dict[int, tuple[str, MediaPart]] = {}
    with use_context_value(current_attachments, attachments):
        data = serialize_tool_value(value)
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    return text, tuple(part for _, part in attachments.values())


def restore_media(data: object) -> object:
    """Return `data` with each serialized inline media value as an `Image`, `Audio` or `File` again."""
    if isinstance(data, list):
        return [restore_media(item) for item in data]
    if not isinstance(data, dict):
        return data
    if data.keys() - {"filename"} == {"mime_type", "data"} and all(isinstance(item, str) for item in data.values()):
        with suppress(InputError):
            return create_media(data)
    return {key: restore_media(item) for key, item in data.items()}


def create_media(fields: Mapping[str, Any]) -> Media:
    """Create a media value from a `mime_type` with `data` or a `url`. Raise `InputError` if they are invalid."""
    from declaim.core.media import Audio, File, Image

    classes: dict[str, type[Media]] = {"image": Image, "audio": Audio}
    media_class = classes.get(fields.get("type") or fields["mime_type"].partition("/")[0], File)
    return media_class(**{name: value for name, value in fields.items() if name != "type"})


def make_error_result(
    call_id: str, name: str, arguments: object, code: str, message: str, max_chars: int | None = MAX_RESULT_CHARS
) -> ToolResult:
    """Create the result of a call that failed with the error `code`."""
    if max_chars is not None:
        max_chars = max(max_chars, MIN_ERROR_CHARS)
    text = format_tool_value(f"Error ({code}): {message}", max_chars)
    return ToolResult(call_id, name, arguments, text, text, code)


def dump_tool_result(result: ToolResult) -> JsonObject:
    """Return the fields of `result` as JSON data."""
    return {field.name: serialize_tool_value(getattr(result, field.name)) for field in dataclasses.fields(result)}
