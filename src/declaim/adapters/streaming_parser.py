"""Incremental extraction of field text from a streamed reply. Only the complete reply is validated.

Each decision is deferred until enough input is buffered, so the output does not depend on chunk boundaries. Buffered
text is either bounded or never rescanned, so the cost is linear in the length of the reply.
"""

import re
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from declaim.adapters.markers import (
    COMPLETED_MARKER,
    JSON_TAG,
    MARKER_PATTERN,
    MARKER_PREFIX_CHARACTERS,
    MARKER_SUFFIX,
    count_fences,
    get_marker_key,
)
from declaim.adapters.thinking import THINKING_TAGS
from declaim.signatures.coercion.containers import normalize_key
from declaim.signatures.coercion.text_parsers import strip_code_fence
from declaim.signatures.validator import FieldSetValidator

_MAX_MARKER_LENGTH = 240  # including the marker's suffix
_THINKING_TAG = re.compile(rf"<({'|'.join(THINKING_TAGS)})>", re.I)
_OBJECT_START = re.compile(r"""\{\s{0,100}+(?=["'])""")
_MARKER_START = re.compile(r"\[(?: ?\[)?[^\S\n]{0,3}+(?:#|\Z)")
_MARKER_SUFFIX_PATTERN = re.compile(MARKER_SUFFIX)
_DEFERRED_CHARACTERS = f"\r\n{MARKER_PREFIX_CHARACTERS}"  # may be the prefix of a marker that has not arrived yet
_ESCAPE = re.compile(r"\\(?:u[dD][89abAB]\w\w\\u\w{4}|u(?![dD][89abAB])\w{4}|[^u])")
_STRING_DELIMITERS = {'"': re.compile(r'["\\]'), "'": re.compile(r"['\\]")}
_STATE_DELIMITERS = {
    "preamble": re.compile(r"[<\[{]"),
    "key": re.compile(r"""["'}]"""),
    "value": re.compile(r"[^\s:]"),
    "structure": re.compile(r"""["'\[\]{},]"""),
}


class StreamingFieldParser:
    """Splits a JSON or marker reply into per-field chunks. Strings are decoded, and other values are left raw.

    This is a state machine. Each `_scan_*` method is a state, and returns False if it needs more input.
    """

    def __init__(self, record: FieldSetValidator) -> None:
        self._record = record
        self._state = self._scan_preamble
        self._buffer = ""
        self._position = 0
        self._closed = False
        self._chunks: list[tuple[str, list[str]]] = []
        self._field_texts: dict[str, list[str]] = {}
        self._string_fields: set[str] = set()  # the fields whose text is the value itself
        self._current_field: str | None = None
        self._pending: list[str] = []  # JSON: the current key. Markers: text that may precede the next marker.
        self._closing_delimiter = ""  # of the open reasoning block or string
        self._state_after_string = self._scan_key
        self._depth = 0
        self._is_json = False
        self._in_fence = False
        self._is_fenced_reply = False

    def feed(self, text: str) -> list[tuple[str, str]]:
        """Consume `text`, and return the (field name, text) chunks that are now unambiguous."""
        self._buffer = self._buffer[self._position :] + text
        self._position = 0
        while self._position < len(self._buffer) and self._state():
            pass
        if self._closed:
            if self._is_fenced_reply:
                self._pending = ["".join(self._pending).rstrip().removesuffix("```")]
            self._end_section()
        chunks = self._chunks
        self._chunks = []
        return [(name, "".join(parts)) for name, parts in chunks]

    def close(self) -> list[tuple[str, str]]:
        """Mark the end of the reply, and return the remaining buffered chunks."""
        self._closed = True
        return self.feed("")

    def get_partial_values(self) -> dict[str, Any]:
        """Return the fields so far as JSON data. A number or an unquoted label is included once it is complete."""
        values: dict[str, Any] = {}
        for name, parts in self._field_texts.items():
            text = "".join(parts)
            if name in self._string_fields:
                values[name] = text
                continue
            container = re.match(r"(?:```\w*\s*)?(?=[\[{])", text)
            if container:
                source = text[container.end() :].rstrip("`")
                with suppress(ValueError):
                    values[name] = from_json(source, allow_inf_nan=False, allow_partial="trailing-strings")
            elif text and self._is_value_available(name):
                try:
                    values[name] = from_json(strip_code_fence(text), allow_inf_nan=False)
                except ValueError:
                    values[name] = text
        return {name: value for name, value in values.items() if value != "" or name != self._current_field}

    def _is_value_available(self, name: str) -> bool:
        return name != self._current_field or self._record.coercer.members[name].coercer.accepts_any_string

    def _emit_text(self, text: str) -> None:
        name = self._current_field
        if text and name:
            self._field_texts[name].append(text)
            if not self._chunks or self._chunks[-1][0] != name:
                self._chunks.append((name, []))
            self._chunks[-1][1].append(text)

    def _begin_field(self, key: str, *, is_string: bool) -> None:
        member = self._record.coercer.find_member(key)
        self._current_field = member.key if member and member.key not in self._field_texts else None
        if self._current_field:
            self._field_texts[self._current_field] = []
            if is_string:
                self._string_fields.add(self._current_field)

    def _advance_to(self, pattern: re.Pattern[str]) -> tuple[str, str]:
        """Advance to the next match of `pattern`. Return the skipped text, and the matched character or ""."""
        start = self._position
        match = pattern.search(self._buffer, start)
        if match is None:
            self._position = len(self._buffer)
            return self._buffer[start:], ""
        self._position = match.start()
        return self._buffer[start : self._position], match[0]

    def _needs_more_input(self, count: int) -> bool:
        return not self._closed and len(self._buffer) - self._position < count

    def _scan_preamble(self) -> bool:
        skipped, delimiter = self._advance_to(_STATE_DELIMITERS["preamble"])
        self._pending = [("".join(self._pending) + skipped)[-40:]]
        if delimiter == "[":
            return self._scan_bracket()
        if delimiter == "{":
            if opening := _OBJECT_START.match(self._buffer, self._position):
                self._state = self._scan_key
                self._position = opening.end()
                self._pending = []
                return True
            if self._needs_more_input(102) and not self._buffer[self._position + 1 :].strip():
                return False
        elif delimiter == "<":
            tag = _THINKING_TAG.match(self._buffer, self._position)
            if tag and not self._record.coercer.find_member(tag[1]):
                self._state = self._scan_thinking
                self._closing_delimiter = f"</{tag[1]}>"
            elif self._needs_more_input(20):
                return False
        self._position += len(delimiter)
        return True

    def _scan_thinking(self) -> bool:
        end = self._buffer.find(self._closing_delimiter, self._position)
        if end < 0:
            self._position = max(self._position, len(self._buffer) - len(self._closing_delimiter))
            return False
        self._state = self._scan_preamble
        self._position = end + len(self._closing_delimiter)
        self._pending = []
        return True

    def _scan_section(self) -> bool:
        end = self._buffer.find("[", self._position)
        start = self._position
        self._position = len(self._buffer) if end < 0 else end
        self._buffer_section_text(self._buffer[start : self._position])
        return end >= 0 and self._scan_bracket()

    def _buffer_section_text(self, text: str) -> None:
        confirmed = "" if self._is_json else text.rstrip(_DEFERRED_CHARACTERS)
        if confirmed:
            self._flush_section_text("".join(self._pending) + confirmed)
            self._pending = []
        self._pending.append(text[len(confirmed) :])

    def _flush_section_text(self, text: str) -> None:
        self._in_fence ^= count_fences(text) % 2 == 1
        if self._current_field:
            self._emit_text(text if self._field_texts[self._current_field] else text.lstrip())

    def _scan_bracket(self) -> bool:
        """Determine whether the bracket at the current position starts a marker."""
        line, newline, _ = self._buffer[self._position : self._position + _MAX_MARKER_LENGTH].partition("\n")
        is_incomplete = not newline and self._needs_more_input(_MAX_MARKER_LENGTH)
        if is_incomplete and _MARKER_START.match(line):
            return False
        marker = MARKER_PATTERN.match(line + newline) if _MARKER_START.match(line) else None
        if marker and self._open_section(marker[0], line[marker.end() :]):
            return True
        if self._state == self._scan_section:
            self._buffer_section_text("[")
        self._position += 1
        return True

    def _open_section(self, marker: str, rest: str) -> bool:
        pending = "".join(self._pending)
        key = get_marker_key(marker)
        before, newline, _ = pending.rpartition("\n")
        in_preamble = self._state != self._scan_section
        member = self._record.coercer.find_member(key)
        is_known = member or normalize_key(key) == "completed"
        tracks_fences = not (in_preamble or self._is_fenced_reply or self._is_json)
        toggles_fence = tracks_fences and count_fences(pending) % 2 == 1
        in_fence = tracks_fences and self._in_fence != toggles_fence
        starts_line = newline or (in_preamble and not pending.strip(_DEFERRED_CHARACTERS))
        is_inline_marker = is_known and pending[-1:] != "`"
        if (in_fence and marker != COMPLETED_MARKER) or not (starts_line or is_inline_marker):
            self._pending = [pending]
            return False
        self._is_fenced_reply |= in_preamble and "```" in pending
        if in_preamble:
            self._pending = []
        else:
            self._pending = [before if newline else pending]
        self._end_section()
        suffix = _MARKER_SUFFIX_PATTERN.match(rest)
        self._is_json = rest.startswith(JSON_TAG)
        self._position += len(marker)
        if self._is_json:
            self._position += len(JSON_TAG)
        elif suffix:
            self._position += suffix.end()
        self._begin_field(key, is_string=bool(member and member.coercer.is_raw_text))
        self._state = self._scan_section
        self._in_fence = False
        return True

    def _end_section(self) -> None:
        pending = "".join(self._pending) if self._state == self._scan_section else ""
        if self._is_json and self._current_field:
            with suppress(ValueError):
                value = from_json(pending)
                if isinstance(value, str):
                    self._string_fields.add(self._current_field)
                    self._emit_text(value)
                    pending = ""
        self._flush_section_text(pending.rstrip())
        self._current_field = None
        self._pending = []

    def _scan_key(self) -> bool:
        self._current_field = None
        _, delimiter = self._advance_to(_STATE_DELIMITERS["key"])
        self._position += len(delimiter)
        self._pending = []
        if delimiter == "}":
            self._state = self._scan_preamble
        elif delimiter:
            self._state = self._scan_string
            self._closing_delimiter = delimiter
            self._state_after_string = self._scan_value
        return True

    def _scan_value(self) -> bool:
        _, delimiter = self._advance_to(_STATE_DELIMITERS["value"])
        if delimiter:
            self._begin_field("".join(self._pending), is_string=delimiter in "\"'")
            self._pending = []
            if delimiter in "\"'":
                self._state = self._scan_string
                self._closing_delimiter = delimiter
                self._state_after_string = self._scan_key
                self._position += 1
            else:
                self._state = self._scan_structure
                self._depth = 0
        return True

    def _scan_string(self) -> bool:
        """Scan a key, a field's string value, or a string nested in a structure, which is emitted undecoded."""
        append_text = self._pending.append if self._state_after_string == self._scan_value else self._emit_text
        is_raw = self._state_after_string == self._scan_structure
        skipped, delimiter = self._advance_to(_STRING_DELIMITERS[self._closing_delimiter])
        append_text(skipped)
        if delimiter == "\\":
            escape = _ESCAPE.match(self._buffer, self._position)
            if not escape and self._needs_more_input(12):
                return False
            delimiter = escape[0] if escape else delimiter
            append_text(delimiter if is_raw else _decode_escape(delimiter))
        elif delimiter:
            append_text(delimiter if is_raw else "")
            self._state = self._state_after_string
            if self._state == self._scan_key:
                self._current_field = None
        self._position += len(delimiter)
        return True

    def _scan_structure(self) -> bool:
        skipped, delimiter = self._advance_to(_STATE_DELIMITERS["structure"])
        self._emit_text(skipped if self._depth else "".join(skipped.split()))
        if delimiter and not self._depth and delimiter in ",]}":
            self._state = self._scan_key
            self._current_field = None
            return True
        self._emit_text(delimiter)
        self._position += len(delimiter)
        if delimiter in ("'", '"'):
            self._state = self._scan_string
            self._closing_delimiter = delimiter
            self._state_after_string = self._scan_structure
        elif delimiter and delimiter != ",":
            self._depth += 1 if delimiter in "[{" else -1
        return True


def _decode_escape(escape: str) -> str:
    try:
        return str(from_json(f'"{escape}"'))
    except ValueError, TypeError:
        return "'" if escape == "\\'" else escape
