"""Write result rows as an xlsx workbook, in constant memory."""

import re
from collections.abc import Iterable, Sequence
from math import isfinite
from pathlib import Path

from declaim.cli.writers import OutputColumns, TableRowWriter
from declaim.core.errors import DataError
from declaim.core.optional_dependencies import require_extra
from declaim.core.serialization import format_cell
from declaim.data.columns import WorkbookCell
from declaim.data.json_numbers import JsonFloat
from declaim.data.loading import FileRow

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
MAX_CELL_LENGTH = 32_767
SIGNIFICANT_DIGITS = 15
TEXT_FORMAT = "@"
# Characters that XML cannot hold, and an underscore that a spreadsheet would read as the start of an escape.
_ESCAPED_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def validate_xlsx_limits(rows: Iterable[FileRow]) -> None:
    """Raise `DataError` if the input rows do not fit in a sheet. Call this before sending any request."""
    for row_number, row in enumerate(rows, 2):
        if row_number > MAX_ROWS or len(row.cells) >= MAX_COLUMNS:
            raise DataError(f"A sheet holds {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns. Use a .csv or .jsonl --out.")
        for column, value in row.cells.items():
            if len(_escape_text(format_cell(value))) > MAX_CELL_LENGTH:
                raise DataError(
                    f"{row.origin}, column {column!r}: an xlsx cell holds at most {MAX_CELL_LENGTH:,} characters. "
                    "Use a .csv or .jsonl --out."
                )


def _escape_text(text: str) -> str:
    return _ESCAPED_CHARACTER.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


class XlsxRowWriter(TableRowWriter):
    """Writes one sheet. A str is a text cell, so it is never read as a formula, a number or a date.

    A cell that is copied from a workbook keeps its type and its number format.

    Args:
        path: The destination.
        columns: The column names.
        output_names: As for `TableRowWriter`.
    """

    def __init__(self, path: Path, columns: OutputColumns, output_names: Iterable[str] | None) -> None:
        with require_extra("xlsx", "Writing a workbook"):
            from openpyxl import Workbook
            from openpyxl.cell import WriteOnlyCell
        super().__init__(columns, output_names)
        self._path = path
        self._workbook = Workbook(write_only=True)
        self._sheet = self._workbook.create_sheet("Results")
        self._sheet.freeze_panes = "A2"
        self._cell_type = WriteOnlyCell
        self._row_number = 0
        self._oversized_cell: str | None = None

    def convert_value(self, value: object) -> object:
        if value is None or isinstance(value, bool | WorkbookCell):
            return value
        if isinstance(value, JsonFloat) and len(value.text) > SIGNIFICANT_DIGITS:
            return value.text
        if isinstance(value, float) and isfinite(value):
            return float(value)
        if type(value) is int and abs(value) < 10**SIGNIFICANT_DIGITS:
            return value
        return format_cell(value)

    def write_record(self, values: Sequence[object]) -> None:
        self._row_number += 1
        self._sheet.append([self._create_cell(value) for value in values])

    def _create_cell(self, value: object) -> object:
        if isinstance(value, WorkbookCell):
            cell = self._cell_type(self._sheet, value.value)
            cell.number_format = value.number_format
            return cell
        return self._create_text_cell(value) if isinstance(value, str) else value

    def _create_text_cell(self, text: str) -> object:
        escaped_text = _escape_text(text)
        if len(escaped_text) > MAX_CELL_LENGTH and not self._oversized_cell:  # openpyxl would truncate it
            self._oversized_cell = f"Row {self._row_number} has an output of {len(escaped_text):,} characters"
        cell = self._cell_type(self._sheet, escaped_text)
        cell.data_type = "s"
        cell.number_format = TEXT_FORMAT
        return cell

    def finish_output(self) -> None:
        super().finish_output()
        self._workbook.save(self._path)
        if self._oversized_cell:
            raise DataError(
                f"{self._oversized_cell}, and an xlsx cell holds at most {MAX_CELL_LENGTH:,}. Use --out NAME.csv, and "
                "rename the .resume directory to NAME.csv.resume to reuse the replies."
            )

    def close(self) -> None:
        """Close the sheet's stream, which is still open if the run was interrupted."""
        if not self._sheet.closed:
            self._sheet.close()
