"""The interface that the nearest-row vote and the regression share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

SIMILARITY_TOLERANCE = 0.005  # exceeds the error from rounding vectors to float16
# Caps the required similarity, so that training rows with near duplicates do not make every new input an outlier.
MAX_RELATIVE_SIMILARITY = 0.6


class ClassEstimate(NamedTuple):
    """An estimator's result for one text.

    Attributes:
        class_index: The index of the most probable class.
        confidence: The probability of that class.
        similarity: The cosine similarity of the text to the nearest training row.
        probabilities: The probability of each class.
    """

    class_index: int
    confidence: float
    similarity: float
    probabilities: Sequence[float]


class Estimator(Protocol):
    """A fitted, immutable model of the class of a text."""

    description: str
    texts: Sequence[str]

    @property
    def class_indexes(self) -> Sequence[int]:
        """The class with which each of `texts` was labeled."""

    async def estimate_texts(self, texts: Sequence[str]) -> list[ClassEstimate | None]:
        """Return the estimate of each text, or None for one that the embedder rejects. It needs no event loop."""


def compute_min_similarity(
    similarities: Iterable[float], outlier_fraction: float, mean_similarity: float = 0.0
) -> float:
    """Return the similarity below which an input is unlike the training rows.

    Args:
        similarities: The similarity of each training row to the nearest other one. At least two are required.
        outlier_fraction: The fraction of those rows to treat as outliers. The least similar row always is one.
        mean_similarity: The mean similarity of any two training rows, which depends on the embedding model.
    """
    ordered = sorted(similarities)
    quantile = ordered[max(1, int(outlier_fraction * len(ordered)))] - SIMILARITY_TOLERANCE
    return min(quantile, mean_similarity + MAX_RELATIVE_SIMILARITY * (1 - mean_similarity))
