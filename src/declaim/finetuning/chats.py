"""Render a predictor's inputs and outputs as training chats, with the code that renders its requests and demos."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from declaim.core.atomic_write import StrPath, replace_atomically
from declaim.core.errors import DataError
from declaim.core.example import Example, get_row_fields
from declaim.core.messages import Message, get_message_text
from declaim.modules.predict import Predict
from declaim.runtime.settings import get_setting


class TrainingChat(NamedTuple):
    """The messages of one request, and the reply to learn. `is_constrained` is true if a grammar applies to it."""

    messages: list[dict[str, str]]
    reply: str
    is_constrained: bool


def render_chats(predictor: Predict[Any], demo: Example) -> list[TrainingChat]:
    """Return one chat for each reply in `demo`. Only a demo with tool calls has more than one reply."""
    signature = predictor.signature
    fields = get_row_fields(demo)
    inputs, _ = signature.compiled.coerce_row(fields, "A training row")
    request = predictor.build_chat(**inputs)
    prompt = predictor.get_cached_prompt(predictor.lm or get_setting("lm"), None)
    input_turn_count = len(prompt.adapter.input_turns(signature, inputs))
    later_turns = prompt.adapter.demo_turns(signature, fields)[input_turn_count:]
    messages = _to_text_messages([*request, *later_turns])
    return [
        TrainingChat(messages[:index], messages[index]["content"], prompt.prefix.schema is not None)
        for index in range(len(request), len(messages))
        if messages[index]["role"] == "assistant"
    ]


def _to_text_messages(messages: Sequence[Message]) -> list[dict[str, str]]:
    for message in messages:
        content = message["content"]
        if message.get("tool_calls"):
            raise DataError("Training chats cannot contain native tool calls. Give the student a local/ model.")
        if not isinstance(content, str) and any(part["type"] != "text" for part in content):
            raise DataError("Training chats can contain text only, but a row has an image, audio or a file.")
    return [{"role": message["role"], "content": get_message_text(message)} for message in messages]


def write_chats(path: StrPath, chats: Iterable[TrainingChat]) -> None:
    """Write `chats` to `path` as JSON Lines, each `{"messages": [...]}` with the reply as the last message."""
    with replace_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="\n") as file:
        for chat in chats:
            messages = [*chat.messages, {"role": "assistant", "content": chat.reply}]
            file.write(json.dumps({"messages": messages}, ensure_ascii=False) + "\n")
