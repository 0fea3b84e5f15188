"""Locate the value of each output field in the text of a reply."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from declaim.adapters.markers import format_marker
from declaim.core.metadata import FieldMetadata
from declaim.signatures.fields import Field

_DECODER = json.JSONDecoder(strict=False)
_SEPARATOR_PATTERN = re.compile(r"\s*[{:,]\s*")
_WHITESPACE_PATTERN = re.compile(r"\s*")


class ValueSpan(NamedTuple):
    """The character offsets of a value. `is_json` is False for the unquoted text of a marker section."""

    start: int
    end: int
    is_json: bool


def find_value_spans(
    text: str, fields: Mapping[str, Field], metadata: Mapping[str, FieldMetadata]
) -> dict[str, ValueSpan] | None:
    """Return the span of each field by name, or None unless every span holds the text that the parser used.

    Args:
        text: The text of the reply.
        fields: The output fields.
        metadata: The parser's metadata of each field.
    """
    members = _scan_json_members(text)
    spans = {}
    for name, field in fields.items():
        raw = metadata[name].raw if name in metadata else ""
        span = members.get(field.key)
        if span is None or not _is_same_value(text[span.start : span.end], raw):
            span = _find_marker_span(text, field.key, raw)
        if span is None:
            return None
        spans[name] = span
    return spans


def _scan_json_members(text: str) -> dict[str, ValueSpan]:
    """Return the spans of the members of the first JSON object in `text`, up to the first syntax error."""
    members = {}
    position = max(text.find("{"), 0)
    try:
        while separator := _SEPARATOR_PATTERN.match(text, position):
            key, position = _DECODER.raw_decode(text, separator.end())
            colon = _SEPARATOR_PATTERN.match(text, position)
            if colon is None or not isinstance(key, str):
                break
            _, position = _DECODER.raw_decode(text, colon.end())
            members[key] = ValueSpan(colon.end(), position, True)
    except ValueError, RecursionError:
        pass
    return members


def _is_same_value(json_text: str, raw: str) -> bool:
    value = _DECODER.decode(json_text)
    if raw in (json_text, value):
        return True
    try:
        return bool(_DECODER.decode(raw) == value)
    except ValueError, RecursionError:
        return False


def _find_marker_span(text: str, key: str, raw: str) -> ValueSpan | None:
    marker = format_marker(key)
    value_text = raw.strip()
    if text.count(marker) != 1 or not value_text:
        return None
    whitespace = _WHITESPACE_PATTERN.match(text, text.index(marker) + len(marker))
    assert whitespace is not None
    start = whitespace.end()
    if not text.startswith(value_text, start):
        return None
    return ValueSpan(start, start + len(value_text), False)
