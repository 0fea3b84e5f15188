"""Compare the confidence of predictions with their scores."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from statistics import fmean

from declaim.core.calibration import Calibration, CalibrationBin, CoveragePoint
from declaim.core.example import Prediction, metadata_of
from declaim.evaluation.metrics import get_labels
from declaim.evaluation.scoring import RowResult
from declaim.modules.confidence.options import get_confidence

BIN_COUNT = 10

type _Outcome = tuple[float, bool]  # a row's confidence, and whether the row is correct


def compute_calibration(rows: Sequence[RowResult]) -> Calibration | None:
    """Return the calibration of the `rows` that have a confidence and a score, or None if there are none."""
    outcomes = []
    for row in rows:
        confidence = get_row_confidence(row)
        if confidence is not None:
            outcomes.append((confidence, row.score >= 1))
    if not outcomes:
        return None
    outcomes.sort()
    bins = _build_bins(outcomes)
    total_error = sum(abs(group.mean_confidence - group.accuracy) * group.row_count for group in bins)
    curve = _build_curve(reversed(outcomes), len(rows))
    return Calibration(len(outcomes), _compute_auroc(outcomes), total_error / len(outcomes), bins, curve)


def get_row_confidence(row: RowResult) -> float | None:
    """Return the confidence of the outputs that the example labels, or of all outputs if it labels none."""
    if row.error is not None or not isinstance(row.prediction, Prediction):
        return None
    labeled_names = (get_labels(row.example).keys() & metadata_of(row.prediction).fields.keys()) - {"reasoning"}
    return get_confidence(row.prediction, labeled_names or None)


def _build_bins(ascending_outcomes: Iterable[_Outcome]) -> list[CalibrationBin]:
    bins = []
    for _, group in groupby(ascending_outcomes, lambda outcome: min(int(outcome[0] * BIN_COUNT), BIN_COUNT - 1)):
        confidences, correctness = zip(*group, strict=True)
        bins.append(CalibrationBin(fmean(confidences), fmean(correctness), len(confidences)))
    return bins


def _build_curve(descending_outcomes: Iterable[_Outcome], total_row_count: int) -> list[CoveragePoint]:
    curve = []
    row_count = 0
    correct_count = 0
    for confidence, group in groupby(descending_outcomes, itemgetter(0)):
        for _, is_correct in group:
            row_count += 1
            correct_count += is_correct
        curve.append(CoveragePoint(confidence, row_count / total_row_count, correct_count / row_count))
    return curve


def _compute_auroc(ascending_outcomes: Iterable[_Outcome]) -> float | None:
    correct_count = 0
    incorrect_count = 0
    concordant_pairs = 0.0
    for _, group in groupby(ascending_outcomes, itemgetter(0)):
        correctness = [is_correct for _, is_correct in group]
        tied_correct = correctness.count(True)
        tied_incorrect = correctness.count(False)
        concordant_pairs += tied_correct * (incorrect_count + tied_incorrect / 2)
        correct_count += tied_correct
        incorrect_count += tied_incorrect
    if not (correct_count and incorrect_count):
        return None
    return concordant_pairs / (correct_count * incorrect_count)
