"""Recognize the rows of totals and subtotals that spreadsheets have among their data rows."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import isclose

from declaim.core.errors import DataError

_TOTALS_CAPTION = re.compile(
    r"((\S{1,30} )?(sub-?)?total(s|e|es|t)?( \S{1,30})?|sum|summe|gesamt|(gesamt|zwischen)(summe|ergebnis)|ergebnis"
    r"|somme|suma|soma|totaal|итого|всего|[合总總小][计計]|합계) ?:?",
    re.IGNORECASE,
)
_FORMATTED_NUMBER = re.compile(r"[$€£¥₹]? ?(-?)[$€£¥₹]?(\d[\d.,'\s]{0,40})[%$€£¥₹]?")
_DECIMAL_COMMA = re.compile(r",(\d{1,2}|\d{4,})\s*$")
_GROUP_SEPARATORS = re.compile(r"[,'\s]")
_ROUNDING_TOLERANCE = 1e-3  # an export rounds each cell to its displayed digits
_MIN_SUMMED_ROW_COUNT = 2


def omit_totals_rows(
    rows: Iterable[tuple[int, list[str]]], column_count: int, origin_prefix: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield the data rows. Raises `DataError` for a row that could be either data or a total.

    A row of totals starts with a caption such as "Total". Its other cells are numbers or empty, and one of the numbers
    is the sum of its column.

    Args:
        rows: The line number and the cells of each non-empty row below the header.
        column_count: The number of cells in each row.
        origin_prefix: The text before the line number in messages.
    """
    totals = _ColumnTotals(column_count)
    for line_number, cells in rows:
        first_cell = cells[0].strip()
        if not first_cell or _TOTALS_CAPTION.fullmatch(first_cell):
            texts = {index: cell.strip() for index, cell in enumerate(cells) if cell.strip()}
            caption = texts.pop(min(texts)) if _TOTALS_CAPTION.fullmatch(texts[min(texts)]) else ""
            numbers = _parse_numbers(texts)
            is_incomplete = totals.lacks_required_cell(cells)
            origin = f"{origin_prefix} {line_number}"
            if _is_unambiguous_caption(caption) and totals.has_matching_total(numbers, min_term_count=1):
                logging.getLogger("declaim").warning("%s: omitted a row of totals.", origin)
                totals.start_group()
                continue
            # A column with one nonzero value matches every repetition of that value.
            if (caption or is_incomplete) and totals.has_matching_total(numbers, min_term_count=2):
                raise DataError(
                    f"{origin}: this could be data or a row of totals, because one of its numbers is the sum of the "
                    "rows above. Start it with the cell 'Total', or move it to the top of the table if it is data."
                )
            if caption and is_incomplete and numbers:
                raise DataError(
                    f"{origin}: this looks like a row of totals, but none of its numbers is the "
                    "sum of the rows above. Delete the row, or fill in its empty cells if it is data."
                )
        totals.add_row(cells)
        yield line_number, cells


def _is_unambiguous_caption(caption: str) -> bool:
    """Return True for "Total" or "North Total", and False for likely data such as "Total Recall" or "sum"."""
    words = caption.rstrip(": ").split()
    return bool(words) and not caption.islower() and bool(_TOTALS_CAPTION.fullmatch(words[-1]))


def _parse_number(text: str) -> float | None:
    """Return the value of a number as spreadsheets display it, or None for other text."""
    try:
        return float(text)
    except ValueError:
        match = _FORMATTED_NUMBER.fullmatch(text.strip())
    if not match:
        return None
    sign, digits = match.groups()
    if _DECIMAL_COMMA.search(digits):
        digits = digits.replace(".", "").replace(",", ".")
    try:
        return float(sign + _GROUP_SEPARATORS.sub("", digits))
    except ValueError:
        return None


def _parse_numbers(texts: Mapping[int, str]) -> dict[int, float]:
    """Return the number in each of `texts`, by column index, or no numbers if one of `texts` is not a number."""
    numbers = {}
    for index, text in texts.items():
        number = _parse_number(text)
        if number is None:
            return {}
        numbers[index] = number
    return numbers


class _ColumnTotals:
    """The running sums of a table's numeric columns: of all data rows, and of those since the last subtotal."""

    def __init__(self, column_count: int) -> None:
        self._row_count = 0
        self._sums = dict.fromkeys(range(column_count), 0.0)  # a column is removed at its first non-numeric cell
        self._sums_before_group = dict(self._sums)
        self._term_counts = [0] * column_count  # the number of nonzero values in each sum
        self._required_indices = set(range(column_count))  # the columns that have had no empty cell

    def add_row(self, cells: Sequence[str]) -> None:
        self._row_count += 1
        if "" in cells:
            self._required_indices -= {index for index, cell in enumerate(cells) if not cell}
        for index in list(self._sums):
            number = _parse_number(cells[index] or "0")
            if number is None:
                del self._sums[index]
            elif number:
                self._sums[index] += number
                self._term_counts[index] += 1

    def start_group(self) -> None:
        self._sums_before_group = dict(self._sums)

    def lacks_required_cell(self, cells: Sequence[str]) -> bool:
        """Return whether `cells` is empty in a column that every earlier row fills."""
        if self._row_count < _MIN_SUMMED_ROW_COUNT:
            return False
        return any(not cells[index].strip() for index in self._required_indices)

    def has_matching_total(self, numbers: Mapping[int, float], *, min_term_count: int) -> bool:
        """Return whether one of `numbers` is the sum of its column, or the row count under a column of text."""
        if self._row_count < _MIN_SUMMED_ROW_COUNT:
            return False
        for index, number in numbers.items():
            if index in self._sums:
                totals = [self._sums[index], self._sums[index] - self._sums_before_group[index]]
                is_sum = any(isclose(number, total, rel_tol=_ROUNDING_TOLERANCE) for total in totals)
                if number and is_sum and self._term_counts[index] >= min_term_count:
                    return True
            elif number == self._row_count:
                return True
        return False
