"""Open the output file of `declaim run` as a page on which its predictions are reviewed and labelled."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from declaim.core.atomic_write import StrPath, write_atomically
from declaim.core.errors import DataError
from declaim.core.serialization import format_cell
from declaim.data.columns import normalize_column_name
from declaim.data.loading import DELIMITED_SUFFIXES, JSON_SUFFIXES, read_rows
from declaim.evaluation.metrics import matches_label
from declaim.reporting.csv_escape import unescape_csv_cell
from declaim.reporting.html_page import render_review_page
from declaim.reporting.report_data import ReportRow
from declaim.tracing.trace import Trace

_ERROR_COLUMNS = ("run_error", "error")
_CONFIDENCE_COLUMNS = ("measured_confidence", "confidence")


class RunColumns(NamedTuple):
    """The columns that a run added to its input.

    `outputs` holds the column of each output name. `labels` holds the valid values of each output, if it lists them.
    """

    outputs: Mapping[str, str]
    confidence: str | None
    error: str
    labels: Mapping[str, Sequence[object]] = {}


def _get_columns_path(output_path: Path) -> Path:
    return output_path.parent / f"{output_path.name}.resume" / "columns.json"


def save_run_columns(output_path: Path, columns: RunColumns) -> None:
    """Record the added columns beside `output_path`, since a table does not distinguish them from its inputs."""
    write_atomically(_get_columns_path(output_path), json.dumps(columns._asdict()).encode())


def review_page(path: StrPath, *, outputs: Sequence[str] = (), title: str | None = None) -> str:
    """Render the output of `declaim run` as a self-contained HTML page, on which labels are corrected and downloaded.

    Args:
        path: The output file: CSV, TSV, JSON, JSON Lines or xlsx.
        outputs: The columns that hold predictions. By default, those that the run recorded in `PATH.resume`; without
            that directory, the `pred_NAME` columns, or else the last output column.
        title: The page title. By default, the file's name.
    """
    path = Path(path)
    records = _read_records(path)
    header = list(dict.fromkeys(column for record in records for column in record))
    columns = _find_columns(path, header, [outputs] if isinstance(outputs, str) else outputs)
    added_columns = {*columns.outputs.values(), columns.confidence, columns.error}
    names = {normalize_column_name(name): name for name in columns.outputs}
    label_names = {column: names.get(normalize_column_name(column)) for column in header if column not in added_columns}
    rows = [_build_row(record, columns, label_names) for record in records]
    labels = columns.labels
    if path.suffix.lower() not in JSON_SUFFIXES:  # the cells of a table are strings
        labels = {name: [*map(_format_label, values)] for name, values in labels.items()}
    return render_review_page(rows, title or path.name, labels)


def _format_label(label: object) -> str | None:
    return None if label is None else format_cell(label)


def _read_records(path: Path) -> list[dict[str, Any]]:
    records = [row.normalize_cells() for row in read_rows(path, (), _ERROR_COLUMNS)]
    if not records:
        raise DataError(f"{path} has no rows.")
    if path.suffix.lower() in DELIMITED_SUFFIXES:
        return [{unescape_csv_cell(name): unescape_csv_cell(cell) for name, cell in row.items()} for row in records]
    return records


def _find_columns(path: Path, header: Sequence[str], output_columns: Sequence[str]) -> RunColumns:
    for column in output_columns:
        if column not in header:
            raise DataError(f"{path} has no column {column!r}. It has: {', '.join(header)}.")
    if not output_columns:
        with suppress(OSError, ValueError, TypeError):
            recorded = RunColumns(**json.loads(_get_columns_path(path).read_bytes()))
            if recorded.error in header:
                return recorded
    error_column = next((column for column in _ERROR_COLUMNS if column in header), "")
    if not (error_column or output_columns):
        raise DataError(f"{path} has no `error` column, so `declaim run` did not write it. Name its output columns.")
    # A run writes its outputs, then the confidence and `answered_by`, then the error. Later columns are the user's.
    end_index = header.index(error_column) if error_column else len(header)
    candidates = [column for column in header[:end_index] if column != "answered_by"]
    confidence_column = None
    if candidates[-1:] and candidates[-1] in _CONFIDENCE_COLUMNS and candidates[-1] not in output_columns:
        confidence_column = candidates.pop()
    if not output_columns:
        output_columns = [column for column in header if column.startswith("pred_")] + candidates[-1:]
    outputs = {column.removeprefix("pred_"): column for column in candidates if column == "reasoning"}
    outputs |= {column.removeprefix("pred_"): column for column in output_columns}
    return RunColumns(outputs, confidence_column, error_column)


def _parse_confidence(cell: object) -> float | None:
    """Return a number from 0 to 1, or None for any other cell. A spreadsheet may have saved a decimal comma."""
    try:
        confidence = float(str(cell).replace(",", "."))
    except ValueError:
        return None
    return confidence if 0 <= confidence <= 1 else None


def _build_row(record: Mapping[str, Any], columns: RunColumns, label_names: Mapping[str, str | None]) -> ReportRow:
    """Build one row. `label_names` holds the output that each input column labels, or None."""
    inputs = {}
    labels = {}
    for column, label_name in label_names.items():
        if label_name is None and column in record:
            inputs[column] = record[column]
        elif label_name is not None and record.get(column) not in (None, ""):
            labels[label_name] = record[column]
    error = str(record.get(columns.error) or "") or None
    outputs = {name: record[column] for name, column in columns.outputs.items() if column in record and not error}
    scores = {}
    if labels:
        match_count = sum(name in outputs and matches_label(label, outputs[name]) for name, label in labels.items())
        scores["match"] = match_count / len(labels)
    return ReportRow(
        fields=inputs | labels,
        inputs=inputs,
        labels=labels,
        outputs=outputs,
        score=scores.get("match", 0.0),
        scores=scores,
        confidence=_parse_confidence(record.get(columns.confidence or "")),
        error=error,
        trace=Trace(),
    )
