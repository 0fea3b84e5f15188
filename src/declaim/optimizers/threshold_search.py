"""Choose the confidence below which a classifier passes a row to the model.

Rows are grouped into bands by the classifier's leave-one-out confidence. The classifier is scored on every row, which
is free, and the model on a sample of each band, from the least confident upward.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import fsum, inf, sqrt
from statistics import fmean, pvariance

from declaim.modules.classifier.classifier import Classifier
from declaim.modules.classifier.estimator import ClassEstimate
from declaim.optimizers.engine.candidate import Candidate
from declaim.optimizers.engine.search import Rollout, SearchState
from declaim.optimizers.engine.training_rows import TrainingRow

BAND_QUANTILES = (0.05, 0.1, 0.2, 0.35, 0.5, 0.75)
MAX_SAMPLED_ROWS_PER_BAND = 24
MAX_BUDGET_FRACTION_PER_BAND = 0.3
MAX_CONSECUTIVE_MODEL_LOSSES = 2  # The model is not sampled in the bands above these.


@dataclass
class _Band:
    """The rows from `min_confidence` up to the next band's, in random order, and the scores measured on them."""

    min_confidence: float
    rows: list[TrainingRow]
    classifier_scores: list[float] = field(default_factory=list)
    model_scores: list[float] = field(default_factory=list)


class ThresholdSearch:
    """The search for one predictor's threshold.

    Args:
        search: The enclosing search.
        path: The predictor's path.
        classifier: Its fitted classifier, with a `min_confidence` of 0.
        estimates: The estimate of each row on which thresholds are compared, or None if it has none.
    """

    def __init__(
        self,
        search: SearchState,
        path: str,
        classifier: Classifier,
        estimates: Mapping[TrainingRow, ClassEstimate | None],
    ) -> None:
        self.path = path
        self.classifier = classifier
        self._search = search
        self._row_count = len(estimates)
        self._confidences = {
            row: estimate.confidence
            for row, estimate in estimates.items()
            if estimate and classifier.accepts_estimate(estimate)
        }

    def get_model_share(self, classifier: Classifier | None) -> float:
        """Return the fraction of the rows that `classifier`, with some threshold, passes to the model."""
        if classifier is None:
            return 1.0
        answered_count = sum(confidence >= classifier.min_confidence for confidence in self._confidences.values())
        return 1 - answered_count / self._row_count

    def choose_candidate(self, base: Candidate) -> Candidate:
        """Return `base` with the best threshold, or without a classifier if the model is better in every band."""
        search = self._search
        bands = list(self._split_into_bands())
        model_alone = base.without_classifier(self.path)  # `base` may have the classifier of an earlier search
        with search.budget_tracker.stop_on_exhaustion(reserved_rollouts=2 * len(search.held_out_rows)):
            self._score_bands(model_alone, bands)
        gains = _estimate_deferral_gains(bands)
        original_total = fsum(search.get_scores(search.original))
        # On a tie, `index` returns the lowest threshold, which makes the fewest calls.
        for band in bands[gains.index(max(gains)) :]:
            candidate = self._build_candidate(base, band.min_confidence)
            with search.budget_tracker.exclude_rollouts():  # its requests equal those of `base`, and are shared
                [scores] = search.score_candidates([candidate], search.validation_rows)
            if fsum(scores) >= original_total:
                return candidate
        [scores] = search.score_candidates([model_alone], search.validation_rows)
        return model_alone if fsum(scores) >= original_total else base

    def _build_candidate(self, base: Candidate, min_confidence: float) -> Candidate:
        classifier = self.classifier.with_min_confidence(min_confidence)
        label = classifier.estimator.description
        if min_confidence:
            label += f", then the model below confidence {min_confidence:.2f}"
        if base != self._search.original:
            label += f" (for the model: {base.label})"
        return base.with_changes(label, {self.path: {"classifier": classifier}})

    def _split_into_bands(self) -> Iterator[_Band]:
        ordered = sorted(self._confidences.values())
        quantiles = {ordered[int(quantile * len(ordered))] for quantile in BAND_QUANTILES if ordered}
        for low, high in pairwise([0.0, *sorted(quantiles - set(ordered[:1])), inf]):
            if rows := [row for row, confidence in self._confidences.items() if low <= confidence < high]:
                yield _Band(low, rows)

    def _score_bands(self, base: Candidate, bands: Sequence[_Band]) -> None:
        search = self._search
        tracker = search.budget_tracker
        classifier_alone = self._build_candidate(base, 0.0)
        has_judge = any(result.judge_usage.requests for result in search.get_results(search.original))
        is_free = len(search.student.program.predictors()) == 1 and not has_judge
        for band in bands:
            band.model_scores = [result.score for row in band.rows for result in search.get_results(base, [row])]
            if is_free:
                with tracker.exclude_rollouts():
                    band.classifier_scores = self._score_rows(classifier_alone, band.rows)
        model_loss_count = 0
        for band in bands:
            rollouts_per_row = 1 if is_free else 2
            affordable_count = MAX_BUDGET_FRACTION_PER_BAND * tracker.remaining_rollouts / rollouts_per_row
            sample_size = int(min(MAX_SAMPLED_ROWS_PER_BAND, len(band.model_scores) + affordable_count))
            # Rows that the model has already been scored on come first, because they cost nothing.
            ordered_rows = sorted(band.rows, key=lambda row: not search.get_results(base, [row]))
            sample = ordered_rows[: max(sample_size, len(band.model_scores))]
            band.model_scores = self._score_rows(base, sample)
            if not is_free:
                band.classifier_scores = self._score_rows(classifier_alone, sample)
            if sample and fmean(band.model_scores) < fmean(band.classifier_scores):
                model_loss_count += 1
            else:
                model_loss_count = 0
            if model_loss_count >= MAX_CONSECUTIVE_MODEL_LOSSES and _has_classifier_lead(bands):
                break

    def _score_rows(self, candidate: Candidate, rows: Sequence[TrainingRow]) -> list[float]:
        return [result.score for result in self._search.run_rollouts([Rollout(candidate, row) for row in rows])]


def _has_classifier_lead(bands: Sequence[_Band]) -> bool:
    """Return whether passing every row to the model is estimated to lower the score."""
    return _estimate_deferral_gains(bands)[-1] < 0


def _estimate_deferral_gains(bands: Sequence[_Band]) -> list[float]:
    """Return the gain in total score from passing the first 0, 1, ... bands to the model, less one standard error.

    The standard error keeps sampling noise from buying model calls. It is 0 for a model that is always right.
    """
    all_model_scores = [score for band in bands for score in band.model_scores]
    all_classifier_scores = [score for band in bands for score in band.classifier_scores]
    if not (all_model_scores and all_classifier_scores):
        return [-inf] * len(bands) + [0.0]
    score_variance = pvariance(all_model_scores)
    gains = [0.0]
    total_gain = 0.0
    total_variance = 0.0
    for band in bands:
        row_count = len(band.rows)
        model_mean = fmean(band.model_scores or all_model_scores)
        total_gain += row_count * (model_mean - fmean(band.classifier_scores or all_classifier_scores))
        total_variance += row_count**2 * score_variance / max(len(band.model_scores), 1)
        gains.append(round(total_gain - sqrt(total_variance), 9))
    return gains
