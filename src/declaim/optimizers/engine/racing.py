"""Racing: candidates run on the same rows in the same order, and are eliminated as evidence accumulates.

Two rules eliminate candidates. A paired test removes those that are significantly worse than the leader, as in CAPO
(Zehle et al. 2025). A quota keeps `survivors x rows` constant, as in successive halving (Karnin et al. 2013), which
bounds the cost.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import ceil, fsum, log

from declaim.evaluation.statistics import estimate_paired_difference
from declaim.optimizers.engine.candidate import Candidate
from declaim.optimizers.engine.search import SearchState

FIRST_ROUND_ROWS = 8
MIN_FIRST_ROUND_ROWS = 3
ROW_GROWTH_FACTOR = 1.35
BASE_ROWS_FRACTION = 0.15  # The default `base_rows`, as a fraction of all rows.
MIN_ROWS_TO_BREAK_TIES = 24  # With fewer rows, a tie with the leader is too uncertain to break by prompt length.
DEFAULT_Z_SCORE = 1.64


def _get_default_base_rows(row_count: int) -> float:
    return max(FIRST_ROUND_ROWS, BASE_ROWS_FRACTION * row_count)


def estimate_race_cost(candidate_count: int, row_count: int, base_rows: float | None = None) -> int:
    """Return an approximate upper bound on the rollouts of a race."""
    base_rows = min(base_rows or _get_default_base_rows(row_count), row_count)
    return ceil(candidate_count * base_rows * (1 + log(min(row_count / base_rows, candidate_count))))


def race_candidates(
    search: SearchState,
    candidates: Iterable[Candidate],
    *,
    max_rows: int | None = None,
    base_rows: float | None = None,
    z_score: float = DEFAULT_Z_SCORE,
) -> None:
    """Race `candidates` against the current best on the validation rows, and make the winner the best candidate.

    The current best is replaced only by a candidate that has been scored on all of its rows.

    Args:
        search: The search.
        candidates: The challengers, most promising first. A tight budget omits the last ones.
        max_rows: The number of leading validation rows to use. By default, all of them.
        base_rows: The quota allows all candidates to run on this many rows, half on twice as many, and so on.
        z_score: The number of standard errors at which the paired test eliminates a candidate.
    """
    tracker = search.budget_tracker
    row_count = len(search.validation_rows)
    if max_rows:
        row_count = min(max_rows, row_count)
    survivors = list(dict.fromkeys([search.best, *candidates]))
    base_rows = base_rows or _get_default_base_rows(row_count)
    remaining_rollouts = tracker.remaining_rollouts
    memoized_count = sum(map(search.count_scored_rows, survivors))
    if not tracker.check_affordable(estimate_race_cost(len(survivors), row_count, base_rows) - memoized_count):
        base_rows = min(base_rows, remaining_rollouts / (2 * len(survivors)))
    quota = len(survivors) * base_rows
    scored_rows = 0
    increment = ceil(min(base_rows, max(FIRST_ROUND_ROWS, row_count * BASE_ROWS_FRACTION / 2)))
    increment = max(MIN_FIRST_ROUND_ROWS, increment)
    while len(survivors) > 1 and scored_rows < row_count:
        target_rows = min(scored_rows + increment, row_count)
        survivors, target_rows = _fit_round_to_budget(search, survivors, target_rows, is_first_round=scored_rows == 0)
        if target_rows <= scored_rows:
            return
        scored_rows = target_rows
        increment = max(FIRST_ROUND_ROWS // 2, ceil(scored_rows * (ROW_GROWTH_FACTOR - 1)))
        round_scores = search.score_candidates(survivors, search.validation_rows[:scored_rows])
        scores = dict(zip(survivors, round_scores, strict=True))
        survivors.sort(key=lambda candidate: (-round(fsum(scores[candidate]), 9), candidate.prompt_length))
        if scored_rows >= search.count_scored_rows(search.best):
            search.set_best_candidate(survivors[0])
        max_survivors = max(1, int(quota / (scored_rows + increment / 2)))
        survivors = _select_survivors(search, survivors, scores, max_survivors, z_score)


def _select_survivors(
    search: SearchState,
    ranked: Sequence[Candidate],
    scores: Mapping[Candidate, list[float]],
    max_survivors: int,
    z_score: float,
) -> list[Candidate]:
    leader_scores = scores[ranked[0]]
    remaining_slots = max_survivors
    survivors = []
    for candidate in ranked:
        if search.count_scored_rows(candidate) > len(leader_scores):  # Its next rows are memoized, and cost nothing.
            survivors.append(candidate)
        elif estimate_paired_difference(scores[candidate], leader_scores, z=z_score).low <= 0:
            is_tied = len(leader_scores) < MIN_ROWS_TO_BREAK_TIES and fsum(scores[candidate]) >= fsum(leader_scores)
            if remaining_slots > 0 or is_tied:
                survivors.append(candidate)
            remaining_slots -= 1
    return survivors


def _fit_round_to_budget(
    search: SearchState, survivors: list[Candidate], target_rows: int, *, is_first_round: bool
) -> tuple[list[Candidate], int]:
    """Drop candidates, and then rows, until the budget covers this round and the rollouts that decide the race."""
    best = search.best
    scored_rows = {candidate: search.count_scored_rows(candidate) for candidate in survivors}
    challengers = [candidate for candidate in survivors if candidate != best]

    def estimate_cost() -> float:
        round_cost = sum(max(target_rows - scored_rows[candidate], 0) for candidate in (best, *challengers))
        # Some challenger must reach the row count of the best candidate in order to replace it.
        reserve: float = min(
            max(scored_rows[best] - max(target_rows, scored_rows[candidate]), 0) for candidate in challengers
        )
        if is_first_round and len(challengers) > 1:
            reserve = max(reserve, round_cost / 2)
        return round_cost + reserve

    while target_rows and not search.budget_tracker.check_affordable(estimate_cost()):
        if len(challengers) > 1:
            challengers.pop()
        else:
            target_rows -= 1
    return [candidate for candidate in survivors if candidate == best or candidate in challengers], target_rows
