"""The request pipeline of a hosted embedding model."""

from dataclasses import replace
from functools import partial
from typing import Any, override

from declaim.core.errors import ConfigurationError
from declaim.core.messages import Reply, Request
from declaim.lm.lm import LM
from declaim.lm.provider_binding import ProviderBinding
from declaim.runtime.calls import Call

EMBEDDING_PREFIXES = ("openai", "azure", "gemini", "ollama", "openrouter", "vllm", "hosted_vllm")
# A fallback would return vectors from another space, and the other arguments apply only to chat models.
_UNSUPPORTED_ARGUMENTS = frozenset({"fallbacks", "provider", "model_type", "batch", "temperature", "max_tokens", "n"})


class EmbeddingLM(LM):
    """Send embedding requests with the replay, cache, retries, budgets and rate limits of an `LM`.

    A reply holds vectors instead of text, so it is not streamed, resampled or added to the history.

    Args:
        model: The model name, as "provider/name".
        **options: Arguments of `LM`, and fields of the request body.
    """

    def __init__(self, model: str, **options: Any) -> None:
        prefix, _, name = model.partition("/")
        if prefix not in EMBEDDING_PREFIXES or not name:
            raise ConfigurationError(
                f"The embedding model {model!r} must have the form 'provider/name', where provider is one of: local, "
                f"{', '.join(EMBEDDING_PREFIXES)}. For another backend, pass a function."
            )
        if unsupported := options.keys() & _UNSUPPORTED_ARGUMENTS:
            raise ConfigurationError(f"An embedding model does not accept {min(unsupported)!r}. Remove the argument.")
        super().__init__(model, **options)
        if not self.binding.is_built_in:
            raise ConfigurationError(f"The provider registered as {prefix!r} cannot embed texts. Pass a function.")
        self.binding = ProviderBinding(replace(self.binding.endpoint, model_type="embeddings"), None)
        self.identity = self.binding.identity

    @override
    async def send(self, request: Request) -> Reply:
        request = Request(request.prefix, request.messages, dict(self.kwargs))
        with Call("lm", self, request) as call:
            reply = await call.run_with_interceptors(partial(self._send_to_provider, request, frozenset(), None))
            reply.model = reply.model or self.model
            call.output = reply
            call.add_usage(reply.model, reply.usage)
            return reply
