"""Format the values of rows and rollouts for a proposal request."""

import json
from collections.abc import Mapping

from declaim.reporting.formatting import format_value

MAX_VALUE_LENGTH = 2_000  # Characters of one value in a proposal request.


def format_fields(fields: Mapping[str, object]) -> dict[str, str]:
    """Format `fields` as strings of bounded length. They are sent as JSON, separate from the instructions."""
    return {name: truncate_value(format_value(value)) for name, value in fields.items() if name != "augmented"}


def quote_text(text: str) -> str:
    """Return `text` as a JSON string, so that it cannot add lines to the structure of a request."""
    return json.dumps(text, ensure_ascii=False)


def truncate_value(text: str) -> str:
    """Return `text`, cut to `MAX_VALUE_LENGTH` characters."""
    if len(text) <= MAX_VALUE_LENGTH:
        return text
    return f"{text[:MAX_VALUE_LENGTH]}…"
