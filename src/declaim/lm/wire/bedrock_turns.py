"""Messages and media in the format of Amazon Bedrock's Converse API."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import to_json

from declaim.core.errors import LMError
from declaim.core.messages import JsonObject, MediaPart, Message, TextPart, get_message_text
from declaim.lm.wire.codec import EMPTY_TURN_PLACEHOLDER, WireObject, parse_tool_arguments

_MAX_CALL_ID_LENGTH = 64
_TEXT_MIME_TYPE_PATTERN = r"text/|application/(.*\+)?(json|xml|yaml)$"
# The `format` of each MIME type, by the type of the part.
_MEDIA_FORMATS = {
    "image": {f"image/{name}": name for name in ("png", "jpeg", "gif", "webp")},
    "audio": {
        "audio/mpeg": "mp3",
        "audio/x-wav": "wav",
        **{f"audio/{name}": name for name in ("mp3", "wav", "aac", "flac", "mp4", "ogg", "opus", "webm")},
    },
    "file": {
        "application/pdf": "pdf",
        "application/msword": "doc",
        "application/vnd.ms-excel": "xls",
        "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": "xlsx",
        "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
        "text/csv": "csv",
        "text/html": "html",
        "text/markdown": "md",
    },
}


class ConverseTurnEncoder:
    """Encode one sequence of messages.

    Args:
        document_label: The start of each document's name. Converse requires names that are unique in a request.
        get_native_turn: Returns the blocks of a turn that this model generated, or None.
        make_media_error: Returns the error for an unsupported part, given a hint.
    """

    def __init__(
        self,
        document_label: str,
        get_native_turn: Callable[[Message], Any],
        make_media_error: Callable[[MediaPart, str], LMError],
    ) -> None:
        self._document_label = document_label
        self._get_native_turn = get_native_turn
        self._make_media_error = make_media_error
        self._document_count = 0

    def encode_turns(self, messages: Sequence[Message]) -> list[WireObject]:
        """Return the turns. Roles must alternate, so consecutive messages with one role are merged.

        Args:
            messages: The messages. One with the additional key `cache_point` is followed by that block.
        """
        turns: list[WireObject] = []
        for message in messages:
            role = "assistant" if message["role"] == "assistant" else "user"
            if not turns or turns[-1]["role"] != role:
                turns.append({"role": role, "content": []})
            blocks = turns[-1]["content"]
            blocks.extend(self._encode_message(message))
            cache_point = message.get("cache_point")
            if isinstance(cache_point, dict):
                add_cache_point(blocks, cache_point)
        return turns

    def _encode_message(self, message: Message) -> list[WireObject]:
        if message["role"] == "assistant":
            return self._get_native_turn(message) or _encode_assistant_content(message)
        blocks = self._encode_content(message["content"])
        if message["role"] != "tool":
            return blocks
        result: JsonObject = {"toolUseId": _sanitize_call_id(message["tool_call_id"]), "content": blocks}
        if message.get("is_error"):  # as text, because only some models accept the `status` field
            blocks.insert(0, {"text": "The tool call failed."})
        return [{"toolResult": result}]

    def _encode_content(self, content: str | list[TextPart | MediaPart]) -> list[WireObject]:
        if isinstance(content, str):
            return [{"text": content if content.strip() else EMPTY_TURN_PLACEHOLDER}]
        blocks: list[WireObject] = []
        for part in content:
            if part["type"] != "text":
                blocks.append(self._encode_media(part))
            elif part["text"].strip():
                blocks.append({"text": part["text"]})
        if all("document" in block for block in blocks):  # a document requires a text block in its turn
            blocks.append({"text": EMPTY_TURN_PLACEHOLDER})
        return blocks

    def _encode_media(self, part: MediaPart) -> JsonObject:
        if "url" in part:
            raise self._make_media_error(part, "Download the file and pass its content.")
        formats = _MEDIA_FORMATS[part["type"]]
        media_format = formats.get(part["mime_type"])
        if not media_format and part["type"] == "file" and re.match(_TEXT_MIME_TYPE_PATTERN, part["mime_type"]):
            media_format = "txt"
        if not media_format:
            raise self._make_media_error(part, f"Convert it to one of: {', '.join(sorted(set(formats.values())))}.")
        block = {"format": media_format, "source": {"bytes": part["data"]}}
        if part["type"] != "file":
            return {part["type"]: block}
        self._document_count += 1
        return {"document": {**block, "name": f"{self._document_label} {self._document_count}"}}


def add_cache_point(blocks: list[WireObject], cache_point: JsonObject) -> None:
    """Append `cache_point` to `blocks`, unless Bedrock rejects one at that position."""
    if blocks and blocks[-1].keys().isdisjoint(("document", "reasoningContent")):
        blocks.append(cache_point)


def convert_tool_turns_to_text(messages: Sequence[Message]) -> list[Message]:
    """Rewrite tool calls and results as ordinary turns. Converse rejects their blocks in a request without tools."""
    converted: list[Message] = []
    for message in messages:
        if message.get("tool_calls"):
            calls = [f"Tool call: {to_json(call).decode()}" for call in message["tool_calls"]]
            converted.append({"role": "assistant", "content": "\n".join([get_message_text(message), *calls]).strip()})
        elif message["role"] == "tool":
            label = "Error" if message.get("is_error") else "Result"
            converted.append({"role": "user", "content": f"{label} of tool call {message['tool_call_id']}:"})
            converted.append({"role": "user", "content": message["content"]})
        else:
            converted.append(message)
    return converted


def _encode_assistant_content(message: Message) -> list[WireObject]:
    text = get_message_text(message)
    blocks: list[WireObject] = [{"text": text}] if text.strip() else []
    for call in message.get("tool_calls", ()):
        call_id = _sanitize_call_id(call["id"])
        blocks.append({"toolUse": {"toolUseId": call_id, "name": call["name"], "input": parse_tool_arguments(call)}})
    return blocks or [{"text": EMPTY_TURN_PLACEHOLDER}]


def _sanitize_call_id(call_id: str) -> str:
    """Adapt another provider's tool call ID to the characters and the length that Bedrock accepts."""
    return re.sub(r"[^A-Za-z0-9_.:-]", "_", call_id)[-_MAX_CALL_ID_LENGTH:]
