"""Escaping of untrusted text for terminal output."""

_UNSAFE_CODE_POINTS = [
    *range(0x20),  # C0 controls
    *range(0x7F, 0xA0),  # DEL and C1 controls
    *range(0x202A, 0x202F),  # bidirectional embeddings and overrides, which reorder the displayed text
    *range(0x2066, 0x206A),  # bidirectional isolates
    *range(0xD800, 0xE000),  # surrogates
]
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _UNSAFE_CODE_POINTS if chr(code) not in "\n\t"}


def escape_control_characters(text: str) -> str:
    """Replace each terminal control character in `text`, except newline and tab, with its escape sequence."""
    return text.replace("\r\n", "\n").translate(_ESCAPES)
