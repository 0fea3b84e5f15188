"""`LM`: a model, its options, and the pipeline that every request passes through.

send = span( replay -> fallbacks( cache -> retries( budget -> rate limit -> provider ) ) )
"""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Literal, Self, TextIO
from urllib.parse import urlsplit

from declaim.core.errors import (
    ConfigurationError,
    ContextWindowExceededError,
    InputError,
    LMBillingError,
    LMError,
    LMUnsupportedFeatureError,
    LMUnsupportedModelError,
)
from declaim.core.messages import Prefix, Reply, Request
from declaim.core.validation import require_int, require_positive
from declaim.lm.batch.scope import register_batch_option
from declaim.lm.cache.response_cache import send_with_cache, store_reply
from declaim.lm.history import print_history, record_lm_call
from declaim.lm.logprobs import AUTO_LOGPROBS, send_with_auto_logprobs
from declaim.lm.message_validation import validate_messages
from declaim.lm.messages import check_capabilities, measure_request
from declaim.lm.options import RequestOptions, add_provider_prefix, build_endpoint, merge_options
from declaim.lm.pricing import Price
from declaim.lm.provider import DEFAULT_STALL_TIMEOUT, ApiKeyFunction, Capabilities, Provider
from declaim.lm.provider_binding import ProviderBinding
from declaim.lm.redaction import strip_url_credentials
from declaim.lm.retry import send_with_retries
from declaim.lm.sampling import sample_completions
from declaim.lm.stream_dispatcher import DeltaDispatcher, DeltaListener
from declaim.runtime.call_log import CallLog
from declaim.runtime.calls import Call, current_interceptors
from declaim.runtime.settings import current_rollout, get_setting
from declaim.runtime.sync_bridge import run_sync

# Temporary errors also trigger a fallback. An invalid key, a malformed request and a model refusal always propagate.
_FALLBACK_ERRORS = (
    LMBillingError,
    ContextWindowExceededError,
    LMUnsupportedModelError,
    LMUnsupportedFeatureError,
)
_BYPASSED_METHODS = ("forward", "aforward", "__call__", "acall")  # overridden by subclasses written for DSPy
_POLICY_ATTRIBUTES = (
    "cache",
    "num_retries",
    "timeout",
    "requests_per_minute",
    "tokens_per_minute",
    "fallbacks",
    "price",
    "batch",
)


class LM:
    """Send requests to a language model. Nothing is loaded, and no API key is required, until the first call.

    Args:
        model: The model name, as "provider/name". A GPT, Claude or Gemini model needs no prefix.
        provider: An object with `chat` and `capabilities` methods, used instead of the prefix's provider.
        api_base: The server URL, also accepted as `base_url`. Only an explicit `api_key` is sent to it.
        api_key: The API key, or a sync or async function that returns it and is called before each request.
            Defaults to the provider's environment variable.
        model_type: The OpenAI API to use, "chat" or "responses". Defaults to the provider's choice.
        extra_headers: HTTP headers to add to every request.
        temperature: The sampling temperature. Not sent unless set.
        max_tokens: The maximum number of completion tokens. Not sent unless set.
        cache: Whether to cache replies. None follows `configure(cache=)`.
        num_retries: The number of retries after a temporary failure.
        timeout: Seconds for the whole call, including retries and fallbacks. None means 30 minutes, excluding time
            queued in the rate limiter.
        stall_timeout: Seconds without data after which an attempt is aborted and retried.
        requests_per_minute: A request rate limit, shared by this endpoint's callers in this process.
        tokens_per_minute: A token rate limit, shared in the same way.
        fallbacks: Models to try in order when this one fails.
        price: Token prices that override the list prices.
        batch: Whether the requests of `forward_all` and `Evaluate` use the provider's batch API, at half the price.
        **options: Further request options, under their OpenAI Chat Completions names.
    """

    binding: ProviderBinding
    _batch = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        overridden = [name for name in _BYPASSED_METHODS if getattr(cls, name, None) is not getattr(LM, name, None)]
        if overridden and cls.send is LM.send:
            raise ConfigurationError(
                f"Predictors would never call {cls.__name__}.{overridden[0]}. To wrap every request, override "
                "`async def send(self, request)`. To add a backend, subclass BaseLM, or write an object with `chat` "
                "and `capabilities` methods and pass it as LM(name, provider=...)."
            )

    def __init__(
        self,
        model: str,
        *,
        provider: Provider | None = None,
        api_base: str | None = None,
        api_key: str | ApiKeyFunction | None = None,
        model_type: Literal["chat", "responses"] | None = None,
        extra_headers: Mapping[str, str] | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        cache: bool | None = None,
        num_retries: int = 3,
        timeout: float | None = None,
        stall_timeout: float = DEFAULT_STALL_TIMEOUT,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        fallbacks: Sequence[LM | str] = (),
        price: Price | None = None,
        batch: bool = False,
        **options: Any,
    ) -> None:
        require_int("num_retries", num_retries, minimum=0)
        require_positive("stall_timeout", stall_timeout)
        _validate_limits(timeout=timeout, requests_per_minute=requests_per_minute, tokens_per_minute=tokens_per_minute)
        if cache not in (None, True, False):
            raise ConfigurationError(
                f"cache must be True, False or None, got {cache!r}. DECLAIM_CACHE_DIR sets the cache directory."
            )
        if not isinstance(price, Price | None):
            raise ConfigurationError(
                f"price must be a Price(input=, output=) in dollars per million tokens, got {price!r}."
            )
        if not isinstance(fallbacks, list | tuple) or not all(isinstance(lm, LM | str) for lm in fallbacks):
            raise ConfigurationError("fallbacks must be a list of LM instances or model names.")
        if provider is None:
            model = add_provider_prefix(model)
        api_base = api_base or options.pop("base_url", None)
        self.kwargs = {"temperature": temperature, "max_tokens": max_tokens, **options}
        endpoint = build_endpoint(model, api_base, api_key, model_type, extra_headers or {}, stall_timeout)
        # `copy` calls this method on a shallow copy, which keeps its connections and weights if the endpoint is equal.
        binding = getattr(self, "binding", None)
        if binding is None or binding.endpoint != endpoint or binding.custom_provider is not provider:
            self.binding = ProviderBinding(endpoint, provider)
        self._model = model
        self.identity = self.binding.identity
        self.cache = cache
        self.num_retries = num_retries
        self.timeout = timeout
        self.requests_per_minute = requests_per_minute
        self.tokens_per_minute = tokens_per_minute
        self.fallbacks: tuple[LM, ...] = tuple(LM(lm) if isinstance(lm, str) else lm for lm in fallbacks)
        self.price = price
        self.batch = batch
        self._history = CallLog()

    @property
    def model(self) -> str:
        """The model name, as "provider/name"."""
        return self._model

    @model.setter
    def model(self, name: str) -> None:
        if self.binding.custom_provider is None and name != self._model:
            raise ConfigurationError(
                f"model is read-only: requests would still be sent to {self._model}. Use lm = lm.copy(model={name!r})."
            )
        self._model = name

    @property
    def batch(self) -> bool:
        """Whether the requests of rows use the provider's batch API."""
        return self._batch

    @batch.setter
    def batch(self, batch: bool) -> None:
        register_batch_option(self, batch)
        self._batch = batch

    @property
    def kwargs(self) -> dict[str, Any]:
        """The options of every request. A modification applies to the next request."""
        return self._kwargs

    @kwargs.setter
    def kwargs(self, options: Mapping[str, object]) -> None:
        validated_options = RequestOptions()
        validated_options.update(options)
        self._kwargs = validated_options

    @property
    def capabilities(self) -> Capabilities:
        """The features that the model supports natively. `tools` becomes False once the server rejects tools."""
        binding = self.binding
        return binding.provider.capabilities() if binding.is_built_in else binding.capabilities

    @property
    def history(self) -> CallLog:
        """The recent calls, oldest first, as dicts with `messages`, `outputs`, `kwargs`, `usage`, `cost` and more."""
        return self._history

    @history.setter
    def history(self, entries: Sequence[object]) -> None:
        if entries:
            raise ConfigurationError("LM.history can only be cleared. Use lm.history = [] or lm.history.clear().")
        self._history = CallLog()

    @property
    def provider(self) -> Provider:
        """The provider that sends this LM's requests."""
        return self.binding.provider

    @property
    def request_scope(self) -> str:
        return self.binding.request_scope

    async def send(self, request: Request) -> Reply:
        """Send one request and record its usage. Pass the reply to `keep` after validating it.

        Args:
            request: The request. Its options take precedence over this LM's.
        """
        merged_request = self._merge_request_options(request)
        request_size, media_types = measure_request(request)
        with Call("lm", self, merged_request) as call:
            dispatcher = None
            if call.observers or request.on_delta:
                dispatcher = _create_dispatcher(call, request.on_delta)
                merged_request.on_delta = dispatcher
            use_cache = request.options.get("cache")
            if self.fallbacks:
                reply = await call.run_with_interceptors(
                    partial(self._send_with_fallbacks, request, dispatcher, media_types)
                )
            elif current_interceptors.get():
                reply = await call.run_with_interceptors(
                    partial(self._send_to_provider, merged_request, media_types, use_cache)
                )
            else:
                reply = await self._send_to_provider(merged_request, media_types, use_cache)
            reply.model = reply.model or self._model
            call.output = reply
            call.add_usage(reply.model, reply.usage)
            record_lm_call(call, merged_request, reply, request_size)
            if dispatcher:
                dispatcher.flush_reply(reply)
            return reply

    def keep(self, reply: Reply) -> None:
        """Store a reply in the cache. Does nothing when caching is disabled.

        Args:
            reply: A result of `send` that the caller has validated.
        """
        if type(reply) is not Reply:
            store_reply(reply)

    def _merge_request_options(self, request: Request) -> Request:
        options: dict[str, Any] = self._kwargs
        attempt_indexes = current_rollout.get()
        if request.options or attempt_indexes or "rollout_id" in options:
            options = merge_options(options, request.options, attempt_indexes, self.binding.capabilities)
            options.pop("cache", None)
        return Request(request.prefix, request.messages, options)

    def _send_to_provider(
        self, request: Request, media_types: frozenset[str], use_cache: bool | None, deadline: float = inf
    ) -> Awaitable[Reply]:
        if media_types or request.prefix.tools:
            # The declared capabilities apply, because a server that rejected tools may have been reconfigured since.
            check_capabilities(request, self.binding.capabilities, self.model)
        needs_sampling = "n" in request.options or "rollout_id" in request.options
        send_request: Callable[[LM, Request, float], Awaitable[Reply]]
        send_request = sample_completions if needs_sampling else send_with_retries
        if request.options.get("logprobs") == AUTO_LOGPROBS:
            send_request = partial(send_with_auto_logprobs, send_request)
        if use_cache is None:
            use_cache = get_setting("cache") if self.cache is None else self.cache
        if self.timeout:
            deadline = min(deadline, monotonic() + self.timeout)
        if use_cache:
            return send_with_cache(self, request, deadline, send_request)
        return send_request(self, request, deadline)

    async def _send_with_fallbacks(
        self, request: Request, dispatcher: DeltaDispatcher | None, media_types: frozenset[str]
    ) -> Reply:
        errors: list[LMError] = []
        chain = self._get_fallback_chain()
        overall_deadline = monotonic() + (self.timeout or inf)
        for index, lm in enumerate(chain):
            if dispatcher:
                dispatcher.restart_stream()
            # Each model gets an equal share of the remaining time, so that one that hangs cannot consume all of it.
            now = monotonic()
            deadline = now + (overall_deadline - now) / (len(chain) - index)
            use_cache = request.options.get("cache", self.cache if lm.cache is None else lm.cache)
            merged_request = replace(lm._merge_request_options(request), on_delta=dispatcher)
            try:
                return await lm._send_to_provider(merged_request, media_types, use_cache, deadline)
            except LMError as error:
                errors.append(error)
                if not (error.kind == "temporary" or isinstance(error, _FALLBACK_ERRORS)):
                    break
        *earlier_errors, last_error = errors
        for earlier_error in earlier_errors:
            last_error.add_note(f"Previous model {earlier_error.model} failed: {earlier_error}")
        raise last_error

    def _get_fallback_chain(self) -> list[LM]:
        chain: list[LM] = [self]
        for fallback in self.fallbacks:
            chain.extend(fallback._get_fallback_chain())
        return chain

    def __call__(
        self, prompt: str | None = None, *, messages: Sequence[object] | None = None, **options: object
    ) -> list[str]:
        """Send a prompt or chat messages without a signature, and return the text of each completion.

        Args:
            prompt: The content of a single user message.
            messages: Chat messages in declaim's or OpenAI's format, instead of `prompt`.
            **options: Request options that take precedence over this LM's.
        """
        return run_sync(self.acall(prompt, messages=messages, **options))

    async def acall(
        self, prompt: str | None = None, *, messages: Sequence[object] | None = None, **options: object
    ) -> list[str]:
        """Send a prompt or chat messages asynchronously, and return the text of each completion.

        Args:
            prompt: The content of a single user message.
            messages: Chat messages in declaim's or OpenAI's format, instead of `prompt`.
            **options: Request options that take precedence over this LM's.
        """
        if (prompt is None) == (messages is None):
            raise InputError("Pass exactly one of prompt and messages: lm('text') or lm(messages=[...]).")
        if messages is None:
            messages = [{"role": "user", "content": prompt}]
        reply = await self.send(Request(Prefix(), validate_messages(messages), options))
        choices = (reply, *reply.others)
        if any(choice.tool_calls for choice in choices):
            raise LMUnsupportedFeatureError(
                f"{reply.model} returned a tool call, but lm() returns only text. Use Predict(..., tools=[...]).",
                model=reply.model,
            )
        if any(choice.finish_reason == "length" for choice in choices):
            logging.getLogger("declaim").warning("The reply from %s was truncated at the token limit.", reply.model)
        elif all(choice.text for choice in choices):
            self.keep(reply)
        return [choice.text for choice in choices]

    def inspect_history(self, n: int = 1, *, file: TextIO | None = None) -> None:
        """Print this LM's most recent requests, each with its reply.

        Args:
            n: The number of requests to print.
            file: The output stream. Defaults to stdout.
        """
        print_history(self.history, n, file=file)

    def copy(self, **changes: Any) -> Self:
        """Return a copy with an empty history.

        `api_key` and `extra_headers` are not copied if the host or provider changes, nor `price` if the model does.

        Args:
            **changes: Arguments of `LM` to override. None unsets an option.
        """
        endpoint = self.binding.endpoint
        if "base_url" in changes and "api_base" not in changes:
            changes["api_base"] = changes.pop("base_url")
        arguments = {
            "model": self.model,
            "provider": self.binding.custom_provider,
            "model_type": endpoint.model_type,
            "stall_timeout": endpoint.stall_timeout,
            **{name: getattr(self, name) for name in _POLICY_ATTRIBUTES},
            "api_base": endpoint.api_base,
            "api_key": endpoint.api_key,
            "extra_headers": endpoint.extra_headers,
            **self.kwargs,
        }
        model = changes.get("model", self.model)
        api_base = changes.get("api_base", endpoint.api_base)
        if _get_origin(model, api_base) != _get_origin(self.model, endpoint.api_base):
            arguments.update(api_key=None, extra_headers=None)
        if model != self.model:
            arguments.update(price=None)
        new_lm = object.__new__(type(self))
        vars(new_lm).update(vars(self))
        LM.__init__(new_lm, **{**arguments, **changes})
        return new_lm

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update(state)
        register_batch_option(self, self._batch)

    def __copy__(self) -> Self:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def dump_state(self) -> dict[str, Any]:
        """Return the model name, URL and options as arguments for `LM`, without credentials or history."""
        endpoint = self.binding.endpoint
        state = {"model": self.model}
        if api_base := strip_url_credentials(endpoint.api_base):
            state["api_base"] = api_base
        if endpoint.model_type:
            state["model_type"] = endpoint.model_type
        return {**state, **self.kwargs}

    def __repr__(self) -> str:
        state = self.dump_state()
        arguments = [repr(state.pop("model"))]
        arguments.extend(f"{name}={value!r}" for name, value in state.items())
        return f"{type(self).__name__}({', '.join(arguments)})"


def _validate_limits(**limits: float | None) -> None:
    for name, value in limits.items():
        if value is not None:
            require_positive(name, value)


def _create_dispatcher(call: Call, on_delta: DeltaListener | None) -> DeltaDispatcher | None:
    """Return a dispatcher for the call's streaming listeners, or None if there are none."""
    listeners: list[DeltaListener] = [
        partial(observer.delta_arrived, call) for observer in call.observers if observer.streams
    ]
    if on_delta:
        listeners.append(on_delta)
    return DeltaDispatcher(listeners) if listeners else None


def _get_origin(model: object, api_base: object) -> tuple[str, str]:
    """Return a value that is equal for two LMs exactly when they may share credentials."""
    if api_base is None:
        return "provider", add_provider_prefix(str(model)).partition("/")[0]
    url = urlsplit(str(api_base))
    return url.scheme, url.netloc.rpartition("@")[2].lower()
