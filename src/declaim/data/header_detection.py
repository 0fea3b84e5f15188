"""Find the header row of a table, and validate the other rows against it."""

import logging
import re
from collections.abc import Iterator, Sequence, Set
from itertools import chain, islice

from declaim.core.errors import DataError
from declaim.data.columns import normalize_column_name
from declaim.data.totals_rows import omit_totals_rows

type NumberedCells = tuple[int, list[str]]  # a row's first line number, and its cells

SAMPLE_ROW_COUNT = 50
_SHORT_NAME = re.compile(r"[^\W\d][\w/()#%-]*( [\w/()#%-]+){0,2}")  # up to three words, without sentence punctuation
_TITLE_CELL = re.compile(r"\s*\d.*|.*:\s*")  # a number, a date, or a caption such as "Exported:"
_UNIT = re.compile(r"[(\[]?(in )?([$€£¥₹%]|USD|EUR|GBP|[kmc]?m|[km]?g|m?s|min|h|days|years|pcs|°[CF])[)\]]?")
_NO_UNIT_MARKS = frozenset({"", "-", "–", "#"})
_NUMBER = re.compile(r"[\s$€£¥₹(+−-]*\.?\d[\d.,'\s%$€£¥₹)]*")


def count_nonempty_cells(cells: Sequence[str]) -> int:
    """Return the number of cells that contain more than whitespace."""
    return sum(1 for cell in cells if cell.strip())


def count_expected_names(cells: Sequence[str], expected_names: Set[str]) -> int:
    """Return how many of the normalized `expected_names` occur in `cells`."""
    if not expected_names:
        return 0
    return len(expected_names & {normalize_column_name(cell) for cell in cells})


def find_header_index(sample: Sequence[NumberedCells], expected_names: Set[str]) -> int:
    """Return the index of the header in `sample`, which contains the first non-empty rows."""
    widths = [count_nonempty_cells(cells) for _, cells in sample]
    match_counts = [count_expected_names(cells, expected_names) for _, cells in sample]
    if any(match_counts):
        # A title may contain a column name, but has fewer cells. A data row may be wider, but comes later.
        candidates = [index for index, count in enumerate(match_counts) if count == max(match_counts)]
        return next((index for index in candidates if widths[index] > 1), candidates[0])
    first_wide_index = next((index for index, width in enumerate(widths) if width > 1), None)
    if first_wide_index is None:
        return 0
    later_rows = sample[first_wide_index:]
    if 2 * sum(len(cells) > 1 for _, cells in later_rows) <= len(later_rows):  # mostly a single column
        return 0
    # Rows with several cells are titles only if an empty line separates them from a wider table.
    for index in range(first_wide_index + 1, len(sample) - 1):
        if _follows_empty_line(sample, index):
            return index if widths[index] > max(widths[:index]) else first_wide_index
    return first_wide_index


def _follows_empty_line(sample: Sequence[NumberedCells], index: int) -> bool:
    previous_line, previous_cells = sample[index - 1]
    return sample[index][0] > previous_line + 1 + "".join(previous_cells).count("\n")


def _find_alternative_header(
    sample: Sequence[NumberedCells], header_index: int, expected_names: Set[str], *, split_header: Sequence[str]
) -> NumberedCells | None:
    """Return a row above `header_index` that could be the header, in which case the detected header is a data row."""
    header = sample[header_index][1]
    match_count = count_expected_names(header, expected_names)
    if header_index == 0 or match_count > 1:
        return None
    is_separated = _follows_empty_line(sample, header_index)
    if match_count == 0:
        # A one-column file whose cells contain the delimiter looks like a title above a table.
        previous_cells = sample[header_index - 1][1]
        if not split_header or is_separated or len(previous_cells) > 1:
            return None
        has_plain_names = all(_SHORT_NAME.fullmatch(cell) for cell in split_header if cell)
        return None if has_plain_names and " " in previous_cells[0].strip() else sample[0]
    # One expected name can be a value, such as the label "question".
    width = count_nonempty_cells(header)
    wide_rows = [row for row in sample[:header_index] if count_nonempty_cells(row[1]) >= width]
    if not wide_rows:
        return None
    if any(cells != header and count_expected_names(cells, expected_names) for _, cells in sample[header_index:]):
        return wide_rows[0]
    is_single_title = len(wide_rows) == 1 and (width == 1 or any(map(_TITLE_CELL.fullmatch, wide_rows[0][1])))
    return None if is_separated or is_single_title else wide_rows[0]


def label_rows(
    records: Iterator[NumberedCells], origin_prefix: str, expected_names: Set[str], *, split_header: Sequence[str] = ()
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield `(line number, cells by column)` for each data row below the header.

    Args:
        records: All rows of the table.
        origin_prefix: The text before the line number in error messages, such as "rows.csv, line".
        expected_names: Normalized names that the header is likely to contain.
        split_header: The header as split at a detected delimiter, with its spaces. Empty for a workbook.
    """
    rows = (record for record in records if "".join(record[1]).strip())
    sample = list(islice(rows, SAMPLE_ROW_COUNT))
    if not sample:
        return
    header_index = find_header_index(sample, expected_names)
    header_line, header = sample[header_index]
    alternative = _find_alternative_header(sample, header_index, expected_names, split_header=split_header)
    if alternative:
        raise DataError(
            f"{origin_prefix} {alternative[0]}: the header could be this row ({', '.join(alternative[1])[:200]}) or "
            f"row {header_line} ({', '.join(header)[:200]}). Delete any title above the header, and pass the names "
            "of its input columns as the inputs."
        )
    sample_body = sample[header_index + 1 :]
    if len(sample_body) > 1 and _is_units_row(sample_body[0][1], sample_body[1][1]):
        units_line, _ = sample_body.pop(0)
        logging.getLogger("declaim").warning("%s %d: omitted a row of units.", origin_prefix, units_line)
    columns = _parse_header(header, sample_body, f"{origin_prefix} {header_line}")
    names = list(columns.values())
    width = max(columns) + 1

    def select_named_cells() -> Iterator[NumberedCells]:
        for line_number, cells in chain(sample_body, rows):
            if len(names) > 1 and cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0]:
                continue  # a repeated header, from concatenated files
            if len(cells) != len(names) or width != len(names):
                if len(cells) < width or any(cell.strip() for index, cell in enumerate(cells) if index not in columns):
                    origin = f"{origin_prefix} {line_number}"
                    raise DataError(_describe_width_mismatch(origin, cells, header_line, names))
                cells = [cells[index] for index in columns]
            yield line_number, cells

    for line_number, cells in omit_totals_rows(select_named_cells(), len(names), origin_prefix):
        yield line_number, dict(zip(names, cells, strict=True))


def _is_units_row(cells: Sequence[str], next_cells: Sequence[str]) -> bool:
    """Return whether `cells` has only units, each above a number, and is empty above the other values."""
    if len(cells) != len(next_cells):
        return False
    pairs = [(cell.strip(), next_cell) for cell, next_cell in zip(cells, next_cells, strict=True) if next_cell or cell]
    unit_pairs = [(cell, next_cell) for cell, next_cell in pairs if cell not in _NO_UNIT_MARKS]
    if not unit_pairs or all(cell for cell, _ in pairs):
        return False
    return all(_UNIT.fullmatch(cell) and _NUMBER.fullmatch(next_cell) for cell, next_cell in unit_pairs)


def _parse_header(header: Sequence[str], sample_body: Sequence[NumberedCells], origin: str) -> dict[int, str]:
    """Return column names by index. An unnamed column is dropped if it is empty, and numbered otherwise."""
    if any("\0" in cell for cell in header):
        raise DataError(f"{origin}: the header contains NUL characters. If the file is UTF-16, specify that encoding.")
    last_index = max(index for index, cell in enumerate(header) if cell.strip())
    columns: dict[int, str] = {}
    seen_names = set()
    for index, cell in enumerate(header[: last_index + 1]):
        name = cell.lstrip("\ufeff").strip()
        if not name and not any(index < len(cells) and cells[index].strip() for _, cells in sample_body):
            continue
        if name and name in seen_names:
            raise DataError(f"{origin}: the header has two columns named {name!r}. Rename one.")
        seen_names.add(name)
        columns[index] = name or f"column_{index + 1}"
    return columns


def _describe_width_mismatch(origin: str, cells: Sequence[str], header_line: int, names: Sequence[str]) -> str:
    summary = f"{origin} does not match the {len(names)} columns named at {header_line} ({', '.join(names)[:200]})"
    if len(cells) < len(names):
        return f"{summary}: it has only {len(cells)}. Add the missing cells, or remove the row if it is a note."
    return (
        f"{summary}: it has a value in an unnamed column. "
        "Name that column, or put quotes around each cell that contains the delimiter."
    )
