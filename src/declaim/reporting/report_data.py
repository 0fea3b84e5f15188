"""The plain data that every view of an evaluation renders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from declaim.core.calibration import Calibration
from declaim.core.usage import Usage
from declaim.tracing.trace import Trace


@dataclass(frozen=True, slots=True, kw_only=True)
class ReportRow:
    """One row. `fields` holds its `inputs` and `labels` in their original order. An unlabelled row has no `scores`."""

    fields: Mapping[str, object]
    inputs: Mapping[str, object]
    labels: Mapping[str, object]
    outputs: Mapping[str, object]
    score: float
    scores: Mapping[str, float]
    confidence: float | None
    error: str | None
    trace: Trace
    field_confidences: Mapping[str, float | None] = field(default_factory=dict)
    feedback: str = ""
    credit: Mapping[str, float] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    judge_usage: Usage = field(default_factory=Usage)
    seconds: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ReportData:
    """The totals and the rows of an evaluation. `latency` is `(p50, p90, p99)`, in seconds."""

    program: str
    metric: str
    score: float
    interval: tuple[float, float]
    scores: Mapping[str, float]
    intervals: Mapping[str, tuple[float, float]]
    model: str | None
    program_hash: str | None
    data_hash: str
    date: datetime | None
    usage: Usage
    judge_usage: Usage
    stored_replies: int
    latency: tuple[float, float, float]
    seconds: float
    calibration: Calibration | None
    valid_labels: Mapping[str, Sequence[object]]
    results: Sequence[ReportRow]

    @property
    def other_metrics(self) -> list[str]:
        return [name for name in self.scores if name != self.metric]

    @property
    def failures(self) -> list[ReportRow]:
        return [row for row in self.results if row.error is not None]
