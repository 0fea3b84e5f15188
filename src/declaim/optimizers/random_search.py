"""BootstrapFewShotWithRandomSearch: random demo sets, recombined and then raced."""

from collections import Counter
from dataclasses import KW_ONLY, dataclass
from math import ceil
from statistics import fmean

from declaim.evaluation.scoring import MetricFunction
from declaim.optimizers.bootstrap import ESTIMATED_ROLLOUTS_PER_RUN, AcceptedRun, BootstrapOptimizer, DemoBootstrapper
from declaim.optimizers.engine.candidate import Candidate, ParamChanges, get_source_hash
from declaim.optimizers.engine.demos import select_labeled_demos
from declaim.optimizers.engine.racing import estimate_race_cost, race_candidates
from declaim.optimizers.engine.recombination import FINALIST_COUNT, DemoRecombiner, estimate_recombination_cost
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.engine.training_rows import shuffle_copy
from declaim.optimizers.options import normalize_init_options

CANDIDATES_PER_STOP_CHECK = 4
FIXED_SET_COUNT = 2  # the first runs, and labeled demos
FINAL_ROWS_FRACTION = 0.4  # the share of the validation rows on which the final race can afford every finalist
# With less data, the effects of single demos cannot be estimated, and the sets are only raced.
MIN_SETS_TO_RECOMBINE = 8
MIN_ROWS_TO_RECOMBINE = 30


@normalize_init_options
@dataclass(eq=False, repr=False)
class BootstrapFewShotWithRandomSearch(BootstrapOptimizer):
    """Score random draws of labeled and bootstrapped demos, recombine the best, and race them against the original.

    It also takes the options of `BootstrapFewShot`.

    Args:
        metric: Scores the candidates, and decides which teacher runs become demos.
        num_candidate_programs: The number of random draws.
        stop_at_score: A score from 0 to 100. The search ends when a candidate reaches it on all validation rows.
    """

    metric: MetricFunction | None = None
    _: KW_ONLY
    num_candidate_programs: int = 16
    stop_at_score: float | None = None

    _option_minimums = {**BootstrapOptimizer._option_minimums, "num_candidate_programs": 0}

    def _run_search(self, search: SearchState) -> None:
        bootstrapper = DemoBootstrapper(search, self)
        set_count = self.num_candidate_programs + FIXED_SET_COUNT
        bootstrap_cost = min(
            ESTIMATED_ROLLOUTS_PER_RUN * bootstrapper.get_target_run_count(set_count),
            len(search.train_rows) * self.max_rounds,
        )
        row_count = len(search.validation_rows)
        final_rows = FINAL_ROWS_FRACTION * row_count
        recombination_cost = estimate_recombination_cost(set_count, row_count)
        recombination_cost += estimate_race_cost(FINALIST_COUNT + 1, row_count, final_rows)
        can_recombine = (
            self.stop_at_score is None and set_count >= MIN_SETS_TO_RECOMBINE and row_count >= MIN_ROWS_TO_RECOMBINE
        )
        search_cost = recombination_cost if can_recombine else estimate_race_cost(set_count + 1, row_count)
        search.announce_plan(bootstrap_cost + search_cost)
        candidates = bootstrapper.build_demo_sets(set_count)
        candidates[FIXED_SET_COUNT:] = self._draw_diverse_sets(search, bootstrapper.runs)
        if self.stop_at_score is not None:
            _race_until_score(search, candidates, self.stop_at_score)
        elif can_recombine and search.budget_tracker.check_affordable(recombination_cost):
            finalists = DemoRecombiner(search, candidates, self.max_bootstrapped_demos).select_finalists()
            race_candidates(search, finalists, base_rows=final_rows)
        else:
            race_candidates(search, candidates)

    def _draw_diverse_sets(self, search: SearchState, runs: list[AcceptedRun]) -> list[Candidate]:
        """Draw `num_candidate_programs` sets, each from the rows that the earlier sets have used least."""
        use_counts: Counter[tuple[str, bytes]] = Counter()
        candidates = []
        for number in range(1, self.num_candidate_programs + 1):
            run_count = ceil(search.rng.random() * self.max_bootstrapped_demos)
            changes: ParamChanges = {}
            for path, predictor in search.predictors.items():
                rows = shuffle_copy(search.train_rows, search.rng)
                rows.sort(key=lambda row: use_counts[path, row.input_hash])
                demos_by_row = {run.row.input_hash: run.demos[path] for run in runs if path in run.demos}
                run_hashes = list(dict.fromkeys(row.input_hash for row in rows if row.input_hash in demos_by_row))
                del run_hashes[run_count:]
                demos = [demos_by_row[row_hash] for row_hash in run_hashes]
                other_rows = [row for row in rows if row.input_hash not in run_hashes]
                labeled_count = self.max_labeled_demos - len(demos)
                demos += select_labeled_demos(predictor, other_rows, labeled_count, balanced=number % 2 == 1)
                use_counts.update((path, get_source_hash(demo)) for demo in demos)
                changes[path] = {"demos": demos}
            candidates.append(search.original.with_changes(f"demo set {number}", changes))
        return candidates


def _race_until_score(search: SearchState, candidates: list[Candidate], target_score: float) -> None:
    for start in range(0, len(candidates), CANDIDATES_PER_STOP_CHECK):
        race_candidates(search, candidates[start : start + CANDIDATES_PER_STOP_CHECK])
        (scores,) = search.score_candidates([search.best], search.validation_rows)
        if 100 * fmean(scores) >= target_score:
            return
