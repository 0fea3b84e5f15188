"""Render an evaluation for a notebook cell, as HTML without scripts that inherits the notebook theme's colors."""

from declaim.reporting.formatting import format_single_line
from declaim.reporting.html_sections import escape_value
from declaim.reporting.report_data import ReportData
from declaim.reporting.summary import build_row_table, build_summary_items, format_count, format_heading, group_failures

MAX_ROWS = 20


def render_notebook_view(data: ReportData) -> str:
    """Render the summary, the errors and the first rows."""
    cards = "".join(
        f'<div><div style="opacity:.7">{escape_value(item.name)}</div>'
        f'<div style="font-size:1.5em;font-weight:600">{item.value}</div>'
        f'<div style="opacity:.7">{item.detail}</div></div>'
        for item in build_summary_items(data)
    )
    parts = [
        f"<b>{escape_value(format_heading(data))}</b>",
        f'<div style="display:flex;flex-wrap:wrap;gap:.5em 2.5em;margin:.75em 0">{cards}</div>',
    ]
    failures = "".join(
        f"<li>{count:,} × {escape_value(format_single_line(message, 200))}</li>"
        for count, message in group_failures(data)
    )
    if failures:
        parts.append(f"<ul>{failures}</ul>")
    header, rows = build_row_table(data, MAX_ROWS)
    body = "".join(_render_row("td", row) for row in rows)
    parts.append(f"<table><thead>{_render_row('th', header)}</thead><tbody>{body}</tbody></table>")
    omitted_count = len(data.results) - len(rows)
    if omitted_count:
        parts.append(f"<p>{format_count(omitted_count, 'more row')}. <code>save_html(path)</code> writes them all.</p>")
    # Without these classes, MathJax would typeset any text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _render_row(tag: str, cells: list[str]) -> str:
    content = "".join(
        f'<{tag} style="text-align:left">{escape_value(format_single_line(cell, 120))}</{tag}>' for cell in cells
    )
    return f"<tr>{content}</tr>"
