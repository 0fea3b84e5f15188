"""Validation of an LM's arguments, and merging of request options."""

import re
import zlib
from collections.abc import Mapping
from math import inf
from typing import Any, Literal
from urllib.parse import urlsplit

from declaim.core.errors import ConfigurationError
from declaim.core.validation import require_int
from declaim.lm.provider import ApiKeyFunction, Capabilities, Endpoint

_BARE_MODEL_PATTERNS = {"openai": r"(?:ft:)?(?:gpt-|chatgpt-|o\d(?:-|$))", "anthropic": "claude-", "gemini": "gemini-"}
# As request options, these would be copied to the request body and the history, and not affect the connection.
_CONNECTION_ARGUMENTS = {
    **{name: name for name in ("api_key", "api_base", "extra_headers", "model_type", "num_retries", "timeout")},
    **{name: name for name in ("stall_timeout", "requests_per_minute", "tokens_per_minute", "fallbacks", "price")},
    **dict.fromkeys(("key", "apikey", "apiKey", "api_token", "auth_token", "azure_ad_token"), "api_key"),
    "azure_ad_token_provider": "api_key",
    **dict.fromkeys(("base_url", "api_url", "azure_endpoint"), "api_base"),
    **dict.fromkeys(("headers", "default_headers"), "extra_headers"),
    "batch": "batch",
    "max_retries": "num_retries",
    "rpm": "requests_per_minute",
    "tpm": "tokens_per_minute",
}
# Other libraries handle these on the client. Here they would be sent to the server, including any credentials.
_REJECTED_OPTION_HINTS = {
    "stream": "Call module.stream(...) to stream.",
    "callbacks": "Use configure(callbacks=...) or context(callbacks=...).",
    "organization": "Use LM(..., extra_headers={'OpenAI-Organization': ...}).",
    "extra_query": "Put the query in api_base.",
    **dict.fromkeys(("cache_in_memory", "caching"), "Use LM(..., cache=True) or cache=False."),
    **dict.fromkeys(("drop_params", "additional_drop_params"), "Remove it: only options that are set are sent."),
    **dict.fromkeys(
        ("custom_llm_provider", "use_developer_role", "finetuning_model", "launch_kwargs", "train_kwargs"),
        "Remove it.",
    ),
    **dict.fromkeys(
        ("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "aws_profile_name", "vertex_credentials"),
        "Set the cloud SDK's own variables, such as AWS_PROFILE or GOOGLE_APPLICATION_CREDENTIALS, or pass api_key.",
    ),
    **{
        name: f"Use LM(..., {argument}=...) or lm.copy({argument}=...)."
        for name, argument in _CONNECTION_ARGUMENTS.items()
    },
}


class RequestOptions(dict[str, Any]):
    """The type of `LM.kwargs`. Assignments are validated like arguments, so an API key cannot reach a request body."""

    def __missing__(self, name: str) -> None:
        if name not in ("temperature", "max_tokens"):
            raise KeyError(name)

    def __setitem__(self, name: str, value: object) -> None:
        if name == "cache":
            raise ConfigurationError("'cache' is not a valid key of LM.kwargs. Set lm.cache instead.")
        if validate_options({name: value}):
            super().__setitem__(name, value)
        else:
            self.pop(name, None)

    def update(self, *mappings: Any, **options: object) -> None:
        for name, value in dict(*mappings, **options).items():
            self[name] = value


def validate_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Return `options` without its None values, or raise `ConfigurationError` for an invalid name or value."""
    for name in options:
        if name in _REJECTED_OPTION_HINTS:
            raise ConfigurationError(f"{name!r} is not a request option. {_REJECTED_OPTION_HINTS[name]}")
    set_options = {name: value for name, value in options.items() if value is not None}
    if "n" in set_options:
        require_int("n", set_options["n"])
    if "max_tokens" in set_options:
        require_int("max_tokens", set_options["max_tokens"], minimum=-1)  # llama.cpp reads -1 as unlimited
    if "temperature" in set_options:
        temperature = set_options["temperature"]
        if not (isinstance(temperature, int | float) and 0 <= temperature < inf):
            raise ConfigurationError(f"temperature must be a finite number >= 0, got {temperature!r}.")
    if "extra_body" in set_options and not isinstance(set_options["extra_body"], Mapping):
        raise ConfigurationError("extra_body must be a dict of fields to add to the request body.")
    return set_options


def merge_options(
    lm_options: Mapping[str, object],
    request_options: Mapping[str, object],
    attempt_indexes: tuple[int, ...],
    capabilities: Capabilities,
) -> dict[str, Any]:
    """Merge options, then set the temperature and seed that make a resampled request differ.

    Args:
        lm_options: The LM's options.
        request_options: The request's options, which take precedence.
        attempt_indexes: The attempt index of each enclosing module that resamples.
        capabilities: Determines which sampling options may be set.
    """
    options = validate_options({**lm_options, **request_options})
    if attempt_indexes or "rollout_id" in options:
        if attempt_indexes:
            options["rollout_id"] = [options.get("rollout_id"), *attempt_indexes]
        if "temperature" in capabilities.options and (attempt_indexes or "temperature" not in options):
            options["temperature"] = 1.0
        if "seed" in capabilities.options:
            options["seed"] = _derive_seed(options.get("seed"), options["rollout_id"])
    return options


def _derive_seed(seed: int | None, rollout_id: object) -> int:
    """Return a seed that is equal in every process and fits the 31 bits that all providers accept."""
    return zlib.crc32(repr((seed, rollout_id)).encode()) >> 1


def add_provider_prefix(model: str) -> str:
    """Return `model` with its provider, if it is the bare name of an OpenAI, Anthropic or Gemini model."""
    if isinstance(model, str) and "/" not in model:
        for prefix, pattern in _BARE_MODEL_PATTERNS.items():
            if re.match(pattern, model):
                return f"{prefix}/{model}"
    return model


def build_endpoint(
    model: str,
    api_base: str | None,
    api_key: str | ApiKeyFunction | None,
    model_type: Literal["chat", "responses"] | None,
    extra_headers: Mapping[str, str],
    stall_timeout: float,
) -> Endpoint:
    """Validate the connection arguments of `LM`. Error messages omit values that may be credentials."""
    if not isinstance(model, str) or not model:
        raise ConfigurationError(f"model must be a str such as 'provider/name', got {model!r}.")
    if api_base is not None and not _is_absolute_url(api_base):
        raise ConfigurationError("api_base must be an absolute URL, such as 'http://localhost:8000/v1'.")
    if not (api_key is None or callable(api_key) or (isinstance(api_key, str) and api_key.strip().isprintable())):
        raise ConfigurationError("api_key must be a single-line str, or a function that returns one.")
    if model_type not in (None, "chat", "responses"):
        raise ConfigurationError(f"model_type must be 'chat' or 'responses', got {model_type!r}.")
    if not isinstance(extra_headers, Mapping) or not all(
        isinstance(text, str) and text.isprintable() for header in extra_headers.items() for text in header
    ):
        raise ConfigurationError("extra_headers must be a dict whose names and values are single-line strings.")
    prefix, name = model.split("/", 1) if "/" in model else ("", model)
    return Endpoint(
        prefix=prefix,
        model=name,
        api_base=api_base and api_base.strip(),
        api_key=api_key.strip() if isinstance(api_key, str) else api_key,
        model_type=model_type,
        extra_headers={**extra_headers},
        stall_timeout=stall_timeout,
    )


def _is_absolute_url(value: object) -> bool:
    if not isinstance(value, str):
        return False
    try:
        url = urlsplit(value.strip())
        return bool(url.scheme and url.hostname) and url.port != 0
    except ValueError:
        return False
