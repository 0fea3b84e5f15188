"""The embedding endpoints of OpenAI and compatible servers, Gemini and Ollama.

A request has one user message for each text. The text of a reply is its little-endian float32 matrix, in base64.
"""

import struct
from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import replace
from math import isfinite
from urllib.parse import quote

from declaim.core.errors import ContextWindowExceededError, DeclaimError, LMServerError
from declaim.core.messages import JsonObject, Reply, Request, get_message_text
from declaim.core.usage import Usage
from declaim.lm.provider import Capabilities, Endpoint
from declaim.lm.wire import hosts

FLOAT_BYTES = 4
GEMINI_DEFAULT_MAX_TOKENS = 2048
GEMINI_2_MAX_TOKENS = 8192

type _Embeddings = Sequence[str | list[float]]  # each vector in base64, or as numbers


class EmbeddingProvider:
    """Make one attempt to embed a batch of texts.

    Args:
        endpoint: The user's model and connection settings. URLs and credentials are resolved as for a chat model.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._server = hosts.create_provider(replace(endpoint, model_type=None))
        self.identity = self._server.base_url  # part of the request key: the Azure URL can come from the environment

    def capabilities(self) -> Capabilities:
        """Return no capabilities, since they all concern chat."""
        return Capabilities()

    async def chat(self, request: Request) -> Reply:
        """Embed the text of each message of `request`."""
        texts = [get_message_text(message) for message in request.messages]
        embed = {"gemini": self._embed_on_gemini, "ollama": self._embed_on_ollama}.get(
            self._endpoint.prefix, self._embed_on_openai
        )
        try:
            embeddings, token_count = await embed(texts, dict(request.options))
            matrix = _pack_matrix(embeddings, len(texts), request.options.get("dimensions"))
            return Reply(b64encode(matrix).decode(), Usage(int(token_count), 0))
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError, struct.error) as error:
            if isinstance(error, DeclaimError):
                raise
            raise LMServerError(f"The embedding response is invalid: {type(error).__name__}: {error}") from None

    async def _embed_on_openai(self, texts: list[str], options: JsonObject) -> tuple[_Embeddings, int]:
        path = "/v1/embeddings" if self._endpoint.prefix == "azure" else "/embeddings"
        body = {"encoding_format": "base64", **options, "model": self._endpoint.model, "input": texts}
        response = await self._server.post_json(path, body)
        items = sorted(response["data"], key=lambda item: item["index"])
        if [item["index"] for item in items] != list(range(len(items))):
            raise ValueError("the indices of `data` are not consecutive")
        return [item["embedding"] for item in items], (response.get("usage") or {}).get("prompt_tokens") or 0

    async def _embed_on_ollama(self, texts: list[str], options: JsonObject) -> tuple[_Embeddings, int]:
        # Ollama's OpenAI-compatible route always truncates long texts, so its native route is used.
        body = {"truncate": False, **options, "model": self._endpoint.model, "input": texts}
        response = await self._server.post_json("/api/embed", body)
        return response["embeddings"], response.get("prompt_eval_count", 0)

    async def _embed_on_gemini(self, texts: list[str], options: JsonObject) -> tuple[_Embeddings, int]:
        model = "models/" + quote(self._endpoint.model.removeprefix("models/"), safe="")
        for text in texts:
            await self._check_gemini_length(model, text)
        if "dimensions" in options:
            options["outputDimensionality"] = options.pop("dimensions")
        requests = [{**options, "model": model, "content": {"parts": [{"text": text}]}} for text in texts]
        response = await self._server.post_json(f"/{model}:batchEmbedContents", {"requests": requests})
        token_count = response.get("usageMetadata", {}).get("promptTokenCount", 0)
        return [item["values"] for item in response["embeddings"]], token_count

    async def _check_gemini_length(self, model: str, text: str) -> None:
        """Reject a text that Gemini would truncate without an error."""
        max_tokens = GEMINI_2_MAX_TOKENS if "gemini-embedding-2" in model else GEMINI_DEFAULT_MAX_TOKENS
        if len(text.encode()) < max_tokens:  # a token has at least one byte
            return
        response = await self._server.post_json(f"/{model}:countTokens", {"contents": [{"parts": [{"text": text}]}]})
        if response["totalTokens"] > max_tokens:
            raise ContextWindowExceededError(
                f"The text that starts with {text[:40]!r} has {response['totalTokens']} tokens, but the limit is "
                f"{max_tokens}. Split it into shorter texts."
            )


def _pack_matrix(embeddings: _Embeddings, text_count: int, dimensions: int | None) -> bytes:
    """Return the vectors as one float32 matrix. An invalid matrix raises `ValueError`, so it is never cached."""
    rows = [
        b64decode(vector, validate=True) if isinstance(vector, str) else struct.pack(f"<{len(vector)}f", *vector)
        for vector in embeddings
    ]
    if len(rows) != text_count:
        raise ValueError(f"it has {len(rows)} vectors for {text_count} texts")
    expected_length = dimensions or max(len(rows[0]) // FLOAT_BYTES, 1)
    for row in rows:
        if len(row) != expected_length * FLOAT_BYTES:
            raise ValueError(f"a vector has {len(row) // FLOAT_BYTES} dimensions, expected {expected_length}")
        if not isfinite(sum(struct.unpack(f"<{expected_length}f", row))):
            raise ValueError("a vector contains NaN or infinity")
    return b"".join(rows)
