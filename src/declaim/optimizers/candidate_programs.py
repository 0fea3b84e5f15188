"""The candidates of a search as programs, in the formats of DSPy's `candidate_programs` and `detailed_results`."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from declaim.modules.module import Module
from declaim.optimizers.engine.candidate import Candidate, build_program
from declaim.optimizers.engine.search import SearchState


@dataclass(frozen=True, slots=True)
class DetailedResults:
    """The scored candidates. A race stops scoring a losing candidate early, so `val_subscores` differ in length."""

    candidates: list[Module]
    val_aggregate_scores: list[float]
    val_subscores: list[dict[int, float]]
    total_metric_calls: int
    best_idx: int = 0

    @property
    def best_candidate(self) -> Module:
        return self.candidates[self.best_idx]


class CandidateArchive:
    """The params and validation scores of each candidate: the winner, then the others by row count and score."""

    def __init__(self, search: SearchState) -> None:
        def get_rank(candidate: Candidate) -> tuple[bool, int, float]:
            scores = search.get_scores(candidate)
            return candidate == search.best, len(scores), sum(scores)

        candidates = sorted(filter(search.count_scored_rows, search.scored_candidates), key=get_rank, reverse=True)
        self._entries = [(candidate.label, candidate.params, search.get_scores(candidate)) for candidate in candidates]
        self._rollout_count = search.budget_tracker.rollout_count

    def build_programs(self, program: Module) -> list[dict[str, Any]]:
        """Return each candidate's `label`, `score` from 0 to 100, `subscores`, and `program`, a copy of `program`."""
        return [
            {
                "label": label,
                "score": 100 * fmean(scores),
                "subscores": scores,
                "program": build_program(program, params),
            }
            for label, params, scores in self._entries
        ]

    def build_detailed_results(self, program: Module) -> DetailedResults:
        """Return the candidates as copies of `program`, with scores on the metric's own scale."""
        return DetailedResults(
            [build_program(program, params) for _, params, _ in self._entries],
            [fmean(scores) for _, _, scores in self._entries],
            [dict(enumerate(scores)) for _, _, scores in self._entries],
            self._rollout_count,
        )
