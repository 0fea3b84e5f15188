"""The relation between the confidence and the correctness of predictions, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class CoveragePoint(NamedTuple):
    """The share of all rows whose confidence is at least `min_confidence`, and the share of those that is correct."""

    min_confidence: float
    coverage: float
    accuracy: float


class CalibrationBin(NamedTuple):
    """The rows whose confidence is in one tenth of the range from 0 to 1."""

    mean_confidence: float
    accuracy: float
    row_count: int


@dataclass(frozen=True, slots=True)
class Calibration:
    """The relation between confidence and correctness. A row is correct if it scored at least 1.

    Args:
        row_count: The number of rows that have a confidence.
        auroc: The probability that a correct row has a higher confidence than an incorrect one; ties count half.
            None unless there are rows of both kinds.
        expected_error: The mean absolute difference between confidence and accuracy over `bins`, weighted by rows.
        bins: The non-empty bins, by increasing confidence.
        curve: One point for each distinct confidence, by increasing coverage.
    """

    row_count: int
    auroc: float | None
    expected_error: float
    bins: Sequence[CalibrationBin] = field(repr=False)
    curve: Sequence[CoveragePoint] = field(repr=False)
