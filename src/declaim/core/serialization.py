"""Conversion of arbitrary values to JSON data."""

import json
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, Literal, NoReturn

from pydantic_core import to_jsonable_python

from declaim.core.example import Example


def to_json_value(
    value: object,
    *,
    on_unknown: Callable[[Any], object] = repr,
    on_error: Callable[[Any], object] | None = repr,
    get_fields: Callable[[Example], Mapping[str, object]] = vars,
    bytes_mode: Literal["utf8", "base64"] = "utf8",
) -> Any:
    """Convert `value` to dicts, lists, strings, numbers, booleans and None.

    Examples become dicts, and numpy arrays and scalars become lists and numbers. NaN and infinity remain floats:
    the encoder that writes the result chooses their spelling.

    Args:
        value: The value to convert.
        on_unknown: Returns the replacement for a nested value whose type has no JSON form. Its exceptions propagate.
        on_error: Returns the replacement for the whole of `value` if it contains a reference cycle or undecodable
            bytes, or if one of its serializers fails. With None, the `ValueError` propagates.
        get_fields: Returns the fields to include from an `Example` or a `Prediction`.
        bytes_mode: The encoding of `bytes` values.
    """
    if value is None or type(value) in (str, int, bool):
        return value
    rejected = False

    def convert_unknown(item: Any) -> object:
        nonlocal rejected
        if isinstance(item, Example):
            return get_fields(item)
        if hasattr(type(item), "tolist"):
            converted = item.tolist()
            if type(converted) is not type(item):  # numpy.longdouble has no builtin equivalent, and returns itself
                return converted
        try:
            return on_unknown(item)
        except ValueError:
            rejected = True
            raise

    try:
        return to_jsonable_python(value, fallback=convert_unknown, inf_nan_mode="strings", bytes_mode=bytes_mode)
    except ValueError:
        if rejected or on_error is None:
            raise
        return on_error(value)


def to_strict_json_value(value: object) -> Any:
    """Convert `value` as `to_json_value` does, but raise `ValueError` if any part of it has no JSON form."""
    return to_json_value(value, on_unknown=reject_unknown, on_error=None)


def reject_unknown(value: object) -> NoReturn:
    """Raise `ValueError` for a value that has no JSON form, as the `on_unknown` of `to_json_value`."""
    raise ValueError(f"a {type(value).__name__} cannot be written as JSON")


def reject_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Build a JSON object from `pairs`, as an `object_pairs_hook`. Raises `ValueError` if a key is repeated."""
    values = dict(pairs)
    if len(values) < len(pairs):
        seen_keys = set()
        for key, _ in pairs:
            if key in seen_keys:
                raise ValueError(f"the key {key!r} appears twice in one object")
            seen_keys.add(key)
    return values


def format_cell(value: object) -> str:
    """Format `value` for a table cell: a str unchanged, None as an empty string, and anything else as JSON."""
    if isinstance(value, str) and not isinstance(value, Enum):
        return value
    data = to_json_value(value)
    if data is None:
        return ""
    if isinstance(data, str):
        return data
    return json.dumps(data, ensure_ascii=False)
