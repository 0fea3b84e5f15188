"""The report of an optimizer run."""

import difflib
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from declaim.core.atomic_write import StrPath
from declaim.core.errors import ConfigurationError
from declaim.core.example import get_row_fields
from declaim.core.terminal_escape import escape_control_characters
from declaim.evaluation.result import EvaluationResult
from declaim.evaluation.statistics import Estimate, estimate_mean, estimate_paired_difference
from declaim.modules.module import Module
from declaim.optimizers.candidate_programs import CandidateArchive
from declaim.optimizers.engine.candidate import Candidate
from declaim.optimizers.engine.classifier_summary import ClassifierSummary
from declaim.optimizers.engine.search import SearchState
from declaim.reporting.formatting import format_duration, format_value
from declaim.reporting.html_page import render_sections_page, save_page
from declaim.reporting.html_sections import (
    build_diff_section,
    build_plot_section,
    build_summary_section,
    build_table_section,
    build_text_section,
)
from declaim.reporting.summary import SummaryItem, format_count
from declaim.signatures.labels import dump_valid_labels

REPORT_ATTRIBUTE = "_optimization_report"
MAX_DEMO_VALUE_LENGTH = 300


class CandidateScore(NamedTuple):
    """The score of a candidate, from 0 to 100, and the number of validation rows that it covers."""

    label: str
    score: float
    rows: int


class OptimizationReport:
    """The scores, the spend and the prompt changes of one search. It prints as a summary and the prompt diff.

    Attributes:
        before: The original's score as `(mean, low, high)`, in points with a 95% interval, or None if not measured.
        after: The result's score, in the same form.
        gain: The paired difference of `after` and `before`, in the same form.
        rows: The number of rows on which `before`, `after` and `gain` were measured.
        held_out: Whether those rows were held out from the search. If they were not, `after` is biased upward.
        within_noise: Whether the interval of `gain` includes zero.
        validation: `(label, score, rows)` of the original and the winner, on the validation rows that both ran on.
        candidates: `(label, score, rows)` of every candidate, by descending row count.
        history: `(calls spent, validation score, label)` of each candidate when it became the best.
        spent: `(lm_calls, tokens, usd, seconds)`.
        resumed_calls: The number of calls in `spent` that were served from an earlier run.
        out_of_budget: Whether the budget limited the search.
        failed_rows: The number of rollouts that failed.
        failed_proposals: The number of proposals that failed.
        plan: The estimate that was printed before the first request.
        diff: The prompts before and after, as a unified diff.
        baseline: The score of the classifier with no model, on the same rows as `after`, or None if there is none.
        model_share: The estimated fraction of rows that reach a model, or None if no classifier was considered.
    """

    baseline: Estimate | None = None
    model_share: float | None = None
    _baseline_label = ""
    _classifier_note = ""
    _outcome = ""
    _label_corrections: Sequence[str] = ()

    def __init__(self, search: SearchState) -> None:
        self.optimizer = search.options.name
        self.seed = search.options.seed
        self.metric = None if getattr(search.options, "metric", None) is None else search.metric.name
        self.winner = search.best.label
        self.plan = search.plan
        self._label_corrections = search.label_corrections
        self.spent = search.budget_tracker.spent
        self.resumed_calls = search.budget_tracker.resumed_calls
        self.out_of_budget = search.budget_tracker.out_of_budget
        self.failed_rows = search.failed_rollout_count
        self.failed_proposals = search.failed_proposal_count
        compared = search.original, search.best
        shared_rows = min(map(search.count_scored_rows, compared))
        self.validation = None
        if shared_rows:
            self.validation = tuple(_get_candidate_score(search, candidate, shared_rows) for candidate in compared)
        scores = [
            _get_candidate_score(search, candidate)
            for candidate in search.scored_candidates
            if search.count_scored_rows(candidate)
        ]
        self.candidates = sorted(scores, key=lambda score: (-score.rows, -score.score))
        self.history = [
            (calls, _get_candidate_score(search, candidate).score, candidate.label)
            for calls, candidate in search.best_history
            if search.count_scored_rows(candidate)
        ]
        self._prompts = [_format_prompts(candidate) for candidate in compared]
        self.candidate_archive = CandidateArchive(search)
        self._estimate_gain(search)
        if search.classifier_summary:
            self._read_classifier_summary(search, search.classifier_summary)

    def _read_classifier_summary(self, search: SearchState, summary: ClassifierSummary) -> None:
        self.model_share = summary.model_share
        self._classifier_note = summary.note
        self._outcome = summary.outcome
        if summary.baseline and (results := search.get_results(summary.baseline, search.get_report_rows())):
            self.baseline = estimate_mean([result.score for result in results]).to_points()
            self._baseline_label = summary.baseline.label

    def _estimate_gain(self, search: SearchState) -> None:
        self.held_out = bool(search.get_results(search.best, search.held_out_rows))
        rows = search.get_report_rows()
        original_results = search.get_results(search.original, rows)
        best_results = search.get_results(search.best, rows)
        self.rows = len(rows)
        self.before: Estimate | None = None
        self.after: Estimate | None = None
        self.gain: Estimate | None = None
        self._result: EvaluationResult | None = None
        if self.rows:
            valid_labels = dump_valid_labels(search.student.program.get_declared_fields()[1])
            self._result = EvaluationResult(
                best_results, program="The result", metric=search.metric.name, valid_labels=valid_labels
            )
            original_scores = [result.score for result in original_results]
            best_scores = [result.score for result in best_results]
            self.before = estimate_mean(original_scores).to_points()
            self.after = estimate_mean(best_scores).to_points()
            self.gain = estimate_paired_difference(original_scores, best_scores).to_points()

    @property
    def within_noise(self) -> bool:
        return self.gain is None or not self.gain.excludes_zero

    @property
    def diff(self) -> str:
        before, after = (text.splitlines() for text in self._prompts)
        return "\n".join(difflib.unified_diff(before, after, "before", "after", lineterm=""))

    def lineage(self) -> dict[str, Any]:
        """Return the optimizer, seed, metric, scores and spend as JSON data, to store with the program."""
        estimates = {"before": self.before, "after": self.after, "gain": self.gain}
        classifier_scores = {}
        if self.model_share is not None:
            baseline = self.baseline._asdict() if self.baseline else None
            classifier_scores = {"baseline": baseline, "model_share": round(self.model_share, 4)}
        return {
            "optimizer": self.optimizer,
            "seed": self.seed,
            "metric": self.metric,
            "winner": self.winner,
            "scores": {
                **{name: estimate._asdict() if estimate else None for name, estimate in estimates.items()},
                "rows": self.rows,
                "held_out": self.held_out,
                "within_noise": self.within_noise,
                **classifier_scores,
            },
            "spend": {**self.spent._asdict(), "seconds": round(self.spent.seconds, 1)},
        }

    def _format_outcome(self) -> str:
        if not self._label_corrections:
            return self._format_search_outcome()
        corrections = " ".join(self._label_corrections)
        return f"{self._format_search_outcome()} The original was corrected before it was scored. {corrections}"

    def _format_search_outcome(self) -> str:
        if self._outcome:
            return self._outcome
        if not self.diff and self._label_corrections:
            return "Nothing beat the original."
        if not self.diff:
            return "Nothing beat the original, which is returned unchanged."
        if self.gain is None:
            return f"The result ({self.winner}) was not scored."
        if self.gain.high < 0:
            significance = "did not hold: the result did worse on these rows"
        elif self.within_noise:
            significance = "is within noise"
        else:
            significance = "is beyond noise"
        origin = "that the search never saw" if self.held_out else "used for selection, which biases it upward"
        return f"The winner is {self.winner}. The gain {significance}, on {format_count(self.rows, 'row')} {origin}."

    def _build_summary_items(self) -> list[SummaryItem]:
        items = []
        for name, estimate, sign in (("Before", self.before, ""), ("After", self.after, ""), ("Gain", self.gain, "+")):
            if estimate:
                mean, low, high = (f"{value:{sign}.1f}" for value in estimate)
                items.append(SummaryItem(name, mean, f"95% interval {low} to {high}"))
        if self.held_out and self.validation:
            original, best = self.validation
            detail = f"from {original.score:.1f}, on {format_count(best.rows, 'row')}"
            items.append(SummaryItem("Validation", f"{best.score:.1f}", detail))
        if self.baseline:
            items.append(SummaryItem("No model", f"{self.baseline.mean:.1f}", self._baseline_label))
        if self.model_share is not None:
            items.append(SummaryItem("To the model", f"{self.model_share:.1%} of rows", self._classifier_note))
        items.append(self._summarize_spend())
        if self.failed_rows or self.failed_proposals:
            proposals = format_count(self.failed_proposals, "proposal")
            items.append(SummaryItem("Failed", format_count(self.failed_rows, "rollout"), f"and {proposals}"))
        return items

    def _summarize_spend(self) -> SummaryItem:
        calls, tokens, usd, seconds = self.spent
        details = [format_count(tokens, "token")]
        if usd:
            details.append(f"${usd:,.4f}")
        details.append(format_duration(seconds))
        if self.resumed_calls:
            details.append(f"{self.resumed_calls:,} calls from an earlier run")
        if self.out_of_budget:
            details.append("the budget ended the search")
        return SummaryItem("Total spend", format_count(calls, "call"), ", ".join(details))

    def _list_candidates(self) -> list[tuple[str, float, int, str]]:
        """Return each candidate's score with its status. Scores on different numbers of rows are not comparable."""
        max_rows = max((candidate.rows for candidate in self.candidates), default=0)
        table = []
        for label, score, rows in self.candidates:
            status = ""
            if label == self.winner:
                status = "winner"
            elif rows < max_rows:
                status = f"eliminated after {rows:,} of {max_rows:,} rows"
            table.append((label, score, rows, status))
        return table

    def summary(self) -> str:
        """Format the outcome, the scores and the spend."""
        lines = [f"  {name:<13}{value} ({detail})" for name, value, detail in self._build_summary_items()]
        return escape_control_characters("\n".join([f"{self.optimizer}: {self._format_outcome()}", *lines]))

    def save_html(self, path: StrPath) -> None:
        """Write a self-contained HTML page with the summary, a plot of score against spend, the diff and the rows.

        Args:
            path: The file to write.
        """
        points = list(self.history)
        if points:
            _, score, label = points[-1]
            points.append((self.spent.lm_calls, score, label))
        sections = [
            build_text_section("Outcome", self._format_outcome()),
            build_summary_section("Before and after", self._build_summary_items()),
            build_plot_section("Score against spend", points, x_label="model calls", y_label="validation score"),
            build_diff_section("Prompt diff", *self._prompts),
            build_table_section(
                "Candidates", ["candidate", "validation score", "rows", "status"], self._list_candidates()
            ),
        ]
        title = f"Optimization report: {self.optimizer}"
        if self._result is None:
            save_page(path, render_sections_page(title, sections))
        else:
            self._result.save_html(path, title=title, sections=sections)

    def __str__(self) -> str:
        return f"{self.summary()}\n\n{escape_control_characters(self.diff)}".strip()

    def __repr__(self) -> str:
        return self.summary()

    def __getstate__(self) -> dict[str, object]:
        # A pickled program must not contain its evaluation rows, or the demos of other candidates.
        return {**vars(self), "_result": None, "candidate_archive": None}


def report_of(program: Module) -> OptimizationReport:
    """Return the report of the search that produced `program`. Saved state does not include the report.

    Args:
        program: A program that `optimize` or an optimizer's `compile` returned.
    """
    report: OptimizationReport | None = getattr(program, REPORT_ATTRIBUTE, None)
    if report is None:
        raise ConfigurationError("This program has no report. Pass the one that `optimize` or `compile` returned.")
    return report


def _get_candidate_score(search: SearchState, candidate: Candidate, max_rows: int | None = None) -> CandidateScore:
    scores = search.get_scores(candidate)[:max_rows]
    return CandidateScore(candidate.label, round(100 * fmean(scores), 2), len(scores))


def _format_prompts(candidate: Candidate) -> str:
    lines = []
    for path, params in candidate.params.items():
        lines += [f"[{path}]", params.instruction or ""]
        lines += [f"Tool {name}: {text}" for name, text in (params.tool_descriptions or {}).items()]
        for demo in params.demos or ():
            values = [
                f"{name}={format_value(value)[:MAX_DEMO_VALUE_LENGTH]!r}"
                for name, value in get_row_fields(demo).items()
            ]
            lines.append(f"Demo: {', '.join(values)}")
        if params.nearest:
            lines.append(f"Demos for each call: the nearest {params.nearest.k} of {len(params.nearest.pool):,}")
        if params.classifier and params.classifier.is_enabled:
            lines.append(f"Classifier: {params.classifier}")
    if candidate.program is not None:
        predictors = candidate.program.named_predictors()
        lines += [f"Model of {path}: {predictor.lm.model}" for path, predictor in predictors if predictor.lm]
    return "\n".join(lines)
