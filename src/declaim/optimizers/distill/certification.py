"""Certify a confidence threshold with an exact test on a random sample.

Lowering the threshold can only add disagreements, so there is one highest threshold that breaks the guarantee. A
threshold at or below it is certified only if the sample has at most `max_disagreements` above it, and the sample size
makes that event's probability at most `FAILURE_PROBABILITY`. No correction for multiple tests is needed.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from math import floor
from typing import NamedTuple

from declaim.core.errors import ConfigurationError

FAILURE_PROBABILITY = 0.05
# Exceeds the rounding differences between batched and single estimates, so that equal inputs are treated equally.
THRESHOLD_MARGIN = 1e-4


class SamplingPlan(NamedTuple):
    """The number of random rows to label, and the number of them on which the classifier may disagree."""

    sample_size: int
    max_disagreements: int

    @property
    def tolerated_rate(self) -> float:
        """The true disagreement rate that passes the test about half of the time."""
        return (self.max_disagreements + 2 / 3) / max(self.sample_size, 1)


def validate_min_agreement(min_agreement: object) -> None:
    """Raise `ConfigurationError` unless `min_agreement` is a fraction that a sample can certify."""
    if not isinstance(min_agreement, float) or not 0 < min_agreement < 1:
        raise ConfigurationError(f"min_agreement must be a number > 0 and < 1, such as 0.95, got {min_agreement!r}.")


def plan_sample_for_future_rows(min_agreement: float, target_size: float) -> SamplingPlan:
    """Plan a test of the agreement on new rows from the sample's distribution.

    Args:
        min_agreement: The agreement to certify.
        target_size: The preferred sample size. Only the smallest valid plan may exceed it.
    """
    from scipy.stats import binom

    max_size = int(1000 / (1 - min_agreement))
    return _choose_plan(lambda errors, size: binom.cdf(errors, size, 1 - min_agreement), max_size, target_size)


def plan_sample_for_fixed_rows(
    min_agreement: float, row_count: int, candidate_count: int, target_size: float
) -> SamplingPlan:
    """Plan a test of the agreement over one file, in which every row that the program answers agrees.

    Args:
        min_agreement: The agreement to certify.
        row_count: The number of rows in the file.
        candidate_count: The number of rows that the classifier could answer, from which the sample is drawn.
        target_size: The preferred sample size. Only the smallest valid plan may exceed it.
    """
    from scipy.stats import hypergeom

    failing_count = floor(round((1 - min_agreement) * row_count, 6)) + 1
    if failing_count > candidate_count:
        return SamplingPlan(0, 0)
    return _choose_plan(
        lambda errors, size: hypergeom.cdf(errors, candidate_count, failing_count, size), candidate_count, target_size
    )


def _choose_plan(get_pass_probability: Callable[[int, int], float], max_size: int, target_size: float) -> SamplingPlan:
    """Return the largest plan within `target_size`. Each plan has the smallest sample for its `max_disagreements`."""

    def build_plan(max_disagreements: int) -> SamplingPlan:
        def is_valid_size(size: int) -> bool:
            return get_pass_probability(max_disagreements, size) <= FAILURE_PROBABILITY

        return SamplingPlan(bisect_left(range(max_size + 1), True, key=is_valid_size), max_disagreements)

    plan = build_plan(0)
    while True:
        larger_plan = build_plan(plan.max_disagreements + 1)
        if larger_plan.sample_size > min(target_size, max_size):
            return plan
        plan = larger_plan


def certify_threshold(plan: SamplingPlan, disagreement_confidences: Iterable[float]) -> float:
    """Return the lowest certified confidence threshold, given the confidence of each disagreement in the sample."""
    confidences = sorted(disagreement_confidences, reverse=True)
    if len(confidences) <= plan.max_disagreements:
        return 0.0
    return confidences[plan.max_disagreements] + THRESHOLD_MARGIN
