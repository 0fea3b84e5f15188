"""`declaim view`."""

import json
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from declaim.cli.arguments import UsageError
from declaim.cli.console import print_json, print_result, validate_output_path
from declaim.evaluation.report_builder import build_report_data
from declaim.evaluation.result import EvaluationResult
from declaim.evaluation.run_output import review_page
from declaim.reporting.html_page import render_evaluation_page, save_page, trace_page
from declaim.tracing.trace import Trace

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")


def run_command(options: Namespace) -> int:
    """Render FILE as an HTML page, and return the exit code."""
    path = Path(options.file)
    page, summary = _render_file(path, options.output_column)
    if not (options.out or options.json or sys.stdout.isatty()):
        sys.stdout.write(page)
        return 0
    output_path = validate_output_path(options, options.out or str(path.with_suffix(".html")), [".html"])
    save_page(output_path, page)
    if options.json:
        print_json({"out": str(output_path), **summary})
    else:
        print_result(str(output_path))
    return 0


def _render_file(path: Path, output_columns: list[str]) -> tuple[str, dict[str, object]]:
    """Return the page, and the keys that describe the file in the JSON summary."""
    is_table = path.suffix.lower() in _TABLE_SUFFIXES
    record = None if is_table else _read_first_record(path)
    is_trace = isinstance(record, dict) and record.get("type") == "declaim.trace"
    is_evaluation = isinstance(record, dict) and {"version", "results", "judge_usage"} <= record.keys()
    if not (is_trace or is_evaluation):
        return review_page(path, outputs=output_columns), {}
    if output_columns:
        raise UsageError(f"--output-column applies to the output of `declaim run`, which {path} is not.")
    if is_evaluation:
        return render_evaluation_page(build_report_data(EvaluationResult.load(path)), title=path.name), {}
    trace = Trace.load(path)
    summary = {"spans": len(trace.spans), "complete": trace.complete, "usage": trace.usage}
    return trace_page(trace, title=path.name), summary


def _read_first_record(path: Path) -> object:
    """Return the first non-blank line as JSON, or else the whole file, or else None."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        first_line = next((line for line in file if line.strip()), "")
    with suppress(ValueError, RecursionError):
        return json.loads(first_line)
    with suppress(ValueError, RecursionError):
        return json.loads(path.read_bytes())
    return None
