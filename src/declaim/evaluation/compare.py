"""Paired comparison of two evaluations on the rows that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from declaim.core.atomic_write import StrPath
from declaim.core.errors import ConfigurationError, DataError
from declaim.core.serialization import to_json_value
from declaim.evaluation.metrics import get_outputs
from declaim.evaluation.report_builder import build_report_data, build_report_row
from declaim.evaluation.result import EvaluationResult
from declaim.evaluation.row_matching import encode_fields, get_shared_field_names, match_rows
from declaim.evaluation.scoring import RowResult
from declaim.evaluation.statistics import estimate_paired_difference
from declaim.reporting.comparison import ComparisonData, MetricDifference, format_comparison, format_outcome
from declaim.reporting.html_page import render_comparison_page, save_page
from declaim.reporting.summary import format_count


class ScoreChange(NamedTuple):
    """A row in two evaluations. `position` is its index in the second."""

    position: int
    before: RowResult
    after: RowResult


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. Every difference is measured on the matched rows.

    Attributes:
        before: The baseline evaluation.
        after: The evaluation that is compared with the baseline.
        difference: The score of `after` minus that of `before`, in points.
        interval: The 95% confidence interval of `difference`.
        significant: Whether `interval` excludes zero.
        flipped: The rows whose score changed, as `(position, before, after)`.
        changed: The rows whose score or outputs changed, in the same form. `reasoning` does not count.
        metrics: `(before, after, difference, interval, significant)` by metric name, the compared metric first.
        matched_count: The number of rows that are in both evaluations.
        notes: Differences between the evaluations, other than the program, that affect the comparison.
    """

    before: EvaluationResult
    after: EvaluationResult
    difference: float
    interval: tuple[float, float]
    significant: bool
    flipped: list[ScoreChange]
    changed: list[ScoreChange] = field(kw_only=True)
    metrics: dict[str, MetricDifference] = field(kw_only=True)
    matched_count: int = field(kw_only=True)
    notes: list[str] = field(kw_only=True)

    @property
    def improved(self) -> list[ScoreChange]:
        """The rows whose score increased."""
        return [change for change in self.flipped if change.after.score > change.before.score]

    @property
    def regressed(self) -> list[ScoreChange]:
        """The rows whose score decreased."""
        return [change for change in self.flipped if change.after.score < change.before.score]

    @property
    def is_regression(self) -> bool:
        """Whether the score decreased beyond noise."""
        return self.significant and self.difference <= 0

    def summary(self) -> str:
        """Format the difference, both runs' model, cost and latency, and the first changed rows."""
        return format_comparison(self._build_data())

    def save_html(self, path: StrPath, *, title: str | None = None) -> None:
        """Write a self-contained HTML page with the summary and every changed row, side by side.

        Args:
            path: The file to write.
            title: The page title. By default, "Comparison".
        """
        save_page(path, render_comparison_page(self._build_data(), title=title))

    def _build_data(self) -> ComparisonData:
        return ComparisonData(
            before=build_report_data(self.before),
            after=build_report_data(self.after),
            metrics=self.metrics,
            changes=[(index, build_report_row(old), build_report_row(new)) for index, old, new in self.changed],
            outcome=self._format_outcome(),
            notes=self.notes,
        )

    def _format_outcome(self) -> str:
        failure_count = sum(before.error is not None or after.error is not None for _, before, after in self.flipped)
        suffix = f"; {failure_count} of those failed in one run." if failure_count else "."
        return (
            f"{format_outcome(next(iter(self.metrics.values())))}. Of {format_count(self.matched_count, 'row')}, "
            f"{len(self.improved):,} improved and {len(self.regressed):,} regressed{suffix}"
        )

    def __repr__(self) -> str:
        return " ".join([self._format_outcome(), *self.notes])


def compare(
    before: EvaluationResult | StrPath, after: EvaluationResult | StrPath, *, metric: str | None = None
) -> Comparison:
    """Compute the paired difference of two evaluations, which is more sensitive than comparing their intervals.

    Rows are matched by their inputs, in any order. Rows that only one evaluation has are excluded, and counted.

    Args:
        before: The baseline evaluation, or a file written by `save_json`.
        after: The evaluation to compare with it, or such a file.
        metric: The name of the metric to compare. By default, the first that both have.

    Raises:
        DataError: The evaluations share no row.
    """
    before = before if isinstance(before, EvaluationResult) else EvaluationResult.load(before)
    after = after if isinstance(after, EvaluationResult) else EvaluationResult.load(after)
    metric_names = _select_metrics(before, after, metric)
    matches = match_rows([row.example for row in before.results], [row.example for row in after.results])
    if not matches:
        raise DataError("No row has the same inputs in the two evaluations. Evaluate both programs on the same rows.")
    pairs_by_metric = {
        name: [
            ScoreChange(
                index, _select_score(before.results[old_index], name), _select_score(after.results[index], name)
            )
            for index, old_index in matches.items()
        ]
        for name in metric_names
    }
    metrics = {name: _compute_difference(pairs) for name, pairs in pairs_by_metric.items()}
    pairs = pairs_by_metric[metric_names[0]]
    primary = metrics[metric_names[0]]
    return Comparison(
        before,
        after,
        primary.difference,
        primary.interval,
        primary.significant,
        flipped=[pair for pair in pairs if pair.before.score != pair.after.score],
        changed=[pair for pair in pairs if _has_changed(pair)],
        metrics=metrics,
        matched_count=len(pairs),
        notes=_build_notes(before, after, pairs),
    )


def _select_metrics(before: EvaluationResult, after: EvaluationResult, metric: str | None) -> list[str]:
    """Return the names of the metrics to compare, with `metric` first."""
    names = [name for name in before.scores if name in after.scores]
    available = f"before has {', '.join(before.scores)}, and after has {', '.join(after.scores)}"
    if metric is not None:
        if metric not in names:
            raise ConfigurationError(f"metric must be in both evaluations, got {metric!r}: {available}.")
        return [metric, *(name for name in names if name != metric)]
    if not names and len(before.scores) + len(after.scores) > 2:
        raise DataError(f"The evaluations share no metric: {available}.")
    return names or [before.metric]  # A single metric may have been renamed.


def _select_score(row: RowResult, metric_name: str) -> RowResult:
    score = row.scores.get(metric_name, row.score)
    return row if score == row.score else replace(row, score=score)


def _compute_difference(pairs: Sequence[ScoreChange]) -> MetricDifference:
    old_scores = [pair.before.score for pair in pairs]
    new_scores = [pair.after.score for pair in pairs]
    estimate = estimate_paired_difference(old_scores, new_scores)
    difference, low, high = estimate.to_points()
    old_mean, new_mean = (round(100 * fmean(scores), 2) for scores in (old_scores, new_scores))
    return MetricDifference(old_mean, new_mean, difference, (low, high), estimate.excludes_zero)


def _has_changed(pair: ScoreChange) -> bool:
    old_values, new_values = (_get_output_values(row) for row in (pair.before, pair.after))
    return pair.before.score != pair.after.score or old_values != new_values


def _get_output_values(row: RowResult) -> object:
    outputs = {name: to_json_value(value) for name, value in get_outputs(row.prediction).items() if name != "reasoning"}
    # A result without fields is saved under the name of the label, so a single name is not compared.
    return list(outputs.values()) if len(outputs) == 1 else outputs


def _build_notes(before: EvaluationResult, after: EvaluationResult, pairs: Sequence[ScoreChange]) -> list[str]:
    notes = []
    for name, result in (("before", before), ("after", after)):
        if unmatched_count := len(result.results) - len(pairs):
            notes.append(f"Excluded {format_count(unmatched_count, 'row')} that only the {name} run has.")
    names = get_shared_field_names([pair.before.example for pair in pairs], [pair.after.example for pair in pairs])
    edited_count = sum(encode_fields(old.example, names) != encode_fields(new.example, names) for _, old, new in pairs)
    if edited_count:
        notes.append(f"Labels or other columns differ in {format_count(edited_count, 'matched row')}.")
    if before.scores.keys().isdisjoint(after.scores):
        notes.append(f"The metrics differ: {before.metric} before, {after.metric} after.")
    return notes
