"""The state of one optimizer run: memoized rollout results, the best candidate and the spend."""

import logging
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from random import Random
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from declaim.core.errors import ConfigurationError, ContextWindowExceededError, DeclaimError, LMRefusalError
from declaim.core.terminal_escape import escape_control_characters
from declaim.evaluation.errors import MAX_LEADING_FAILURES, EvaluationError, FailureMonitor, describe_error
from declaim.evaluation.evaluate import DEFAULT_THREADS
from declaim.evaluation.scoring import MetricAdapter, RowResult
from declaim.modules.module import Module
from declaim.modules.state.params import Params
from declaim.modules.traversal import get_tunable_predictors
from declaim.optimizers.engine.budget_tracker import BudgetTracker, estimate_calls_per_rollout, format_plan
from declaim.optimizers.engine.candidate import Candidate, build_program
from declaim.optimizers.engine.classifier_summary import ClassifierSummary
from declaim.optimizers.engine.label_conflicts import apply_labels
from declaim.optimizers.engine.request_deduplication import RequestDeduplicator
from declaim.optimizers.engine.rollouts import RolloutJob, run_rollout_jobs
from declaim.optimizers.engine.training_rows import TrainingRow, shuffle_copy
from declaim.reporting.formatting import format_single_line
from declaim.runtime.calls import use_interceptor
from declaim.runtime.progress import open_progress_bar
from declaim.tools.approval import StrictApprover, approving, current_approver
from declaim.tracing.reply_log import ReplyLog

if TYPE_CHECKING:
    from declaim.optimizers.base import Optimizer

BEST_STATE_FILE = "best.json"
PROBE_ROWS = 3
# A search aborts early if every rollout has failed after this many rollouts and candidates.
MIN_ROLLOUTS_TO_ABORT = 100
MIN_CANDIDATES_TO_ABORT = 4
MIN_PROPOSALS_TO_ABORT = 10

_PROMPT_DEPENDENT_ERRORS = ContextWindowExceededError.__name__, LMRefusalError.__name__
_logger = logging.getLogger("declaim")


@dataclass(frozen=True, eq=False)
class RolloutConfig:
    """The program and the settings of a rollout: the student's or a teacher's. `bootstrap` gives the metric a trace."""

    program: Module
    settings: Mapping[str, Any] = field(default_factory=dict)
    bootstrap: bool = False


class Rollout(NamedTuple):
    """One run of a candidate on a row. A `sample_index` above 0 requests a new sample."""

    candidate: Candidate
    row: TrainingRow
    sample_index: int = 0


class RolloutKey(NamedTuple):
    """The key under which the result of a rollout is memoized."""

    config: RolloutConfig
    candidate: Candidate
    row_hash: bytes
    sample_index: int


class SearchState:
    """Run and memoize the rollouts of one search, and track its best candidate.

    Optimizers make decisions only between batches and from complete batches, so completion order has no effect.

    Args:
        options: The optimizer.
        student: The program to optimize. It is copied.
        metric: The metric.
        train_rows: The rows from which demos and proposals are derived.
        validation_rows: The rows on which candidates are compared. With None, the training rows.
    """

    def __init__(
        self,
        options: Optimizer,
        student: Module,
        metric: MetricAdapter,
        train_rows: list[TrainingRow],
        validation_rows: list[TrainingRow] | None,
    ) -> None:
        self.options = options
        self.metric = metric
        self.student = RolloutConfig(student.deepcopy())
        self.predictors = dict(get_tunable_predictors(self.student.program))
        if not self.predictors:
            cause = "all of its predictors are frozen; call .unfreeze() on the parts to tune"
            if not student.predictors():
                cause = "it holds no predictor. One that is created inside `forward` is not found"
            raise ConfigurationError(f"There is nothing to tune in {type(student).__name__}: {cause}.")
        self.label_corrections = apply_labels(self.predictors.values(), [*train_rows, *(validation_rows or ())])
        self.rng = Random(options.seed)
        self.train_rows = train_rows
        self.has_valset = validation_rows is not None
        self.validation_rows = shuffle_copy(validation_rows or train_rows, self.rng)
        self.held_out_rows: list[TrainingRow] = []
        self.original = Candidate(Params.of(self.student.program), "original")
        self.best = self.original
        self.best_history = [(0, self.original)]  # Each best candidate, with the calls spent when it became the best.
        self.scored_candidates: dict[Candidate, None] = {}
        self.budget_tracker = BudgetTracker(options.budget, estimate_calls_per_rollout(student))
        self.shared_replies = RequestDeduplicator(self.budget_tracker)
        self.max_concurrency = options.num_threads or DEFAULT_THREADS
        self.failure_score = 0.0
        self.max_score = -inf  # Over all rollouts; shows whether 1 is the maximum of the metric's scale.
        self.failed_rollout_count = 0
        self.failed_proposal_count = 0
        self.proposal_count = 0
        self.plan = ""
        self.classifier_summary: ClassifierSummary | None = None
        self._results: dict[RolloutKey, RowResult] = {}
        self._last_error: Exception | None = None
        self._last_proposal_error: Exception | None = None
        self._approver = current_approver.get()
        self._failure_monitor = FailureMonitor(sys.maxsize, options.max_errors)
        self._exit_stack = ExitStack()
        self._reply_log: ReplyLog | None = None
        self._saved_candidate: Candidate | None = None
        self._progress_bar: Any = None
        self._best_score_text = ""

    @contextmanager
    def enter_scopes(self) -> Iterator[None]:
        """Apply the budget, the approval policy and the run directory to the block, and save the best state."""
        with self._exit_stack as stack:
            stack.enter_context(self.budget_tracker.enforce_budgets())
            stack.enter_context(approving(StrictApprover(self._approver)))
            if self.options.run_dir is not None:
                reply_log = ReplyLog(self.options.run_dir, self.budget_tracker.charge_replayed_reply)
                self._reply_log = stack.enter_context(closing(reply_log))
                stack.enter_context(use_interceptor(reply_log))
                self._save_best_state()
            with self.budget_tracker.stop_on_exhaustion():
                yield
            self._update_progress()
            self._raise_if_all_failed(min_rollouts=1)
            self._raise_if_all_proposals_failed(min_proposals=1)
            self._save_best_state(is_final=True)

    def announce_plan(self, rollout_count: float, proposal_count: int = 0) -> None:
        """Print the expected calls and the tools, and start the progress bar. Call it before the first rollout."""
        options = self.options
        expected_calls = round(rollout_count * self.budget_tracker.calls_per_rollout) + proposal_count
        max_calls = self.budget_tracker.get_remaining("lm_calls")
        has_approver = self._approver is not None
        programs = filter(None, [self.student.program, getattr(options, "teacher", None)])
        self.plan = format_plan(options.name, expected_calls, max_calls, programs, has_approver=has_approver)
        if options.display_progress:
            print(self.plan, file=sys.stderr, flush=True)
        bar = open_progress_bar(int(min(expected_calls, max_calls)), options.name, options.display_progress)
        self._progress_bar = self._exit_stack.enter_context(bar)

    def run_rollouts(self, rollouts: Sequence[Rollout], config: RolloutConfig | None = None) -> list[RowResult]:
        """Return the result of each rollout, under `config` or as the student.

        Rollouts that are not memoized run concurrently, grouped by candidate so that prefix caches hit.
        """
        config = config or self.student
        keys = [RolloutKey(config, candidate, row.content_hash, index) for candidate, row, index in rollouts]
        candidates = dict.fromkeys(key.candidate for key in keys)
        candidate_indices = {candidate: index for index, candidate in enumerate(candidates)}
        pending = {key: rollout for key, rollout in zip(keys, rollouts, strict=True) if key not in self._results}
        if pending:
            pending_keys = sorted(pending, key=lambda key: candidate_indices[key.candidate])
            # The first rollouts complete before any other starts, so that a defect stops the search at a fixed cost.
            leading_count = self._count_leading_rollouts()
            for batch_keys in filter(None, [pending_keys[:leading_count], pending_keys[leading_count:]]):
                results = self._execute_rollouts([pending[key] for key in batch_keys], config)
                self._results.update(zip(batch_keys, results, strict=True))
                self._raise_if_program_is_defective()
            if len(self.scored_candidates) >= MIN_CANDIDATES_TO_ABORT or config.bootstrap:
                self._raise_if_all_failed(min_rollouts=MIN_ROLLOUTS_TO_ABORT)
        return [self._results[key] for key in keys]

    def _count_leading_rollouts(self) -> int:
        """Return how many more rollouts must fail before the program can be considered defective, or else 0."""
        if self.options.max_errors is not None or self.failed_rollout_count < len(self._results):
            return 0
        return max(MAX_LEADING_FAILURES - len(self._results), 0)

    def _raise_if_program_is_defective(self) -> None:
        if self.options.max_errors is not None or len(self._results) != MAX_LEADING_FAILURES:
            return
        errors = [result.error for result in self._results.values() if result.error]
        if len(errors) == MAX_LEADING_FAILURES and _is_deterministic_failure(errors):
            raise EvaluationError(
                f"The first {len(errors)} rollouts all failed in the program's own code, so the search stopped "
                f"(max_errors= allows more). The last: {describe_error(errors[-1])}"
            ) from errors[-1]

    def _execute_rollouts(self, rollouts: list[Rollout], config: RolloutConfig) -> list[RowResult]:
        tracker = self.budget_tracker
        jobs = [
            RolloutJob(
                program=config.program if candidate.program is None else candidate.program,
                params=candidate.get_params_for_row(row),
                row=row,
                settings=config.settings,
                sample_index=sample_index,
                bootstrap=config.bootstrap,
                failure_score=self.failure_score,
            )
            for candidate, row, sample_index in rollouts
        ]
        results_by_index: dict[int, RowResult] = {}

        def record_result(index: int, result: RowResult) -> None:
            results_by_index[index] = result
            no_reply_error = _get_no_reply_error(result)
            if no_reply_error:
                result.error = no_reply_error
                result.score = self.failure_score
            if result.error and (self.options.max_errors is not None or no_reply_error):
                self._failure_monitor.record_failure(tracker.rollout_count + index, result.error)
            self._update_progress()

        def create_scope(index: int) -> AbstractContextManager[None]:
            return self.shared_replies.deduplicate_rollout(rollouts[index].row.input_hash)

        try:
            run_rollout_jobs(
                jobs,
                self.metric,
                max_concurrency=self.max_concurrency,
                ray=self.options.ray,
                create_scope=create_scope,
                on_result=record_result,
            )
        finally:
            self._save_best_state()
        results = [results_by_index[index] for index in range(len(jobs))]
        for result in results:
            if result.error:
                self._record_rollout_failure(result.error)
        self._update_score_range(results)
        tracker.rollout_count += len(jobs)
        tracker.calls_per_rollout = max(self.shared_replies.request_count / tracker.rollout_count, 1)
        return results

    def _update_score_range(self, results: list[RowResult]) -> None:
        scores = [result.score for result in results if not result.error]
        self.max_score = max([self.max_score, *scores])
        # With negative scores, such as a negated loss, a failure must not outscore an answer.
        if min(scores, default=0) < min(self.failure_score, 0):
            self.failure_score = min(scores)
            for result in (*results, *self._results.values()):
                if result.error:
                    result.score = self.failure_score

    def _record_rollout_failure(self, error: Exception) -> None:
        self.failed_rollout_count += 1
        self._last_error = error
        if self.options.provide_traceback:
            _logger.error("A rollout failed", exc_info=error)
        elif self.failed_rollout_count == 1:
            _logger.warning(
                "A rollout failed; the report counts any more. %s", format_single_line(describe_error(error), 500)
            )

    def _raise_if_all_failed(self, *, min_rollouts: int) -> None:
        rollout_count = self.budget_tracker.rollout_count + self.budget_tracker.excluded_rollout_count
        if self._last_error and self.failed_rollout_count == rollout_count and rollout_count >= min_rollouts:
            cause = describe_error(self._last_error)
            raise EvaluationError(f"All {rollout_count} rollouts failed. The last: {cause}") from self._last_error

    def score_candidates(self, candidates: Sequence[Candidate], rows: Sequence[TrainingRow]) -> list[list[float]]:
        """Return the score of each candidate on each row."""
        self.scored_candidates.update(dict.fromkeys(candidates))
        results = iter(self.run_rollouts([Rollout(candidate, row) for candidate in candidates for row in rows]))
        return [[next(results).score for _ in rows] for _ in candidates]

    def probe_original(self) -> None:
        """Score the original on a few rows, to detect a broken setup and measure the cost of a rollout."""
        row_count = int(max(1, min(PROBE_ROWS, self.budget_tracker.remaining_rollouts / 8)))
        self.score_candidates([self.original], self.validation_rows[:row_count])

    def get_results(self, candidate: Candidate, rows: Sequence[TrainingRow] | None = None) -> list[RowResult]:
        """Return the memoized results on `rows` (by default, the validation rows), up to the first unscored row."""
        results = []
        for row in self.validation_rows if rows is None else rows:
            result = self._results.get(RolloutKey(self.student, candidate, row.content_hash, 0))
            if result is None:
                break
            results.append(result)
        return results

    def get_report_rows(self) -> list[TrainingRow]:
        """Return the rows on which the report compares the original and the best: held-out ones, if any were scored."""
        rows = self.held_out_rows if self.get_results(self.best, self.held_out_rows) else self.validation_rows
        return rows[: min(len(self.get_results(candidate, rows)) for candidate in (self.original, self.best))]

    def get_scores(self, candidate: Candidate) -> list[float]:
        """Return the memoized scores on the validation rows, up to the first unscored row."""
        return [result.score for result in self.get_results(candidate)]

    def count_scored_rows(self, candidate: Candidate) -> int:
        """Return the number of leading validation rows on which `candidate` has been scored."""
        return len(self.get_results(candidate))

    def record_proposal_failure(self, error: Exception) -> None:
        """Count a failed proposal, and log it if it is the first."""
        self.failed_proposal_count += 1
        self._last_proposal_error = error
        if self.failed_proposal_count == 1:
            cause = escape_control_characters(describe_error(error))
            _logger.warning("A proposal failed and was skipped; the report counts any more. %s", cause)
        self._raise_if_all_proposals_failed(min_proposals=MIN_PROPOSALS_TO_ABORT)

    def _raise_if_all_proposals_failed(self, *, min_proposals: int) -> None:
        error = self._last_proposal_error
        failed_count = self.failed_proposal_count
        if error and self.options.needs_proposals and failed_count >= max(self.proposal_count, min_proposals):
            raise EvaluationError(f"All {failed_count} proposals failed. The last: {describe_error(error)}") from error

    def set_best_candidate(self, candidate: Candidate) -> None:
        """Make `candidate` the result of the search if it ends now."""
        if candidate != self.best:
            self.best = candidate
            self.best_history.append((self.budget_tracker.spent.lm_calls, candidate))
        scores = self.get_scores(candidate)
        self._best_score_text = f"best {100 * fmean(scores):.1f} on {len(scores)} rows, " if scores else ""
        self._save_best_state()
        self._update_progress()

    def build_best_program(self) -> Module:
        """Return a frozen copy of the student with the params of the best candidate."""
        return build_program(self.student.program if self.best.program is None else self.best.program, self.best.params)

    def _save_best_state(self, *, is_final: bool = False) -> None:
        if self._reply_log is None or self._saved_candidate == self.best:
            return
        path = Path(self._reply_log.path).with_name(BEST_STATE_FILE)
        # While a resumed search replays stored replies, the file holds a later candidate than `self.best`.
        if is_final or self._reply_log.live_count or not path.exists():
            self.build_best_program().save(path)
            self._saved_candidate = self.best

    def _update_progress(self) -> None:
        bar = self._progress_bar
        if bar is None:
            return
        calls, tokens, usd, _ = self.budget_tracker.spent
        cost = f", ${usd:,.4f}" if usd else ""
        bar.set_postfix_str(f"{self._best_score_text}{calls:,} calls, {tokens:,} tokens{cost}", refresh=False)
        bar.total = max(getattr(bar, "total", 0), calls)  # The initial total is an estimate.
        bar.update(calls - getattr(bar, "n", calls))


def _is_deterministic_failure(errors: Sequence[Exception]) -> bool:
    """Return whether `errors`, from different rollouts, show a defect in the program or its inputs, not in replies."""
    if all(isinstance(error, TypeError | AttributeError | NameError) for error in errors):  # includes InputError
        return True
    return not isinstance(errors[0], DeclaimError) and len(set(map(describe_error, errors))) == 1


def _get_no_reply_error(result: RowResult) -> Exception | None:
    """Return why a rollout received no reply, even if the program caught the error.

    Return None if it received a reply, or if a different prompt could avoid the error.
    """
    exchanges = result.trace.exchanges
    for exchange in exchanges:
        if exchange.reply or (exchange.error and exchange.error.type in _PROMPT_DEPENDENT_ERRORS):
            return None
    if result.error or not exchanges:
        return result.error
    return EvaluationError(f"The program caught its model's error. {exchanges[-1].error}")
