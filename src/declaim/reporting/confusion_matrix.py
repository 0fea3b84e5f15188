"""Confusion matrices for outputs whose labels are classes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Literal, get_origin

from declaim.reporting.formatting import format_value
from declaim.reporting.report_data import ReportRow

MAX_CLASSES = 100
MAX_UNKNOWN_CLASSES = 8
MAX_CLASS_NAME_LENGTH = 60


@dataclass(frozen=True)
class ConfusionMatrix:
    """`cells[label][predicted]` holds row indices. `columns` starts with `labels`, in the same order."""

    field: str
    labels: list[str]
    columns: list[str]
    cells: list[list[list[int]]]

    def list_misclassifications(self) -> list[tuple[int, str, str]]:
        """Return `(count, label, predicted)` for each non-empty off-diagonal cell, most frequent first."""
        pairs = [
            (len(self.cells[label_index][column_index]), label, predicted)
            for label_index, label in enumerate(self.labels)
            for column_index, predicted in enumerate(self.labels)
            if label_index != column_index and self.cells[label_index][column_index]
        ]
        return sorted(pairs, key=lambda pair: -pair[0])


def build_confusion_matrices(rows: Sequence[ReportRow]) -> list[ConfusionMatrix]:
    """Build a matrix for each output that is declared categorical, or whose labels are a few short repeated values."""
    first_row = next((row for row in rows if row.error is None and row.labels), None)
    if first_row is None:
        return []
    matrices = [
        _build_matrix(rows, name, _is_declared_categorical(first_row, name))
        for name in first_row.outputs
        if name in first_row.labels
    ]
    return [matrix for matrix in matrices if matrix]


def _is_declared_categorical(row: ReportRow, name: str) -> bool:
    if isinstance(row.fields[name], bool | Enum):
        return True
    output_fields = [
        span.owner.signature.output_fields for span in row.trace.spans if span.kind == "predictor" and span.owner
    ]
    return any(get_origin(fields[name].annotation) is Literal for fields in output_fields if name in fields)


def _build_matrix(rows: Sequence[ReportRow], name: str, is_categorical: bool) -> ConfusionMatrix | None:
    values = {index: row.fields[name] for index, row in enumerate(rows) if name in row.fields}
    if not all(value is None or isinstance(value, str | int | Enum) for value in values.values()):
        return None
    expected = {index: _format_class_name(value) for index, value in values.items()}
    labels = sorted(set(expected.values()), key=_get_label_sort_key)
    has_repeated_labels = 2 * len(labels) <= len(expected) and max(map(len, labels)) <= MAX_CLASS_NAME_LENGTH
    if len(labels) > MAX_CLASSES or not (is_categorical or has_repeated_labels):
        return None

    canonical_labels = {label.casefold(): label for label in labels} | {label: label for label in labels}
    predicted: dict[int, str | None] = dict.fromkeys(expected)  # None marks a failed row.
    for index in expected:
        if rows[index].error is None:
            class_name = _format_class_name(rows[index].outputs.get(name))
            label = canonical_labels.get(class_name) or canonical_labels.get(class_name.casefold())
            predicted[index] = label or class_name

    unknown_counts = Counter(text for text in predicted.values() if text is not None and text not in canonical_labels)
    columns = [*labels, *(text for text, _ in unknown_counts.most_common(MAX_UNKNOWN_CLASSES))]
    column_indices: dict[str | None, int] = {text: index for index, text in enumerate(columns)}
    other_index = len(columns)
    if len(unknown_counts) > MAX_UNKNOWN_CLASSES:
        columns.append("(other)")
    if None in predicted.values():
        column_indices[None] = len(columns)
        columns.append("(failed)")

    cells: list[list[list[int]]] = [[[] for _ in columns] for _ in labels]
    for index, label in expected.items():
        cells[column_indices[label]][column_indices.get(predicted[index], other_index)].append(index)
    return ConfusionMatrix(name, labels, columns, cells)


def _get_label_sort_key(label: str) -> tuple[int, str]:
    """Sort integers numerically, and before other labels."""
    return (len(label) if label.isdigit() else MAX_CLASS_NAME_LENGTH), label


def _format_class_name(value: object) -> str:
    return format_value(value).strip() or "(empty)"
