"""A provider and the state that copies of an LM share. This is the only part of an LM that holds credentials."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from inspect import iscoroutinefunction
from typing import Any

from declaim.core.errors import ConfigurationError
from declaim.lm.pricing import get_pricing_provider
from declaim.lm.provider import Capabilities, Endpoint, Provider, get_provider_factory, is_built_in
from declaim.lm.rate_limiter import get_endpoint_rate_limiter, get_provider_rate_limiter
from declaim.lm.redaction import strip_url_credentials
from declaim.runtime.thread_context import use_context_value
from declaim.tracing.request_keys import build_request_scope, build_version_1_cache_scope

type Credentials = dict[str, dict[str, Any]]

_CREDENTIAL_FIELDS = ("api_base", "api_key", "extra_headers")
_external_credentials: ContextVar[Credentials | None] = ContextVar("declaim.credentials", default=None)


def externalize_credentials(credentials: Credentials) -> AbstractContextManager[None]:
    """Return a scope in which pickles of LMs refer to their credentials by ID, for transfer to a worker.

    Args:
        credentials: JSON data keyed by ID. Pickling in the scope adds to it, and unpickling reads from it.
    """
    return use_context_value(_external_credentials, credentials)


class ProviderBinding:
    """Bind an endpoint to its provider, rate limiter and request scope.

    Args:
        endpoint: The LM's connection arguments.
        custom_provider: The `provider` argument of the LM. With None, the endpoint's prefix selects the provider.
    """

    def __init__(self, endpoint: Endpoint, custom_provider: Provider | None) -> None:
        self.endpoint = endpoint
        self.custom_provider = custom_provider
        self.is_built_in = custom_provider is None and is_built_in(endpoint.prefix)
        self.is_embedded = self.is_built_in and endpoint.prefix == "local"
        self.pricing_provider = get_pricing_provider(endpoint) if self.is_built_in else None
        model_name = f"{endpoint.prefix}/{endpoint.model}".lstrip("/")
        url = (strip_url_credentials(endpoint.api_base) or "").rstrip("/")
        self.identity = " ".join(filter(None, [model_name, url, endpoint.model_type]))
        if custom_provider is None:
            factory = get_provider_factory(endpoint)
            self.provider = factory(endpoint)
            self.rate_limiter = get_endpoint_rate_limiter((factory, model_name, url))
        else:
            self.provider = custom_provider
            self.rate_limiter = get_provider_rate_limiter(custom_provider)
        self.capabilities = _get_capabilities(self.provider)
        self.uses_native_reasoning: bool = getattr(self.provider, "uses_native_reasoning", False)
        self.rejected_options: set[str] = set()  # resampling options that the server does not accept
        self.is_async = iscoroutinefunction(self.provider.chat)
        self.is_instant = self.capabilities.instant and not self.is_async
        self._set_request_scopes(endpoint.extra_headers)

    def _set_request_scopes(self, headers: Mapping[str, str]) -> None:
        provider_type = type(self.provider)
        class_name = "" if self.is_built_in else f"{provider_type.__module__}.{provider_type.__qualname__}"
        provider_fields = [self.identity, class_name, getattr(self.provider, "identity", None)]
        self.request_scope = build_request_scope(provider_fields, headers)
        self.version_1_cache_scope = build_version_1_cache_scope(provider_fields, headers)
        # A scripted provider shares no cache entries with other instances, but can still resume a run directory.
        self.cache_key_suffix: str = getattr(self.provider, "cache_key_suffix", "")

    def __reduce__(self) -> tuple[Callable[..., ProviderBinding], tuple[object, ...]]:
        endpoint = self.endpoint
        public_endpoint = replace(
            endpoint, api_base=strip_url_credentials(endpoint.api_base), api_key=None, extra_headers={}
        )
        credentials = _external_credentials.get()
        credentials_id = ""
        if credentials is not None:
            credentials_id = os.urandom(8).hex()
            credentials[credentials_id] = {name: getattr(endpoint, name) for name in _CREDENTIAL_FIELDS}
        return restore_binding, (public_endpoint, self.custom_provider, credentials_id)


def restore_binding(
    public_endpoint: Endpoint, custom_provider: Provider | None, credentials_id: str
) -> ProviderBinding:
    """Rebuild a pickled binding, with its credentials if the current scope provides them."""
    credentials = _external_credentials.get() or {}
    return ProviderBinding(replace(public_endpoint, **credentials.get(credentials_id, {})), custom_provider)


def _get_capabilities(provider: Provider) -> Capabilities:
    has_methods = all(callable(getattr(provider, name, None)) for name in ("chat", "capabilities"))
    if has_methods and not isinstance(provider, type):
        capabilities = provider.capabilities()
        if isinstance(capabilities, Capabilities):
            return capabilities
    raise ConfigurationError(
        "provider must be an instance with two methods: capabilities(), which returns Capabilities, and "
        f"chat(request), which returns a Reply. Got a {type(provider).__name__}."
    )
