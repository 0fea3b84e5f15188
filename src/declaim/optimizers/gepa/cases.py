"""A step's rollout with its feedback, and its form in a reflection request."""

from collections.abc import Sequence
from dataclasses import dataclass

from declaim.optimizers.engine.row_formatting import quote_text


@dataclass(frozen=True)
class ReflectionCase:
    """One call of a predictor, with formatted values. `labels` are those of the training row."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    labels: dict[str, str]
    feedback: str

    def build_record(self) -> dict[str, object]:
        """Return the case as a record of the `reflective_dataset` that a custom proposer receives."""
        return {"Inputs": self.inputs, "Generated Outputs": self.outputs, "Feedback": self.feedback}


def format_cases(cases: Sequence[ReflectionCase]) -> str:
    """Format `cases` with one quoted value on each line."""
    blocks = []
    for number, case in enumerate(cases, 1):
        lines = [f"Case {number}"]
        lines += [f"Input {name}: {quote_text(value)}" for name, value in case.inputs.items()]
        lines += [_format_output(name, value, case.labels.get(name)) for name, value in case.outputs.items()]
        lines.append(f"Feedback: {quote_text(case.feedback)}")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def _format_output(name: str, value: str, label: str | None) -> str:
    if label is None:
        return f"Output {name}: {quote_text(value)}"
    if label == value:
        return f"Output {name}: {quote_text(value)}, as expected"
    # The label comes first, because a small model takes the first value that it reads for the correct one.
    return f"Output {name}: should be {quote_text(label)}, not {quote_text(value)}"
