"""Store a local model's embeddings in a run's checkpoint. A hosted model's are stored as replies."""

import hashlib
import json
from pathlib import Path

import numpy as np

from declaim.core.atomic_write import write_atomically
from declaim.embeddings.embedder import LOCAL_PREFIX, Embedder, EmbedderLike, coerce_embedder
from declaim.embeddings.vectors import Vectors


def store_local_embeddings(embedder: EmbedderLike, directory: Path) -> Embedder:
    """Return an embedder that computes each batch of a local model once, and reads it from `directory` afterwards.

    Args:
        embedder: The source of embeddings. A function is not stored, because its name does not identify its code.
        directory: The directory of the stored batches.
    """
    source = coerce_embedder(embedder)
    if not (isinstance(source.model, str) and source.model.startswith(LOCAL_PREFIX)):
        return source

    async def embed_batch(texts: list[str]) -> Vectors:
        path = directory / f"{hashlib.sha256(json.dumps([source.model, texts]).encode()).hexdigest()}.f32"
        if path.exists():
            return np.fromfile(path, "<f4").reshape(len(texts), -1)
        vectors = await source.embed_texts(texts)
        directory.mkdir(exist_ok=True)
        write_atomically(path, vectors.astype("<f4").tobytes())
        return vectors

    return Embedder(embed_batch)
