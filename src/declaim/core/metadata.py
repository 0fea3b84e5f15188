"""Prediction metadata, stored separately from the output values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from declaim.core.messages import MediaPart, ToolCall
from declaim.core.usage import Usage

CLASSIFIER_MODEL = "classifier"


@dataclass(frozen=True, slots=True)
class CheckResult:
    """The result of one check or assert on an output field.

    Args:
        label: The name of the check.
        expression: The text of the check's condition.
        passed: Whether the value satisfied the condition.
    """

    label: str
    expression: str
    passed: bool


@dataclass(frozen=True, slots=True)
class FieldMetadata:
    """Parsing metadata of one output field.

    Args:
        raw: The field's text in the reply, before coercion.
        flags: The coercions and lenient parsing rules that were applied.
        checks: The results of the field's checks and asserts.
        confidence: The measured confidence in the value, from 0 to 1, or None if it was not measured.
        probabilities: For a label field (`Literal`, `Enum` or `bool`), the probability of each label, keyed by the
            label as the field returns it. None for other fields, or if it was not measured.
    """

    raw: str
    flags: tuple[str, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    confidence: float | None = None
    probabilities: Mapping[Any, float] | None = field(default=None, hash=False)


@dataclass(frozen=True, slots=True)
class Repair:
    """A rejected reply that was followed by a repair turn.

    Args:
        raw: The text of the rejected reply.
        reason: The description of the validation failure.
    """

    raw: str
    reason: str


@dataclass(frozen=True, slots=True)
class ToolResult:
    """The result of one tool call.

    Args:
        id: The ID of the tool call.
        name: The name of the tool.
        arguments: The arguments of the call.
        value: The tool's return value.
        text: The result as it was sent to the model.
        error: An error code such as "tool_error" or "tool_not_found", or None on success.
        media: The images, audio and files in `value`. `text` refers to them by tags such as `<image 1>`.
        state: JSON data from which a stateful tool restores the effects of this call after a suspension or a replay.
    """

    id: str
    name: str
    arguments: Any
    value: Any
    text: str
    error: str | None = None
    media: Sequence[MediaPart] = ()
    state: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.media, list):  # loaded from JSON
            object.__setattr__(self, "media", tuple(self.media))

    def __setstate__(self, values: list[Any]) -> None:
        ToolResult.__init__(self, *values)  # applies the defaults of the fields that older pickles lack


@dataclass(slots=True)
class Metadata:
    """Metadata of one module call.

    Args:
        raw: The text of the final reply.
        fields: The parsing metadata of each output field, by field name.
        usage_by_model: The usage of every request made during the call, including repair turns, by model name.
        thinking: The model's reasoning text.
        model: The name of the model that replied, or "classifier" if the predictor's classifier answered.
        constrained: Whether the provider enforced the output schema. If False, only the prompt described it.
        cached: Whether the reply came from a cache or a recording.
        repairs: The rejected replies, in order.
        span_id: The ID of the call's span in a trace.
        tool_calls: The tool calls that the model requested.
        tool_results: The results of the tool calls.
        exhausted: Whether an agent reached its step limit and answered from the results collected until then.
    """

    raw: str = ""
    fields: Mapping[str, FieldMetadata] = field(default_factory=dict)
    usage_by_model: Mapping[str, Usage] = field(default_factory=dict)
    thinking: str = ""
    model: str = ""
    constrained: bool = False
    cached: bool = False
    repairs: Sequence[Repair] = ()
    span_id: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_results: Sequence[ToolResult] = ()
    exhausted: bool = False

    @property
    def usage(self) -> Usage:
        """The total usage of all models."""
        return sum(self.usage_by_model.values(), Usage())

    def has_failed_checks(self) -> bool:
        """Return whether any check on any output field failed."""
        return any(not check.passed for metadata in self.fields.values() for check in metadata.checks)
