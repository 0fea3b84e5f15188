"""Self-contained HTML pages. Their content security policy allows only the embedded script and style sheet."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from hashlib import sha256
from importlib.resources import files
from itertools import chain, repeat

from declaim.core.atomic_write import StrPath, write_atomically
from declaim.reporting.calibration_sections import build_calibration_sections
from declaim.reporting.comparison import ComparisonData, build_run_table, format_significance
from declaim.reporting.formatting import format_duration
from declaim.reporting.html_payload import ReportPayloadEncoder
from declaim.reporting.html_sections import (
    HtmlSection,
    build_summary_section,
    build_table_section,
    build_text_section,
    escape_value,
    render_summary_item,
)
from declaim.reporting.report_data import ReportData, ReportRow
from declaim.reporting.summary import (
    SummaryItem,
    build_summary_items,
    collect_field_names,
    describe_provenance,
    format_count,
    format_heading,
    summarize_usage,
)
from declaim.tracing.trace import Trace

# The files of scripts/, which share one scope and run in this order.
_SCRIPT_NAMES = ("elements", "trace", "labels", "rows", "matrix", "breakdown", "changes", "main")


def render_evaluation_page(data: ReportData, *, title: str | None = None, sections: Sequence[HtmlSection] = ()) -> str:
    """Render the report of an evaluation, with `sections` between the summary and the rows."""
    figures = [_render_interval(score, *data.intervals[name]) for name, score in data.scores.items()]
    items = zip(build_summary_items(data), chain(figures, repeat("")), strict=False)
    cards = "".join(render_summary_item(*item, figure) for item, figure in items)
    summary = HtmlSection("", f'{_render_provenance(describe_provenance(data))}<div class="facts">{cards}</div>')
    if data.calibration:
        sections = [*build_calibration_sections(data.calibration), *sections]
    payload = ReportPayloadEncoder().encode_rows(data.results, data.valid_labels)
    return _render_page(title or "Evaluation", format_heading(data), [summary, *sections], payload)


def render_review_page(rows: Sequence[ReportRow], title: str, valid_labels: Mapping[str, Sequence[object]]) -> str:
    """Render the rows of a run, of which some or none have labels. `valid_labels` restricts the edits of a field."""
    failure_count = sum(row.error is not None for row in rows)
    items = [SummaryItem("Rows", f"{len(rows):,}", f"{failure_count:,} failed")]
    if scores := [row.score for row in rows if row.scores]:
        detail = f"on the {format_count(len(scores), 'row')} with a label in the file"
        items.append(SummaryItem("Match", f"{100 * sum(scores) / len(scores):.1f}", detail))
    subtitle = f"Outputs: {', '.join(collect_field_names(row.outputs for row in rows))}"
    payload = ReportPayloadEncoder().encode_rows(rows, valid_labels)
    return _render_page(title, subtitle, [build_summary_section("", items)], payload)


def render_comparison_page(data: ComparisonData, *, title: str | None = None) -> str:
    """Render the difference in each metric, the two runs, and the changed rows."""
    items = [
        SummaryItem(
            name or "Score",
            f"{metric.difference:+.1f} points",
            f"{metric.before:.1f} → {metric.after:.1f} {format_significance(metric)}",
        )
        for name, metric in data.metrics.items()
    ]
    sections = [build_summary_section("", items)]
    if data.notes:
        sections.append(build_text_section("Notes", "\n".join(data.notes)))
    sections.append(build_table_section("Runs", ["", "Before", "After"], build_run_table(data)))
    payload = ReportPayloadEncoder().encode_changes(data.changes)
    return _render_page(title or "Comparison", data.outcome, sections, payload)


def trace_page(trace: Trace, *, title: str | None = None, sections: Sequence[HtmlSection] = ()) -> str:
    """Render a trace as a self-contained HTML page: a tree of spans, with each prompt and reply.

    Args:
        trace: The trace to render.
        title: The page title. By default, "Trace".
        sections: Additional `(title, html)` sections, inserted between the summary and the spans.
    """
    spans = trace.spans
    start_time = min((span.started for span in spans), default=0)
    end_time = max((span.started + span.seconds for span in spans), default=0)
    failure_count = sum(span.error is not None for span in spans)
    exchanges = format_count(len(trace.exchanges), "model exchange")
    items = [
        SummaryItem("Calls", format_count(len(spans), "span"), f"{exchanges}, {failure_count:,} failed"),
        summarize_usage("Spend", trace.usage),
        SummaryItem("Time", format_duration(end_time - start_time), "from first to last"),
    ]
    summary = [build_summary_section("", items)]
    if not trace.complete:
        summary.append(build_text_section("Cut short", "The recording ends early, so later calls are missing."))
    return _render_page(title or "Trace", "", [*summary, *sections], ReportPayloadEncoder().encode_trace(trace))


def render_sections_page(title: str, sections: Sequence[HtmlSection]) -> str:
    """Render a page that contains only `sections`."""
    return _render_page(title, "", sections, "{}")


def save_page(path: StrPath, html: str) -> None:
    """Write `html` to `path` atomically."""
    write_atomically(path, html.encode())


def _render_provenance(values: Mapping[str, str]) -> str:
    items = "".join(f"<span>{name} <b>{escape_value(value)}</b></span>" for name, value in values.items())
    return f'<p class="provenance">{items}</p>'


def _render_interval(score: float, low: float, high: float) -> str:
    minimum = min(0.0, low)
    maximum = max(100.0, high)
    start, middle, end = (100 * (value - minimum) / (maximum - minimum) for value in (low, score, high))
    return (
        '<svg class="interval" aria-hidden="true"><rect class="track" y="4" width="100%" height="4" rx="2"/>'
        f'<rect class="range" x="{start:.2f}%" y="2" width="{end - start:.2f}%" height="8" rx="4"/>'
        f'<circle cx="{middle:.2f}%" cy="6" r="4"/></svg>'
    )


def _render_page(title: str, subtitle: str, sections: Sequence[HtmlSection], payload: str) -> str:
    directory = files(__package__)
    style = directory.joinpath("report.css").read_text("utf-8")
    script = "\n".join(directory.joinpath("scripts", f"{name}.js").read_text("utf-8") for name in _SCRIPT_NAMES)
    policy = (
        f"default-src 'none'; script-src '{_compute_csp_hash(script)}'; style-src '{_compute_csp_hash(style)}'; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    body = "".join(
        f"<section><h2>{escape_value(section.title)}</h2>{section.html}</section>" if section.title else section.html
        for section in sections
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape_value(title)}</title>
<style>{style}</style>
</head>
<body>
<main>
<header><h1>{escape_value(title)}</h1><p>{escape_value(subtitle)}</p></header>
{body}
<noscript><p>Rows and traces need JavaScript.</p></noscript>
</main>
<script type="application/json" id="data">{payload}</script>
<script>{script}</script>
</body>
</html>
"""


def _compute_csp_hash(text: str) -> str:
    return f"sha256-{b64encode(sha256(text.encode()).digest()).decode()}"
