"""Read one sheet of an xlsx workbook, as the strings that a CSV export would contain."""

import re
import warnings
from collections.abc import Iterator, Set
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

from declaim.core.errors import DataError
from declaim.core.optional_dependencies import require_extra
from declaim.data.columns import WorkbookCell
from declaim.data.header_detection import (
    SAMPLE_ROW_COUNT,
    NumberedCells,
    count_expected_names,
    count_nonempty_cells,
    label_rows,
)

MAX_UNCOMPRESSED_BYTES = 2**31
_ESCAPED_CHARACTER = re.compile(r"_x(00[01][0-9A-F]|005F)_")  # a control character or an underscore
_MERGED_RANGE = re.compile(rb'mergeCell ref="([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})"')
_PERCENT_FORMAT = re.compile(r'(?:[^%"\\]|"[^"]*"|\\.)*%')  # a quoted or escaped % does not scale the number


def read_sheet_rows(
    path: Path, input_names: Set[str], expected_names: Set[str], sheet_name: str | None
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield `(row number, cells by column)` for each row below the header.

    Args:
        path: The workbook.
        input_names: The normalized names of the input columns, which identify the sheet.
        expected_names: Normalized names that the header is likely to contain.
        sheet_name: The sheet to read, or None to detect it.
    """
    from xml.etree.ElementTree import ParseError
    from zipfile import BadZipFile, ZipFile
    from zlib import error as zlib_error

    try:
        with ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
                raise DataError(f"{path} decompresses to more than 2 GB. Save the sheet as CSV.")
        with closing(_open_workbook(path, data_only=True)) as workbook:
            sheet = _select_sheet(workbook, path, input_names, sheet_name)
            yield from label_rows(_read_cells(sheet, path), f"{path}, row", expected_names)
    except (BadZipFile, KeyError, ParseError, zlib_error) as error:
        raise DataError(f"{path} is not an xlsx workbook, or is corrupt or password-protected ({error}).") from None


def _open_workbook(path: Path, *, data_only: bool) -> Any:
    with require_extra("xlsx", "Reading a workbook"):
        import openpyxl
    with warnings.catch_warnings(action="ignore"):  # they concern styles and extensions, which are not read
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=data_only)
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some writers declare incorrect dimensions, which would drop rows
    return workbook


def _select_sheet(workbook: Any, path: Path, input_names: Set[str], sheet_name: str | None) -> object:
    if sheet_name is not None:
        if sheet_name not in workbook.sheetnames:
            raise DataError(f"{path} has no sheet {sheet_name!r}. It has: {', '.join(workbook.sheetnames)}.")
        return workbook[sheet_name]
    scores = {}
    for sheet in workbook.worksheets:
        sample = [[_format_cell(cell) for cell in row] for row in islice(sheet.iter_rows(), SAMPLE_ROW_COUNT)]
        if sheet.sheet_state == "visible" and any(map(count_nonempty_cells, sample)):
            match_count = max(count_expected_names(row, input_names) for row in sample)
            has_data_rows = sum(count_nonempty_cells(row) > 0 for row in sample) > 1
            scores[sheet.title] = (match_count, has_data_rows)
    titles = [title for title, score in scores.items() if score == max(scores.values())]
    if len(titles) > 1:
        raise DataError(
            f"{path} has several sheets with data: {', '.join(titles)}. Select one with sheet={titles[0]!r}."
        )
    return workbook[titles[0]] if titles else workbook.worksheets[0]


def _read_cells(sheet: Any, path: Path) -> Iterator[NumberedCells]:
    formula_positions: set[tuple[int, int]] | None = None
    width = 0
    vertical_merges = _find_vertical_merges(sheet)
    active_merges: dict[int, tuple[int, str]] = {}  # column index -> (last row number, text)
    for row_number, row in enumerate(sheet.iter_rows(), 1):
        for cell in row:
            if cell.value is None and hasattr(cell, "row") and cell.data_type == "n":
                if formula_positions is None:
                    formula_positions = _find_formula_positions(path, sheet.title)
                if (cell.row, cell.column) in formula_positions:
                    raise DataError(
                        f"{path}, row {row_number}: the formula in {cell.coordinate} has no stored result. "
                        "Open the workbook in a spreadsheet program and save it."
                    )
        cells = [_read_cell(cell) for cell in row]
        if any(cells):
            for column, last_row in vertical_merges.get(row_number, ()):
                text = cells[column] if column < len(cells) else ""
                active_merges[column] = (last_row, text)
            for column, (last_row, text) in active_merges.items():
                if row_number <= last_row:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
        while cells and not cells[-1]:
            cells.pop()
        width = max(width, len(cells))
        yield row_number, cells + [""] * (width - len(cells))


def _find_vertical_merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return `(column index, last row number)` for each vertically merged range, keyed by its first row number.

    The XML lists the ranges after the rows, and openpyxl parses them only if it loads the whole sheet into memory.
    """
    from openpyxl.utils import range_boundaries

    merges: dict[int, list[tuple[int, int]]] = {}
    overlap = b""
    with sheet._get_source() as xml:
        while chunk := xml.read(2**20):
            for cell_range in _MERGED_RANGE.findall(overlap + chunk):
                column, first_row, _, last_row = range_boundaries(cell_range.decode())
                if column and first_row and last_row and last_row > first_row:
                    merges.setdefault(first_row, []).append((column - 1, last_row))
            overlap = chunk[-64:]
    return merges


def _find_formula_positions(path: Path, sheet_name: str) -> set[tuple[int, int]]:
    """Return `(row, column)` for each formula. With `data_only`, an uncalculated formula reads as an empty cell."""
    with closing(_open_workbook(path, data_only=False)) as workbook:
        rows = workbook[sheet_name].iter_rows()
        return {(cell.row, cell.column) for row in rows for cell in row if cell.data_type == "f"}


def _read_cell(cell: Any) -> str:
    text = _format_cell(cell)
    is_error = cell.data_type == "e"
    if cell.value is None or (isinstance(cell.value, str) and not is_error):
        return text
    typed_cell = WorkbookCell(text)
    typed_cell.value = cell.value
    typed_cell.number_format = cell.number_format
    typed_cell.is_error = is_error
    return typed_cell


def _format_cell(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        text = value.replace("_x000D_", "").replace("\r\n", "\n")
        return _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), text)
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and _PERCENT_FORMAT.match(cell.number_format or ""):
        return f"{100 * value:.15g}%"
    if isinstance(value, float):
        is_exact_integer = value.is_integer() and abs(value) < 1e15
        value = int(value) if is_exact_integer else float(f"{value:.15g}")  # Excel displays 15 significant digits
    if isinstance(value, int) and re.fullmatch("00+", cell.number_format or ""):
        return str(value).zfill(len(cell.number_format))  # 7 displayed as 007
    return str(value)
