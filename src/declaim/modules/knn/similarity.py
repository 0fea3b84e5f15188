"""Nearest-neighbor search over texts, by TF-IDF or by embeddings."""

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import repeat

type EmbeddingFunction = Callable[[list[str]], object]  # returns one vector per text, as lists or an array

# Chinese, Japanese and Thai have no spaces between words, so each character is a token.
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\W_{_UNSPACED_SCRIPTS}]+")
STEM_LENGTH = 4
MAX_TEXT_LENGTH = 20_000
MAX_POSTINGS_PER_QUERY = 3_000
EXTRA_CANDIDATE_COUNT = 24
MAX_SAMPLED_TEXTS = 2_000  # the sample size for trigram frequencies, and the size of the trigram cache


def _split_words(text: str) -> list[str]:
    return _WORD.findall(text[:MAX_TEXT_LENGTH].casefold())


def _extract_stems(text: str) -> set[str]:
    return {word[:STEM_LENGTH] if word.isalpha() else word for word in _split_words(text)}


def _extract_trigrams(text: str) -> set[str]:
    padded_words = [f" {word} " for word in set(_split_words(text))]
    return {word[start : start + 3] for word in padded_words for start in range(len(word) - 2)}


def _compute_squared_idf(document_frequency: int, document_count: int) -> float:
    """Return a term's contribution to the dot product of two binary TF-IDF vectors."""
    return (math.log((1 + document_count) / (1 + document_frequency)) + 1) ** 2


class TfidfIndex:
    """Select candidates by a query's rarest word stems, then rank them by the TF-IDF cosine of character trigrams.

    Trigrams tolerate inflections and typos. The stem index keeps a query's cost independent of the number of texts.
    """

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = texts
        self._postings: dict[str, list[int]] = {}
        stems_by_text = [_extract_stems(text) for text in texts]
        self._stem_norms = [math.sqrt(len(stems)) for stems in stems_by_text]
        # Short texts come first: they score highest, and a query may truncate a posting list.
        for position in sorted(range(len(texts)), key=self._stem_norms.__getitem__):
            for stem in stems_by_text[position]:
                self._postings.setdefault(stem, []).append(position)
        sample = texts[:: len(texts) // MAX_SAMPLED_TEXTS + 1]
        frequencies = Counter(trigram for text in sample for trigram in _extract_trigrams(text))
        self._weights = {trigram: _compute_squared_idf(count, len(sample)) for trigram, count in frequencies.items()}
        self._default_weight = _compute_squared_idf(0, len(sample))
        self._get_trigrams_and_norm = lru_cache(MAX_SAMPLED_TEXTS)(self._compute_trigrams_and_norm)

    def find_nearest(self, text: str, count: int) -> list[int]:
        """Return the positions of up to `count` texts that share a word stem with `text`, nearest first."""
        return self._rank_candidates(text, _extract_trigrams(text), count)

    def find_similarities(self, text: str, count: int) -> list[tuple[int, float]]:
        """Return the result of `find_nearest`, with each text's cosine similarity to `text`."""
        query_trigrams = _extract_trigrams(text)
        query_norm = math.sqrt(self._sum_weights(query_trigrams))
        similarities = []
        for position in self._rank_candidates(text, query_trigrams, count):
            trigrams, norm = self._get_trigrams_and_norm(position)
            similarities.append((position, self._sum_weights(query_trigrams & trigrams) / (norm * query_norm)))
        return similarities

    def _rank_candidates(self, text: str, query_trigrams: set[str], count: int) -> list[int]:
        def get_sort_key(position: int) -> tuple[float, int]:
            trigrams, norm = self._get_trigrams_and_norm(position)
            return -self._sum_weights(query_trigrams & trigrams) / norm, position

        return sorted(self._find_candidates(text, count + EXTRA_CANDIDATE_COUNT), key=get_sort_key)[:count]

    def _find_candidates(self, text: str, count: int) -> list[int]:
        postings = self._postings
        norms = self._stem_norms
        scores: dict[int, float] = defaultdict(float)
        remaining_postings = MAX_POSTINGS_PER_QUERY
        for stem in sorted(_extract_stems(text) & postings.keys(), key=lambda stem: (len(postings[stem]), stem)):
            weight = _compute_squared_idf(len(postings[stem]), len(norms))
            positions = postings[stem][:remaining_postings]
            remaining_postings -= len(positions)
            for position in positions:
                scores[position] += weight / norms[position]
        return heapq.nlargest(count, scores, key=scores.__getitem__)

    def _compute_trigrams_and_norm(self, position: int) -> tuple[set[str], float]:
        trigrams = _extract_trigrams(self._texts[position])
        return trigrams, math.sqrt(self._sum_weights(trigrams))

    def _sum_weights(self, trigrams: set[str]) -> float:
        # Unlike `sum`, `fsum` does not depend on the set's iteration order.
        return math.fsum(map(self._weights.get, trigrams, repeat(self._default_weight)))


class VectorIndex:
    """Rank texts by the cosine similarity of their embeddings."""

    def __init__(self, texts: Sequence[str], embedder: EmbeddingFunction) -> None:
        from declaim.embeddings.retriever import Embeddings  # imports numpy

        self._retriever = Embeddings(texts, embedder)

    def find_nearest(self, text: str, count: int) -> list[int]:
        """Return the positions of the `count` texts that are nearest to `text`, nearest first."""
        positions: list[int] = self._retriever(text, count).indices
        return positions
