"""The figures and tables that all views of an evaluation share, independent of the output format."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from declaim.core.calibration import Calibration
from declaim.core.usage import Usage
from declaim.reporting.formatting import format_duration, format_value
from declaim.reporting.report_data import ReportData, ReportRow

SHORT_HASH_LENGTH = 12


class SummaryItem(NamedTuple):
    """One formatted figure of a summary."""

    name: str
    value: str
    detail: str


def format_count(count: int, noun: str) -> str:
    """Format `count` followed by the singular or plural of `noun`."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_heading(data: ReportData) -> str:
    """Name the program, the row count and the metric."""
    scored_by = f", scored by {data.metric}" if data.metric else ""
    return f"{data.program or 'A program'} on {format_count(len(data.results), 'row')}{scored_by}"


def describe_provenance(data: ReportData) -> dict[str, str]:
    """Return the model, the program hash, the data hash and the date by caption, omitting those that are unknown."""
    values = {
        "Model": data.model,
        "Program hash": data.program_hash and data.program_hash[:SHORT_HASH_LENGTH],
        "Data hash": data.data_hash[:SHORT_HASH_LENGTH],
        "Date": f"{data.date:%Y-%m-%d %H:%M %Z}" if data.date else None,
    }
    return {name: value for name, value in values.items() if value}


def get_outcome_names(rows: Iterable[ReportRow]) -> tuple[str, str]:
    """Return the captions for rows that scored at least 1 and for the rest. Partial credit is not "wrong"."""
    if all(row.score in (0, 1) for row in rows if row.error is None):
        return "right", "wrong"
    return "scored 1 or more", "scored below 1"


def summarize_usage(name: str, usage: Usage, stored: int = 0) -> SummaryItem:
    """Summarize `usage` under the caption `name`. `stored` is the number of replies served without a request."""
    reused = ""
    if stored:
        reused = f", {stored:,} stored {'reply' if stored == 1 else 'replies'}"
    if not (usage.requests or usage.total_tokens):
        return SummaryItem(name, "nothing", f"no live requests{reused}")
    tokens = format_count(usage.total_tokens, "token")
    requests = format_count(usage.requests, "request") + reused
    breakdown = f"{usage.prompt_tokens:,} in, {usage.completion_tokens:,} out"
    if usage.cost is None:
        return SummaryItem(name, tokens, f"{breakdown}; {requests}; price unknown")
    precision = 2 if usage.cost >= 1 else 4
    return SummaryItem(name, f"${usage.cost:,.{precision}f}", f"{tokens}: {breakdown}; {requests}")


def _summarize_calibration(calibration: Calibration) -> SummaryItem:
    auroc = "undefined" if calibration.auroc is None else f"{calibration.auroc:.2f}"
    rows = format_count(calibration.row_count, "row")
    return SummaryItem("AUROC", auroc, f"of confidence on {rows}; calibration error {calibration.expected_error:.2f}")


def build_summary_items(data: ReportData) -> list[SummaryItem]:
    """Return each metric's score, followed by the row counts, the usage and the latency."""
    right_name, wrong_name = get_outcome_names(data.results)
    failure_count = len(data.failures)
    wrong_count = sum(row.error is None and row.score < 1 for row in data.results)
    right_count = len(data.results) - failure_count - wrong_count
    items = []
    for name, score in data.scores.items():
        low, high = data.intervals[name]
        caption = name if data.other_metrics else "Score"
        items.append(SummaryItem(caption, f"{score:.1f}", f"95% interval {low:.1f} to {high:.1f}"))
    other_counts = f"{wrong_count:,} {wrong_name}, {failure_count:,} failed"
    items.append(SummaryItem("Rows", f"{right_count:,} {right_name}", other_counts))
    if data.calibration:
        items.append(_summarize_calibration(data.calibration))
    items.append(summarize_usage("Spend", data.usage, data.stored_replies))
    if data.judge_usage.requests or data.judge_usage.total_tokens:
        items.append(summarize_usage("Judge", data.judge_usage))
    p50, p90, p99 = map(format_duration, data.latency)
    items.append(SummaryItem("Latency", p50, f"median; p90 {p90}, p99 {p99}"))
    return items


def group_failures(data: ReportData) -> list[tuple[int, str]]:
    """Return the row count and the first message of each error type, most frequent first."""
    messages_by_type = defaultdict(list)
    for row in data.results:
        if row.error is not None:
            messages_by_type[row.error.partition(":")[0]].append(row.error)
    return [(len(messages), messages[0]) for messages in sorted(messages_by_type.values(), key=len, reverse=True)]


def collect_field_names(records: Iterable[Mapping[str, object]]) -> list[str]:
    """Return the keys of all `records`, in order of first occurrence."""
    return list(dict.fromkeys(name for record in records for name in record))


def build_row_table(data: ReportData, limit: int | None) -> tuple[list[str], list[list[str]]]:
    """Return the header and the cells of a compact table of the first `limit` rows."""
    rows = data.results[:limit]
    input_names = collect_field_names(row.inputs for row in rows)
    label_names = collect_field_names(row.labels for row in rows)
    output_names = collect_field_names(row.outputs for row in rows)
    compared_names = [name for name in output_names if name in label_names]
    if compared_names:
        label_names = compared_names
        output_names = compared_names
    header = ["#", *input_names, *label_names, *(f"pred_{name}" for name in output_names), "score"]
    header += data.other_metrics
    has_feedback = any(row.error or row.feedback for row in rows)
    if has_feedback:
        header.append("feedback")
    table = []
    for index, row in enumerate(rows):
        cells = [str(index)]
        for values, names in ((row.inputs, input_names), (row.labels, label_names), (row.outputs, output_names)):
            cells += [format_value(values.get(name)) for name in names]
        cells.append("failed" if row.error else f"{row.score:.3g}")
        cells += [f"{row.scores[name]:.3g}" for name in data.other_metrics]
        if has_feedback:
            cells.append(row.error or row.feedback)
        table.append(cells)
    return header, table
