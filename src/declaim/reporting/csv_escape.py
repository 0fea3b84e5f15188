"""Escape the CSV cells that a spreadsheet would evaluate as formulas."""

import re

from declaim.core.serialization import format_cell

_FORMULA_PATTERN = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff\u200b]*[=+\-@＝＋－＠]")
_NUMBER_PATTERN = re.compile(r"-|[+-]?[$€£¥₹]?(\d[\d.,]*|\.\d+)([eE][+-]?\d+)?( ?[%$€£¥₹])?", re.ASCII)
_MAX_NUMBER_LENGTH = 64


def format_csv_cell(value: object) -> str:
    """Format `value` as a CSV cell. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    text = format_cell(value)
    if _FORMULA_PATTERN.match(text) and not (len(text) <= _MAX_NUMBER_LENGTH and _NUMBER_PATTERN.fullmatch(text)):
        return f"'{text}"
    return text


def unescape_csv_cell(text: str) -> str:
    """Remove the apostrophe that `format_csv_cell` adds."""
    if text.startswith("'") and format_csv_cell(text[1:]) == text:
        return text[1:]
    return text
