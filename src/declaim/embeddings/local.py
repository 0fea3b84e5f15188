"""The backend of `Embedder("local/...")`."""

from functools import partial
from pathlib import Path

import numpy as np

from declaim.embeddings.vectors import Vectors
from declaim.runtime.budget import check_remaining_budget, current_budgets, get_remaining_seconds
from declaim.runtime.sync_bridge import run_in_thread

BATCH_SIZE = 32  # the number of texts between cancellation checks


class LocalBackend:
    """Embed texts with llama.cpp in this process. The model is loaded on first use, and is not pickled.

    Args:
        name: The model name, without the `local/` prefix.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._model_path: Path | None = None

    def __reduce__(self) -> tuple[type[LocalBackend], tuple[str]]:
        return LocalBackend, (self._name,)

    async def embed_texts(self, texts: list[str]) -> Vectors:
        """Return one unit vector for each of `texts`."""
        vectors: list[bytes] = []
        for start in range(0, len(texts), BATCH_SIZE):
            active_budgets = current_budgets.get()
            if active_budgets and get_remaining_seconds(active_budgets) <= 0:
                check_remaining_budget(active_budgets)
            vectors += await run_in_thread(partial(self._embed_batch, texts[start : start + BATCH_SIZE]))
        return np.frombuffer(bytearray().join(vectors), np.float32).reshape(len(texts), -1)

    def _embed_batch(self, texts: list[str]) -> list[bytes]:
        from declaim.lm.local.download import resolve_gguf_path
        from declaim.lm.local.server import import_runtime
        from declaim.lm.local.worker import inference_worker

        if self._model_path is None:
            import_runtime()  # report a missing runtime before a long download
            self._model_path = resolve_gguf_path(self._name, is_embedding_model=True)
        return inference_worker.embed_texts(self._model_path, texts)
