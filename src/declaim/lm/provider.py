"""The provider protocol, and the registry that maps model name prefixes to providers."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Literal, Protocol

from declaim.core.errors import ConfigurationError
from declaim.core.messages import Reply, Request

DEFAULT_STALL_TIMEOUT = 600.0  # a reasoning model can send no data for minutes

type ApiKeyFunction = Callable[[], str | Awaitable[str]]


@dataclass(frozen=True, slots=True)
class Capabilities:
    """Declare the features that a provider supports natively. The library emulates the others or raises an error.

    Args:
        structured_output: Whether it can constrain a reply to `Prefix.schema`.
        tools: Whether it supports native tool calls.
        media: The input types that it accepts, out of "image", "audio" and "file".
        options: The options that the library may set for resampling, out of "temperature", "seed" and "n".
        instant: Whether `chat` is synchronous and never blocks, so that it needs no thread.
        logprobs: Whether it accepts the options `logprobs` and `top_logprobs`, and then sets `Reply.logprobs`.
    """

    structured_output: bool = False
    tools: bool = False
    media: frozenset[str] = frozenset()
    options: frozenset[str] = frozenset()
    instant: bool = False
    logprobs: bool = False


class Provider(Protocol):
    """Connect to a model backend. `LM` adds retries, rate limits, caching, budgets, cost and history."""

    def capabilities(self) -> Capabilities:
        """Return the features that the backend supports natively."""

    def chat(self, request: Request) -> Reply | Awaitable[Reply]:
        """Make one attempt, as `def` or `async def`. Raise an `LMError` subclass that identifies a failure.

        Args:
            request: The messages and options to send.
        """


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Hold the connection arguments of an `LM`, from which a registered factory creates a `Provider`.

    Args:
        prefix: "openai" in "openai/NAME".
        model: "NAME" in "openai/NAME".
        api_base: The server URL, which may contain a password.
        api_key: The key or key function passed to `LM`. It is never read from the environment.
        model_type: The OpenAI API to use, if one was specified.
        extra_headers: HTTP headers to add to every request.
        stall_timeout: Seconds without data after which an attempt is aborted.
    """

    prefix: str
    model: str
    api_base: str | None = field(default=None, repr=False)
    api_key: str | ApiKeyFunction | None = field(default=None, repr=False)
    model_type: Literal["chat", "responses", "embeddings"] | None = None
    extra_headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    stall_timeout: float = DEFAULT_STALL_TIMEOUT


type ProviderFactory = Callable[[Endpoint], Provider]

_HTTP_PREFIXES = (
    "openai",
    "azure",
    "ollama",
    "ollama_chat",
    "vllm",
    "hosted_vllm",
    "openrouter",
    "anthropic",
    "gemini",
    "bedrock",
    "vertex_ai",
    "groq",
    "deepseek",
    "mistral",
    "together_ai",
    "fireworks_ai",
    "xai",
    "databricks",
)
_BUILT_IN_MODULES = {**dict.fromkeys(_HTTP_PREFIXES, "declaim.lm.wire.hosts"), "local": "declaim.lm.local.provider"}
registered_factories: dict[str, ProviderFactory] = {}


def register_provider(prefix: str, factory: ProviderFactory) -> None:
    """Register the provider for `LM("prefix/NAME")`. A later registration replaces an earlier one.

    Args:
        prefix: The part of a model name before the slash.
        factory: A callable that takes an `Endpoint` and returns a provider.
    """
    if not isinstance(prefix, str) or not prefix or "/" in prefix:
        raise ConfigurationError(f"prefix must be a non-empty str without a slash, got {prefix!r}.")
    if not callable(factory):
        raise ConfigurationError(
            "factory must be a callable that takes an Endpoint and returns a provider, such as the provider's class."
        )
    registered_factories[prefix] = factory


def is_built_in(prefix: str) -> bool:
    """Return whether `prefix` names a built-in provider that no registration has replaced."""
    return prefix in _BUILT_IN_MODULES and prefix not in registered_factories


def get_provider_factory(endpoint: Endpoint) -> ProviderFactory:
    """Return the factory for `endpoint.prefix`, importing a built-in provider on first use."""
    if endpoint.model_type == "embeddings":
        embedding_factory: ProviderFactory = import_module("declaim.lm.wire.embeddings").EmbeddingProvider
        return embedding_factory
    if endpoint.prefix in registered_factories and endpoint.model:
        return registered_factories[endpoint.prefix]
    if endpoint.prefix in _BUILT_IN_MODULES and endpoint.model:
        factory: ProviderFactory = import_module(_BUILT_IN_MODULES[endpoint.prefix]).create_provider
        return factory
    name = f"{endpoint.prefix}/{endpoint.model}".lstrip("/")
    raise ConfigurationError(
        f"The model {name!r} must have the form 'provider/name', where provider is one of: "
        f"{', '.join(sorted({*_BUILT_IN_MODULES, *registered_factories}))}. For another OpenAI-compatible server, use "
        "LM('openai/NAME', api_base=URL, api_key=KEY), or add a provider with register_provider."
    )
