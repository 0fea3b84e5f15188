"""Render an evaluation as plain text. Control characters and line breaks from users and models are escaped."""

import shutil
from collections.abc import Sequence

from declaim.reporting.confusion_matrix import build_confusion_matrices
from declaim.reporting.formatting import format_single_line, get_display_width
from declaim.reporting.report_data import ReportData
from declaim.reporting.summary import build_row_table, build_summary_items, format_heading, group_failures

MIN_CAPTION_WIDTH = 9
MIN_COLUMN_WIDTH = 8
COLUMN_SEPARATOR = "  "


def format_summary(data: ReportData) -> str:
    """Format the totals, the most frequent misclassifications and the most frequent errors."""
    lines = [
        (format_single_line(item.name, 30), f"{item.value}  ({item.detail})") for item in build_summary_items(data)
    ]
    for matrix in build_confusion_matrices(data.results):
        pairs = [
            f"{format_single_line(label, 30)} -> {format_single_line(predicted, 30)} ({count:,})"
            for count, label, predicted in matrix.list_misclassifications()[:3]
        ]
        if pairs:
            lines.append(("Mixed up", f"{format_single_line(matrix.field, 30)}: {', '.join(pairs)}"))
    lines += [
        ("Failed", f"{count:,} x {format_single_line(message, 160)}") for count, message in group_failures(data)[:5]
    ]
    width = max(MIN_CAPTION_WIDTH, *(get_display_width(name) for name, _ in lines))
    heading = format_single_line(format_heading(data), 200)
    return "\n".join([heading, *(f"  {_fit_cell(name, width)} {text}" for name, text in lines)])


def format_row_table(data: ReportData, limit: int | None) -> str:
    """Format the first `limit` rows as a table that fits the terminal's width."""
    header, rows = build_row_table(data, limit)
    return format_table(header, rows, len(data.results) - len(rows))


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]], omitted_count: int = 0) -> str:
    """Format a table that fits the terminal's width, followed by the number of omitted rows."""
    available_width = shutil.get_terminal_size((120, 24)).columns - len(COLUMN_SEPARATOR) * (len(header) - 1)
    table = [
        [format_single_line(cell, max(available_width, MIN_COLUMN_WIDTH)) for cell in row] for row in (header, *rows)
    ]
    widths = [max(map(get_display_width, column)) for column in zip(*table, strict=True)]
    while sum(widths) > available_width and max(widths) > MIN_COLUMN_WIDTH:
        widths[widths.index(max(widths))] -= 1
    table.insert(1, ["-" * width for width in widths])
    lines = [COLUMN_SEPARATOR.join(map(_fit_cell, row, widths, strict=True)).rstrip() for row in table]
    if omitted_count:
        lines.append(f"... and {omitted_count:,} more")
    return "\n".join(lines)


def _fit_cell(cell: str, width: int) -> str:
    text = format_single_line(cell, width)
    return text + " " * (width - get_display_width(text))
