"""Formatting of values as the JSON text of prompts."""

import json
from collections.abc import Iterable
from decimal import Decimal


def format_json(value: object, comma: str = ", ", colon: str = ": ") -> str:
    """Serialize JSON data. A nested `Decimal` is written as a number, with all of its digits."""
    try:
        return json.dumps(value, ensure_ascii=False, separators=(comma, colon))
    except TypeError:
        if isinstance(value, Decimal):
            return str(value)
        if isinstance(value, dict):
            members = [format_json(key) + colon + format_json(item, comma, colon) for key, item in value.items()]
            return "{" + comma.join(members) + "}"
        if isinstance(value, Iterable):
            return "[" + comma.join(format_json(item, comma, colon) for item in value) + "]"
        raise
