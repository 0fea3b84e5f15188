"""The --data file of `run` and `prompt`, validated in full before the first model call."""

import heapq
import os
import pickle
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from random import Random
from tempfile import TemporaryFile

from declaim.cli.arguments import UsageError
from declaim.core.errors import DataError
from declaim.data.columns import ColumnMapper
from declaim.data.loading import FileRow, read_rows
from declaim.modules.introspection import get_module_interface
from declaim.modules.module import Module

SAMPLE_SEED = 0  # A repeated command must select the same rows, so that it reuses their replies.


class InputFile:
    """A data file whose columns match a program's inputs.

    The file is read once, into a temporary file, so a later save cannot affect the run and memory use is constant.

    Args:
        options: The parsed command line, with `data`, `encoding` and `sheet`.
        program: The program that receives the rows.
        constant_inputs: The inputs passed as flags, which are the same for every row.
    """

    def __init__(self, options: Namespace, program: Module, constant_inputs: Mapping[str, object]) -> None:
        interface = get_module_interface(program)
        all_fields = interface.inputs
        self._options = options
        self._constant_inputs = constant_inputs
        self.constant_names = constant_inputs.keys()
        self._fields = {name: field for name, field in all_fields.items() if name not in constant_inputs}
        self._converter = ColumnMapper(self._fields, {})
        self.total_row_count = 0
        self._selected_indices: Collection[int] | None = None
        self.columns: dict[str, None] = {}  # an ordered set
        self._file_version = self._get_file_version()
        self._snapshot = TemporaryFile()  # noqa: SIM115
        try:
            self._copy_rows(interface.outputs)
            self._input_columns = [
                column for column in self.columns if self._converter.get_field_name(column) in self._fields
            ]
            self._validate_columns(ColumnMapper(all_fields, {}))
        except BaseException:
            self.close()
            raise

    def _copy_rows(self, output_names: Collection[str]) -> None:
        options = self._options
        for row in read_rows(options.data, self._fields, output_names, encoding=options.encoding, sheet=options.sheet):
            pickle.dump(row, self._snapshot)
            self.total_row_count += 1
            if not row.cells.keys() <= self.columns.keys():
                self.columns |= dict.fromkeys(row.cells)
        if self.has_changed():
            raise DataError(f"{options.data} changed while it was being read. Run the command again.")

    def _get_file_version(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self._options.data)
        except OSError:
            return None  # `read_rows` reports the cause
        return status.st_size, status.st_mtime_ns

    def has_changed(self) -> bool:
        """Return whether the file was modified or removed since it was opened."""
        return self._get_file_version() != self._file_version

    def close(self) -> None:
        """Delete the temporary file."""
        self._snapshot.close()

    def _validate_columns(self, matcher: ColumnMapper) -> None:
        path = self._options.data
        if not self.row_count:
            raise DataError(f"{path} has no rows. A table needs a header and at least one data row.")
        matched_names = {matcher.get_field_name(column) for column in self.columns}
        for name in self._constant_inputs:
            if name in matched_names:
                raise UsageError(f"The input {name!r} is both a column of {path} and a flag. Remove one of them.")
        for name, field in self._fields.items():
            if field.required and name not in matched_names:
                available = ", ".join(self.columns)[:300]
                raise DataError(f"{path} has no column for the input {name!r}. Its columns are: {available}.")
        if self._fields and not self._input_columns:
            raise DataError(f"{path} has no column for any input: {', '.join(self._fields)}.")

    @property
    def row_count(self) -> int:
        """The number of rows that `iter_rows` yields."""
        return self.total_row_count if self._selected_indices is None else len(self._selected_indices)

    def select_rows(self, count: int, *, is_random: bool) -> None:
        """Keep the first `count` rows, or a random sample of that size, which contains every smaller sample."""
        indices = range(self.total_row_count)
        if is_random:
            rng = Random(SAMPLE_SEED)
            self._selected_indices = set(heapq.nsmallest(count, indices, key=lambda _: rng.random()))
        else:
            self._selected_indices = indices[:count]

    def iter_rows(self) -> Iterator[FileRow]:
        """Yield the selected rows from the start. Only one iteration may be active at a time."""
        self._snapshot.seek(0)
        for index in range(self.total_row_count):
            row = pickle.load(self._snapshot)
            if self._selected_indices is None or index in self._selected_indices:
                yield row

    def get_input_cells(self, row: FileRow) -> dict[str, object]:
        """Return the normalized cells of `row` that are inputs, by column."""
        cells = row.normalize_cells()
        return {column: cells[column] for column in self._input_columns if column in cells}

    def parse_inputs(self, row: FileRow) -> dict[str, object]:
        """Convert `row` to the program's keyword arguments, as `load_examples` would. Raises `DataError`."""
        origin = type(row.origin)(f"line {row.line}")  # the type identifies a semicolon-delimited file
        converted = self._converter.convert_row(self.get_input_cells(row), origin)
        values = {name: value for name, value in converted.items() if name in self._fields}
        # The model would answer an empty input too, and that output would be indistinguishable from a valid one.
        if values and all(isinstance(value, str) and not value.strip() for value in values.values()):
            column = self._input_columns[0]
            raise DataError(f"line {row.line}, column {column!r}: the cell is empty, so no request was sent.")
        return {**values, **self._constant_inputs}
