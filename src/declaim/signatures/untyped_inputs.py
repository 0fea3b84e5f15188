"""Conversion of the value of an input that has no declared type to text."""

import json

from declaim.core.messages import MediaPart, current_attachments
from declaim.core.serialization import to_strict_json_value
from declaim.signatures.validator import normalize_dump


def format_untyped_input(value: object) -> str:
    """Format a list of strings as numbered passages, and other data as JSON. Raises `ValueError` for anything else."""
    if type(value) is list and all(isinstance(passage, str) for passage in value):
        return "\n".join(f"[{number}] {passage}" for number, passage in enumerate(value, 1))
    attachments: dict[int, tuple[str, MediaPart]] = {}
    token = current_attachments.set(attachments)
    try:
        data = normalize_dump(value, to_strict_json_value(value), decimals=False)
    finally:
        current_attachments.reset(token)
    if attachments or isinstance(value, bytes | bytearray) or getattr(value, "input_only", False) is True:
        raise ValueError("media, bytes and History cannot be written as text")
    if isinstance(data, str):
        return str(data)
    return json.dumps(data, ensure_ascii=False, allow_nan=False)
