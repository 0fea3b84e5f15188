"""Means with confidence intervals that remain valid for small samples and for zero variance."""

from collections.abc import Sequence
from math import ceil, fsum, sqrt
from typing import NamedTuple

Z95 = 1.959963984540054


class Estimate(NamedTuple):
    """A mean and the bounds of its confidence interval."""

    mean: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def to_points(self) -> Estimate:
        """Return the estimate multiplied by 100 and rounded to two decimals."""
        return Estimate(*(round(100 * value, 2) for value in self))


def estimate_mean(scores: Sequence[float], *, z: float = Z95) -> Estimate:
    """Compute Wilson's interval if every score is 0 or 1, and a padded normal interval otherwise."""
    if any(score != 0 and score != 1 for score in scores):
        return _estimate_padded_mean(scores, *_get_score_range(scores), z)
    count = len(scores)
    mean = fsum(scores) / count
    center = (count * mean + z * z / 2) / (count + z * z)
    margin = z * sqrt(count * mean * (1 - mean) + z * z / 4) / (count + z * z)
    low = 0.0 if mean == 0 else center - margin
    high = 1.0 if mean == 1 else center + margin
    return Estimate(mean, low, high)


def estimate_paired_difference(before: Sequence[float], after: Sequence[float], *, z: float = Z95) -> Estimate:
    """Estimate the mean of `after - before`, for two lists of scores on the same rows in the same order."""
    minimum, maximum = _get_score_range([*before, *after])
    differences = [new - old for old, new in zip(before, after, strict=True)]
    return _estimate_padded_mean(differences, minimum - maximum, maximum - minimum, z)


def get_percentile(sorted_values: Sequence[float], percent: float) -> float:
    """Return the nearest-rank percentile of `sorted_values`."""
    return sorted_values[max(ceil(len(sorted_values) * percent / 100) - 1, 0)]


def _get_score_range(scores: Sequence[float]) -> tuple[float, float]:
    return min(0.0, min(scores)), max(1.0, max(scores))


def _estimate_padded_mean(values: Sequence[float], minimum: float, maximum: float, z: float) -> Estimate:
    # The Agresti-Coull adjustment, generalized to any range: z²/2 pseudo-observations at each bound represent rare
    # outcomes that a small sample missed. Without them, identical values would give an interval of zero width.
    padding = z * z / 2
    total = fsum(values)
    count = len(values) + 2 * padding
    center = (total + padding * (minimum + maximum)) / count
    sum_of_squares = fsum([(value - center) ** 2 for value in values])
    sum_of_squares += padding * ((minimum - center) ** 2 + (maximum - center) ** 2)
    margin = z * sqrt(sum_of_squares) / count
    mean = total / len(values)
    return Estimate(mean, min(mean, max(minimum, center - margin)), max(mean, min(maximum, center + margin)))
