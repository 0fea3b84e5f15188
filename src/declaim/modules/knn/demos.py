"""Select each call's demos from a pool, by similarity to the call's inputs."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from copy import copy
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Self

from declaim.core.errors import DataError
from declaim.core.example import get_row_fields
from declaim.core.validation import require_int
from declaim.modules.knn.similarity import EmbeddingFunction, TfidfIndex, VectorIndex
from declaim.runtime.thread_context import create_scope_variable
from declaim.tracing.snapshot import encode_json_line

if TYPE_CHECKING:
    from declaim.embeddings.embedder import EmbedderLike
    from declaim.modules.state.params import Demo

EXTRA_NEIGHBOR_COUNT = 8  # retrieved in addition to `k`, to replace duplicates of the call's own row

# Matches the demos that an optimizer's rollout must not see: those from its own row, even if the program has
# transformed that row's inputs.
demo_exclusion: ContextVar[Callable[[Demo], bool] | None] = create_scope_variable("declaim.demo_exclusion", None)


class NearestDemos:
    """A fixed pool of demos, from which each call uses the `k` with the most similar inputs.

    A demo with exactly the call's inputs is never used, so evaluating a program on its own pool does not leak labels.

    Args:
        pool: The demos.
        k: The number of demos for each call.
        input_names: The fields to compare.
        embedder: Converts texts to vectors, for cosine similarity. By default, similarity is TF-IDF.
    """

    def __init__(
        self, pool: Iterable[Demo], k: int, input_names: Iterable[str], embedder: EmbeddingFunction | None = None
    ) -> None:
        self.k = require_int("k", k)
        self.pool = tuple(map(copy, pool))
        self.input_names = tuple(input_names)
        self.embedder = embedder
        self._index: TfidfIndex | VectorIndex | None = None
        self._lock = threading.Lock()

    def get_index(self) -> TfidfIndex | VectorIndex:
        """Return the index. It is built on first use, so that loading a program does not call the embedder."""
        with self._lock:
            if self._index is None:
                texts = ["\n".join(self._format_inputs(get_row_fields(demo)).values()) for demo in self.pool]
                self._index = TfidfIndex(texts) if self.embedder is None else VectorIndex(texts, self.embedder)
            return self._index

    def with_k(self, k: int) -> Self:
        """Return a copy with another `k`, which shares the pool and the index."""
        result = type(self)((), k, self.input_names, self.embedder)
        result.pool = self.pool
        result._index = self.get_index()
        return result

    def select_demos(self, inputs: Mapping[str, object]) -> list[Demo]:
        """Return the `k` nearest demos, nearest last. If too few match `inputs`, the pool's first demos are added."""
        if not self.pool:
            return []
        query = self._format_inputs(inputs)
        nearest = self.get_index().find_nearest("\n".join(query.values()), self.k + EXTRA_NEIGHBOR_COUNT)
        remaining = (position for position in range(len(self.pool)) if position not in nearest)
        demos = (self.pool[position] for position in chain(nearest, remaining))
        candidates = (demo for demo in demos if not self._format_inputs(get_row_fields(demo)).items() <= query.items())
        if is_excluded := demo_exclusion.get():
            candidates = (demo for demo in candidates if not is_excluded(demo))
        return list(islice(candidates, self.k))[::-1]

    def _format_inputs(self, fields: Mapping[str, object]) -> dict[str, str]:
        inputs = ((name, fields[name]) for name in self.input_names if name in fields)
        return {
            name: value.strip() if type(value) is str else encode_json_line(value).decode() for name, value in inputs
        }

    def dump_settings(self) -> dict[str, Any]:
        """Return the state to save with the pool. An embedder is recorded by name, or only as present if it is code."""
        settings: dict[str, Any] = {"k": self.k, "input_names": list(self.input_names)}
        if self.embedder is not None:
            from declaim.embeddings.embedder import coerce_embedder

            settings["embedded"] = True
            reference = coerce_embedder(self.embedder).dump_reference()
            if "model" in reference:
                settings["embedder"] = reference
        return settings

    @classmethod
    def from_settings(
        cls,
        settings: Mapping[str, object],
        pool: Iterable[Demo],
        *,
        embedder: EmbedderLike | None,
        allow_remote: bool = False,
    ) -> Self:
        """Restore an instance from saved state.

        Args:
            settings: The result of `dump_settings`.
            pool: The demos.
            embedder: The embedder that the user supplied. A saved function or hosted model needs one.
            allow_remote: Whether a hosted embedder may be created from `settings` alone.
        """
        k = settings.get("k")
        names = settings.get("input_names")
        if type(k) is not int or k < 1 or not isinstance(names, list) or not all(type(name) is str for name in names):
            raise DataError(
                "The saved pool of nearest demos is corrupt: `k` must be an integer >= 1 and `input_names` a list "
                f"of strings, got {k!r} and {names!r}."
            )
        if not settings.get("embedded"):
            return cls(pool, k, names)
        from declaim.embeddings.embedder import coerce_embedder, load_embedder_reference

        if "embedder" in settings:
            supplied = None if embedder is None else coerce_embedder(embedder)
            embedder = load_embedder_reference(settings["embedder"], current=supplied, allow_remote=allow_remote)
        if embedder is None:
            raise DataError(
                "These nearest demos were saved with an embedder, which is not serialized. Pass embedder= to load."
            )
        return cls(pool, k, names, coerce_embedder(embedder) if isinstance(embedder, str) else embedder)

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.pool, self.k, self.input_names, self.embedder)

    def __repr__(self) -> str:
        return f"<the nearest {self.k} of {len(self.pool)} demos>"
