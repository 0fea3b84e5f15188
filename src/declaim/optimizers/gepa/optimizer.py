"""GEPA: reflection on traces and feedback, with a Pareto front over rows."""

from dataclasses import KW_ONLY, dataclass
from math import log2
from typing import Literal

from declaim.core.errors import ConfigurationError
from declaim.evaluation.scoring import MetricFunction
from declaim.lm.lm import LM
from declaim.optimizers.base import PRESET_CANDIDATE_COUNTS, AutoPreset, Optimizer
from declaim.optimizers.engine.search import SearchState
from declaim.optimizers.gepa.evolution import ReflectiveEvolution
from declaim.optimizers.gepa.reflection import InstructionProposer, Reflector, list_components
from declaim.optimizers.options import normalize_init_options

# While the executed rollouts are below this fraction of the limit, the search may exceed the nominal limit.
TARGET_ROLLOUT_FRACTION = 0.52
MIN_VALIDATION_PASSES = 4  # The validation rows are truncated until the limit allows this many passes.


@normalize_init_options
@dataclass(eq=False, repr=False)
class GEPA(Optimizer):
    """Evolve instructions and tool descriptions by reflecting on traces and feedback (Agrawal et al. 2025).

    A parent is drawn from the candidates that have the top score on some validation row. An LM rewrites one of its
    texts from a few training rollouts, and a child that scores higher on those rows joins the population. Two
    lineages that improved different texts are merged.

    At most one of `auto`, `max_full_evals` and `max_metric_calls` sets the length of the search. Rollouts saved by
    racing and memoization count toward it, so the search takes the steps of the published method at a lower cost.
    With none of them, it runs until the `lm_calls` of `budget` are exhausted, or as for `auto="light"`.

    Args:
        metric: Scores the candidates. If it takes `pred_name`, it is also called for feedback on each predictor.
        auto: A preset for the length of the search.
        max_full_evals: The length of the search, in passes over the training and validation rows.
        max_metric_calls: The length of the search, in rollouts.
        reflection_lm: The LM that rewrites texts. By default, the configured LM.
        reflection_minibatch_size: The number of training rows per reflection.
        instruction_proposer: A function that replaces `reflection_lm`. It takes `candidate`, `reflective_dataset` and
            `components_to_update`, and returns the new texts by component name.
        candidate_selection_strategy: Whether a parent is drawn from the Pareto front or is the current best.
        component_selector: Whether each step rewrites one text in rotation or all texts.
        skip_perfect_score: Whether to skip reflection on a minibatch in which every row reaches `perfect_score`.
        perfect_score: The maximum score of the metric.
        failure_score: The score of a rollout that fails.
        use_merge: Whether to merge lineages.
        max_merge_invocations: The maximum number of merges to try.
    """

    metric: MetricFunction | None = None
    _: KW_ONLY
    auto: AutoPreset | None = None
    max_full_evals: int | None = None
    max_metric_calls: int | None = None
    reflection_lm: LM | None = None
    reflection_minibatch_size: int = 3
    instruction_proposer: InstructionProposer | None = None
    candidate_selection_strategy: Literal["pareto", "current_best"] = "pareto"
    component_selector: Literal["round_robin", "all"] = "round_robin"
    skip_perfect_score: bool = True
    perfect_score: float = 1.0
    failure_score: float = 0.0
    use_merge: bool = True
    max_merge_invocations: int = 5

    needs_proposals = True
    _option_minimums = {
        "max_full_evals": 1,
        "max_metric_calls": 1,
        "reflection_minibatch_size": 1,
        "max_merge_invocations": 0,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if len([*filter(None, [self.auto, self.max_full_evals, self.max_metric_calls])]) > 1:
            raise ConfigurationError("GEPA takes only one of auto, max_full_evals and max_metric_calls.")

    def _run_search(self, search: SearchState) -> None:
        search.failure_score = self.failure_score
        max_rollouts = self._get_max_rollouts(search)
        search.validation_rows = search.validation_rows[: max(max_rollouts // MIN_VALIDATION_PASSES, 1)]
        evolution = ReflectiveEvolution(
            search,
            Reflector(search, self.reflection_lm, self.instruction_proposer),
            minibatch_size=self.reflection_minibatch_size,
            perfect_score=self.perfect_score if self.skip_perfect_score else None,
            max_merges=self.max_merge_invocations if self.use_merge else 0,
            use_pareto_front=self.candidate_selection_strategy == "pareto",
            update_all_components=self.component_selector == "all",
        )
        row_count = len(search.validation_rows)
        target_rollouts = TARGET_ROLLOUT_FRACTION * max_rollouts
        expected_proposals = max_rollouts // (row_count + 4 * self.reflection_minibatch_size)
        search.announce_plan(target_rollouts + row_count, expected_proposals)

        def should_continue() -> bool:
            if search.budget_tracker.rollout_count < target_rollouts:
                return evolution.nominal_rollouts < 2 * max_rollouts
            return evolution.nominal_rollouts < max_rollouts

        evolution.evolve_population(should_continue, max_rollouts)

    def _get_max_rollouts(self, search: SearchState) -> int:
        row_count = len(search.validation_rows)
        if self.max_metric_calls:
            return self.max_metric_calls
        if self.max_full_evals:
            train_count = len(search.train_rows) if search.has_valset else 0
            return self.max_full_evals * (row_count + train_count)
        if not self.auto and self.budget and self.budget.lm_calls:
            return 3 * self.budget.lm_calls  # Terminates even a search in which every rollout is memoized.
        # The cost of a Bayesian search with the same preset: minibatches of 35, and a full evaluation every 5 trials.
        candidate_count = PRESET_CANDIDATE_COUNTS[self.auto or "light"]
        trial_count = int(max(4 * len(list_components(search)) * log2(candidate_count), 1.5 * candidate_count))
        return 5 * candidate_count + 35 * trial_count + row_count * ((trial_count + 1) // 5 + 2)
