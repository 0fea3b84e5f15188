"""Sections of an HTML report. Each builder escapes the text that it receives."""

import difflib
from collections.abc import Iterable, Sequence
from html import escape
from math import ceil, floor, log10
from typing import NamedTuple

from declaim.core.terminal_escape import escape_control_characters
from declaim.reporting.formatting import format_value
from declaim.reporting.summary import SummaryItem

# Plot size and margins, in SVG units.
_WIDTH = 900
_HEIGHT = 300
_LEFT = 60
_RIGHT = 24
_TOP = 16
_BOTTOM = 48


class HtmlSection(NamedTuple):
    """`title` is escaped and `html` is inserted verbatim. The content security policy blocks scripts and styles."""

    title: str
    html: str


def escape_value(value: object) -> str:
    """Format `value` as HTML text."""
    return escape(escape_control_characters(format_value(value)))


def build_text_section(title: str, text: str) -> HtmlSection:
    """Build a section with one paragraph."""
    return HtmlSection(title, f'<p class="prose">{escape_value(text)}</p>')


def build_summary_section(title: str, items: Iterable[SummaryItem]) -> HtmlSection:
    """Build a section that shows `items` side by side."""
    cards = "".join(render_summary_item(*item) for item in items)
    return HtmlSection(title, f'<div class="facts">{cards}</div>')


def render_summary_item(name: str, value: str, detail: str, figure: str = "") -> str:
    """Render one summary card. `figure` is inserted verbatim."""
    return (
        f'<div class="fact"><div class="name">{escape_value(name)}</div><div class="value">{escape_value(value)}</div>'
        f'{figure}<div class="detail">{escape_value(detail)}</div></div>'
    )


def build_table_section(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> HtmlSection:
    """Build a section with one table."""
    head = "".join(f"<th>{escape_value(name)}</th>" for name in header)
    body = "".join(f"<tr>{''.join(f'<td>{escape_value(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return HtmlSection(
        title,
        f'<div class="scroll"><table class="plain"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>',
    )


def build_diff_section(title: str, before: str, after: str) -> HtmlSection:
    """Build a section with a line diff of `before` and `after`."""
    old_lines = before.splitlines()
    new_lines = after.splitlines()
    matcher = difflib.SequenceMatcher(None, old_lines, new_lines)
    lines = []
    for operation, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if operation == "equal":
            lines += [("span", line) for line in old_lines[old_start:old_end]]
        else:
            lines += [("del", line) for line in old_lines[old_start:old_end]]
            lines += [("ins", line) for line in new_lines[new_start:new_end]]
    content = "".join(f"<{tag}>{escape_value(line)}</{tag}>" for tag, line in lines)
    return HtmlSection(title, f'<div class="diff">{content}</div>')


def build_plot_section(
    title: str,
    points: Sequence[tuple[float, float] | tuple[float, float, str]],
    *,
    x_label: str,
    y_label: str,
    running_maximum: bool = True,
) -> HtmlSection:
    """Build a scatter plot of `(x, y)` or `(x, y, tooltip)` points, with a step line through their running maximum.

    With `running_maximum=False`, the line connects the points themselves.
    """
    if not points:
        return build_text_section(title, "There is nothing to plot.")
    sorted_points = sorted(points, key=lambda point: point[0])
    x_ticks = _compute_ticks(min(0, sorted_points[0][0]), sorted_points[-1][0])
    y_ticks = _compute_ticks(min(point[1] for point in points), max(point[1] for point in points))
    right = _WIDTH - _RIGHT
    bottom = _HEIGHT - _BOTTOM

    def scale_x(value: float) -> float:
        return round(_LEFT + (value - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (right - _LEFT), 1)

    def scale_y(value: float) -> float:
        return round(bottom - (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (bottom - _TOP), 1)

    parts = []
    for tick in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {scale_y(tick)}H{right}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{scale_y(tick) + 4}" text-anchor="end">{tick:,.10g}</text>')
    for tick in x_ticks:
        parts.append(f'<text x="{scale_x(tick)}" y="{bottom + 18}" text-anchor="middle">{tick:,.10g}</text>')
    parts.append(
        f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{escape_value(x_label)}</text>'
    )
    parts.append(
        f'<text transform="translate(14 {bottom / 2}) rotate(-90)" text-anchor="middle">{escape_value(y_label)}</text>'
    )
    max_y = sorted_points[0][1]
    path = f"M{scale_x(sorted_points[0][0])} {scale_y(max_y)}"
    for point in sorted_points:
        if running_maximum:
            max_y = max(max_y, point[1])
            path += f"H{scale_x(point[0])}V{scale_y(max_y)}"
        else:
            path += f"L{scale_x(point[0])} {scale_y(point[1])}"
    parts.append(f'<path class="best" d="{path}"/>')
    for x_value, y_value, *note in sorted_points:
        tooltip = escape_value(" ".join([*map(str, note), f"({x_value:,.6g}, {y_value:.4g})"]))
        parts.append(f'<circle cx="{scale_x(x_value)}" cy="{scale_y(y_value)}" r="4"><title>{tooltip}</title></circle>')
    label = escape_value(f"{y_label} against {x_label}")
    return HtmlSection(
        title,
        f'<svg class="plot" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>',
    )


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return two to seven evenly spaced round numbers that enclose the range."""
    if high - low <= 1e-9:
        high = low + 1
    unit = 10.0 ** floor(log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5.001 >= high - low)
    return [index * step for index in range(floor(low / step), ceil(high / step) + 1)]
