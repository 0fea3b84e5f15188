"""Kernel ridge regression from a text's embedding and character n-grams to its class.

Its closed form also gives the exact leave-one-out scores, so every training row validates it at no extra cost.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from declaim.core.errors import ConfigurationError
from declaim.modules.classifier.estimator import ClassEstimate, compute_min_similarity
from declaim.modules.classifier.features import (
    Matrix,
    SparseMatrix,
    TextFeatures,
    build_features,
    extract_features,
)

# isort: split
# `features` is imported first, because it reports a missing extra.
import numpy as np
from scipy.linalg import inv
from scipy.special import log_softmax, softmax
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.sparsefuncs_fast import inplace_csr_row_normalize_l2
from threadpoolctl import threadpool_limits

from declaim.embeddings.embedder import Embedder
from declaim.embeddings.vectors import compute_dot_products, normalize_vectors

# Saved weights depend on the first two.
NGRAM_WEIGHT = 0.2
KERNEL_GAMMA = 1.5
RIDGE_ALPHA = 0.1
MAX_SUPPORT_ROWS = 3_000  # bounds the cubic cost of a fit, the cost of a call and the size of saved state
ESTIMATE_BATCH_SIZE = 1_024
OUTLIER_FRACTION = 0.005
LOGIT_SCALES = np.geomspace(1, 20, 48)


class _Kernel:
    """Compare texts with the support rows, which are the training rows that have weights."""

    def __init__(self, support: TextFeatures) -> None:
        self._idf: Matrix = TfidfTransformer().fit(support.ngram_counts).idf_.astype(np.float32)
        self._ngram_columns: SparseMatrix = self._weigh_ngrams(support.ngram_counts).T.tocsr()
        self._vectors = support.vectors
        self._mean = support.vectors.mean(axis=0)
        self._centered_vectors = normalize_vectors(support.vectors - self._mean)

    def _weigh_ngrams(self, counts: SparseMatrix) -> SparseMatrix:
        """Return unit TF-IDF rows. `TfidfTransformer.transform` spends more on validation than a call does in all."""
        weighted = counts.copy()
        weighted.data = (1 + np.log(counts.data)) * self._idf[counts.indices]
        inplace_csr_row_normalize_l2(weighted)
        return weighted

    def compare_rows(self, features: TextFeatures) -> tuple[Matrix, Matrix]:
        """Return the kernel value and the cosine similarity of each text with each support row."""
        dimensions = self._vectors.shape[1]
        if features.vectors.shape[1] != dimensions:
            raise ConfigurationError(
                f"The classifier was fitted on embeddings with {dimensions} dimensions, and its embedder returned "
                f"{features.vectors.shape[1]}. Use the embedder that it was fitted with."
            )
        # Nearly every pair of texts shares an n-gram, so a sparse product would be several times slower.
        ngram_weights = self._weigh_ngrams(features.ngram_counts)
        ngram_cosines = safe_sparse_dot(ngram_weights, self._ngram_columns, dense_output=True)
        if not dimensions:
            return np.exp(KERNEL_GAMMA * (ngram_cosines - 1)), ngram_cosines
        # Centering removes the component that all texts of one domain share.
        centered_cosines = compute_dot_products(
            normalize_vectors(features.vectors - self._mean), self._centered_vectors
        )
        mixed_cosines = (1 - NGRAM_WEIGHT) * centered_cosines + NGRAM_WEIGHT * ngram_cosines
        return np.exp(KERNEL_GAMMA * (mixed_cosines - 1)), compute_dot_products(features.vectors, self._vectors)


class KernelRegression:
    """A fitted regression.

    Args:
        texts: The texts of the support rows.
        vectors: Their embeddings.
        weights: The weight of each support row for each class.
        logit_scale: The factor that converts scores to calibrated logits.
        embedder: The source of the embeddings, or None if only n-grams are used.
    """

    def __init__(
        self, texts: Sequence[str], vectors: Matrix, weights: Matrix, logit_scale: float, embedder: Embedder | None
    ) -> None:
        self.texts = texts
        self.vectors = vectors
        self.weights = weights
        self.logit_scale = logit_scale
        self.embedder = embedder
        self.description = "a regression on embeddings" if embedder else "a regression on character n-grams"

    @cached_property
    def _kernel(self) -> _Kernel:
        return _Kernel(build_features(self.texts, self.vectors))

    @cached_property
    def class_indexes(self) -> Sequence[int]:
        """The class of each support row, from the equation that the weights solve."""
        gram_matrix, _ = self._kernel.compare_rows(build_features(self.texts, self.vectors))
        targets = gram_matrix @ self.weights + RIDGE_ALPHA * self.weights
        class_indexes: list[int] = targets.argmax(axis=1).tolist()
        return class_indexes

    async def estimate_texts(self, texts: Sequence[str]) -> list[ClassEstimate | None]:
        """Return the estimate of each text, or None for one that is too long for the embedder."""
        features = await extract_features(texts, self.embedder)
        if features is None:
            return [None] * len(texts)
        estimates = dict(zip(features.texts, self.estimate_features(features), strict=True))
        return [estimates.get(text) for text in texts]

    def estimate_features(self, features: TextFeatures) -> list[ClassEstimate]:
        """Return the estimate of each row of `features`."""
        estimates = []
        row_count = len(features.texts)
        for start in range(0, row_count, ESTIMATE_BATCH_SIZE):
            positions = range(start, min(start + ESTIMATE_BATCH_SIZE, row_count))
            batch = features if len(positions) == row_count else features.select_rows(positions)
            kernel_values, cosines = self._kernel.compare_rows(batch)
            scores = compute_dot_products(kernel_values, self.weights.T)
            estimates += _build_estimates(self.logit_scale * scores, cosines.max(axis=1))
        return estimates

    def compute_min_similarity(self, estimates: Iterable[ClassEstimate]) -> float:
        """Return the similarity that an input needs, given the out-of-sample estimates of typical rows."""
        mean_vector = self.vectors.mean(axis=0)
        similarities = (estimate.similarity for estimate in estimates)
        return compute_min_similarity(similarities, OUTLIER_FRACTION, float(mean_vector @ mean_vector))

    def __reduce__(self) -> tuple[type[KernelRegression], tuple[object, ...]]:
        return KernelRegression, (self.texts, self.vectors, self.weights, self.logit_scale, self.embedder)


class RegressionFit(NamedTuple):
    """A regression, and the estimate of each training row without that row."""

    regression: KernelRegression
    left_out_estimates: list[ClassEstimate]


def fit_regression(
    features: TextFeatures, class_indexes: Sequence[int], class_count: int, embedder: Embedder | None
) -> RegressionFit:
    """Fit a regression, in time linear in the number of rows above `MAX_SUPPORT_ROWS`.

    Args:
        features: The features of at least two distinct texts, in random order.
        class_indexes: The class of each text.
        class_count: The number of classes.
        embedder: The source of the embeddings in `features`.
    """
    row_count = len(class_indexes)
    if row_count <= MAX_SUPPORT_ROWS:
        return _fit_all_rows(features, class_indexes, class_count, embedder)
    # Start from a random half of the support, and twice add the rows whose own class is the least probable.
    support = list(range(MAX_SUPPORT_ROWS // 2))
    while True:
        support_classes = [class_indexes[position] for position in support]
        fit = _fit_all_rows(features.select_rows(support), support_classes, class_count, embedder)
        estimates = fit.regression.estimate_features(features)
        if len(support) >= MAX_SUPPORT_ROWS:
            break
        other_rows = sorted(set(range(row_count)) - set(support))
        other_rows.sort(key=lambda position: estimates[position].probabilities[class_indexes[position]])
        support += other_rows[: MAX_SUPPORT_ROWS // 4]
    for position, estimate in zip(support, fit.left_out_estimates, strict=True):
        estimates[position] = estimate
    return RegressionFit(fit.regression, estimates)


def _fit_all_rows(
    features: TextFeatures, class_indexes: Sequence[int], class_count: int, embedder: Embedder | None
) -> RegressionFit:
    support = TextFeatures(features.texts, features.ngram_counts, _round_to_saved_precision(features.vectors))
    kernel = _Kernel(support)
    gram_matrix, cosines = kernel.compare_rows(support)
    gram_matrix[np.diag_indices_from(gram_matrix)] += RIDGE_ALPHA
    with threadpool_limits(1, "blas"):  # BLAS threads busy-wait for each other when other processes use the cores
        inverse = inv(gram_matrix, overwrite_a=True, assume_a="pos")
    targets = np.zeros((len(class_indexes), class_count), np.float32)
    targets[np.arange(len(class_indexes)), class_indexes] = 1
    weights = inverse @ targets
    left_out_scores = targets - weights / inverse.diagonal()[:, None]
    logit_scale = _fit_logit_scale(left_out_scores, targets)
    np.fill_diagonal(cosines, -1)
    similarities = cosines.max(axis=1)
    regression = KernelRegression(
        support.texts, support.vectors, _round_to_saved_precision(weights), logit_scale, embedder
    )
    regression._kernel = kernel
    estimates = _build_estimates(logit_scale * left_out_scores, similarities)
    return RegressionFit(regression, estimates)


def _round_to_saved_precision(matrix: Matrix) -> Matrix:
    """Round to float16, so that a loaded classifier equals the one that was validated."""
    return matrix.astype(np.float16).astype(np.float32)


def _fit_logit_scale(scores: Matrix, targets: Matrix) -> float:
    """Return the scale with the lowest log loss. Label smoothing keeps a few separable rows from implying certainty."""
    row_count, class_count = targets.shape
    smoothed_targets = (targets * row_count + 1 / class_count) / (row_count + 1)
    losses = [-(smoothed_targets * log_softmax(scale * scores, axis=1)).sum() for scale in LOGIT_SCALES]
    return float(LOGIT_SCALES[np.argmin(losses)])


def _build_estimates(logits: Matrix, similarities: Matrix) -> list[ClassEstimate]:
    probabilities = softmax(logits.astype(np.float64), axis=1)
    class_indexes = probabilities.argmax(axis=1).tolist()
    confidences = probabilities.max(axis=1).tolist()
    return list(map(ClassEstimate, class_indexes, confidences, similarities.tolist(), probabilities, strict=True))
