"""Format values as display text."""

import unicodedata

from declaim.core.media import Audio, File, Image
from declaim.core.serialization import format_cell
from declaim.core.terminal_escape import escape_control_characters

_ZERO_WIDTH_CATEGORIES = ("Mn", "Me", "Cf")
_ELLIPSIS = "..."


def format_value(value: object) -> str:
    """Format `value` for display. Media is formatted as its description, not its bytes."""
    if type(value) is str:
        return value
    if isinstance(value, Image | Audio | File):
        return repr(value)
    return format_cell(value)


def format_duration(seconds: float) -> str:
    """Format a duration in seconds or milliseconds."""
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    precision = 0 if seconds >= 0.01 else 2
    return f"{seconds * 1000:.{precision}f} ms"


def get_display_width(text: str) -> int:
    """Return the number of terminal columns that the printable `text` occupies."""
    if text.isascii():
        return len(text)
    return sum(map(_get_character_width, text))


def _get_character_width(character: str) -> int:
    if unicodedata.category(character) in _ZERO_WIDTH_CATEGORIES:
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1


def format_single_line(text: str, width: int) -> str:
    """Collapse whitespace, escape control characters, and truncate `text` to `width` terminal columns."""
    line = escape_control_characters(" ".join(text[: 4 * width + 100].split()))
    if get_display_width(line) <= width:
        return line
    remaining_width = width - len(_ELLIPSIS)
    characters = []
    for character in line:
        remaining_width -= _get_character_width(character)
        if remaining_width < 0:
            break
        characters.append(character)
    return "".join(characters) + _ELLIPSIS
