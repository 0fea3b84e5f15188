"""`Embeddings`: exact nearest-neighbor retrieval over a corpus."""

from collections.abc import Iterable
from copy import copy
from pathlib import Path
from typing import Self

from declaim.core.atomic_write import StrPath
from declaim.core.errors import DataError, InputError
from declaim.core.example import Prediction
from declaim.core.validation import require_int
from declaim.embeddings.embedder import (
    Embedder,
    EmbeddingFunction,
    coerce_embedder,
    load_embedder_reference,
    validate_texts,
)
from declaim.embeddings.index_file import SavedIndex, read_index, write_index
from declaim.embeddings.vectors import Vectors, find_top_matches, normalize_vectors
from declaim.runtime.sync_bridge import run_in_thread, run_sync


class Embeddings:
    """Embed a corpus, and retrieve the passages that are most similar to a query. The search is exact.

    Args:
        corpus: The passages.
        embedder: An `Embedder`, a model name or a function.
        k: The number of passages to return.
        normalize: Whether similarity is the cosine instead of the dot product.
        brute_force_threshold: Accepted for DSPy programs. It has no effect, because no search is approximate.
    """

    def __init__(
        self,
        corpus: Iterable[str],
        embedder: Embedder | str | EmbeddingFunction,
        k: int = 5,
        *,
        normalize: bool = True,
        brute_force_threshold: int | None = None,
    ) -> None:
        self.k = require_int("k", k)
        self.corpus = tuple(validate_texts("corpus", corpus))
        if not self.corpus:
            raise InputError("corpus must contain at least one passage.")
        self.embedder = coerce_embedder(embedder)
        self._normalize = bool(normalize)
        self._vectors = self._scale_vectors(self.embedder(self.corpus))

    def _scale_vectors(self, vectors: Vectors) -> Vectors:
        return normalize_vectors(vectors) if self._normalize else vectors

    def __call__(self, query: str, k: int | None = None) -> Prediction:
        """Return the best `passages` for a query, best first, with their `indices` and `scores`.

        Args:
            query: The text to search for.
            k: The number of passages, if it differs from this retriever's.
        """
        return run_sync(self.acall(query, k))

    async def acall(self, query: str, k: int | None = None) -> Prediction:
        """Retrieve passages asynchronously. The result is that of a synchronous call.

        Args:
            query: The text to search for.
            k: The number of passages, if it differs from this retriever's.
        """
        if not isinstance(query, str):
            raise InputError(f"query must be a str, got {type(query).__name__}.")
        count = require_int("k", self.k if k is None else k)
        query_vector = self._scale_vectors(await self.embedder.acall(query))
        indices, scores = await run_in_thread(lambda: find_top_matches(self._vectors, query_vector, count))
        return Prediction(passages=[self.corpus[index] for index in indices], indices=indices, scores=scores)

    def save(self, path: StrPath) -> None:
        """Write the corpus, its vectors and the embedder's name, without credentials.

        Args:
            path: The directory to write to. It is created if necessary.
        """
        reference = self.embedder.dump_reference()
        write_index(Path(path), SavedIndex(self.corpus, self._vectors, reference, self.k, self._normalize))

    def load(self, path: StrPath, embedder: Embedder | str | EmbeddingFunction | None = None) -> Self:
        """Replace this retriever's index with a saved one, and return this retriever.

        Args:
            path: The directory that `save` wrote.
            embedder: The embedder that built the index. Defaults to this retriever's.
        """
        vars(self).update(vars(self.from_saved(path, embedder or self.embedder)))
        return self

    @classmethod
    def from_saved(cls, path: StrPath, embedder: Embedder | str | EmbeddingFunction | None = None) -> Self:
        """Load a retriever without embedding its corpus again.

        Args:
            path: The directory that `save` wrote.
            embedder: The embedder that built the index. It is required unless that was a `local/` model.
        """
        index = read_index(Path(path))
        current = None if embedder is None else coerce_embedder(embedder)
        if current is not None and not current.matches_reference(index.embedder):
            raise DataError(f"{path} was built with the embedder {index.embedder}, but embedder is {current!r}.")
        retriever = cls.__new__(cls)
        retriever.embedder = load_embedder_reference(index.embedder, current=current)
        retriever.k = index.k
        retriever.corpus = index.corpus
        retriever._normalize = index.normalize
        retriever._vectors = index.vectors
        return retriever

    def __deepcopy__(self, memo: object) -> Self:
        return copy(self)  # the corpus and the vectors are never modified

    def __repr__(self) -> str:
        return f"<the nearest {self.k} of {len(self.corpus)} passages, by {self.embedder!r}>"
