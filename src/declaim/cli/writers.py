"""Streaming writers for result rows: the input columns, then the outputs, then the error."""

import csv
import pickle
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from tempfile import TemporaryFile
from typing import NamedTuple, TextIO

from declaim.core.serialization import format_cell, to_json_value
from declaim.data.columns import normalize_column_name
from declaim.data.json_numbers import JsonFloat, encode_exact_json
from declaim.reporting.csv_escape import format_csv_cell

OUTPUT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xlsx")

type RowWriter = JsonRowWriter | TableRowWriter


class ResultRow(NamedTuple):
    """An input row with the program's outputs, or with an error message."""

    cells: Mapping[str, object]
    outputs: Mapping[str, object]
    error: str | None


class OutputColumns:
    """Column names for the outputs and the error that collide with no input column, in any spelling.

    Args:
        input_columns: The columns of the input file.
        declared_outputs: The names of the program's declared output fields.
    """

    def __init__(self, input_columns: Collection[str], declared_outputs: Collection[str]) -> None:
        self.inputs = list(input_columns)
        self.outputs: dict[str, str] = {}  # column name by output name
        self._normalized_inputs = set(map(normalize_column_name, input_columns))
        self._used_names = {name.casefold() for name in input_columns}
        has_error_column = "error" in self._normalized_inputs or "error" in declared_outputs
        self.error = self._reserve_name("run_error" if has_error_column else "error")

    def assign_column(self, output_name: str) -> str:
        """Return the column of `output_name`, which is added on first use."""
        if output_name not in self.outputs:
            column = (
                f"pred_{output_name}" if normalize_column_name(output_name) in self._normalized_inputs else output_name
            )
            self.outputs[output_name] = self._reserve_name(column)
        return self.outputs[output_name]

    def _reserve_name(self, name: str) -> str:
        while name.casefold() in self._used_names:
            name += "_"
        self._used_names.add(name.casefold())
        return name


class JsonRowWriter:
    """Writes JSON Lines, or one JSON array if `as_array` is set."""

    def __init__(self, file: TextIO, columns: OutputColumns, *, as_array: bool = False) -> None:
        self._file = file
        self._columns = columns
        self._as_array = as_array
        self._array_separator = "[\n"

    def write_row(self, row: ResultRow) -> None:
        outputs = {self._columns.assign_column(name): to_json_value(value) for name, value in row.outputs.items()}
        line = encode_exact_json({**row.cells, **outputs, self._columns.error: row.error})
        if self._as_array:
            self._file.write(self._array_separator + line)
            self._array_separator = ",\n"
        else:
            self._file.write(line + "\n")

    def finish_output(self) -> None:
        if self._as_array:
            self._file.write("\n]\n")


class TableRowWriter(ABC):
    """Writes a header, and then rows of the same width.

    Args:
        columns: The column names.
        output_names: Every output that a row can have. If None, rows are buffered in a temporary file until
            `finish_output`, because the header must list all outputs.
    """

    def __init__(self, columns: OutputColumns, output_names: Iterable[str] | None) -> None:
        self._columns = columns
        self._buffer = TemporaryFile() if output_names is None else None  # noqa: SIM115
        for name in output_names or ():
            columns.assign_column(name)
        self._buffered_row_count = 0
        self._has_header = False

    @abstractmethod
    def convert_value(self, value: object) -> object:
        """Convert an input cell or an output to the scalar that `write_record` receives."""

    @abstractmethod
    def write_record(self, values: Sequence[object]) -> None:
        """Write the header or one row."""

    def write_row(self, row: ResultRow) -> None:
        if self._buffer:
            for name in row.outputs:
                self._columns.assign_column(name)
        cells = [self.convert_value(_encode_nested_cell(row.cells.get(name))) for name in self._columns.inputs]
        cells += [self.convert_value(row.outputs.get(name)) for name in self._columns.outputs]
        if self._buffer:
            pickle.dump((cells, row.error), self._buffer)
            self._buffered_row_count += 1
        else:
            self._write_cells(cells, row.error)

    def finish_output(self) -> None:
        if self._buffer:
            with self._buffer as buffer:
                buffer.seek(0)
                for _ in range(self._buffered_row_count):
                    self._write_cells(*pickle.load(buffer))

    def _write_cells(self, cells: list[object], error: str | None) -> None:
        columns = self._columns
        if not self._has_header:
            self._has_header = True
            self.write_record([*columns.inputs, *columns.outputs.values(), columns.error])
        padding = [None] * (len(columns.inputs) + len(columns.outputs) - len(cells))
        self.write_record([*cells, *padding, error])


def _encode_nested_cell(value: object) -> object:
    return encode_exact_json(value) if isinstance(value, list | dict) else value


class CsvRowWriter(TableRowWriter):
    """Writes CSV or TSV.

    Args:
        file: The destination.
        columns: The column names.
        output_names: As for `TableRowWriter`.
        delimiter: The field separator.
    """

    def __init__(
        self, file: TextIO, columns: OutputColumns, output_names: Iterable[str] | None, *, delimiter: str = ","
    ) -> None:
        super().__init__(columns, output_names)
        self._writer = csv.writer(file, delimiter=delimiter)
        self.escaped_cell_count = 0

    def convert_value(self, value: object) -> str:
        text = value.text if isinstance(value, JsonFloat) else format_cell(value)
        if format_csv_cell(text) != text:
            self.escaped_cell_count += 1
        return text

    def write_record(self, values: Sequence[object]) -> None:
        self._writer.writerow(map(format_csv_cell, values))
