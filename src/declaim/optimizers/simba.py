"""SIMBA: stochastic introspective mini-batch ascent."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from math import exp, inf
from statistics import fmean
from typing import Any, NamedTuple

from declaim.core.validation import require_positive
from declaim.evaluation.errors import describe_error
from declaim.evaluation.scoring import MetricFunction, RowResult
from declaim.evaluation.statistics import get_percentile
from declaim.lm.lm import LM
from declaim.optimizers.base import Optimizer
from declaim.optimizers.bootstrap import extract_demos
from declaim.optimizers.engine.candidate import Candidate
from declaim.optimizers.engine.proposer import Proposer, describe_step, extract_steps
from declaim.optimizers.engine.racing import race_candidates
from declaim.optimizers.engine.row_formatting import format_fields
from declaim.optimizers.engine.search import Rollout, RolloutConfig, SearchState
from declaim.optimizers.engine.training_rows import TrainingRow, iter_minibatches, shuffle_copy
from declaim.optimizers.options import normalize_init_options
from declaim.signatures.fields import InputField, OutputField
from declaim.signatures.signature import Signature

SAMPLE_INDICES_PER_STEP = 1000


class Contrast(Signature):
    """Runs of a program on the same inputs scored differently. Work out which steps made the difference, and give
    each of those a rule that would lead it to the better behaviour on inputs like these. A step sees only its own
    rule, and none of these runs, so do not quote the inputs. When one run is missing, learn from the other."""

    steps: dict[str, str] = InputField(desc="each step's instruction")
    inputs: dict[str, str] = InputField()
    labels: dict[str, str] = InputField()
    better_run: dict[str, Any] | None = InputField()
    worse_run: dict[str, Any] | None = InputField()
    discussion: str = OutputField()
    module_advice: dict[str, str] = OutputField(desc="a rule by step name; leave out steps that did well")


class RowSamples(NamedTuple):
    """The sampled runs on one row, sorted by descending score."""

    row: TrainingRow
    runs: list[RowResult]

    def get_priority(self) -> tuple[float, float, float]:
        """Return the sort key: the score range, the best score, and the best score's margin over the mean."""
        scores = [run.score for run in self.runs]
        return scores[0] - scores[-1], scores[0], scores[0] - fmean(scores)


@normalize_init_options
@dataclass(eq=False, repr=False)
class SIMBA(Optimizer):
    """Sample several runs of each row in a minibatch, and learn from the rows whose scores vary most.

    Each new candidate adds either the best run as a demo, or a rule that an LM derives from the best and the worst
    run. The best new candidate of each step races the current best.

    Args:
        metric: Scores the runs.
        bsize: The number of rows per step.
        num_candidates: The number of runs per row.
        max_steps: The number of steps.
        max_demos: The maximum number of demos per predictor.
        prompt_model: The LM that writes rules. By default, the configured LM.
        teacher_settings: Settings that apply to one run of each row, such as `{"lm": larger_model}`.
        temperature_for_sampling: The softmax temperature for drawing the candidates to run.
        temperature_for_candidates: The softmax temperature for drawing the candidates to extend.
    """

    metric: MetricFunction | None = None
    _: KW_ONLY
    bsize: int = 32
    num_candidates: int = 6
    max_steps: int = 8
    max_demos: int = 4
    prompt_model: LM | None = None
    teacher_settings: Mapping[str, object] | None = None
    temperature_for_sampling: float = 0.2
    temperature_for_candidates: float = 0.2

    _option_minimums = {"bsize": 1, "num_candidates": 1, "max_steps": 1, "max_demos": 0}

    def _run_search(self, search: SearchState) -> None:
        require_positive("temperature_for_sampling", self.temperature_for_sampling)
        require_positive("temperature_for_candidates", self.temperature_for_candidates)
        tracker = search.budget_tracker
        proposer = Proposer(search, self.prompt_model)
        rollouts_per_row = 2 * self.num_candidates + 1
        batch_size = min(self.bsize, len(search.train_rows))
        expected_rollouts = self.max_steps * (rollouts_per_row * batch_size + len(search.validation_rows))
        search.announce_plan(expected_rollouts, self.max_steps * self.num_candidates // 2)
        search.probe_original()
        batch_size = int(max(1, min(batch_size, tracker.remaining_rollouts / (3 * rollouts_per_row))))
        teacher = search.student
        if self.teacher_settings:
            teacher = RolloutConfig(search.student.program, self.teacher_settings)
        pool = {search.original: 0.0}  # The mean minibatch score of each candidate.
        batches = iter_minibatches(search.train_rows, batch_size, search.rng)
        for step in range(1, self.max_steps + 1):
            batch = next(batches)
            step_cost = rollouts_per_row * batch_size + search.count_scored_rows(search.best)
            if step > 1 and not tracker.check_affordable(step_cost):
                return
            samples = self._sample_runs(search, teacher, pool, batch, step)
            children = list(dict.fromkeys(self._create_children(search, proposer, pool, samples, step)))
            pool |= zip(children, map(fmean, search.score_candidates(children, batch)), strict=True)
            children.sort(key=lambda child: (-pool[child], child.prompt_length))
            race_candidates(search, children[:1], base_rows=len(search.validation_rows))

    def _draw_candidate(self, search: SearchState, pool: Mapping[Candidate, float], temperature: float) -> Candidate:
        top_candidates = sorted(pool, key=pool.__getitem__, reverse=True)[: self.num_candidates]
        top_score = pool[top_candidates[0]]
        weights = {
            candidate: exp((pool[candidate] - top_score) / temperature)
            for candidate in (*top_candidates, search.original)
        }
        return search.rng.choices(list(weights), list(weights.values()))[0]

    def _sample_runs(
        self,
        search: SearchState,
        teacher: RolloutConfig,
        pool: Mapping[Candidate, float],
        batch: list[TrainingRow],
        step: int,
    ) -> list[RowSamples]:
        rollouts = []
        for run_index in range(self.num_candidates):
            sample_index = step * SAMPLE_INDICES_PER_STEP + run_index if run_index else 0
            for row in batch:
                candidate = self._draw_candidate(search, pool, self.temperature_for_sampling)
                rollouts.append(Rollout(candidate, row, sample_index))
        results = search.run_rollouts(rollouts[: len(batch)], teacher) + search.run_rollouts(rollouts[len(batch) :])
        runs_by_row: dict[TrainingRow, list[RowResult]] = defaultdict(list)
        for rollout, result in zip(rollouts, results, strict=True):
            runs_by_row[rollout.row].append(result)
        samples = [RowSamples(row, sorted(runs, key=lambda run: -run.score)) for row, runs in runs_by_row.items()]
        return sorted(samples, key=RowSamples.get_priority, reverse=True)

    def _create_children(
        self,
        search: SearchState,
        proposer: Proposer,
        pool: Mapping[Candidate, float],
        samples: Sequence[RowSamples],
        step: int,
    ) -> list[Candidate]:
        scores = sorted(run.score for sample in samples for run in sample.runs)
        low = get_percentile(scores, 10)
        high = get_percentile(scores, 90)
        demo_sources = []
        if self.max_demos:
            demo_sources = [sample for sample in samples if sample.runs[0].score > low or low == high > 0]
        rule_sources = [sample for sample in samples if sample.runs[-1].score < max(high, 1)]
        child_count = min(self.num_candidates + 1, len(demo_sources) + len(rule_sources))
        children = []
        rule_parents = []
        requests = []
        for number in range(1, child_count + 1):
            parent = self._draw_candidate(search, pool, self.temperature_for_candidates)
            if demo_sources and (not rule_sources or search.rng.random() < 0.5):
                children.append(self._add_demo(search, parent, demo_sources.pop(0), f"demo {step}.{number}"))
            else:
                rule_parents.append((parent, f"rule {step}.{number}"))
                requests.append(_build_contrast_request(search, parent, rule_sources.pop(0)))
        proposals = proposer.request_proposals(proposer.add_length_limit(Contrast), requests)
        for (parent, label), proposal in zip(rule_parents, proposals, strict=True):
            if proposal is not None:
                child = _append_rules(proposer, parent, proposal.module_advice, label)
                if child is not None:
                    children.append(child)
        return children

    def _add_demo(self, search: SearchState, parent: Candidate, sample: RowSamples, label: str) -> Candidate:
        changes = {}
        for path, demo in extract_demos(search, sample.row, sample.runs[0], -inf).demos.items():
            other_demos = shuffle_copy(parent.get_params_for_row(sample.row)[path].demos or (), search.rng)
            changes[path] = {"demos": [*other_demos[: self.max_demos - 1], demo]}
        return parent.with_changes(label, changes)


def _build_contrast_request(search: SearchState, parent: Candidate, sample: RowSamples) -> dict[str, object]:
    best_run = sample.runs[0]
    worst_run = sample.runs[-1]
    instructions = {
        describe_step(path, predictor): parent.params[path].instruction for path, predictor in search.predictors.items()
    }
    return {
        "steps": instructions,
        "inputs": format_fields(sample.row.inputs),
        "labels": format_fields(sample.row.labels),
        "better_run": _describe_run(best_run) if best_run.score > worst_run.score else None,
        "worse_run": _describe_run(worst_run),
    }


def _describe_run(run: RowResult) -> dict[str, object]:
    feedback = describe_error(run.error) if run.error else run.feedback
    return {"steps": extract_steps(run), "score": run.score, **format_fields({"feedback": feedback})}


def _append_rules(proposer: Proposer, parent: Candidate, advice: Mapping[str, str], label: str) -> Candidate | None:
    """Append each rule to the instruction of its predictor. Return None if `advice` is invalid."""
    search = proposer.search
    rules = {name.partition(" (")[0]: rule.strip() for name, rule in advice.items() if rule.strip()}
    changes = {
        path: {"instruction": f"{parent.params[path].instruction}\n\n{rules[path]}"}
        for path in search.predictors
        if path in rules
    }
    if not changes:
        error = ValueError(f"module_advice names none of the steps {', '.join(search.predictors)}.")
        search.record_proposal_failure(error)
        return None
    for path, change in changes.items():
        if not proposer.validator.accept_text(change["instruction"], search.predictors[path].instruction):
            return None
    return parent.with_changes(label, changes)
