"""Read rows from JSON: an array of objects, a sequence of objects, or an object that wraps the array."""

import json
import re
from collections.abc import Iterator, Set
from typing import Any, TextIO

from declaim.core.errors import DataError
from declaim.core.serialization import reject_duplicate_keys
from declaim.data.columns import normalize_column_name
from declaim.data.json_numbers import parse_json_float

MAX_VALUE_CHARS = 256 * 2**20
_INITIAL_CHUNK_SIZE = 2**16
_NON_WHITESPACE = re.compile(r"\S")

type _JsonObject = dict[str, Any]


_DECODER = json.JSONDecoder(object_pairs_hook=reject_duplicate_keys, parse_float=parse_json_float, strict=False)


class _JsonCursor:
    """A position in a stream of JSON text. The buffer contains little more than the current value."""

    def __init__(self, file: TextIO, file_name: str) -> None:
        self._file = file
        self._file_name = file_name
        self._buffer = ""
        self._position = 0
        self._chunk_size = _INITIAL_CHUNK_SIZE
        self._line = 1

    def peek_character(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the file."""
        while not (match := _NON_WHITESPACE.search(self._buffer, self._position)):
            self._advance_to(len(self._buffer))
            if not self._read_chunk():
                return ""
        self._advance_to(match.start())
        return match[0]

    def consume_character(self, character: str) -> bool:
        """Consume `character` if it is next, and return whether it was."""
        if self.peek_character() != character:
            return False
        self._position += 1
        return True

    def read_row(self) -> tuple[int, _JsonObject]:
        """Decode the next object, and return it with its first line number."""
        first_character = self.peek_character()
        if first_character != "{":
            excerpt = self._buffer[self._position : self._position + 40].partition("\n")[0]
            actual = repr(excerpt) if first_character else "the end of the file"
            raise self.make_error(f'expected a row such as {{"name": "value"}}, and found {actual}')
        start_line = self._line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # More input can fix only an error at the end of the buffer.
                is_truncated = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated string")
                if not (is_truncated and self._read_chunk()):
                    self._advance_to(error.pos)
                    location = "" if start_line == self._line else f" in the row that starts at line {start_line}"
                    raise self.make_error(f"not valid JSON{location} ({error.msg.removesuffix(' at')})") from None
            except RecursionError:
                raise self.make_error("values are nested too deeply") from None
            except ValueError as error:
                raise self.make_error(str(error)) from None
            else:
                self._advance_to(end)
                return start_line, value

    def make_error(self, cause: str) -> DataError:
        """Create an error that names the current line."""
        return DataError(f"{self._file_name}, line {self._line}: {cause}.")

    def _advance_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_chunk(self) -> bool:
        buffered_count = len(self._buffer) - self._position
        if buffered_count >= MAX_VALUE_CHARS:
            raise self.make_error(f"one value is longer than {MAX_VALUE_CHARS:,} characters. Write one row per line")
        # A truncated row is decoded again, so geometric growth keeps the total time linear.
        self._chunk_size = max(self._chunk_size, 4 * buffered_count)
        chunk = self._file.read(min(self._chunk_size, MAX_VALUE_CHARS - buffered_count))
        if chunk:
            self._buffer = self._buffer[self._position :] + chunk
            self._position = 0
        return bool(chunk)


def read_json_rows(file: TextIO, file_name: str, expected_names: Set[str]) -> Iterator[tuple[int, _JsonObject]]:
    """Yield `(line number, row)` for each row.

    Args:
        file: The open file.
        file_name: Its path, for error messages and for its suffix.
        expected_names: Normalized names that a row is likely to contain.
    """
    cursor = _JsonCursor(file, file_name)
    if cursor.consume_character("["):
        yield from _read_array(cursor)
    elif cursor.peek_character():
        line, first_object = cursor.read_row()
        if file_name.lower().endswith(".json") and not cursor.peek_character():
            yield from ((line, row) for row in _unwrap_rows(first_object, file_name, expected_names))
            return
        yield line, first_object
        while cursor.peek_character():
            yield cursor.read_row()


def _read_array(cursor: _JsonCursor) -> Iterator[tuple[int, _JsonObject]]:
    while not cursor.consume_character("]"):
        yield cursor.read_row()
        if cursor.consume_character(","):
            continue
        next_character = cursor.peek_character()
        if not next_character:
            raise cursor.make_error("the array is never closed")
        if next_character != "]":
            raise cursor.make_error("expected ',' or ']' after a row")
    if cursor.peek_character():
        raise cursor.make_error("there is more text after the array of rows")


def _is_row_array(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _unwrap_rows(document: _JsonObject, file_name: str, expected_names: Set[str]) -> list[_JsonObject]:
    """Return the rows of a file that is one object: either `{"data": [...]}` or a single row."""
    has_only_containers = all(isinstance(value, list | dict) for value in document.values())
    if not has_only_containers and expected_names & set(map(normalize_column_name, document)):
        return [document]
    arrays = [value for value in document.values() if _is_row_array(value)]
    if len(arrays) == 1:
        return list(arrays[0])
    if arrays or has_only_containers:
        keys = ", ".join(document)[:200]
        raise DataError(
            f"{file_name}, line 1: expected one array of rows, and found an object with the keys: {keys}. "
            "From pandas, write it with orient='records'."
        )
    return [document]
