"""The backend of an `Embedder` for a hosted model."""

from base64 import b64decode
from collections.abc import Iterator
from typing import Any

import numpy as np

from declaim.core.errors import InputError
from declaim.core.messages import JsonObject, Message, Prefix, Request
from declaim.core.validation import require_int
from declaim.embeddings.vectors import Vectors, concatenate_vectors
from declaim.lm.embedding_lm import EmbeddingLM
from declaim.runtime.concurrency import for_each

MAX_CONCURRENT_REQUESTS = 8
DEFAULT_BATCH_SIZE = 256
MAX_BATCH_SIZE = 2048
MAX_GEMINI_BATCH_SIZE = 100
MAX_BATCH_BYTES = 300_000  # OpenAI's limit is 300,000 tokens, and a token has at least one byte


class HostedBackend:
    """Embed texts in concurrent requests, each within the provider's limits.

    Args:
        model: The model name, as "provider/name".
        batch_size: The maximum number of texts in one request, if the provider allows that many.
        options: The arguments of `EmbeddingLM`.
    """

    def __init__(self, model: str, batch_size: int | None, options: dict[str, Any]) -> None:
        if options.get("dimensions") is not None:
            require_int("dimensions", options["dimensions"])
        if "caching" in options:  # DSPy's name
            options["cache"] = options.pop("caching")
        self._lm = EmbeddingLM(model, **options)
        max_batch_size = MAX_GEMINI_BATCH_SIZE if model.startswith("gemini/") else MAX_BATCH_SIZE
        self._batch_size = min(batch_size or DEFAULT_BATCH_SIZE, max_batch_size)

    def dump_reference(self) -> JsonObject:
        """Return the model name, the URL without credentials, and the request options."""
        state = self._lm.dump_state()
        reference: JsonObject = {name: state[name] for name in ("model", "api_base") if name in state}
        if self._lm.kwargs:
            reference["options"] = dict(self._lm.kwargs)
        return reference

    async def embed_texts(self, texts: list[str]) -> Vectors:
        """Return one vector for each of `texts`."""
        if not all(texts):
            raise InputError(f"{self._lm.model} cannot embed an empty text. Remove it from the texts.")
        batches = list(self._split_batches(texts))
        if len(batches) == 1:
            return await self._embed_batch(batches[0])
        vectors_by_index: dict[int, Vectors] = {}

        async def embed_batch_at(index: int) -> None:
            vectors_by_index[index] = await self._embed_batch(batches[index])

        await for_each(embed_batch_at, range(len(batches)), limit=MAX_CONCURRENT_REQUESTS)
        return concatenate_vectors([vectors_by_index[index] for index in range(len(batches))])

    def _split_batches(self, texts: list[str]) -> Iterator[list[str]]:
        batch: list[str] = []
        batch_bytes = 0
        for text in texts:
            encoded_text = text.encode(errors="replace")  # JSON cannot carry a lone surrogate
            if batch and (len(batch) == self._batch_size or batch_bytes + len(encoded_text) > MAX_BATCH_BYTES):
                yield batch
                batch = []
                batch_bytes = 0
            batch.append(encoded_text.decode())
            batch_bytes += len(encoded_text)
        yield batch

    async def _embed_batch(self, texts: list[str]) -> Vectors:
        messages: list[Message] = [{"role": "user", "content": text} for text in texts]
        reply = await self._lm.send(Request(Prefix(), messages, {}))
        self._lm.keep(reply)
        return np.frombuffer(b64decode(reply.text), "<f4").astype(np.float32).reshape(len(texts), -1)
