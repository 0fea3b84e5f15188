"""Read CSV and TSV files, and detect their delimiter."""

import csv
import re
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from itertools import chain, islice
from typing import TextIO

from declaim.core.errors import DataError
from declaim.data.header_detection import (
    SAMPLE_ROW_COUNT,
    NumberedCells,
    count_expected_names,
    count_nonempty_cells,
    find_header_index,
    label_rows,
)

MAX_CELL_CHARS = 16 * 2**20
_SAMPLE_LINE_COUNT = 200
_NO_DELIMITER = "\x1f"
_OPTIONAL_QUOTING_DELIMITERS = ("\t", _NO_DELIMITER)  # such files are often written without quoting
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\n', re.IGNORECASE)
_SPACES_BEFORE_QUOTE = re.compile(r' +"')
_SPACED_QUOTED_CELL = re.compile(r' +"[^"]*"\s*')
_UNCLOSED_QUOTE_MESSAGE = (
    'a cell starts with a quote but does not end with one. Quote the whole cell, and write an inner quote as ""'
)


def read_delimited_rows(
    file: TextIO, file_name: str, expected_names: Set[str]
) -> tuple[str, Iterator[tuple[int, dict[str, str]]]]:
    """Return the file's delimiter, and an iterator of `(line number, cells by column)`.

    Args:
        file: The open file.
        file_name: Its path, for error messages and for its suffix.
        expected_names: Normalized names that the header is likely to contain.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))  # the csv module has only this global setting
    head = list(islice(file, _SAMPLE_LINE_COUNT))
    if head and (declaration := _EXCEL_DELIMITER_LINE.fullmatch(head[0])):
        head[0] = "\n"
        candidates = declaration[1]
    elif file_name.lower().endswith(".tsv"):
        candidates = "\t,;|"
    else:
        candidates = ",;\t|"
    scores = {candidate: _score_delimiter(head, candidate, expected_names) for candidate in candidates}
    delimiter = max(scores, key=lambda candidate: scores[candidate][0])
    header = scores[delimiter][1]
    if len(header) == 1:  # in a single-column file, commas are data
        delimiter = _NO_DELIMITER
    skip_initial_space = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    records = _parse_records(chain(head, file), delimiter, file_name, skip_initial_space=skip_initial_space)
    return delimiter, label_rows(records, f"{file_name}, line", expected_names, split_header=header)


def _score_delimiter(head: list[str], delimiter: str, expected_names: Set[str]) -> tuple[tuple[float, ...], list[str]]:
    """Return a score for parsing the first lines with `delimiter` (higher is better), and the resulting header."""
    sample: list[NumberedCells] = []
    with suppress(DataError):
        for line_number, cells in _parse_records(head, delimiter, "", strict=False):
            if count_nonempty_cells(cells) and len(sample) < SAMPLE_ROW_COUNT:
                sample.append((line_number, cells))
    if not sample:
        return (), []
    header_index = find_header_index(sample, expected_names)
    header = sample[header_index][1]
    same_width_count = sum(len(cells) == len(header) for _, cells in sample[header_index:])
    score = (count_expected_names(header, expected_names), len(header) > 1, same_width_count / len(sample), len(header))
    return score, header


def _restore_leading_spaces(cells: list[str], record_lines: list[str], delimiter: str) -> list[str]:
    """Return the record's cells with their leading spaces, unless spaces precede a quoted cell."""
    if not any(line.startswith(" ") or f"{delimiter} " in line for line in record_lines):
        return cells
    spaced_cells = next(csv.reader(record_lines, delimiter=delimiter))
    return cells if any(map(_SPACES_BEFORE_QUOTE.match, spaced_cells)) else spaced_cells


def _parse_literal_quotes(record_lines: list[str], delimiter: str) -> list[str] | None:
    """Parse a line in which text follows a closing quote, as in: "Hi," he wrote. Return None if it is malformed."""
    if len(record_lines) != 1:
        return None
    if delimiter in _OPTIONAL_QUOTING_DELIMITERS:
        return record_lines[0].removesuffix("\n").split(delimiter)
    try:
        cells = next(csv.reader(record_lines, delimiter=delimiter, strict=True))
    except csv.Error:
        return None
    # A cell that is quoted as a whole must not keep its quotes.
    return None if any(_SPACED_QUOTED_CELL.fullmatch(cell) for cell in cells) else cells


def _parse_records(
    lines: Iterable[str], delimiter: str, file_name: str, *, strict: bool = True, skip_initial_space: bool = False
) -> Iterator[NumberedCells]:
    record_lines: list[str] = []  # the lines of the current record

    def track_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    # A quote after a delimiter and spaces starts a quoted cell. The spaces of other cells are restored below.
    has_delimiter = delimiter != _NO_DELIMITER
    reader = csv.reader(track_lines(), delimiter=delimiter, strict=strict, skipinitialspace=has_delimiter)
    line_number = 1
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "limit" in str(error):
                cause = f"a cell is longer than {MAX_CELL_CHARS:,} characters, or its quote is never closed"
                raise DataError(f"{file_name}, line {line_number}: {cause}.") from None
            literal_cells = _parse_literal_quotes(record_lines, delimiter) if "expected after" in str(error) else None
            if literal_cells is None:
                raise DataError(f"{file_name}, line {line_number}: {_UNCLOSED_QUOTE_MESSAGE}.") from None
            cells = literal_cells
        else:
            if has_delimiter and not skip_initial_space:
                cells = _restore_leading_spaces(cells, record_lines, delimiter)
        # If each line of a multi-line record is a complete row, two unmatched quotes joined them.
        is_multiline_tsv = strict and delimiter == "\t" and len(record_lines) > 1
        if is_multiline_tsv and all(line.count("\t") == len(cells) - 1 for line in record_lines):
            raise DataError(f"{file_name}, line {line_number}: {_UNCLOSED_QUOTE_MESSAGE}.")
        yield line_number, cells
        line_number += len(record_lines)
        record_lines.clear()
