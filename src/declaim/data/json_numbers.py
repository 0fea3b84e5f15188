"""JSON numbers that keep their digits until a field's type is known."""

import json
from typing import Self


class JsonFloat(float):
    """A float from a JSON file, with the `text` that a `str`, `int` or `Decimal` field reads."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.text,)


def parse_json_float(text: str) -> float:
    """Return a plain float if its digits are those of `text`, and otherwise a `JsonFloat`."""
    number = float(text)
    if repr(number) == text and not text.endswith(".0"):  # a str field reads a plain 3.0 as "3"
        return number
    return JsonFloat(text)


def contains_json_float(value: object) -> bool:
    """Return whether JSON data contains a `JsonFloat` at any depth."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, JsonFloat):
            return True
        if isinstance(item, dict):
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)
    return False


def encode_exact_json(value: object) -> str:
    """Encode JSON data, and write each `JsonFloat` with its original digits."""
    return _encode_value(value) if contains_json_float(value) else json.dumps(value, ensure_ascii=False)


def _encode_value(value: object) -> str:
    if isinstance(value, JsonFloat):
        return value.text
    if isinstance(value, dict):
        members = [f"{_encode_value(str(key))}: {_encode_value(item)}" for key, item in value.items()]
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_encode_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
