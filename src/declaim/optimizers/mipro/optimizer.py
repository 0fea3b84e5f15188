"""MIPROv2: Bayesian search over grounded instructions and bootstrapped demos."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from math import log2
from statistics import fmean
from typing import NamedTuple

from declaim.core.errors import ConfigurationError
from declaim.evaluation.scoring import MetricFunction
from declaim.lm.lm import LM
from declaim.optimizers.base import PRESET_CANDIDATE_COUNTS, AutoPreset
from declaim.optimizers.bootstrap import ESTIMATED_ROLLOUTS_PER_RUN, BootstrapOptimizer, DemoBootstrapper
from declaim.optimizers.engine.candidate import Candidate, ParamChanges
from declaim.optimizers.engine.label_definitions import propose_label_definitions
from declaim.optimizers.engine.proposer import Proposer
from declaim.optimizers.engine.racing import FIRST_ROUND_ROWS, MIN_FIRST_ROUND_ROWS, estimate_race_cost, race_candidates
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.mipro.instruction_proposer import (
    RUNS_PER_PROPOSAL,
    describe_program,
    propose_instructions,
    summarize_data,
)
from declaim.optimizers.mipro.tpe_sampler import Combination, CombinationSampler, import_optuna
from declaim.optimizers.options import normalize_init_options

PRESET_VALIDATION_ROWS = {"light": 100, "medium": 300, "heavy": 1000}
VALIDATION_FRACTION = 0.8
MIN_ROWS_TO_SPLIT = 20
BASE_ROWS_FRACTION = 0.2  # The `base_rows` of the final race, as a fraction of `minibatch_size`.


class SearchDimension(NamedTuple):
    """The possible values of one parameter of one predictor. The first value is the student's."""

    path: str
    parameter: str
    values: Sequence[object]


@normalize_init_options
@dataclass(eq=False, repr=False)
class MIPROv2(BootstrapOptimizer):
    """Search combinations of proposed instructions and demo sets with Optuna (Opsahl-Ong et al. 2024).

    Every trial runs on the first rows of one shared minibatch, and the trials then race on the validation rows.
    It also takes the options of `BootstrapFewShot`; with both demo limits at 0, only instructions change.
    It needs the `mipro` extra.

    Args:
        metric: Scores the candidates, and decides which teacher runs become demos.
        prompt_model: The LM that writes instructions. By default, the configured LM.
        task_model: The LM that runs the program. By default, the configured LM.
        auto: A preset for the numbers of candidates, trials and validation rows.
        num_candidates: The number of instructions and of demo sets per predictor. Overrides `auto`.
        num_trials: The number of combinations to try. Overrides `auto`.
        max_labeled_demos: Labeled rows are added until each predictor has this many demos.
        init_temperature: The sampling temperature of `prompt_model`.
        minibatch: If false, each trial runs on all validation rows.
        minibatch_size: Scales the number of rows on which every trial runs.
        minibatch_full_eval_steps: The number of trials between updates of the sampler.
        program_aware_proposer: Whether `prompt_model` receives the program's steps and source code.
        data_aware_proposer: Whether `prompt_model` receives a summary of the data, and defines labels from it.
        tip_aware_proposer: Whether `prompt_model` receives a random writing tip.
        fewshot_aware_proposer: Whether `prompt_model` receives accepted runs.
        view_data_batch_size: The number of rows from which the data summary is written.
    """

    metric: MetricFunction | None = None
    prompt_model: LM | None = None
    task_model: LM | None = None
    _: KW_ONLY
    auto: AutoPreset | None = "light"
    num_candidates: int | None = None
    num_trials: int | None = None
    max_labeled_demos: int = 4
    init_temperature: float | None = None
    minibatch: bool = True
    minibatch_size: int = 35
    minibatch_full_eval_steps: int = 5
    program_aware_proposer: bool = True
    data_aware_proposer: bool = True
    tip_aware_proposer: bool = True
    fewshot_aware_proposer: bool = True
    view_data_batch_size: int = 10

    _option_minimums = BootstrapOptimizer._option_minimums | dict.fromkeys(
        ["num_candidates", "num_trials", "minibatch_size", "minibatch_full_eval_steps", "view_data_batch_size"], 1
    )

    def _run_search(self, search: SearchState) -> None:
        import_optuna()
        if not (self.auto or self.num_candidates):
            raise ConfigurationError("MIPROv2 needs auto= or num_candidates=.")
        if self.task_model:
            search.student = replace(search.student, settings={"lm": self.task_model})
        self._split_rows(search)
        row_count = len(search.validation_rows)
        uses_demos = bool(self.max_bootstrapped_demos or self.max_labeled_demos)
        set_count = self.num_candidates or PRESET_CANDIDATE_COUNTS[self.auto or "light"]
        instruction_count = set_count // 2 if uses_demos and not self.num_candidates else set_count
        dimension_count = len(search.predictors) * (2 if uses_demos else 1)
        trial_count = self.num_trials or int(max(2 * dimension_count * log2(set_count), 1.5 * set_count))
        base_rows = max(MIN_FIRST_ROUND_ROWS, BASE_ROWS_FRACTION * self.minibatch_size) if self.minibatch else row_count
        bootstrapper = DemoBootstrapper(search, self)
        proposer = Proposer(search, self.prompt_model, self.init_temperature)
        bootstrap_cost = ESTIMATED_ROLLOUTS_PER_RUN * bootstrapper.get_target_run_count(set_count)
        race_cost = estimate_race_cost(trial_count + 1, row_count, base_rows)
        search.announce_plan(bootstrap_cost + race_cost, 1 + (instruction_count - 1) * len(search.predictors))
        search.probe_original()
        demo_sets = bootstrapper.build_demo_sets(set_count - 1) if uses_demos else []
        dimensions = self._build_instruction_dimensions(search, proposer, bootstrapper, instruction_count - 1)
        if uses_demos:
            for path in search.predictors:
                values = [candidate.params[path].demos for candidate in (search.original, *demo_sets)]
                dimensions.append(SearchDimension(path, "demos", values))
        self._run_trials(search, dimensions, trial_count, base_rows)

    def _split_rows(self, search: SearchState) -> None:
        rows = search.validation_rows
        if search.has_valset and not self.auto:
            return
        validation_count = PRESET_VALIDATION_ROWS[self.auto or "heavy"]
        if not search.has_valset and len(rows) >= MIN_ROWS_TO_SPLIT:
            validation_count = min(validation_count, int(VALIDATION_FRACTION * len(rows)))
            search.train_rows = rows[validation_count:]
        search.validation_rows = rows[:validation_count]

    def _build_instruction_dimensions(
        self, search: SearchState, proposer: Proposer, bootstrapper: DemoBootstrapper, count: int
    ) -> list[SearchDimension]:
        affordable_count = search.budget_tracker.remaining_rollouts / (FIRST_ROUND_ROWS * len(search.predictors))
        count = int(min(count, affordable_count))
        background = describe_program(search) if self.program_aware_proposer else {}
        if count and self.data_aware_proposer:
            background |= summarize_data(search, proposer, self.view_data_batch_size)
        if count and self.fewshot_aware_proposer and not self.max_bootstrapped_demos:
            bootstrapper.collect_runs(search.train_rows[: FIRST_ROUND_ROWS + RUNS_PER_PROPOSAL], RUNS_PER_PROPOSAL)
        runs = bootstrapper.runs if self.fewshot_aware_proposer else []
        instructions = propose_instructions(search, proposer, count, background, runs, use_tips=self.tip_aware_proposer)
        if count and self.data_aware_proposer:
            for path, texts in instructions.items():
                definitions = propose_label_definitions(proposer, path)
                if definitions:
                    texts.append(definitions)
        return [SearchDimension(path, "instruction", texts) for path, texts in instructions.items()]

    def _run_trials(
        self, search: SearchState, dimensions: list[SearchDimension], trial_count: int, base_rows: float
    ) -> None:
        tracker = search.budget_tracker
        row_count = min(max(FIRST_ROUND_ROWS, base_rows), tracker.remaining_rollouts / (2 * trial_count))
        rows = search.validation_rows[: int(max(MIN_FIRST_ROUND_ROWS, row_count))]
        sampler = CombinationSampler([len(dimension.values) for dimension in dimensions], search.rng)
        candidates: dict[Combination, Candidate] = {}
        scores: dict[Combination, float] = {}
        batch = [(0,) * len(dimensions)]
        while batch:
            for combination in batch:
                label = f"trial {len(candidates)}"
                candidates[combination] = _build_candidate(search.original, label, dimensions, combination)
            batch_scores = search.score_candidates([candidates[combination] for combination in batch], rows)
            scores |= zip(batch, map(fmean, batch_scores), strict=True)
            # All of these rollouts are memoized, so the race only updates the best candidate.
            race_candidates(search, candidates.values(), max_rows=len(rows), base_rows=len(rows))
            remaining_trials = trial_count + 1 - len(candidates)
            affordable_trials = tracker.remaining_rollouts / len(rows) / 1.5  # Reserves budget for the final race.
            batch_size = int(min(self.minibatch_full_eval_steps, remaining_trials, affordable_trials))
            batch = sampler.sample_combinations(batch_size, scores) if batch_size else []
        ranked = sorted(scores, key=lambda combination: -scores[combination])
        race_candidates(search, [candidates[combination] for combination in ranked], base_rows=base_rows)


def _build_candidate(
    original: Candidate, label: str, dimensions: Sequence[SearchDimension], combination: Combination
) -> Candidate:
    if not any(combination):
        return original
    changes: ParamChanges = {}
    for dimension, index in zip(dimensions, combination, strict=True):
        changes.setdefault(dimension.path, {})[dimension.parameter] = dimension.values[index]
    return original.with_changes(label, changes)
