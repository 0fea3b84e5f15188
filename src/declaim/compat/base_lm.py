"""`BaseLM`: an LM whose subclass implements the backend in `forward`, which is wrapped in a provider."""

from typing import Any

from declaim.core.errors import ConfigurationError, LMError, LMRefusalError
from declaim.core.messages import Reply, Request, get_message_text
from declaim.core.serialization import to_json_value
from declaim.core.usage import Usage
from declaim.lm.lm import LM
from declaim.lm.provider import Capabilities
from declaim.runtime.sync_bridge import call_user_function


class BaseLM(LM):
    """Add a text-only backend by subclassing. Retries, caching, budgets and history apply as for any `LM`.

    Define `forward(self, prompt=None, messages=None, **options)`, or `aforward`. It returns the text of the reply, or
    a Chat Completions response as a dict or an object.

    Args:
        model: The model name in history, usage and traces.
        model_type: Must be "chat".
        **options: Options of `LM`.
    """

    def __init_subclass__(cls) -> None:
        for name in ("__call__", "acall"):
            if name in vars(cls):
                raise ConfigurationError(f"Predictors would never call {cls.__name__}.{name}. Define forward instead.")

    def __init__(self, model: str, model_type: str = "chat", **options: Any) -> None:
        if "engine" in options or "async_engine" in options or not hasattr(self, _get_backend_method_name(self)):
            raise ConfigurationError(
                f"{type(self).__name__} must define forward or aforward. Instead of engine=, use "
                "LM(name, provider=...), whose provider has the methods chat and capabilities."
            )
        if model_type != "chat":
            raise ConfigurationError(f"model_type must be 'chat' for a BaseLM, got {model_type!r}.")
        super().__init__(model, provider=ForwardProvider(self), **options)

    def copy(self, **changes: Any) -> Any:
        """Return a copy with an empty history, whose `forward` reads the copy's attributes.

        Args:
            **changes: Arguments of `LM` to override.
        """
        provider = ForwardProvider(self)
        provider.lm = super().copy(provider=provider, **changes)
        return provider.lm


def _get_backend_method_name(lm: BaseLM) -> str:
    return "aforward" if hasattr(lm, "aforward") else "forward"


class ForwardProvider:
    """Sends each request to the `forward` or `aforward` of `lm`."""

    def __init__(self, lm: BaseLM) -> None:
        self.lm = lm
        self.identity = f"{type(lm).__module__}.{type(lm).__qualname__}"  # subclasses share no cache entries

    def capabilities(self) -> Capabilities:
        return Capabilities(options=frozenset({"temperature"}))

    async def chat(self, request: Request) -> Reply:
        messages = [{"role": message["role"], "content": get_message_text(message)} for message in request.chat]
        method = getattr(self.lm, _get_backend_method_name(self.lm))
        response = await call_user_function(method, messages=messages, **request.options)
        if isinstance(response, str):
            return Reply(response, Usage(0, 0, 0, 0, 0, 1))
        return self._parse_response(to_json_value(response, on_unknown=_get_attributes))

    def _parse_response(self, response: Any) -> Reply:
        match response:
            case {"choices": [{"finish_reason": "content_filter"}, *_]}:
                raise LMRefusalError(f"{self.lm.model} filtered the reply.", model=self.lm.model)
            case {"choices": [{"message": {"content": str(text)}} as choice, *_]}:
                counts = response.get("usage") or {}
                usage = Usage(counts.get("prompt_tokens") or 0, counts.get("completion_tokens") or 0, 0, 0, 0, 1)
                return Reply(text, usage, "length" if choice.get("finish_reason") == "length" else "stop")
        raise LMError(
            f"{type(self.lm).__name__}.forward must return a str, or a response with a str in "
            f"choices[0].message.content, got {repr(response)[:200]}.",
            model=self.lm.model,
        )


def _get_attributes(value: object) -> object:
    return getattr(value, "__dict__", None) or repr(value)
