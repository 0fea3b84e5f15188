"""A ridge regression that estimates how much each demo adds to a candidate's score."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

FIT_ITERATIONS = 25
# Each penalty is the ratio of the noise variance of one score to the prior variance of an effect.
ROW_PENALTY = 1.0
DEMO_PENALTY = 40.0


class ScoreObservation(NamedTuple):
    """The score of a demo set on one row. `demo_keys` identifies the demos."""

    demo_keys: Sequence[Hashable]
    row_hash: bytes
    score: float


def estimate_demo_effects(observations: Sequence[ScoreObservation]) -> dict[Hashable, float]:
    """Fit `score = mean + row effect + sum of demo effects` by coordinate descent, and return the demo effects."""
    indices_by_row: dict[bytes, list[int]] = defaultdict(list)
    indices_by_demo: dict[Hashable, list[int]] = defaultdict(list)
    for index, observation in enumerate(observations):
        indices_by_row[observation.row_hash].append(index)
        for key in observation.demo_keys:
            indices_by_demo[key].append(index)
    residuals = [observation.score for observation in observations]

    def update_effect(effect: float, indices: Sequence[int], penalty: float) -> float:
        step = (sum(residuals[index] for index in indices) - penalty * effect) / (len(indices) + penalty)
        for index in indices:
            residuals[index] -= step
        return effect + step

    row_effects = dict.fromkeys(indices_by_row, 0.0)
    demo_effects = dict.fromkeys(indices_by_demo, 0.0)
    for _ in range(FIT_ITERATIONS):
        update_effect(0.0, range(len(residuals)), 0.0)  # the mean, which has no penalty
        for row_hash, indices in indices_by_row.items():
            row_effects[row_hash] = update_effect(row_effects[row_hash], indices, ROW_PENALTY)
        for key, indices in indices_by_demo.items():
            demo_effects[key] = update_effect(demo_effects[key], indices, DEMO_PENALTY)
    return demo_effects
