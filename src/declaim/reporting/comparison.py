"""The plain data of a comparison, the tables that its views share, and its terminal view."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from declaim.reporting.formatting import format_duration, format_single_line, format_value
from declaim.reporting.report_data import ReportData, ReportRow
from declaim.reporting.summary import describe_provenance, format_count, summarize_usage
from declaim.reporting.terminal import format_table

MAX_TERMINAL_ROWS = 10


class MetricDifference(NamedTuple):
    """One metric's scores on the matched rows, and their paired difference with its 95% interval, in points."""

    before: float
    after: float
    difference: float
    interval: tuple[float, float]
    significant: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class ComparisonData:
    """Two evaluations and their differences. `changes` holds `(position, before, after)`."""

    before: ReportData
    after: ReportData
    metrics: Mapping[str, MetricDifference]
    changes: Sequence[tuple[int, ReportRow, ReportRow]]
    outcome: str
    notes: Sequence[str]


def format_significance(metric: MetricDifference) -> str:
    """Format the interval of a difference, and whether it excludes zero."""
    low, high = metric.interval
    return f"(95% interval {low:+.1f} to {high:+.1f}), {'beyond' if metric.significant else 'within'} noise"


def format_outcome(metric: MetricDifference) -> str:
    """Format both scores and their difference."""
    return f"{metric.before:.1f} -> {metric.after:.1f}: {metric.difference:+.1f} points {format_significance(metric)}"


def build_run_table(data: ComparisonData) -> list[list[str]]:
    """Return `[caption, before, after]` for the provenance, the cost and the latency of the two runs."""
    before = _describe_run(data.before)
    after = _describe_run(data.after)
    return [[name, before.get(name, "unknown"), after.get(name, "unknown")] for name in after | before]


def _describe_run(data: ReportData) -> dict[str, str]:
    p50, p90, _ = map(format_duration, data.latency)
    spend = summarize_usage("", data.usage).value
    if data.stored_replies:  # They cost nothing and shorten the latency.
        spend += f", stored replies: {data.stored_replies:,}"
    return {
        **describe_provenance(data),
        "Rows": f"{len(data.results):,}, {len(data.failures):,} failed",
        "Cost": f"{spend}, {format_count(data.usage.requests, 'request')}",
        "Latency": f"median {p50}, p90 {p90}",
    }


def format_comparison(data: ComparisonData) -> str:
    """Format the outcome, the runs and the first changed rows, largest regression first."""
    lines = [data.outcome, *data.notes]
    if len(data.metrics) > 1:
        lines += [f"{name}: {format_outcome(metric)}" for name, metric in data.metrics.items()]
    parts = [
        "\n".join(format_single_line(line, 300) for line in lines),
        format_table(["", "before", "after"], build_run_table(data)),
    ]
    changes = sorted(data.changes, key=lambda change: change[2].score - change[1].score)[:MAX_TERMINAL_ROWS]
    if changes:
        rows = [
            [str(index), _join_values(new.inputs), _format_result(old), _format_result(new)]
            for index, old, new in changes
        ]
        parts.append(format_table(["#", "input", "before", "after"], rows, len(data.changes) - len(rows)))
    return "\n\n".join(parts)


def _join_values(values: Mapping[str, object]) -> str:
    return ", ".join(format_value(value) for name, value in values.items() if name != "reasoning")


def _format_result(row: ReportRow) -> str:
    return f"[{row.score:.3g}] {row.error or _join_values(row.outputs)}"
