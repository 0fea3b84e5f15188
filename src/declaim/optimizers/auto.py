"""`optimize`: the default optimizer, which combines demo selection and instruction search."""

from dataclasses import dataclass
from importlib import import_module
from math import inf
from typing import TYPE_CHECKING, Any

from declaim.agents.base import tools_of
from declaim.core.atomic_write import StrPath
from declaim.evaluation.scoring import MetricFunction
from declaim.evaluation.statistics import get_percentile
from declaim.lm.lm import LM
from declaim.modules.module import Module
from declaim.optimizers.base import Optimizer
from declaim.optimizers.bootstrap import BootstrapOptimizer, DemoBootstrapper
from declaim.optimizers.classifier_search import ClassifierSearch
from declaim.optimizers.engine.candidate import Candidate
from declaim.optimizers.engine.demos import build_demo_pool, has_input_and_output, select_labeled_demos
from declaim.optimizers.engine.racing import race_candidates
from declaim.optimizers.engine.search import PROBE_ROWS, SearchState
from declaim.optimizers.engine.training_rows import TrainingRow, shuffle_copy
from declaim.optimizers.gepa.evolution import ReflectiveEvolution
from declaim.optimizers.gepa.reflection import Reflector
from declaim.runtime.budget import Budget

if TYPE_CHECKING:
    from declaim.embeddings.embedder import Embedder, EmbedderLike

DEFAULT_MAX_ROLLOUTS = 1_500  # For a search without a budget.
MAX_STEPS_WITHOUT_IMPROVEMENT = 12
MAX_HELD_OUT_FRACTION = 0.2
MAX_VALIDATION_FRACTION = 0.4
VALIDATION_PASSES = 8  # The validation set is sized so that the budget covers this many passes.
MIN_ROWS_TO_HOLD_OUT = 10
MIN_ROWS_TO_SPLIT = 40  # With fewer, the same rows train and validate, and each is scored without its own demo.
SMALL_DEMO_COUNT = 4
LARGE_DEMO_COUNT = 16
HELD_OUT_BATCH_SIZE = 16
THRESHOLD_BUDGET_FRACTION = 0.4  # Of the rollouts that remain after the original is scored.
MAX_THRESHOLD_ROLLOUTS = 160
MIN_MODEL_SHARE_TO_EVOLVE = 0.15  # If fewer rows reach the model, a better instruction cannot repay its search.


def optimize[M: Module](
    program: M,
    *,
    trainset: object,
    metric: MetricFunction,
    valset: object = None,
    budget: Budget | None = None,
    run_dir: StrPath | None = None,
    prompt_model: LM | None = None,
    embedder: EmbedderLike | None = None,
    display_summary: bool = True,
    **options: Any,
) -> M:
    """Return an optimized copy of `program` that scores at least as high as the original on the validation rows.

    The search holds out some rows, races balanced, nearest and bootstrapped demos, and spends the remaining budget on
    instructions. On a tie, the shorter prompt wins. Finally, it scores the original and the result on the held-out
    rows, for `report_of(result)`.

    A predictor whose outputs are all labels also gets a classifier, which answers the rows on which it is at least as
    good as the model.

    Args:
        program: The program to optimize. It is not modified.
        trainset: The rows from which demos and instructions are derived.
        metric: A function or module of `(example, pred)` that returns a bool, a number or a `Score`.
        valset: The rows on which candidates are compared. By default, a part of `trainset`.
        budget: A hard limit on all model calls, including those on the held-out rows.
        run_dir: A directory that stores each reply, the best state and the report. A second run resumes from it.
        prompt_model: The LM that writes instructions. By default, the configured LM.
        embedder: An `Embedder`, a model name or a function, with which the classifier is a regression on embeddings.
            By default, it is a vote among the nearest rows.
        display_summary: Whether to print the report's summary on stderr at the end, if `display_progress` is set.
        **options: The options that all optimizers share, such as `seed` and `num_threads`.
    """
    if embedder is not None:
        import_module("declaim.modules.classifier.features")  # reports a missing extra before any request
        from declaim.embeddings.embedder import coerce_embedder

        embedder = coerce_embedder(embedder)
    optimizer = _AutoOptimizer(metric, prompt_model, embedder, display_summary, budget=budget, run_dir=run_dir)
    return optimizer.compile(program, trainset=trainset, valset=valset, **options)


@dataclass(eq=False, repr=False)
class _AutoOptimizer(Optimizer):
    metric: MetricFunction
    prompt_model: LM | None
    embedder: Embedder | None
    display_summary: bool

    @property
    def _prints_report(self) -> bool:
        return self.display_summary

    @property
    def name(self) -> str:
        return "optimize"

    def _run_search(self, search: SearchState) -> None:
        tracker = search.budget_tracker
        reflector = Reflector(search, self.prompt_model)
        unique_rows = list({row.input_hash: row for row in shuffle_copy(search.train_rows, search.rng)}.values())
        search.announce_plan(_estimate_rollouts(search))
        pool_rows = _split_rows(search, unique_rows)
        reserved_rollouts = 2 * len(search.held_out_rows)
        with tracker.stop_on_exhaustion(reserved_rollouts=reserved_rollouts):
            search.score_candidates([search.original], search.validation_rows)
            search.set_best_candidate(search.original)
        classifiers = ClassifierSearch(search, pool_rows, self.embedder)
        if classifiers.threshold_searches:
            threshold_rollouts = THRESHOLD_BUDGET_FRACTION * max(tracker.remaining_rollouts - reserved_rollouts, 0)
            reserved_rollouts += int(min(threshold_rollouts, MAX_THRESHOLD_ROLLOUTS))
        with tracker.stop_on_exhaustion(reserved_rollouts=reserved_rollouts):
            if not _has_perfect_score(search):
                candidates = [*_build_labeled_candidates(search, pool_rows), *_build_bootstrapped_candidates(search)]
                race_candidates(search, candidates, base_rows=len(search.validation_rows) / 4)
        winner = classifiers.choose_candidate()
        if classifiers.get_model_share(winner) >= MIN_MODEL_SHARE_TO_EVOLVE and not _has_perfect_score(search):
            previous_best = search.best
            with tracker.stop_on_exhaustion(reserved_rollouts=reserved_rollouts):
                _evolve_instructions(search, reflector)
            if search.best != previous_best:
                winner = classifiers.choose_candidate()
        search.set_best_candidate(winner)
        classifiers.update_summary()
        with tracker.stop_on_exhaustion():
            _score_held_out_rows(search)
        classifiers.score_baseline()


def _estimate_rollouts(search: SearchState) -> float:
    row_count: float = len(search.validation_rows)
    if not search.has_valset:
        row_count = min(row_count, max(MIN_ROWS_TO_SPLIT, 0.3 * row_count))
    rollout_count = VALIDATION_PASSES * (row_count + MAX_STEPS_WITHOUT_IMPROVEMENT)
    if search.budget_tracker.remaining_rollouts == inf:
        return min(rollout_count, DEFAULT_MAX_ROLLOUTS)
    return rollout_count


def _split_rows(search: SearchState, rows: list[TrainingRow]) -> list[TrainingRow]:
    """Set the training, validation and held-out rows, sized to the budget. Return the rows that are not held out."""
    tracker = search.budget_tracker
    if not search.has_valset:
        search.validation_rows = rows
    search.probe_original()
    remaining_rollouts = tracker.remaining_rollouts
    is_limited = remaining_rollouts < inf
    total_rollouts = tracker.rollout_count + (remaining_rollouts if is_limited else DEFAULT_MAX_ROLLOUTS)
    rows_per_pass = total_rollouts / VALIDATION_PASSES
    validation_count = max(PROBE_ROWS, int(rows_per_pass))
    if len(rows) >= MIN_ROWS_TO_HOLD_OUT:
        valset_hashes = {row.input_hash for row in search.validation_rows} if search.has_valset else set()
        eligible_rows = [row for row in reversed(rows) if row.input_hash not in valset_hashes]
        search.held_out_rows = eligible_rows[: int(min(MAX_HELD_OUT_FRACTION * len(rows), rows_per_pass))]
    held_out_hashes = {row.input_hash for row in search.held_out_rows}
    pool_rows = [row for row in rows if row.input_hash not in held_out_hashes]
    search.train_rows = pool_rows
    if search.has_valset:
        # The budget must cover two full passes and a race.
        if is_limited and len(search.validation_rows) > total_rollouts / 3:
            search.validation_rows = search.validation_rows[: 2 * validation_count]
    elif len(pool_rows) < MIN_ROWS_TO_SPLIT:
        search.validation_rows = pool_rows[:validation_count]
    else:
        validation_count = min(validation_count, int(MAX_VALIDATION_FRACTION * len(pool_rows)))
        search.validation_rows = pool_rows[:validation_count]
        search.train_rows = pool_rows[validation_count:]
    return pool_rows


def _has_perfect_score(search: SearchState) -> bool:
    return set(search.get_scores(search.best)) == {1} and search.max_score == 1


def _build_labeled_candidates(search: SearchState, pool_rows: list[TrainingRow]) -> list[Candidate]:
    examples = [row.example for row in pool_rows]
    pools = {
        path: build_demo_pool(predictor, examples, SMALL_DEMO_COUNT) for path, predictor in search.predictors.items()
    }

    def build_nearest_candidate(k: int) -> Candidate:
        changes = {path: {"nearest": pool.with_k(k)} for path, pool in pools.items() if pool}
        return search.original.with_changes(f"the nearest {k} demos", changes)

    def build_balanced_candidate(count: int) -> Candidate:
        changes = {}
        for path, predictor in search.predictors.items():
            rows = shuffle_copy(search.train_rows, search.rng)
            labeled_rows = [row for row in rows if has_input_and_output(predictor, row.example)]
            demos = select_labeled_demos(predictor, labeled_rows, count, balanced=True)
            if demos:
                changes[path] = {"demos": demos}
        return search.original.with_changes(f"up to {count} balanced demos", changes)

    return [
        build_nearest_candidate(SMALL_DEMO_COUNT),
        build_balanced_candidate(LARGE_DEMO_COUNT),
        build_nearest_candidate(2 * SMALL_DEMO_COUNT),
        build_balanced_candidate(SMALL_DEMO_COUNT),
    ]


def _build_bootstrapped_candidates(search: SearchState) -> list[Candidate]:
    """Bootstrap demos if some step has tools or unlabeled fields. Otherwise, an accepted run only repeats its row."""
    field_names = vars(search.train_rows[0].example).keys()
    predictors = search.predictors.values()
    if all(predictor.signature.fields.keys() <= field_names and not tools_of(predictor) for predictor in predictors):
        return []
    upper_quartile = get_percentile(sorted(search.get_scores(search.original)), 75)
    threshold = upper_quartile if upper_quartile > 0 else None
    options = BootstrapOptimizer(metric_threshold=threshold, max_labeled_demos=SMALL_DEMO_COUNT)
    bootstrapper = DemoBootstrapper(search, options)
    tracker = search.budget_tracker
    with tracker.stop_on_exhaustion():
        row_count = int(min(tracker.remaining_rollouts / 5, len(search.validation_rows) + LARGE_DEMO_COUNT))
        bootstrapper.collect_runs(search.train_rows[:row_count], 2 * SMALL_DEMO_COUNT)
    if not bootstrapper.runs:
        return []
    selections = [(bootstrapper.runs, SMALL_DEMO_COUNT), (bootstrapper.runs[::-1], 2 * SMALL_DEMO_COUNT)]
    return [
        search.original.with_changes(f"up to {count} bootstrapped demos", bootstrapper.select_demos(runs, count))
        for runs, count in selections
    ]


def _evolve_instructions(search: SearchState, reflector: Reflector) -> None:
    tracker = search.budget_tracker
    evolution = ReflectiveEvolution(search, reflector)
    max_rollouts = inf
    if tracker.remaining_rollouts == inf:
        max_rollouts = DEFAULT_MAX_ROLLOUTS - tracker.rollout_count
    evolution.evolve_population(
        lambda: evolution.steps_without_improvement < MAX_STEPS_WITHOUT_IMPROVEMENT, max_rollouts
    )


def _score_held_out_rows(search: SearchState) -> None:
    """Score the original and the best candidate in small batches, so that an exhausted budget leaves paired scores."""
    candidates = list(dict.fromkeys([search.original, search.best]))
    max_batch_size = max(HELD_OUT_BATCH_SIZE, search.max_concurrency)
    row_count = 0
    while row_count < len(search.held_out_rows):
        affordable_rows = search.budget_tracker.remaining_rollouts / len(candidates) / 2
        row_count += int(max(1, min(max_batch_size, affordable_rows)))
        search.score_candidates(candidates, search.held_out_rows[:row_count])
