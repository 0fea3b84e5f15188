"""Validation, normalization and exact search of embedding vectors."""

from typing import cast

from declaim.core.errors import ConfigurationError
from declaim.core.optional_dependencies import require_extra

with require_extra("embeddings", "An embedder"):
    import numpy as np
    from numpy.typing import NDArray

type Vectors = NDArray[np.float32]


def validate_vectors(embeddings: object, text_count: int) -> Vectors:
    """Return `embeddings` as a float32 matrix with `text_count` rows, or raise `ConfigurationError`."""
    requirement = f"The embedder must return one vector of finite numbers for each of its {text_count} texts"
    try:
        vectors = np.array(embeddings, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise ConfigurationError(f"{requirement}: {error}") from error
    if vectors.ndim != 2 or len(vectors) != text_count or not vectors.size or not np.isfinite(vectors).all():
        raise ConfigurationError(f"{requirement}. It returned the shape {vectors.shape}.")
    return vectors


def create_empty_matrix() -> Vectors:
    """Return the vectors of zero texts."""
    return np.empty((0, 0), np.float32)


def concatenate_vectors(batches: list[Vectors]) -> Vectors:
    """Return the rows of all `batches` as one matrix, or raise `ConfigurationError` if their dimensions differ."""
    dimensions = sorted({batch.shape[1] for batch in batches})
    if len(dimensions) > 1:
        raise ConfigurationError(f"The embedder returned vectors with different dimensions: {dimensions}.")
    return np.concatenate(batches)


def normalize_vectors(vectors: Vectors) -> Vectors:
    """Return `vectors` scaled to unit length along the last axis. A zero vector stays zero."""
    unit_vectors: Vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return unit_vectors


def compute_dot_products(queries: Vectors, matrix: Vectors) -> Vectors:
    """Return the dot product of each row of `queries` with each row of `matrix`, as `queries @ matrix.T` does."""
    if len(queries) == 1:
        # `@` would wake the BLAS threads, whose busy-waiting costs up to 20 times the CPU time of one query.
        return cast(Vectors, np.vecdot(matrix, queries)[np.newaxis])
    return cast(Vectors, queries @ matrix.T)


def find_top_matches(matrix: Vectors, query: Vectors, count: int) -> tuple[list[int], list[float]]:
    """Return the indices and dot products of the best `count` rows of `matrix`. Ties go to the lower index."""
    if len(query) != matrix.shape[1]:
        raise ConfigurationError(
            f"The query vector has {len(query)} dimensions, but the indexed vectors have {matrix.shape[1]}. "
            "Use the embedder that built the index."
        )
    [scores] = compute_dot_products(query[np.newaxis], matrix)
    count = min(count, len(scores))
    candidates = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    indices = candidates[np.argsort(-scores[candidates], kind="stable")[:count]]
    return indices.tolist(), scores[indices].tolist()
