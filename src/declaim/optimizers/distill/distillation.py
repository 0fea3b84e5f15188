"""Label the most informative rows, fit a classifier, and certify its threshold. Importing this requires an extra."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from math import fsum, inf
from random import Random

from declaim.modules.classifier.classifier import Classifier
from declaim.modules.classifier.estimator import ClassEstimate
from declaim.modules.classifier.features import TextFeatures, extract_features
from declaim.modules.classifier.fitting import fit_regression_classifier
from declaim.modules.classifier.regression import MAX_SUPPORT_ROWS, KernelRegression
from declaim.optimizers.distill.certification import (
    SamplingPlan,
    certify_threshold,
    plan_sample_for_fixed_rows,
    plan_sample_for_future_rows,
)
from declaim.optimizers.engine.training_rows import shuffle_copy
from declaim.runtime.sync_bridge import run_sync

# isort: split
# These follow `features`, which reports a missing extra.
import numpy as np
from sklearn.cluster import kmeans_plusplus
from sklearn.preprocessing import normalize

from declaim.embeddings.embedder import EmbedderLike, coerce_embedder

# Runs the program on the rows at some indexes, and returns the class of each, or None for a row that failed.
type Teacher = Callable[[list[int]], list[str | None]]

MIN_TRAINING_ROWS = 20
MAX_FIRST_BATCH_SIZE = 200
BATCH_GROWTH_FRACTION = 0.08
MIN_ROUNDS = 3  # A rare class is often absent from the first batch.
MAX_ROUNDS_WITH_ONE_CLASS = 6
MAX_POOL_ROWS = 12_000  # bounds the cost of a round
SHORTLIST_FACTOR = 1.5  # A batch is a diverse subset of this many times as many uncertain rows.
FUTURE_SAMPLE_DISAGREEMENTS = 20  # The sample for future rows is sized to hold this many at `min_agreement`.


class NotCertifiedError(Exception):
    """No classifier can be certified. The message completes the sentence "Every row goes to the model: ..."."""


@dataclass
class Distillation:
    """The result of a distillation.

    Attributes:
        classifier: The certified classifier, or None.
        failure_reason: Why no classifier was certified.
        training_count: The number of rows that the program labeled for training.
        sample_count: The number of random rows in the certification sample.
        disagreement_count: The number of those that the classifier would answer differently from the program.
        model_share: The fraction of rows that the model answers: of the file, or an estimate for future rows.
        estimates: The classifier's estimate for each row that it could have answered, by row index.
    """

    classifier: Classifier | None = None
    failure_reason: str = ""
    training_count: int = 0
    sample_count: int = 0
    disagreement_count: int = 0
    model_share: float = 1.0
    estimates: dict[int, ClassEstimate] = field(default_factory=dict)

    def describe_outcome(self, min_agreement: float) -> str:
        """State the guarantee and its evidence, or why there is none."""
        if self.classifier is None:
            return f"Every row goes to the model: {self.failure_reason}."
        return (
            f"Agreement with the program is at least {100 * min_agreement:g}%, with 95% confidence. The program "
            f"labeled {self.training_count:,} rows for training, and the classifier disagreed with it on "
            f"{self.disagreement_count:,} of {self.sample_count:,} other random rows."
        )


def _get_regression(classifier: Classifier) -> KernelRegression:
    assert isinstance(classifier.estimator, KernelRegression)
    return classifier.estimator


def _compute_odds_ratio(estimate: ClassEstimate) -> float:
    """Return the ratio of the two highest probabilities, which is near 1 at a class boundary."""
    second, first = np.sort(estimate.probabilities)[-2:]
    return float(first / second)


def _count_expected_errors(estimates: Iterable[ClassEstimate]) -> float:
    return fsum(1 - estimate.confidence for estimate in estimates)


@dataclass(kw_only=True)
class Distiller:
    """One distillation. The same arguments and labels always select the same rows, so that a run can resume.

    Args:
        texts: The text of each row, or None for a row that only the model can answer.
        teacher: Labels rows.
        embedder: The source of embeddings. With None, only character n-grams are used.
        min_agreement: The agreement to certify.
        rng: The source of every random choice.
        display_progress: Whether to show a progress bar while embedding.
        get_remaining_rows: Returns the number of rows that the budget still allows the teacher to label.
        embedding_scope: Entered around the embedder's calls.
    """

    texts: Sequence[str | None]
    teacher: Teacher
    embedder: EmbedderLike | None
    min_agreement: float
    rng: Random
    display_progress: bool
    get_remaining_rows: Callable[[], float] = lambda: inf
    embedding_scope: AbstractContextManager[object] = field(default_factory=nullcontext)

    def __post_init__(self) -> None:
        self.result = Distillation()
        self._embedder = None if self.embedder is None else coerce_embedder(self.embedder)
        self._classes_by_row: dict[int, str | None] = {}  # the rows that were requested for training
        self._positions_by_row: dict[int, int] = {}  # into `_features`
        self._features: TextFeatures

    def distill_for_future_rows(self) -> Distillation:
        """Certify the agreement on new rows from the same distribution as these."""
        row_count = len(self.texts)
        target_size = min(FUTURE_SAMPLE_DISAGREEMENTS / (1 - self.min_agreement), row_count / 3)
        plan = plan_sample_for_future_rows(self.min_agreement, min(target_size, self.get_remaining_rows() / 3))
        rows = shuffle_copy(range(row_count), self.rng)
        sample = rows[: plan.sample_size]  # set aside before any row is chosen by its content
        try:
            self._prepare_features(plan)
            classifier = self._train_classifier(rows[plan.sample_size :], plan)
            self._estimate_rows(classifier, sample)
            self._certify_classifier(classifier, plan, sample)
        except NotCertifiedError as error:
            self.result.failure_reason = str(error)
        else:
            self.result.model_share = 1 - len(self.get_answers()) / len(sample)
        return self.result

    def distill_for_fixed_rows(self) -> Distillation:
        """Certify the agreement over exactly these rows. `get_answers` then returns the classifier's part."""
        row_count = len(self.texts)
        # This size balances the calls for the sample against the calls that a looser bound would cause.
        target_size = 0.27 * row_count ** (2 / 3) / (1 - self.min_agreement) ** (1 / 3)
        plan = plan_sample_for_fixed_rows(self.min_agreement, row_count, row_count, target_size)
        try:
            self._prepare_features(plan)
            classifier = self._train_classifier(shuffle_copy(range(row_count), self.rng), plan)
            self._estimate_rows(classifier, [row for row in range(row_count) if row not in self._classes_by_row])
            candidates = list(self.result.estimates)
            plan = plan_sample_for_fixed_rows(self.min_agreement, row_count, len(candidates), target_size)
            sample = shuffle_copy(candidates, self.rng)[: plan.sample_size]
            self._certify_classifier(classifier, plan, sample)
        except NotCertifiedError as error:
            self.result.failure_reason = str(error)
        else:
            self.result.model_share = 1 - len(self.get_answers().keys() - set(sample)) / row_count
        return self.result

    def get_answers(self) -> dict[int, ClassEstimate]:
        """Return the estimates that the certified classifier accepts, by row index."""
        classifier = self.result.classifier
        if classifier is None:
            return {}
        return {
            row: estimate for row, estimate in self.result.estimates.items() if classifier.accepts_estimate(estimate)
        }

    def _prepare_features(self, plan: SamplingPlan) -> None:
        min_rows = plan.sample_size + MIN_TRAINING_ROWS
        requirement = f"certifying {100 * self.min_agreement:g}% agreement needs at least {min_rows:,} labeled rows"
        if len(self.texts) < min_rows:
            raise NotCertifiedError(f"{requirement}, and there are {len(self.texts):,} rows")
        if self.get_remaining_rows() < min_rows:
            raise NotCertifiedError(f"{requirement}, and the budget allows {int(self.get_remaining_rows()):,}")
        texts = [text for text in self.texts if text is not None]
        with self.embedding_scope:
            features = run_sync(extract_features(texts, self._embedder, display_progress=self.display_progress))
        if features is None:
            raise NotCertifiedError("every input is empty, too long or not text")
        self._features = features
        positions = {text: position for position, text in enumerate(features.texts)}
        self._positions_by_row = {row: positions[text] for row, text in enumerate(self.texts) if text in positions}

    def _select_features(self, rows: Sequence[int]) -> TextFeatures:
        return self._features.select_rows([self._positions_by_row[row] for row in rows])

    def _train_classifier(self, shuffled_rows: Sequence[int], plan: SamplingPlan) -> Classifier:
        """Label batches of uncertain rows, until the expected disagreement on the other rows would pass the test."""
        rows_by_text = {self.texts[row]: row for row in shuffled_rows if row in self._positions_by_row}
        shortlist = list(rows_by_text.values())[:MAX_POOL_ROWS]
        unlabeled_rows = shortlist
        pool_size = len(shortlist)
        first_batch_size = max(MIN_TRAINING_ROWS, min(MAX_FIRST_BATCH_SIZE, len(shortlist) // 12))
        batch_size = first_batch_size
        classifier = None
        round_count = 0
        while unlabeled_rows:
            remaining_rows = min(
                self.get_remaining_rows() - plan.sample_size, MAX_SUPPORT_ROWS - self.result.training_count
            )
            if remaining_rows < 1:
                break
            self._label_training_rows(self._select_diverse_rows(shortlist, int(min(batch_size, remaining_rows))))
            round_count += 1
            classifier = self._fit_classifier()
            unlabeled_rows = [row for row in unlabeled_rows if row not in self._classes_by_row]
            estimates = self._compute_estimates(classifier, unlabeled_rows)
            if len(classifier.classes) == 1:
                if round_count >= MAX_ROUNDS_WITH_ONE_CLASS:
                    break
                ranked_rows = sorted(estimates, key=lambda row: estimates[row].similarity)
            else:
                # Rows outside the pool include uncertain ones, like those that were labeled inside it.
                outside_fraction = 1 - pool_size / len(rows_by_text)
                expected_errors = _count_expected_errors(estimates.values())
                expected_errors += outside_fraction * _count_expected_errors(classifier.validation_estimates.values())
                if round_count >= MIN_ROUNDS and expected_errors <= plan.tolerated_rate * pool_size:
                    break
                ranked_rows = sorted(estimates, key=lambda row: _compute_odds_ratio(estimates[row]))
            batch_size = max(first_batch_size // 2, int(BATCH_GROWTH_FRACTION * self.result.training_count))
            shortlist = ranked_rows[: int(SHORTLIST_FACTOR * batch_size)]
        if classifier is None:
            raise NotCertifiedError("no row could be labeled for training")
        if len(classifier.classes) == 1:
            raise NotCertifiedError(
                f"the program returned {classifier.classes[0]} for all {len(classifier.estimator.texts):,} training "
                "rows, and a classifier needs two classes"
            )
        # The labeled rows are atypical, so the whole pool defines how far from them an input may be.
        pool_estimates = [*estimates.values(), *classifier.validation_estimates.values()]
        min_similarity = _get_regression(classifier).compute_min_similarity(pool_estimates)
        return replace(classifier, min_similarity=min_similarity, validation_estimates={})

    def _select_diverse_rows(self, rows: list[int], count: int) -> list[int]:
        """Return up to `count` of `rows`, far apart from each other, by k-means++ seeding."""
        if len(rows) <= count:
            return rows
        features = self._select_features(rows)
        points = features.vectors if self._embedder else normalize(features.ngram_counts)
        _, positions = kmeans_plusplus(points, count, random_state=int(self.rng.random() * 2**32))
        return [rows[position] for position in dict.fromkeys(positions.tolist())]

    def _label_training_rows(self, rows: list[int]) -> None:
        self._classes_by_row.update(zip(rows, self.teacher(rows), strict=True))
        self.result.training_count = len(self._classes_by_row)

    def _fit_classifier(self) -> Classifier:
        classes_by_row = {row: row_class for row, row_class in self._classes_by_row.items() if row_class is not None}
        if len(classes_by_row) < 2:
            raise NotCertifiedError(
                f"the program labeled {len(classes_by_row)} of the first {len(self._classes_by_row):,} distinct rows, "
                "and a classifier needs two"
            )
        features = self._select_features(list(classes_by_row))
        return fit_regression_classifier(features, list(classes_by_row.values()), self._embedder)

    def _compute_estimates(self, classifier: Classifier, rows: Sequence[int]) -> dict[int, ClassEstimate]:
        return dict(zip(rows, _get_regression(classifier).estimate_features(self._select_features(rows)), strict=True))

    def _estimate_rows(self, classifier: Classifier, rows: Sequence[int]) -> None:
        """Store the estimates of those `rows` that are near the training rows."""
        estimates = self._compute_estimates(classifier, [row for row in rows if row in self._positions_by_row])
        self.result.estimates = {
            row: estimate for row, estimate in estimates.items() if classifier.accepts_estimate(estimate)
        }

    def _certify_classifier(self, classifier: Classifier, plan: SamplingPlan, sample: Sequence[int]) -> None:
        """Label `sample`, and store the classifier with its threshold. A row that fails counts as a disagreement."""
        estimates = self.result.estimates
        rows = [row for row in sample if row in estimates]  # the model answers the others, so they agree
        disagreement_confidences = [
            estimates[row].confidence
            for row, row_class in zip(rows, self.teacher(rows), strict=True)
            if row_class != classifier.classes[estimates[row].class_index]
        ]
        threshold = certify_threshold(plan, disagreement_confidences)
        self.result.sample_count = len(sample)
        if not any(estimate.confidence >= threshold for estimate in estimates.values()):
            raise NotCertifiedError(
                f"no confidence threshold reaches {100 * self.min_agreement:g}% agreement. The classifier disagreed "
                f"with the program on {len(disagreement_confidences):,} of {len(rows):,} random rows"
            )
        self.result.disagreement_count = sum(confidence >= threshold for confidence in disagreement_confidences)
        self.result.classifier = classifier.with_min_confidence(threshold)
