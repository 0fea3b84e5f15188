"""Export an evaluation as CSV or JSON."""

import csv
import dataclasses
import json

from declaim.core.atomic_write import StrPath, replace_atomically, write_atomically
from declaim.core.serialization import to_json_value
from declaim.reporting.csv_escape import format_csv_cell
from declaim.reporting.report_data import ReportData, ReportRow
from declaim.reporting.summary import collect_field_names

FORMAT_VERSION = 1


def save_csv(data: ReportData, path: StrPath) -> None:
    """Write one record per row to `path`. A column name that is already in use gets trailing underscores."""
    field_names = collect_field_names(row.fields for row in data.results)
    output_names = collect_field_names(row.outputs for row in data.results)
    header = list(field_names)
    for name in [*(f"pred_{name}" for name in output_names), "score", *data.other_metrics, "feedback", "error"]:
        while name in header:
            name += "_"
        header.append(name)
    # Excel needs the byte order mark to detect UTF-8.
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(format_csv_cell, header))
        for row in data.results:
            values = [*map(row.fields.get, field_names), *map(row.outputs.get, output_names)]
            scores = [row.score, *(row.scores[name] for name in data.other_metrics)]
            writer.writerow(map(format_csv_cell, [*values, *scores, row.feedback, row.error]))


def get_totals(data: ReportData) -> dict[str, object]:
    """Return the totals of an evaluation as JSON data."""
    totals: dict[str, object] = {
        "version": FORMAT_VERSION,
        "program": data.program,
        "metric": data.metric,
        "score": data.score,
        "interval": list(data.interval),
        "scores": data.scores,
        "intervals": data.intervals,
        "model": data.model,
        "program_hash": data.program_hash,
        "data_hash": data.data_hash,
        "date": data.date.isoformat() if data.date else None,
        "rows": len(data.results),
        "failures": len(data.failures),
        "usage": dataclasses.asdict(data.usage),
        "judge_usage": dataclasses.asdict(data.judge_usage),
        "stored_replies": data.stored_replies,
        "latency": dict(zip(("p50", "p90", "p99"), data.latency, strict=True)),
        "seconds": data.seconds,
    }
    if calibration := data.calibration:
        totals["calibration"] = {
            "rows": calibration.row_count,
            "auroc": calibration.auroc,
            "expected_error": calibration.expected_error,
            "bins": [group._asdict() for group in calibration.bins],
        }
    return totals


def _dump_row(row: ReportRow) -> dict[str, object]:
    record = {
        "example": {name: to_json_value(value) for name, value in row.fields.items()},
        "inputs": list(row.inputs),
        "prediction": {str(name): to_json_value(value) for name, value in row.outputs.items()},
        "score": row.score,
        "scores": row.scores,
        "feedback": row.feedback,
        "error": row.error,
        "seconds": row.seconds,
    }
    if row.confidence is not None:
        record["confidences"] = row.field_confidences
    for name, usage in (("usage", row.usage), ("judge_usage", row.judge_usage)):
        if usage.requests or usage.total_tokens:
            record[name] = dataclasses.asdict(usage)
    return record


def save_json(data: ReportData, path: StrPath) -> None:
    """Write the totals and the rows to `path`."""
    rows = [_dump_row(row) for row in data.results]
    text = json.dumps({**get_totals(data), "valid_labels": data.valid_labels, "results": rows}, ensure_ascii=False)
    write_atomically(path, f"{text}\n".encode(errors="backslashreplace"))
