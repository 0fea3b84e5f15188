"""Fit a classifier to labeled texts."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from declaim.modules.classifier.classifier import Classifier
from declaim.modules.classifier.vote import LeftOutEstimates, NearestVote, compute_vote_min_similarity

if TYPE_CHECKING:
    from declaim.embeddings.embedder import Embedder
    from declaim.modules.classifier.features import TextFeatures
    from declaim.modules.classifier.regression import KernelRegression


def resolve_duplicates(labeled_texts: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Return the most frequent class of each text, given `(text, class)` pairs."""
    class_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for text, encoded_class in labeled_texts:
        class_counts[text][encoded_class] += 1
    return {text: counts.most_common(1)[0][0] for text, counts in class_counts.items()}


def _index_classes(row_classes: Sequence[str]) -> tuple[tuple[str, ...], list[int]]:
    """Return the distinct classes, and the index of each row's class among them."""
    classes = tuple(sorted(set(row_classes)))
    index_by_class = {encoded_class: index for index, encoded_class in enumerate(classes)}
    return classes, [index_by_class[encoded_class] for encoded_class in row_classes]


def fit_vote_classifier(
    texts: Sequence[str], row_classes: Sequence[str], scored_texts: Container[str | None]
) -> Classifier:
    """Return a nearest-row vote with a `min_confidence` of 0.

    Args:
        texts: At least two distinct texts.
        row_classes: The class of each text.
        scored_texts: The texts that receive a leave-one-out estimate. At least two of `texts` must be among them.
    """
    classes, class_indexes = _index_classes(row_classes)
    vote = NearestVote(texts, class_indexes, len(classes))
    estimates = {text: vote.estimate_left_out(text) for text in texts if text in scored_texts}
    return Classifier(vote, classes, 0.0, compute_vote_min_similarity(list(estimates.values())), estimates)


def fit_regression_classifier(
    features: TextFeatures, row_classes: Sequence[str], embedder: Embedder | None
) -> Classifier:
    """Return a regression with a `min_confidence` of 0, and a leave-one-out estimate for each text.

    Args:
        features: The features of at least two distinct texts, in random order.
        row_classes: The class of each text.
        embedder: The source of the embeddings in `features`.
    """
    from declaim.modules.classifier.regression import fit_regression

    classes, class_indexes = _index_classes(row_classes)
    fit = fit_regression(features, class_indexes, len(classes), embedder)
    estimates = dict(zip(features.texts, fit.left_out_estimates, strict=True))
    min_similarity = fit.regression.compute_min_similarity(fit.left_out_estimates)
    return Classifier(fit.regression, classes, 0.0, min_similarity, estimates)


def refit_classifier(classifier: Classifier, row_classes: Sequence[str]) -> Classifier:
    """Return `classifier` with its thresholds, fitted again and with a leave-one-out estimate for each text.

    Args:
        classifier: A fitted classifier. Its embedder is not called.
        row_classes: The class of each of its training texts. At least two must differ.
    """
    estimator = classifier.estimator
    if isinstance(estimator, NearestVote):
        classes, class_indexes = _index_classes(row_classes)
        vote = NearestVote(estimator.texts, class_indexes, len(classes))
        return replace(classifier, estimator=vote, classes=classes, validation_estimates=LeftOutEstimates(vote))
    from declaim.modules.classifier.features import build_features

    regression = cast("KernelRegression", estimator)
    features = build_features(regression.texts, regression.vectors)
    fit = fit_regression_classifier(features, row_classes, regression.embedder)
    return replace(
        classifier, estimator=fit.estimator, classes=fit.classes, validation_estimates=fit.validation_estimates
    )
