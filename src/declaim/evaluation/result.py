"""The result of an evaluation."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from declaim.core.atomic_write import StrPath
from declaim.core.calibration import Calibration
from declaim.core.usage import Usage
from declaim.evaluation.calibration import compute_calibration
from declaim.evaluation.report_builder import build_report_data
from declaim.evaluation.row_matching import compute_data_hash
from declaim.evaluation.scoring import RowResult
from declaim.evaluation.statistics import Estimate, estimate_mean, get_percentile
from declaim.reporting import export
from declaim.reporting.html_page import render_evaluation_page, save_page
from declaim.reporting.html_sections import HtmlSection
from declaim.reporting.notebook import render_notebook_view
from declaim.reporting.terminal import format_row_table, format_summary


class Latency(NamedTuple):
    """Percentiles of the program's duration per row, in seconds."""

    p50: float
    p90: float
    p99: float


class EvaluationResult:
    """The result of each row, in the order of the examples, and the totals over all rows.

    It prints as a summary, renders as a table in a notebook, and behaves as its `score` in comparisons and sums.

    Args:
        results: The result of each row.
        program: The name of the program, for reports.
        metric: The name of the metric that gives `score`.
        seconds: The wall-clock duration of the evaluation.
        program_hash: The SHA-256 of the program, if known.
        date: The start time of the evaluation, if known.
        valid_labels: The declared labels of each output, as JSON data. The HTML report accepts only these as edits.
    """

    program_hash: str | None = None
    date: datetime | None = None
    valid_labels: Mapping[str, Sequence[object]] = MappingProxyType({})

    def __init__(
        self,
        results: Sequence[RowResult],
        *,
        program: str = "",
        metric: str = "",
        seconds: float = 0.0,
        program_hash: str | None = None,
        date: datetime | None = None,
        valid_labels: Mapping[str, Sequence[object]] | None = None,
    ) -> None:
        self.results = list(results)
        self.program = program
        self.metric = metric
        self.seconds = seconds
        self.program_hash = program_hash
        self.date = date
        self.valid_labels = valid_labels or {}

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a result that `save_json` wrote. Its values are JSON data, and its rows have empty traces.

        Args:
            path: The file to read.
        """
        from declaim.evaluation.result_file import read_result_file

        saved = read_result_file(path)
        result = cls(
            saved.build_rows(),
            program=saved.program,
            metric=saved.metric,
            seconds=saved.seconds,
            program_hash=saved.program_hash,
            date=saved.date,
            valid_labels=saved.valid_labels,
        )
        result.model = saved.model
        result.usage = saved.usage
        result.judge_usage = saved.judge_usage
        result.stored_replies = saved.stored_replies
        if saved.data_hash:
            result.data_hash = saved.data_hash
        return result

    @cached_property
    def model(self) -> str | None:
        """The names of the models that replied to the program, separated by commas, or None if there are none."""
        replies = (exchange.reply for row in self.results for exchange in row.trace.exchanges)
        return ", ".join(sorted({reply.model for reply in replies if reply})) or None

    @cached_property
    def data_hash(self) -> str:
        """The SHA-256 of the rows' fields, labels included, in any order."""
        return compute_data_hash(row.example for row in self.results)

    @cached_property
    def _metric_estimates(self) -> dict[str, Estimate]:
        estimates = {self.metric: self._estimate.to_points()}
        for name in self.results[0].scores:
            estimates[name] = estimate_mean([row.scores[name] for row in self.results]).to_points()
        return estimates

    @property
    def scores(self) -> dict[str, float]:
        """100 times the mean score of each metric, by name."""
        return {name: estimate.mean for name, estimate in self._metric_estimates.items()}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% confidence interval of each of `scores`."""
        return {name: (estimate.low, estimate.high) for name, estimate in self._metric_estimates.items()}

    @cached_property
    def _estimate(self) -> Estimate:
        return estimate_mean([row.score for row in self.results])

    @property
    def score(self) -> float:
        """100 times the mean score, to two decimals. Failed rows count, with the failure score."""
        return round(100 * self._estimate.mean, 2)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `score`."""
        return round(100 * self._estimate.low, 2), round(100 * self._estimate.high, 2)

    @property
    def failures(self) -> list[RowResult]:
        """The rows that raised an error instead of getting a score."""
        return [row for row in self.results if row.error is not None]

    @property
    def wrong(self) -> list[RowResult]:
        """The rows that were answered and scored below 1."""
        return [row for row in self.results if row.error is None and row.score < 1]

    @cached_property
    def usage(self) -> Usage:
        """The program's requests, tokens and cost, failed rows included."""
        return sum((row.usage for row in self.results), Usage())

    @cached_property
    def judge_usage(self) -> Usage:
        """The requests, tokens and cost of the metric's own model calls."""
        return sum((row.judge_usage for row in self.results), Usage())

    @cached_property
    def stored_replies(self) -> int:
        """The number of the program's replies that were served from a run directory, a cache or a replay."""
        exchanges = (exchange for row in self.results for exchange in row.trace.exchanges)
        return sum(bool(exchange.reply and exchange.reply.cached) for exchange in exchanges)

    @property
    def cost(self) -> float | None:
        """The program's cost in US dollars, or None when a price is unknown."""
        if self.usage.requests or self.usage.total_tokens:
            return self.usage.cost
        return 0.0

    @cached_property
    def latency(self) -> Latency:
        """Percentiles of the duration of a row, excluding the metric."""
        durations = sorted(row.seconds for row in self.results)
        return Latency(*(get_percentile(durations, percent) for percent in (50, 90, 99)))

    @cached_property
    def calibration(self) -> Calibration | None:
        """How well confidence predicts a score of at least 1, or None if no row has a confidence."""
        return compute_calibration(self.results)

    def table(self, limit: int | None = 20) -> str:
        """Format the first rows as a table for a terminal.

        Args:
            limit: The maximum number of rows, or None for all rows.
        """
        return format_row_table(build_report_data(self), limit)

    def save_html(self, path: StrPath, *, title: str | None = None, sections: Sequence[HtmlSection] = ()) -> None:
        """Write a self-contained HTML report that includes every prompt and reply.

        Args:
            path: The file to write.
            title: The page title. By default, "Evaluation".
            sections: Additional `(title, html)` sections, inserted between the summary and the rows.
        """
        save_page(path, render_evaluation_page(build_report_data(self), title=title, sections=sections))

    def save_csv(self, path: StrPath) -> None:
        """Write one CSV record per row, with its fields, the predicted fields, the score, the feedback and the error.

        Args:
            path: The file to write.
        """
        export.save_csv(build_report_data(self), path)

    def save_json(self, path: StrPath) -> None:
        """Write the provenance, the totals and the rows as JSON, for `load` and `compare`.

        Args:
            path: The file to write.
        """
        export.save_json(build_report_data(self), path)

    def __float__(self) -> float:
        return self.score

    def __getitem__(self, name: str) -> Any:
        if name not in ("score", "results"):
            raise KeyError(name)
        return getattr(self, name)

    __iter__ = None  # Otherwise, iteration would fall back to `__getitem__(0)`.

    def __add__(self, other: EvaluationResult | float) -> float:
        return self.score + float(other)

    __radd__ = __add__

    def __truediv__(self, other: EvaluationResult | float) -> float:
        return self.score / float(other)

    def __lt__(self, other: EvaluationResult | float) -> bool:
        return self.score < float(other)

    def __le__(self, other: EvaluationResult | float) -> bool:
        return self.score <= float(other)

    def __gt__(self, other: EvaluationResult | float) -> bool:
        return self.score > float(other)

    def __ge__(self, other: EvaluationResult | float) -> bool:
        return self.score >= float(other)

    def __format__(self, spec: str) -> str:
        return format(self.score, spec) if spec else str(self)

    def __repr__(self) -> str:
        counts = f"rows={len(self.results)}, failures={len(self.failures)}"
        return f"EvaluationResult(score={self.score}, interval={self.interval}, {counts})"

    def __str__(self) -> str:
        return format_summary(build_report_data(self))

    def _repr_html_(self) -> str:
        return render_notebook_view(build_report_data(self))
