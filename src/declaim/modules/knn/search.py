"""`KNN`: a nearest-neighbor search over examples."""

from collections.abc import Iterable

from declaim.core.example import Example, require_input_keys
from declaim.core.serialization import format_cell
from declaim.core.validation import require_int
from declaim.modules.knn.similarity import EmbeddingFunction, TfidfIndex, VectorIndex


class KNN:
    """Find the examples with the most similar inputs: `knn(question="...")` returns up to `k`, nearest first.

    Args:
        k: The maximum number of examples to return.
        trainset: Examples whose inputs are marked with `with_inputs`.
        vectorizer: An `Embedder`, or a function from texts to vectors. By default, similarity is TF-IDF.
    """

    def __init__(self, k: int, trainset: Iterable[Example], vectorizer: EmbeddingFunction | None = None) -> None:
        self.k = require_int("k", k)
        self.trainset = list(trainset)
        texts = [_format_inputs({name: row[name] for name in require_input_keys(row)}) for row in self.trainset]
        self._index = TfidfIndex(texts) if vectorizer is None else VectorIndex(texts, vectorizer)

    def __call__(self, /, **inputs: object) -> list[Example]:
        return [self.trainset[index] for index in self._index.find_nearest(_format_inputs(inputs), self.k)]


def _format_inputs(inputs: dict[str, object]) -> str:
    return "\n".join(format_cell(inputs[name]) for name in sorted(inputs))
