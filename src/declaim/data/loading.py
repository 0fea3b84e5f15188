"""Load examples from files, and split them reproducibly."""

import codecs
import os
import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from math import isclose
from pathlib import Path
from typing import Any, NamedTuple

from declaim.core.atomic_write import StrPath
from declaim.core.errors import ConfigurationError, DataError
from declaim.core.example import Example
from declaim.core.serialization import format_cell
from declaim.data.columns import SemicolonOrigin, WorkbookCell, normalize_column_name
from declaim.data.csv_reader import read_delimited_rows
from declaim.data.examples import FieldSource, convert_to_examples, create_loaded_example, get_declared_fields
from declaim.data.json_reader import read_json_rows
from declaim.data.labelled_rows import select_labelled_rows
from declaim.data.xlsx_reader import read_sheet_rows

DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


class FileRow(NamedTuple):
    """One row of a data file."""

    line: int
    origin: str  # the location for error messages: "rows.csv, line 3"
    cells: dict[str, Any]  # keyed by the file's column names; values are strings, except in JSON
    is_table_row: bool = True

    def normalize_cells(self) -> dict[str, Any]:
        """Return the cells without the padding and quoting that spreadsheets add. JSON values are unchanged."""
        if not self.is_table_row:
            return self.cells
        return {column: _normalize_cell(cell) for column, cell in self.cells.items()}


def read_rows(
    path: StrPath,
    input_names: Collection[str],
    output_names: Collection[str],
    *,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Iterator[FileRow]:
    """Stream the rows of a file in constant memory. Raises `DataError`, which names the line.

    Args:
        path: A CSV, TSV, JSON, JSON Lines or xlsx file.
        input_names: The input columns, which identify the sheet, and distinguish the header from titles above it.
        output_names: The possible label columns, which also identify the header.
        encoding: The encoding of a text file; UTF-8 by default.
        sheet: The sheet of a workbook.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    normalized_inputs = set(map(normalize_column_name, input_names))
    expected_names = normalized_inputs | set(map(normalize_column_name, output_names))
    if suffix not in (*DELIMITED_SUFFIXES, *JSON_SUFFIXES, *WORKBOOK_SUFFIXES):
        raise DataError(f"{path}: unsupported file type. Save it as .csv, .tsv, .json, .jsonl or .xlsx.")
    if sheet is not None and suffix not in WORKBOOK_SUFFIXES:
        raise DataError(f"{path} has no sheets, so omit sheet={sheet!r}.")
    encoding = _resolve_encoding(encoding)
    try:
        if suffix in WORKBOOK_SUFFIXES:
            for line, cells in read_sheet_rows(path, normalized_inputs, expected_names, sheet):
                yield FileRow(line, f"{path}, row {line}", cells)
        else:
            yield from _read_text_rows(path, expected_names, encoding)
    except UnicodeError:
        line = _find_undecodable_line(path, encoding)
        raise DataError(
            f"{path}, line {line}: this is not {encoding.removesuffix('-sig')} text. "
            "Save the file as UTF-8, or specify its encoding: Excel writes 'cp1252' for \"CSV\" in Western Europe and "
            "the Americas, and 'utf-16' for \"Unicode Text\"."
        ) from None
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}.") from error


def _resolve_encoding(encoding: str | None) -> str:
    try:
        name = codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise ConfigurationError(f"Unknown encoding {encoding!r}. Try 'cp1252' or 'utf-16'.") from None
    return "utf-8-sig" if name == "utf-8" else name


def _read_text_rows(path: Path, expected_names: set[str], encoding: str) -> Iterator[FileRow]:
    file_name = str(path)
    origin_type: type[str] = str
    is_json = path.suffix.lower() in JSON_SUFFIXES
    with path.open(encoding=encoding) as file:
        if is_json:
            rows = read_json_rows(file, file_name, expected_names)
        else:
            delimiter, rows = read_delimited_rows(file, file_name, expected_names)
            if delimiter == ";":
                origin_type = SemicolonOrigin
        for line, cells in rows:
            yield FileRow(line, origin_type(f"{file_name}, line {line}"), cells, is_table_row=not is_json)


def _find_undecodable_line(path: Path, encoding: str) -> int:
    with suppress(UnicodeError), path.open(encoding=encoding, errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
    return 1  # UTF-16 without a byte order mark fails with every error handler


def load_examples(
    source: object,
    inputs: str | Sequence[str] | None = None,
    *,
    signature: FieldSource = None,
    encoding: str | None = None,
    sheet: str | None = None,
    labelled_only: bool = False,
) -> list[Example]:
    """Read examples from a file or from rows in memory. Raises `DataError`, which names the line, column and value.

    A table's headers are converted to lower case with underscores: "Ticket ID" becomes `ticket_id`.

    Args:
        source: The path of a CSV, TSV, JSON, JSON Lines or xlsx file; an iterable of rows; a data frame; or a dataset.
        inputs: The input columns. By default, the inputs of `signature`.
        signature: A signature or a module, to whose field types the cells are converted. Without it, cells remain
            strings until the examples are used with a program.
        encoding: The encoding of a text file; UTF-8 by default.
        sheet: The sheet of a workbook. Required if several sheets could contain the rows.
        labelled_only: Whether to skip the rows of a file whose labels for the outputs of `signature` are empty.
    """
    if not isinstance(source, str | os.PathLike):
        if labelled_only:
            raise ConfigurationError("labelled_only requires source to be a path. Filter rows in memory directly.")
        return list(convert_to_examples(source, signature, inputs=inputs))
    raw_examples = read_raw_examples(source, inputs, signature=signature, encoding=encoding, sheet=sheet)
    if labelled_only:
        raw_examples = select_labelled_rows(raw_examples, get_declared_fields(signature)[1])
    examples = list(convert_to_examples(raw_examples, signature, inputs=inputs))
    if labelled_only and not examples:
        raise DataError(f"{source} has no row with labels for the outputs of `signature`.")
    if not examples:
        raise DataError(f"{source} has no rows. A table needs a header and at least one row under it.")
    return examples


def read_raw_examples(
    path: StrPath,
    inputs: str | Sequence[str] | None = None,
    *,
    signature: FieldSource,
    encoding: str | None,
    sheet: str | None,
) -> Iterator[Example]:
    """Stream the rows of a file without converting their cells. The arguments are those of `load_examples`."""
    input_fields, output_fields = get_declared_fields(signature)
    input_columns = [inputs] if isinstance(inputs, str) else inputs or ()
    rows = read_rows(path, [*input_columns, *input_fields], output_fields, encoding=encoding, sheet=sheet)
    if Path(path).suffix.lower() in JSON_SUFFIXES:
        return (create_loaded_example(row.cells, row.origin) for row in rows)
    return _normalize_table_rows(rows)


def _normalize_table_rows(rows: Iterator[FileRow]) -> Iterator[Example]:
    names: list[str] = []
    for row in rows:
        if not names:
            names = [re.sub(r"[\s-]+", "_", column.lower()) for column in row.cells]
            if len(set(names)) < len(names):
                duplicates = [column for column, name in zip(row.cells, names, strict=True) if names.count(name) > 1]
                raise DataError(f"{row.origin}: the columns {duplicates} differ only in case or spaces. Rename one.")
        cells = row.normalize_cells().values()
        yield create_loaded_example(dict(zip(names, cells, strict=True)), row.origin)


def _normalize_cell(cell: str) -> str:
    if isinstance(cell, WorkbookCell) and (cell.is_error or cell.is_percentage):
        return cell  # its conversion depends on the field
    # Surrounding whitespace would make a correct answer differ from its label. Multi-line cells keep their indentation.
    text = cell.strip()
    if text.startswith('="') and (match := re.fullmatch(r'="(\d+)"', text)):
        return match[1]  # exports use this form to stop Excel from dropping leading zeros
    return cell if "\n" in text else text


def split_examples(rows: object, *sizes: float, seed: int = 0, stratify: str | None = None) -> list[list[Example]]:
    """Shuffle rows and split them into parts: `train, test = split_examples(rows, 0.8)`.

    Args:
        rows: An iterable of rows, a data frame or a dataset.
        *sizes: The size of each part, as a fraction or a row count. The remaining rows form one more part, unless the
            sizes are fractions that sum to 1.
        seed: The random seed. A seed gives the same parts on every machine.
        stratify: A field whose values have the same proportions in every part.
    """
    examples = list(convert_to_examples(rows))
    boundaries = _compute_boundaries(sizes, len(examples))
    rng = random.Random(seed)
    sort_keys = [rng.random() for _ in examples]  # unlike `shuffle`, `random` is stable across Python versions
    order = sorted(range(len(examples)), key=sort_keys.__getitem__)
    if stratify is not None:
        order = _stratify_order(order, examples, stratify)
    parts = [order[start:end] for start, end in pairwise([0, *boundaries])]
    return [[examples[index] for index in sorted(part, key=lambda _: rng.random())] for part in parts]


def _compute_boundaries(sizes: Sequence[float], row_count: int) -> list[int]:
    """Return the end index of each part."""
    if not sizes or not all(size > 0 and (isinstance(size, int) or size < 1) for size in sizes):
        raise ConfigurationError(f"Each size must be a fraction between 0 and 1 or a row count, got {list(sizes)}.")
    counts = (size if isinstance(size, int) else size * row_count for size in sizes)
    boundaries = [round(end) for end in accumulate(counts)]
    if boundaries[-1] > row_count or any(start == end for start, end in pairwise([0, *boundaries])):
        raise DataError(f"{row_count} rows are too few for parts of sizes {list(sizes)}.")
    if all(size < 1 for size in sizes) and isclose(sum(sizes), 1):
        return boundaries
    return [*boundaries, row_count]


def _stratify_order(order: Sequence[int], examples: Sequence[Example], label: str) -> list[int]:
    """Reorder indexes so that every slice has the values of `label` in about their overall proportions."""
    groups = defaultdict(list)
    for index in order:
        fields = vars(examples[index])
        if label not in fields:
            raise DataError(f"Row {index} has no field {label!r} to stratify by. It has: {', '.join(fields)}.")
        groups[format_cell(fields[label])].append(index)
    quantiles = {index: (rank + 0.5) / len(group) for group in groups.values() for rank, index in enumerate(group)}
    return sorted(order, key=quantiles.__getitem__)
