"""The default estimator: a weighted vote among the nearest training rows. It needs no extra."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from math import fsum

from declaim.modules.classifier.estimator import ClassEstimate, compute_min_similarity
from declaim.modules.knn.similarity import TfidfIndex

NEIGHBOR_COUNT = 10
SIMILARITY_EXPONENT = 4
# The classes share the weight of one neighbor at this similarity, so that distant neighbors give a low confidence.
PRIOR_SIMILARITY = 0.4
OUTLIER_FRACTION = 0.02
MIN_SIMILARITY = 0.2  # Unrelated texts reach about this similarity through common words.


class NearestVote:
    """Estimate a class from the training rows with the most similar character trigrams.

    Args:
        texts: The training texts.
        class_indexes: The class of each text.
        class_count: The number of classes.
    """

    description = "a vote among the nearest rows"

    def __init__(self, texts: Sequence[str], class_indexes: Sequence[int], class_count: int) -> None:
        self.texts = texts
        self.class_indexes = class_indexes
        self.class_count = class_count

    @cached_property
    def _index(self) -> TfidfIndex:
        return TfidfIndex(self.texts)

    @cached_property
    def _majority_class_index(self) -> int:
        return Counter(self.class_indexes).most_common(1)[0][0]

    async def estimate_texts(self, texts: Sequence[str]) -> list[ClassEstimate | None]:
        """Return the estimate of each text."""
        return [self._count_votes(self._index.find_similarities(text, NEIGHBOR_COUNT)) for text in texts]

    def estimate_left_out(self, text: str) -> ClassEstimate:
        """Return the estimate of a training text without the vote of its own row."""
        neighbors = self._index.find_similarities(text, NEIGHBOR_COUNT + 1)
        other_neighbors = [neighbor for neighbor in neighbors if self.texts[neighbor[0]] != text]
        return self._count_votes(other_neighbors[:NEIGHBOR_COUNT])

    def _count_votes(self, neighbors: Sequence[tuple[int, float]]) -> ClassEstimate:
        weights = [PRIOR_SIMILARITY**SIMILARITY_EXPONENT / self.class_count] * self.class_count
        for position, similarity in neighbors:
            weights[self.class_indexes[position]] += similarity**SIMILARITY_EXPONENT
        total_weight = fsum(weights)
        probabilities = [weight / total_weight for weight in weights]
        if not neighbors:
            return ClassEstimate(self._majority_class_index, probabilities[0], 0.0, probabilities)
        confidence = max(probabilities)
        return ClassEstimate(probabilities.index(confidence), confidence, neighbors[0][1], probabilities)

    def __reduce__(self) -> tuple[type[NearestVote], tuple[object, ...]]:
        return NearestVote, (self.texts, self.class_indexes, self.class_count)


class LeftOutEstimates(Mapping[str, ClassEstimate]):
    """The leave-one-out estimate of each training text of `vote`, computed on demand because each needs a search."""

    def __init__(self, vote: NearestVote) -> None:
        self._vote = vote
        self._texts = dict.fromkeys(vote.texts)

    def __getitem__(self, text: str) -> ClassEstimate:
        if text not in self._texts:
            raise KeyError(text)
        return self._vote.estimate_left_out(text)

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


def compute_vote_min_similarity(left_out_estimates: Sequence[ClassEstimate]) -> float:
    """Return the similarity below which a `NearestVote` with these leave-one-out estimates must not answer."""
    similarities = (estimate.similarity for estimate in left_out_estimates)
    return max(MIN_SIMILARITY, compute_min_similarity(similarities, OUTLIER_FRACTION))
