"""The file of a saved `Embeddings` retriever: a NumPy archive with JSON metadata, and no pickle."""

import json
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from declaim.core.atomic_write import replace_atomically
from declaim.core.errors import DataError
from declaim.core.messages import JsonObject
from declaim.core.validation import require_int
from declaim.embeddings.embedder import validate_texts
from declaim.embeddings.vectors import Vectors, validate_vectors

FILENAME = "index.npz"
VERSION = 1


class SavedIndex(NamedTuple):
    """The state of a retriever. `embedder` is the result of `Embedder.dump_reference`."""

    corpus: tuple[str, ...]
    vectors: Vectors
    embedder: JsonObject
    k: int
    normalize: bool


def write_index(directory: Path, index: SavedIndex) -> None:
    """Write `index` to one file in `directory`, atomically."""
    metadata = {"version": VERSION, **index._asdict()}
    del metadata["vectors"]
    directory.mkdir(parents=True, exist_ok=True)
    with replace_atomically(directory / FILENAME) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, metadata=np.frombuffer(json.dumps(metadata).encode(), np.uint8), vectors=index.vectors)


def read_index(directory: Path) -> SavedIndex:
    """Read and validate the index in `directory`, or raise `DataError`."""
    path = directory / FILENAME
    if not path.is_file():
        raise DataError(f"{path} does not exist. Pass the directory that Embeddings.save wrote.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            metadata = json.loads(archive["metadata"].tobytes())
            if metadata["version"] != VERSION:
                raise ValueError(f"its format version is {metadata['version']!r}, expected {VERSION}")
            corpus = tuple(validate_texts("corpus", metadata["corpus"]))
            vectors = validate_vectors(archive["vectors"], len(corpus))
        k = require_int("k", metadata["k"])
        return SavedIndex(corpus, vectors, dict(metadata["embedder"]), k, bool(metadata["normalize"]))
    except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is not a valid index: {error}") from None
