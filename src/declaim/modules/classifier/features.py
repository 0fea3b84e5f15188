"""The features of the regression: character n-gram counts, and embeddings. Importing this file requires an extra."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from declaim.core.errors import ContextWindowExceededError
from declaim.core.optional_dependencies import require_extra
from declaim.runtime.progress import open_progress_bar

with require_extra("classifier", "A regression classifier"):
    import numpy as np
    from numpy.typing import NDArray
    from sklearn.feature_extraction.text import HashingVectorizer

    from declaim.embeddings.embedder import Embedder
    from declaim.embeddings.vectors import normalize_vectors

type Matrix = NDArray[np.float32]
type SparseMatrix = Any  # scipy has no type annotations

EMBEDDING_BATCH_SIZE = 256

# Saved weights depend on these settings. Hashing, unlike a vocabulary, keeps the n-grams that no training row has,
# which lower the similarity of an unrelated text.
_NGRAM_VECTORIZER = HashingVectorizer(
    analyzer="char_wb", ngram_range=(3, 4), n_features=2**18, alternate_sign=False, norm=None, dtype=np.float32
)


@dataclass(frozen=True, slots=True)
class TextFeatures:
    """The features of some texts, one row for each.

    Args:
        texts: The texts.
        ngram_counts: The counts of their hashed character n-grams.
        vectors: Their embeddings, as unit vectors. Without an embedder, the matrix has no columns.
    """

    texts: Sequence[str]
    ngram_counts: SparseMatrix
    vectors: Matrix

    def select_rows(self, positions: Sequence[int]) -> TextFeatures:
        """Return the features of the texts at `positions`."""
        rows = np.asarray(positions, dtype=int)
        return TextFeatures(
            [self.texts[position] for position in positions], self.ngram_counts[rows], self.vectors[rows]
        )


def build_features(texts: Sequence[str], vectors: Matrix) -> TextFeatures:
    """Return the features of at least one text, given the embeddings."""
    return TextFeatures(texts, _NGRAM_VECTORIZER.transform(texts), vectors)


async def extract_features(
    texts: Sequence[str], embedder: Embedder | None, *, display_progress: bool = False
) -> TextFeatures | None:
    """Return the features of the distinct `texts` that fit the embedder's context window, or None if none fits."""
    distinct_texts = list(dict.fromkeys(texts))
    if not distinct_texts:
        return None
    if embedder is None:
        return build_features(distinct_texts, np.empty((len(distinct_texts), 0), np.float32))
    vectors_by_text: dict[str, Matrix] = {}
    with open_progress_bar(len(distinct_texts), "embedding", display_progress) as bar:
        for start in range(0, len(distinct_texts), EMBEDDING_BATCH_SIZE):
            batch = distinct_texts[start : start + EMBEDDING_BATCH_SIZE]
            vectors_by_text |= await _embed_fitting_texts(batch, embedder)
            bar.update(len(batch))
    if not vectors_by_text:
        return None
    return build_features(list(vectors_by_text), normalize_vectors(np.stack(list(vectors_by_text.values()))))


async def _embed_fitting_texts(texts: list[str], embedder: Embedder) -> dict[str, Matrix]:
    """Embed `texts`, and bisect a rejected batch to omit those that are too long."""
    try:
        return dict(zip(texts, await embedder.embed_texts(texts), strict=True))
    except ContextWindowExceededError:
        if len(texts) == 1:
            return {}
    middle = len(texts) // 2
    first_half = await _embed_fitting_texts(texts[:middle], embedder)
    return first_half | await _embed_fitting_texts(texts[middle:], embedder)
