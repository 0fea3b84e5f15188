"""One embedding model loaded in llama.cpp. All calls block."""

import secrets
from base64 import b64decode
from pathlib import Path

from declaim.core.errors import ContextWindowExceededError, LMInvalidRequestError
from declaim.lm.local.server import build_server_params, start_server

MAX_TEXT_TOKENS = 2048  # llama.cpp lowers this to the model's context length
MAX_CHARACTERS_PER_TOKEN = 100


class LlamaCppEmbeddingEngine:
    """An in-process llama.cpp server with one embedding model.

    Texts are evaluated one at a time. Parallel slots use no less CPU, and make a vector depend on its batch.

    Args:
        model_path: The GGUF file to load.
    """

    def __init__(self, model_path: Path) -> None:
        params = build_server_params(model_path, secrets.token_hex(16))
        params.embedding = True
        params.n_ctx = MAX_TEXT_TOKENS
        params.n_batch = MAX_TEXT_TOKENS
        params.n_ubatch = MAX_TEXT_TOKENS  # bidirectional attention needs all tokens of a text in one micro-batch
        params.cache_ram_mib = 0
        self.server = start_server(params)

    def embed_text(self, text: str) -> bytes:
        """Return the unit vector of `text`, as float32 bytes.

        Args:
            text: The text. If it exceeds the model's context length, `ContextWindowExceededError` is raised.
        """
        if len(text) > MAX_TEXT_TOKENS * MAX_CHARACTERS_PER_TOKEN:
            raise _make_length_error(text, f"the limit is {MAX_TEXT_TOKENS} tokens")
        # The binding passes C strings, which end at a null character and cannot contain a lone surrogate.
        encodable_text = text.replace("\0", "").encode(errors="replace").decode()
        response = self.server.handle_embeddings({"input": encodable_text, "encoding_format": "base64"})
        if "data" in response:
            return b64decode(response["data"][0]["embedding"])
        error = response.get("error", response)
        if error.get("type") == "exceed_context_size_error" or "too large" in error["message"]:
            raise _make_length_error(text, error["message"].partition(". ")[0])
        raise LMInvalidRequestError(f"llama.cpp could not embed the text: {error['message']}")


def _make_length_error(text: str, reason: str) -> ContextWindowExceededError:
    return ContextWindowExceededError(
        f"The text that starts with {text[:40]!r} has {len(text)} characters and is too long to embed: {reason}. "
        "Split it into shorter texts."
    )
