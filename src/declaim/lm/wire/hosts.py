"""The built-in HTTP providers: base URLs, APIs and API key variables."""

import os
import re
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from urllib.parse import SplitResult, unquote, urlsplit

from declaim.core.errors import ConfigurationError, LMAuthError
from declaim.lm.provider import Endpoint
from declaim.lm.wire import cloud_accounts
from declaim.lm.wire.authorization import Authorizer, KeyFunctionAuthorizer, build_bearer_header, call_key_function
from declaim.lm.wire.codec import Codec, CodecTarget
from declaim.lm.wire.http_provider import HttpProvider, ServerAddress
from declaim.lm.wire.models import Traits, get_traits


@dataclass(frozen=True, slots=True)
class HostConfig:
    """The defaults for one provider prefix.

    Args:
        name: The canonical provider name.
        base_url: The default base URL, or "" if there is none.
        apis: The supported APIs. The first is the default.
        key_variables: The environment variables that may hold the API key.
        base_variables: The environment variables from which other libraries read a base URL.
        unsupported_media: The media types that the API defines but this server does not accept.
        region_variables: The environment variables that select a cloud's region or project.
    """

    name: str
    base_url: str
    apis: tuple[str, ...]
    key_variables: tuple[str, ...] = ()
    base_variables: tuple[str, ...] = ()
    unsupported_media: frozenset[str] = frozenset()
    region_variables: tuple[str, ...] = ()


_OLLAMA = HostConfig(
    "ollama", "http://localhost:11434/v1", ("ollama", "responses"), unsupported_media=frozenset({"audio", "file"})
)
_VLLM = HostConfig("vllm", "http://localhost:8000/v1", ("chat", "responses"), unsupported_media=frozenset({"file"}))
HOSTS = {
    "openai": HostConfig(
        "openai",
        "https://api.openai.com/v1",
        ("responses", "chat"),
        ("OPENAI_API_KEY",),
        ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    ),
    "azure": HostConfig(
        "azure",
        "",
        ("chat", "responses"),
        ("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"),
        ("AZURE_OPENAI_ENDPOINT", "AZURE_API_BASE"),
    ),
    "anthropic": HostConfig(
        "anthropic",
        "https://api.anthropic.com/v1",
        ("anthropic",),
        ("ANTHROPIC_API_KEY",),
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
    ),
    "gemini": HostConfig(
        "gemini", "https://generativelanguage.googleapis.com/v1beta", ("gemini",), ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    ),
    "openrouter": HostConfig(
        "openrouter", "https://openrouter.ai/api/v1", ("chat", "responses"), ("OPENROUTER_API_KEY",)
    ),
    "bedrock": HostConfig(
        "bedrock",
        "https://bedrock-runtime.{region}.amazonaws.com",
        ("converse",),
        ("AWS_BEARER_TOKEN_BEDROCK",),
        ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME",),
        region_variables=cloud_accounts.AWS_REGION_VARIABLES,
    ),
    "vertex_ai": HostConfig(
        "vertex_ai",
        "https://{subdomain}.googleapis.com",
        ("vertex_gemini",),
        region_variables=(*cloud_accounts.VERTEX_PROJECT_VARIABLES, *cloud_accounts.VERTEX_LOCATION_VARIABLES),
    ),
    "groq": HostConfig("groq", "https://api.groq.com/openai/v1", ("chat", "responses"), ("GROQ_API_KEY",)),
    "deepseek": HostConfig("deepseek", "https://api.deepseek.com/v1", ("chat",), ("DEEPSEEK_API_KEY",)),
    "mistral": HostConfig("mistral", "https://api.mistral.ai/v1", ("chat",), ("MISTRAL_API_KEY",)),
    "together_ai": HostConfig(
        "together_ai", "https://api.together.xyz/v1", ("chat",), ("TOGETHER_API_KEY", "TOGETHERAI_API_KEY")
    ),
    "fireworks_ai": HostConfig(
        "fireworks_ai",
        "https://api.fireworks.ai/inference/v1",
        ("chat", "responses"),
        ("FIREWORKS_API_KEY", "FIREWORKS_AI_API_KEY"),
    ),
    "xai": HostConfig("xai", "https://api.x.ai/v1", ("chat", "responses"), ("XAI_API_KEY",)),
    "databricks": HostConfig(
        "databricks",
        "",
        ("chat",),
        ("DATABRICKS_TOKEN", "DATABRICKS_API_KEY"),
        ("DATABRICKS_HOST", "DATABRICKS_API_BASE"),
    ),
    "ollama": _OLLAMA,
    "ollama_chat": _OLLAMA,
    "vllm": _VLLM,
    "hosted_vllm": _VLLM,
}
# The module and class of each codec. A codec is imported only when it is used.
_CODECS = {
    "chat": ("openai_chat", "ChatCompletionsCodec"),
    "responses": ("openai_responses", "ResponsesCodec"),
    "anthropic": ("anthropic", "AnthropicCodec"),
    "gemini": ("gemini", "GeminiCodec"),
    "ollama": ("ollama", "OllamaCodec"),
    "converse": ("bedrock", "BedrockCodec"),
    "vertex_gemini": ("vertex", "VertexGeminiCodec"),
    "vertex_anthropic": ("vertex", "VertexAnthropicCodec"),
}
# These hosts need no API key, because their SDKs find credentials.
_CLOUD_AUTHORIZERS: dict[str, Callable[..., Authorizer]] = {
    "bedrock": cloud_accounts.BedrockAuthorizer,
    "vertex_ai": cloud_accounts.VertexAuthorizer,
}


def create_provider(endpoint: Endpoint) -> HttpProvider:
    """Create the provider for a built-in prefix. No connection is opened and no key is read until the first request.

    Args:
        endpoint: The user's model and connection settings.
    """
    host = HOSTS[endpoint.prefix]
    _validate_header_names(endpoint)
    address = _resolve_address(host, endpoint)
    api = _select_api(host, endpoint)
    host_name = host.name
    if host_name == "openai" and address.base_url != host.base_url:
        host_name = "compatible"
    traits = _get_model_traits(host_name, endpoint.model)
    module_name, class_name = _CODECS[api]
    codec_class: type[Codec] = getattr(import_module(f"declaim.lm.wire.{module_name}"), class_name)
    target = CodecTarget(host_name, endpoint.model, f"{api} {address.base_url} {endpoint.model}", traits)
    version_match = re.fullmatch(r"api-version=([\w-]+)", address.query)  # present in URLs from the Azure portal
    if host_name == "azure" and version_match:
        target = replace(target, api_version=version_match[1])
        address = replace(address, query="")
    if api == "ollama":
        # The origin is part of stored request keys, so it names the Chat Completions route of the same server.
        server_url = re.sub(r"/(v1|api(/chat)?)$", "", address.base_url)
        target = replace(target, origin=f"chat {address.base_url} {endpoint.model}")
        address = replace(address, base_url=server_url)
    codec = codec_class(target)
    supported_media = codec.supported_media - host.unsupported_media
    authorizer = _create_authorizer(host, endpoint, address, codec)
    return HttpProvider(endpoint, address, codec, lambda: _resolve_api_key(host, endpoint), supported_media, authorizer)


def _get_model_traits(host_name: str, model: str) -> Traits:
    """Return the traits of a model, which on a cloud are those that it has at its vendor."""
    if host_name in _CLOUD_AUTHORIZERS and "claude" in model:
        traits = get_traits("anthropic", model.replace("@", "-"))
        # The clouds reject cache breakpoints on most of these models.
        return replace(traits, cache_marks=False) if re.search("claude-3-(?!7)", model) else traits
    return get_traits({"azure": "openai", "vertex_ai": "gemini"}.get(host_name, host_name), model)


def _create_authorizer(host: HostConfig, endpoint: Endpoint, address: ServerAddress, codec: Codec) -> Authorizer | None:
    """Return the source of per-request credentials, or None if the key is constant."""
    if host.name in _CLOUD_AUTHORIZERS:
        get_api_key = partial(_get_current_api_key, host, endpoint)
        return _CLOUD_AUTHORIZERS[host.name](address.base_url, get_api_key, is_custom_url=bool(endpoint.api_base))
    if not callable(endpoint.api_key):
        return None
    # On Azure, a key that expires is an Entra token, which the `api-key` header does not accept.
    build_headers = build_bearer_header if host.name == "azure" else codec.build_headers
    return KeyFunctionAuthorizer(address.base_url, partial(_get_current_api_key, host, endpoint), build_headers)


def _select_api(host: HostConfig, endpoint: Endpoint) -> str:
    if endpoint.model_type in host.apis:
        return endpoint.model_type
    if endpoint.model_type not in (None, "chat"):
        raise ConfigurationError(
            f"{endpoint.prefix}/ models do not support model_type={endpoint.model_type!r}. Remove the argument."
        )
    if host.name == "vertex_ai" and "claude" in endpoint.model:
        return "vertex_anthropic"
    return "chat" if endpoint.api_base and "chat" in host.apis else host.apis[0]


def _resolve_address(host: HostConfig, endpoint: Endpoint) -> ServerAddress:
    base_url = endpoint.api_base or host.base_url or next(filter(None, map(os.environ.get, host.base_variables)), None)
    if not base_url:
        example = "RESOURCE.openai.azure.com" if host.name == "azure" else "WORKSPACE.cloud.databricks.com"
        raise ConfigurationError(
            f"{endpoint.prefix}/ models require a base URL. Set {host.base_variables[0]}, "
            f'or pass api_base="https://{example}" with api_key.'
        )
    if host.name == "databricks" and "://" not in base_url:  # its SDK accepts a bare host name
        base_url = f"https://{base_url}"
    url = _parse_base_url(base_url)
    path = re.sub(r"/(chat/completions|responses|messages)$", "", url.path.rstrip("/"))
    if host.name == "azure":
        path = re.sub(r"/openai(/v1|/deployments/[^/]+)?$", "", path) + "/openai"
    elif host.name == "databricks":
        path = path or "/serving-endpoints"
    elif host.name == "anthropic":  # the Anthropic SDK takes a base URL without the version
        path = path.removesuffix("/v1") + "/v1"
    elif not path and host.name != "openai":
        path = urlsplit(host.base_url).path
    user_info, _, host_and_port = url.netloc.rpartition("@")
    headers = {}
    if user_info:
        headers["Authorization"] = f"Basic {b64encode(unquote(user_info).encode()).decode()}"
    is_default_localhost = not endpoint.api_base and url.hostname == "localhost"
    return ServerAddress(f"{url.scheme}://{host_and_port}{path}", url.query, headers, bypass_proxy=is_default_localhost)


def _parse_base_url(base_url: str) -> SplitResult:
    with suppress(ValueError):
        url = urlsplit(base_url.strip())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and not re.search(r"\s", url.netloc):
            return url
    # The value is omitted from the message because it may contain a password.
    raise ConfigurationError('api_base must be an http:// or https:// URL, such as "http://localhost:8000/v1".')


def _validate_header_names(endpoint: Endpoint) -> None:
    for name in endpoint.extra_headers:
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ConfigurationError(
                "The keys of extra_headers must be HTTP header names, such as 'X-Team', without spaces or colons."
            )


async def _get_current_api_key(host: HostConfig, endpoint: Endpoint) -> str | None:
    constant_key = _resolve_api_key(host, endpoint)
    return await call_key_function(endpoint.api_key) if callable(endpoint.api_key) else constant_key


def _resolve_api_key(host: HostConfig, endpoint: Endpoint) -> str | None:
    """Return the constant API key to send. A key from the environment is sent only to its own provider."""
    source = "api_key"
    api_key = endpoint.api_key if isinstance(endpoint.api_key, str) else ""
    if not endpoint.api_key and not endpoint.api_base and host.key_variables:
        for source in host.key_variables:
            api_key = os.environ.get(source, "").strip()
            if api_key:
                break
        has_auth_header = any(re.search("authorization|api-key", name, re.I) for name in endpoint.extra_headers)
        if not api_key and not has_auth_header and host.name not in _CLOUD_AUTHORIZERS:
            raise LMAuthError(f"No API key. Set the variable {host.key_variables[0]}, or pass api_key to LM.")
    if not (api_key.isascii() and api_key.isprintable()):
        raise LMAuthError(f"{source} contains a line break or a non-ASCII character. Copy the key again.")
    if host.base_url and not endpoint.api_base:
        _reject_base_url_override(host)
    return api_key or None


def _reject_base_url_override(host: HostConfig) -> None:
    # A user who sets such a variable expects the prompts and the key to go to that URL instead of the provider.
    for name in host.base_variables:
        if not host.base_url.startswith(os.environ.get(name, "").strip().rstrip("/")):
            raise ConfigurationError(
                f"{name} does not match {host.base_url}, and a key from the environment is never sent to another "
                f"host. Pass api_base and api_key to LM, or unset {name}."
            )
