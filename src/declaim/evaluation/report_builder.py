"""Convert an `EvaluationResult` to the plain data that `declaim.reporting` renders."""

from typing import TYPE_CHECKING

from declaim.core.example import Prediction, metadata_of
from declaim.data.examples import get_example_inputs
from declaim.evaluation.calibration import get_row_confidence
from declaim.evaluation.errors import describe_error
from declaim.evaluation.metrics import get_labels, get_outputs
from declaim.evaluation.scoring import RowResult
from declaim.reporting.report_data import ReportData, ReportRow

if TYPE_CHECKING:
    from declaim.evaluation.result import EvaluationResult


def build_report_data(result: EvaluationResult) -> ReportData:
    """Return the totals and the rows of `result` as plain data."""
    return ReportData(
        program=result.program,
        metric=result.metric,
        score=result.score,
        interval=result.interval,
        scores=result.scores,
        intervals=result.intervals,
        model=result.model,
        program_hash=result.program_hash,
        data_hash=result.data_hash,
        date=result.date,
        usage=result.usage,
        judge_usage=result.judge_usage,
        stored_replies=result.stored_replies,
        latency=result.latency,
        seconds=result.seconds,
        calibration=result.calibration,
        valid_labels=result.valid_labels,
        results=[build_report_row(row, result.metric) for row in result.results],
    )


def build_report_row(row: RowResult, metric_name: str = "") -> ReportRow:
    """Return `row` as plain data. `metric_name` is the key of its score if it has no named scores."""
    labels = get_labels(row.example)
    # A result without fields takes the name of the only label.
    default_name = next(iter(labels)) if len(labels) == 1 else "output"
    field_metadata = metadata_of(row.prediction).fields if isinstance(row.prediction, Prediction) else {}
    return ReportRow(
        fields=vars(row.example),
        inputs=get_example_inputs(row.example),
        labels=labels,
        outputs=get_outputs(row.prediction, default_name),
        score=row.score,
        scores=row.scores or {metric_name: row.score},
        confidence=get_row_confidence(row),
        field_confidences={name: metadata.confidence for name, metadata in field_metadata.items()},
        feedback=row.feedback,
        credit=row.credit,
        error=None if row.error is None else describe_error(row.error),
        trace=row.trace,
        usage=row.usage,
        judge_usage=row.judge_usage,
        seconds=row.seconds,
    )
