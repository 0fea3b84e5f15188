"""Propose an instruction that defines each label of an output, from the training rows that have the label.

This takes no rollouts and shows the model no wrong output. The reply has one field for each label, because a small
model that writes a whole instruction often omits most labels.
"""

from collections.abc import Sequence
from typing import Any, TypedDict, cast

from declaim.optimizers.engine.proposer import Proposer
from declaim.optimizers.engine.row_formatting import format_fields, quote_text
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.engine.training_rows import TrainingRow, shuffle_copy
from declaim.reporting.formatting import format_value
from declaim.signatures.fields import InputField, OutputField
from declaim.signatures.labels import list_labels
from declaim.signatures.signature import Signature

MAX_LABELS = 30  # More definitions do not fit in a reply of 1,024 tokens.
MAX_ROWS_PER_LABEL = 5
MAX_EXAMPLE_CHARACTERS = 12_000  # Divided among the labels. Each label gets at least one row.

type RowsByLabel = dict[str, list[TrainingRow]]


class DefineLabels(Signature):
    """The examples are grouped by their correct label. Define each label in one short sentence: say what its examples
    have in common that the others lack. Use general words that also fit new inputs. Do not quote an example."""

    task: str = InputField()
    examples: str = InputField()
    definitions: dict[str, str] = OutputField()


def _group_rows_by_label(search: SearchState, path: str) -> dict[str, RowsByLabel]:
    """Return the training rows by label, for each output of the predictor at `path` whose labels can be defined."""
    groups = {}
    for name, field in search.predictors[path].signature.output_fields.items():
        rows_by_label: RowsByLabel = {_format_label(label): [] for label in list_labels(field.annotation)}
        if not rows_by_label:
            continue
        for row in search.train_rows:
            labels = row.labels
            if name in labels and _format_label(labels[name]) in rows_by_label:
                rows_by_label[_format_label(labels[name])].append(row)
        rows_by_label = {label: rows for label, rows in rows_by_label.items() if rows}
        if 2 <= len(rows_by_label) <= MAX_LABELS:
            groups[name] = rows_by_label
    return groups


def propose_label_definitions(proposer: Proposer, path: str) -> str | None:
    """Return the student's instruction at `path`, followed by definitions. Return None if there are none."""
    search = proposer.search
    instruction = search.predictors[path].instruction
    sections = []
    for name, rows_by_label in _group_rows_by_label(search, path).items():
        definitions = _request_definitions(proposer, path, rows_by_label)
        if definitions:
            lines = [f"- {label}: {definition}" for label, definition in definitions.items()]
            sections.append("\n".join([f"Choose {name} by these definitions:", *lines]))
    if not sections:
        return None
    text = "\n\n".join([instruction, *sections])
    return text if proposer.validator.accept_text(text, instruction) else None


def _request_definitions(proposer: Proposer, path: str, rows_by_label: RowsByLabel) -> dict[str, str]:
    search = proposer.search
    max_length = MAX_EXAMPLE_CHARACTERS // len(rows_by_label)
    groups = []
    for label, rows in rows_by_label.items():
        lines = _format_examples(search, path, shuffle_copy(rows, search.rng)[:MAX_ROWS_PER_LABEL], max_length)
        groups.append("\n".join([f"Label {quote_text(label)}:", *lines]))
    definitions_type = cast(Any, TypedDict)("Definitions", dict.fromkeys(rows_by_label, str))
    signature = DefineLabels.with_updated_fields("definitions", definitions_type)
    request = {"task": search.predictors[path].instruction, "examples": "\n\n".join(groups)}
    (proposal,) = proposer.request_proposals(proposer.add_length_limit(signature), [request])
    if proposal is None:
        return {}
    return {label: " ".join(text.split()) for label, text in proposal.definitions.items() if text.strip()}


def _format_examples(search: SearchState, path: str, rows: Sequence[TrainingRow], max_length: int) -> list[str]:
    """Return a line for each leading row that fits in `max_length` characters, and at least one."""
    input_names = search.predictors[path].signature.input_fields
    lines: list[str] = []
    for row in rows:
        fields = vars(row.example)
        inputs = row.inputs  # The inputs of a later step are unknown without a rollout, unless the row labels them.
        if input_names.keys() <= fields.keys():
            inputs = {name: fields[name] for name in input_names}
        values = format_fields(inputs)
        parts = [
            quote_text(value) if len(values) == 1 else f"{name}: {quote_text(value)}" for name, value in values.items()
        ]
        line = f"- {', '.join(parts)}"
        if lines and sum(map(len, lines)) + len(line) > max_length:
            break
        lines.append(line)
    return lines


def _format_label(label: object) -> str:
    return "null" if label is None else format_value(label)
