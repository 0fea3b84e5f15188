"""BootstrapFewShot: demos from the teacher runs that the metric accepts (Khattab et al. 2023)."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf, sqrt
from typing import NamedTuple

from declaim.core.errors import ConfigurationError
from declaim.core.example import Example
from declaim.evaluation.metrics import get_outputs
from declaim.evaluation.scoring import MetricFunction, RowResult
from declaim.modules.module import Module
from declaim.modules.state.params import Params
from declaim.optimizers.base import Optimizer
from declaim.optimizers.engine.candidate import Candidate, ParamChanges, SourcedDemo, agree_on_shared_fields
from declaim.optimizers.engine.demos import has_valid_types, select_labeled_demos
from declaim.optimizers.engine.label_conflicts import apply_labels, contradicts_labels
from declaim.optimizers.engine.search import Rollout, RolloutConfig, SearchState
from declaim.optimizers.engine.training_rows import TrainingRow, serialize_fields, shuffle_copy
from declaim.optimizers.options import normalize_init_options
from declaim.runtime.settings import get_setting
from declaim.tracing.trace import Span

ESTIMATED_ROLLOUTS_PER_RUN = 2  # Rollouts per accepted run, for the initial estimate.


class AcceptedRun(NamedTuple):
    """The demos from one rollout, by predictor path. `is_complete` is true if every predictor that ran has one."""

    row: TrainingRow
    demos: dict[str, SourcedDemo]
    is_complete: bool


@dataclass(kw_only=True, eq=False, repr=False)
class BootstrapOptimizer(Optimizer):
    """The base class of the optimizers that bootstrap demos.

    Args:
        teacher: The program whose runs become demos. It needs the student's predictor paths. By default, the student.
        teacher_settings: Settings that apply only to the teacher, such as `{"lm": larger_model}`.
        metric_threshold: The minimum score at which a run becomes a demo. By default, any score above 0, but not a
            partial score with an output that contradicts the row's label.
        max_bootstrapped_demos: The maximum number of demos from runs, per predictor.
        max_labeled_demos: Labeled rows are added until each predictor has this many demos.
        max_rounds: The maximum number of attempts per row. Each later attempt is a new sample.
    """

    teacher: Module | None = None
    teacher_settings: Mapping[str, object] | None = None
    metric_threshold: float | None = None
    max_bootstrapped_demos: int = 4
    max_labeled_demos: int = 16
    max_rounds: int = 1

    _option_minimums = {"max_bootstrapped_demos": 0, "max_labeled_demos": 0, "max_rounds": 1}


class DemoBootstrapper:
    """Run the teacher of `options` on training rows, and build demo sets from the accepted `runs`."""

    def __init__(self, search: SearchState, options: BootstrapOptimizer) -> None:
        self.runs: list[AcceptedRun] = []
        self._search = search
        self._options = options
        program = search.student.program
        if options.teacher is not None:
            validate_teacher(search, options.teacher)
            program = options.teacher.deepcopy()
            apply_labels(program.predictors(), search.train_rows)
        settings = {**search.student.settings, **(options.teacher_settings or {})}
        self._config = RolloutConfig(program, settings, bootstrap=True)
        self._teacher = Candidate(Params.of(program), "teacher")
        predictors = dict(program.named_predictors())
        default_lm = settings.get("lm") or get_setting("lm")
        lms = [predictor.lm or default_lm for predictor in predictors.values()]
        # A list of scripted answers corresponds to the rows in order, and has no latency that concurrency could hide.
        self._is_sequential = any(lm and lm.capabilities.instant for lm in lms)
        if options.max_labeled_demos and not program.frozen:  # An optimized teacher keeps its demos.
            rows = shuffle_copy(search.train_rows, search.rng)
            changes = {
                path: {"demos": select_labeled_demos(predictors[path], rows, options.max_labeled_demos)}
                for path in search.predictors
            }
            self._teacher = self._teacher.with_changes("teacher", changes)

    def collect_runs(self, rows: Sequence[TrainingRow], target_count: int) -> None:
        """Append to `runs` until it has `target_count` accepted runs or `rows` is exhausted."""
        for _ in self.collect_runs_in_batches(rows, target_count):
            pass

    def collect_runs_in_batches(self, rows: Sequence[TrainingRow], target_count: int) -> Iterator[None]:
        """Collect runs as `collect_runs` does, and yield after each batch.

        A batch is never larger than the number of missing runs, so this sends no more requests than a sequential loop.
        """
        search = self._search
        pending_rows = list({row.input_hash: row for row in reversed(rows)}.values())
        retries: list[Rollout] = []
        while pending_rows or retries:
            missing_count = target_count - self._count_accepted_runs()
            if missing_count <= 0:
                return
            batch_size = 1
            if not self._is_sequential:
                batch_size = int(max(1, min(missing_count, search.budget_tracker.remaining_rollouts)))
            batch = retries[:batch_size]
            del retries[:batch_size]
            while pending_rows and len(batch) < batch_size:
                batch.append(Rollout(self._teacher, pending_rows.pop()))
            for rollout, result in zip(batch, search.run_rollouts(batch, self._config), strict=True):
                run = extract_demos(search, rollout.row, result, self._options.metric_threshold)
                if run.demos:
                    self.runs.append(run)
                elif rollout.sample_index + 1 < self._options.max_rounds:
                    retries.append(rollout._replace(sample_index=rollout.sample_index + 1))
            yield

    def _count_accepted_runs(self) -> int:
        complete_count = sum(run.is_complete for run in self.runs)
        min_demo_count = min(sum(path in run.demos for run in self.runs) for path in self._search.predictors)
        return max(complete_count, min_demo_count)

    def select_demos(self, runs: Sequence[AcceptedRun], max_count: int, *, balanced: bool = False) -> ParamChanges:
        """Select up to `max_count` demos per predictor from `runs`, followed by a random draw of other labeled rows."""
        rows = shuffle_copy(self._search.train_rows, self._search.rng)
        changes: ParamChanges = {}
        for path, predictor in self._search.predictors.items():
            selected_runs = [run for run in runs if path in run.demos][:max_count]
            demos = [run.demos[path] for run in selected_runs]
            used_hashes = {run.row.input_hash for run in selected_runs}
            # Rows are hashed lazily, so the filter is skipped when there is nothing to exclude.
            unused_rows = [row for row in rows if row.input_hash not in used_hashes] if used_hashes else rows
            labeled_count = self._options.max_labeled_demos - len(demos)
            demos += select_labeled_demos(predictor, unused_rows, labeled_count, balanced=balanced)
            changes[path] = {"demos": demos}
        return changes

    def get_target_run_count(self, set_count: int) -> int:
        """Return the number of runs to collect for `set_count` demo sets, which share them."""
        return self._options.max_bootstrapped_demos * ceil(sqrt(set_count))

    def build_demo_sets(self, count: int) -> list[Candidate]:
        """Build `count` candidates: the first runs, labeled demos, then random draws with alternating class balance."""
        search = self._search
        max_demos = self._options.max_bootstrapped_demos
        remaining_rollouts = search.budget_tracker.remaining_rollouts
        reserved_rollouts = int(remaining_rollouts * 2 / 3) if remaining_rollouts < inf else 0
        with search.budget_tracker.stop_on_exhaustion(reserved_rollouts=reserved_rollouts):
            self.collect_runs(shuffle_copy(search.train_rows, search.rng), self.get_target_run_count(count))
        candidates = [search.original.with_changes("bootstrapped demos", self.select_demos(self.runs, max_demos))]
        if self._options.max_labeled_demos:
            candidates.append(search.original.with_changes("labelled demos", self.select_demos([], 0)))
        for number in range(1, count - len(candidates) + 1):
            demo_count = ceil(search.rng.random() * max_demos)
            changes = self.select_demos(shuffle_copy(self.runs, search.rng), demo_count, balanced=number % 2 == 1)
            candidates.append(search.original.with_changes(f"demo set {number}", changes))
        return candidates[:count]


def validate_teacher(search: SearchState, teacher: object) -> None:
    """Raise `ConfigurationError` unless `teacher` has every tunable predictor of the student, with its fields."""
    if not isinstance(teacher, Module):
        raise ConfigurationError(f"teacher must be a module, got {teacher!r}. For an LM, use teacher_settings.")
    signatures = {path: predictor.signature for path, predictor in teacher.named_predictors()}
    for path, predictor in search.predictors.items():
        if path not in signatures or not set(predictor.signature.fields) <= set(signatures[path].fields):
            available = ", ".join(f"{name} ({signature.signature})" for name, signature in signatures.items())
            raise ConfigurationError(
                f"The teacher needs a predictor {path!r} ({predictor.signature.signature}). It has: {available}."
            )


def _is_partly_wrong(search: SearchState, row: TrainingRow, result: RowResult) -> bool:
    """Return whether a run has a partial score and contradicts a label. False if `metric_threshold` is set."""
    if getattr(search.options, "metric_threshold", None) is not None or result.score >= max(search.max_score, 1):
        return False
    labels = row.labels
    default_name = next(iter(labels)) if len(labels) == 1 else "output"
    return contradicts_labels(get_outputs(result.prediction, default_name, labels), labels, is_generated=True)


def _find_superseded_span_ids(spans: Sequence[Span], final_outputs: Mapping[str, object]) -> set[str]:
    """Return the predictor calls whose answer was replaced by another call with the same inputs and output names.

    The metric has not scored such an answer, such as the one that a `Cascade` rejected.
    """
    ids_by_task: dict[tuple[object, ...], list[str]] = defaultdict(list)
    returned_ids = set()
    for span in spans:
        if span.kind == "predictor" and not span.error:
            outputs = {name: value for name, value in span.outputs.items() if name != "reasoning"}
            ids_by_task[serialize_fields(span.inputs), *sorted(outputs)].append(span.id)
            if agree_on_shared_fields(final_outputs, outputs):
                returned_ids.add(span.id)
    answered_tasks = [span_ids for span_ids in ids_by_task.values() if not returned_ids.isdisjoint(span_ids)]
    return {span_id for span_ids in answered_tasks for span_id in span_ids} - returned_ids


def find_accepted_spans(
    search: SearchState, row: TrainingRow, result: RowResult, threshold: float | None
) -> dict[str, list[Span]]:
    """Return the steps that reach `threshold`, or that score above 0 for None, for each predictor that ran.

    The credit of a step takes precedence over the score of the row.
    """
    if result.error:
        return {}
    accepted_spans: dict[str, list[Span]] = defaultdict(list)
    row_score = None if _is_partly_wrong(search, row, result) else result.score
    final_outputs = vars(result.prediction) if isinstance(result.prediction, Example) else {}
    superseded_ids = _find_superseded_span_ids(result.trace.spans, final_outputs) - result.credit.keys()
    for span in result.trace.spans:
        if span.id in superseded_ids and span.name not in result.credit:
            continue
        if span.name in search.predictors and span.kind == "predictor" and not span.error:
            spans = accepted_spans[span.name]  # Creates the entry of every predictor that ran.
            credit = result.credit.get(span.id, result.credit.get(span.name, row_score))
            if credit is None:
                continue
            is_accepted = credit > 0 if threshold is None else credit >= threshold
            if is_accepted:
                spans.append(span)
    for path, spans in accepted_spans.items():
        # Of several attempts, as under BestOfN, the metric has scored only the one that was returned.
        spans = [span for span in spans if agree_on_shared_fields(final_outputs, span.outputs)] or spans
        if len(spans) > 1:  # Concurrent steps start in a nondeterministic order.
            spans.sort(key=lambda span: serialize_fields(span.inputs))
        accepted_spans[path] = spans
    return accepted_spans


def extract_demos(search: SearchState, row: TrainingRow, result: RowResult, threshold: float | None) -> AcceptedRun:
    """Extract one demo for each predictor with a step that `find_accepted_spans` returns."""
    accepted_spans = find_accepted_spans(search, row, result, threshold)
    demos = {}
    for path, spans in accepted_spans.items():
        if not spans:
            continue
        span = shuffle_copy(spans, search.rng)[0]
        demo = SourcedDemo.from_row(row, span.inputs, span.outputs)
        vars(demo).setdefault("augmented", True)  # DSPy programs use it to distinguish these from labeled demos.
        if has_valid_types(search.predictors[path], demo):
            demos[path] = demo
    return AcceptedRun(row, demos, is_complete=bool(demos) and len(demos) == len(accepted_spans))


@normalize_init_options
@dataclass(eq=False, repr=False)
class BootstrapFewShot(BootstrapOptimizer):
    """Run a teacher on the training rows in order, and keep each step of the accepted runs as a demo.

    Args:
        metric: Decides which runs are accepted. With `Score(credit=...)`, it accepts or rejects individual steps.
            Without a metric, every run that does not fail is accepted.
        teacher: The program whose runs become demos. It needs the student's predictor paths. By default, the student.
        teacher_settings: Settings that apply only to the teacher, such as `{"lm": larger_model}`.
        metric_threshold: The minimum score at which a run becomes a demo. By default, any score above 0, but not a
            partial score with an output that contradicts the row's label.
        max_bootstrapped_demos: The maximum number of demos from runs, per predictor.
        max_labeled_demos: Labeled rows are added until each predictor has this many demos.
        max_rounds: The maximum number of attempts per row. Each later attempt is a new sample.
    """

    metric: MetricFunction | None = None

    _needs_metric = False

    def _run_search(self, search: SearchState) -> None:
        bootstrapper = DemoBootstrapper(search, self)
        max_demos = self.max_bootstrapped_demos
        search.announce_plan(min(ESTIMATED_ROLLOUTS_PER_RUN * max_demos, len(search.train_rows) * self.max_rounds))

        def update_best_candidate() -> None:
            label = "bootstrapped demos" if bootstrapper.runs else "labelled demos"
            changes = bootstrapper.select_demos(bootstrapper.runs, max_demos)
            search.set_best_candidate(search.original.with_changes(label, changes))

        update_best_candidate()
        run_count = 0
        for _ in bootstrapper.collect_runs_in_batches(search.train_rows, max_demos):
            if len(bootstrapper.runs) > run_count:
                run_count = len(bootstrapper.runs)
                update_best_candidate()
        if max_demos and not bootstrapper.runs:
            logging.getLogger("declaim").warning("The metric accepted no run, so there are no bootstrapped demos.")
