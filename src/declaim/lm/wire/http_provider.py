"""A provider that combines a codec with the HTTP transport."""

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, TYPE_CHECKING

from pydantic_core import from_json, to_json

from declaim import __version__
from declaim.core.errors import (
    LMAuthError,
    LMError,
    LMInvalidRequestError,
    LMServerError,
    LMTransportError,
    LMUnsupportedFeatureError,
)
from declaim.core.messages import Delta, JsonObject, Reply, Request
from declaim.lm.http.errors import mark_resendable
from declaim.lm.provider import Capabilities, Endpoint
from declaim.lm.redaction import REDACTED, compile_secret_pattern
from declaim.lm.wire.codec import Codec, RequestTemplate, StreamAccumulator
from declaim.lm.wire.error_mapping import map_http_error

if TYPE_CHECKING:
    from declaim.lm.http.transport import HttpRoute
    from declaim.lm.wire.authorization import Authorizer

type BodyExchange = Callable[[RequestTemplate, bytes], Awaitable[bytes]]

_MAX_ERROR_MESSAGE_LENGTH = 2000
_MIN_SECRET_LENGTH = 8
# The exceptions that a codec raises for a body with an unexpected structure.
MALFORMED_BODY_ERRORS = (LookupError, TypeError, AttributeError, ValueError, OverflowError)

_TOOLS_UNSUPPORTED_PATTERN = (
    r"(not|n't) support (tool|function)|(tools?|tool use|(tool|function)[ _]calling)\W{0,2} (is |are )?"
    r"(not |un)(supported|enabled|available)|enable-auto-tool-choice|--jinja|endpoints found that support tool"
    r"|(unknown|unsupported|unrecognized|unexpected) [a-z ]{0,30}\W{1,3}tools\b"
    r'|"loc":\["body","tools"\]'
)
_INVALID_SCHEMA_PATTERN = (
    r"invalid (json )?schema|schema (conversion|is too|is invalid|contains|has)|grammar|too (complex|many states)"
)
_SCHEMAS_UNSUPPORTED_PATTERN = (
    r"response.?format|json.?schema|structured.?output|text\.format|output.?(config\.)?format|json mode"
    r"|guided.(json|decoding)|can handle the requested parameters|support the outputconfig|outputconfig\.textformat"
)

_origins_without_tools: set[str] = set()
_origins_without_schemas: set[str] = set()
# The members of `_origins_without_schemas` for which no request without a schema has succeeded yet.
_unconfirmed_origins: set[str] = set()


@dataclass(frozen=True, slots=True)
class ServerAddress:
    """The destination of requests, with credentials separated from the URL.

    Args:
        base_url: The URL without user information or query string.
        query: The query string, which may contain a secret.
        headers: The basic authentication header, if the URL had user information.
        bypass_proxy: Whether to ignore the proxy environment variables.
    """

    base_url: str
    query: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    bypass_proxy: bool = False


class HttpProvider:
    """Make one HTTP attempt per call, and redact credentials from every error.

    Args:
        endpoint: The user's model and connection settings.
        address: The destination of requests.
        codec: The codec for the server's API.
        resolve_api_key: Returns the key to send. Called when a route is created.
        supported_media: The media types that the server accepts.
        authorizer: Computes the URL and credentials of each request, if they can change.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        address: ServerAddress,
        codec: Codec,
        resolve_api_key: Callable[[], str | None],
        supported_media: frozenset[str],
        authorizer: Authorizer | None = None,
    ) -> None:
        self.base_url = address.base_url
        self.identity = codec.target.origin  # part of the request key: the Azure URL can come from the environment
        self._endpoint = endpoint
        self._address = address
        self._codec = codec
        self._resolve_api_key = resolve_api_key
        self._authorizer = authorizer
        self._secrets: set[str] = set()
        self._routes: dict[str, HttpRoute] = {}
        traits = codec.target.traits
        self.uses_native_reasoning = traits.native_reasoning
        self._capabilities = Capabilities(
            structured_output=traits.schema,
            tools=True,
            media=supported_media,
            options=traits.options & codec.sampling_options,
            logprobs=traits.logprobs,
        )

    def capabilities(self) -> Capabilities:
        """Return the model's capabilities, without tools if the server has rejected them."""
        # `structured_output` is never updated, so that prompts do not depend on earlier responses.
        if self.identity in _origins_without_tools:
            return replace(self._capabilities, tools=False)
        return self._capabilities

    async def chat(self, request: Request, exchange_body: BodyExchange | None = None) -> Reply:
        """Send one HTTP request and return its reply.

        Args:
            request: The request to send.
            exchange_body: Returns the response body for the encoded request, in place of the HTTP request.
        """
        codec = self._codec
        is_constrained = False
        accumulator = None
        credentials = None
        try:
            template, body = codec.encode_request(request, constrain=self._should_send_schema(request))
            is_constrained = template.is_constrained
            url = self.base_url + template.path
            if self._authorizer and not exchange_body:
                url, credentials = await self._authorizer.authorize_request(template.path, request.options, body)
            route = self._routes.get(url) or self._create_route(url)
            if exchange_body:
                reply = _call_decoder(codec.decode_response, _parse_json_object(await exchange_body(template, body)))
            elif template.is_streaming:
                accumulator = codec.create_accumulator()
                on_delta = request.on_delta or (lambda _: None)
                reply = await self._stream_reply(route, body, credentials, accumulator, on_delta)
            else:
                response_body = await route.send_request(body, None, credentials)
                reply = _call_decoder(codec.decode_response, _parse_json_object(response_body or b""))
        except LMError as error:
            failure = error
        else:
            if _unconfirmed_origins and not is_constrained:
                _unconfirmed_origins.discard(self.identity)
            if request.prefix.tools:
                _origins_without_tools.discard(self.identity)
            if request.options and codec.is_silently_truncated(reply, request):
                reply.finish_reason = "length"
                reply.native = None
            reply.constrained = is_constrained
            for choice in reply.others:
                choice.constrained = is_constrained
            return reply
        if accumulator and failure.usage is None:
            failure.usage = accumulator.get_usage()
        raise self._redact_error(self._handle_rejection(failure, request, is_constrained=is_constrained), credentials)

    async def post_json(self, path: str, body: JsonObject) -> JsonObject:
        """Send one HTTP request to another route of the same server, and return the response body.

        Args:
            path: The route, relative to `base_url`.
            body: The request body.
        """
        encoded_body = to_json(body)
        url = self.base_url + path
        credentials = None
        try:
            if self._authorizer:
                url, credentials = await self._authorizer.authorize_request(path, {}, encoded_body)
            route = self._routes.get(url) or self._create_route(url)
            return _parse_json_object(await route.send_request(encoded_body, None, credentials) or b"")
        except LMError as error:
            failure = error
        if isinstance(failure, LMAuthError):
            self._routes.clear()  # the next request reads the key variable again
        raise self._redact_error(failure, credentials)

    async def transfer_data(
        self,
        method: str,
        url: str,
        on_chunk: Callable[[bytes], None],
        body: bytes | IO[bytes] | None = None,
        headers: Mapping[str, str] = {},
    ) -> Mapping[str, str]:
        """Send a request of any size with this provider's credentials, and return the response headers.

        Args:
            method: The HTTP method.
            url: A URL on this provider's server.
            on_chunk: Receives each part of the response body.
            body: The request body.
            headers: Headers that override the default ones.
        """
        credentials = None
        try:
            if self._authorizer:
                _, credentials = await self._authorizer.authorize_request("", {}, b"")
            route = self._routes.get(url) or self._create_route(url)
            return await route.transfer_data(method, on_chunk, body, {**(credentials or {}), **headers})
        except LMError as error:
            failure = error
        raise self._redact_error(failure, credentials)

    async def _stream_reply(
        self,
        route: HttpRoute,
        body: bytes,
        credentials: dict[str, str] | None,
        accumulator: StreamAccumulator,
        on_delta: Callable[[Delta], None],
    ) -> Reply:
        def handle_event(data: bytes) -> bool:
            if data == b"[DONE]":
                accumulator.has_end_marker = True
                return True
            _call_decoder(accumulator.add_event, _parse_json_object(data))
            for delta in accumulator.pending_deltas:  # outside `_call_decoder`, so that callback errors propagate
                on_delta(delta)
            accumulator.pending_deltas.clear()
            return accumulator.is_finished

        response_body = await route.send_request(body, handle_event, credentials)
        if response_body is not None:  # the server ignored `stream`
            reply = _call_decoder(self._codec.decode_response, _parse_json_object(response_body))
            if reply.thinking:
                on_delta({"kind": "thinking", "text": reply.thinking})
            if reply.text:
                on_delta({"kind": "text", "text": reply.text})
            return reply
        assembled_body = _call_decoder(lambda _: accumulator.build_body(), {})
        if assembled_body is None:
            raise LMTransportError("The stream ended before the reply was complete.")
        return _call_decoder(self._codec.decode_response, assembled_body)

    def _should_send_schema(self, request: Request) -> bool:
        return (
            self._capabilities.structured_output
            and self.identity not in _origins_without_schemas
            and self.identity not in _get_rejecting_origins(request)
        )

    def _create_route(self, url: str) -> HttpRoute:
        address = self._address
        api_key = None if self._authorizer else self._resolve_api_key()
        user_headers = {**address.headers, **self._endpoint.extra_headers}
        default_headers = {
            "Content-Type": "application/json",
            "User-Agent": f"declaim/{__version__}",
            **self._codec.build_headers(api_key),
        }
        headers = {name.title(): value for name, value in (*default_headers.items(), *user_headers.items())}
        possible_secrets = [value.rpartition(" ")[2] for value in user_headers.values()]
        possible_secrets += re.findall(r"=([^&]+)", address.query)
        self._secrets |= {api_key or "", *(value for value in possible_secrets if len(value) >= _MIN_SECRET_LENGTH)}
        full_url = url
        if address.query:
            separator = "&" if "?" in url else "?"
            full_url += separator + address.query

        from declaim.lm.http.transport import HttpRoute

        route = HttpRoute(
            full_url,
            headers,
            stall_timeout=self._endpoint.stall_timeout,
            bypass_proxy=address.bypass_proxy,
            map_error=map_http_error,
        )
        self._routes[url] = route
        return route

    def _handle_rejection(self, error: LMError, request: Request, *, is_constrained: bool) -> LMError:
        """Record any unsupported feature that `error` reports, and return the error to raise."""
        if isinstance(error, LMAuthError):
            self._routes.clear()  # the next request reads the key variable again
        is_invalid_request = type(error) is LMInvalidRequestError
        # llama.cpp reports some invalid requests as server errors.
        if not (is_invalid_request or (type(error) is LMServerError and error.status in (500, 501))):
            return error
        message = str(error).lower()
        if request.prefix.tools and re.search(_TOOLS_UNSUPPORTED_PATTERN, message):
            _origins_without_tools.add(self.identity)
            return LMUnsupportedFeatureError(
                f"The server does not support native tool calls for this model. {error} "
                "Enable them on the server, or use ReAct, which does not require them.",
                status=error.status,
            )
        if self._codec.adapt_after_rejection(message, request):
            return mark_resendable(error)
        if is_constrained and re.search(_INVALID_SCHEMA_PATTERN, message):
            _get_rejecting_origins(request).add(self.identity)
            return mark_resendable(error)
        if is_constrained and re.search(_SCHEMAS_UNSUPPORTED_PATTERN, message):
            _origins_without_schemas.add(self.identity)
            _unconfirmed_origins.add(self.identity)
            return mark_resendable(error)
        if not is_constrained and self.identity in _unconfirmed_origins and is_invalid_request:
            # The request also fails without the schema, so the first error matched only because it quoted the request.
            _unconfirmed_origins.discard(self.identity)
            _origins_without_schemas.discard(self.identity)
        return error

    def _redact_error(self, error: LMError, credentials: dict[str, str] | None) -> LMError:
        error.model = f"{self._endpoint.prefix}/{self._endpoint.model}"
        secrets = self._secrets | {value.rpartition(" ")[2] for value in (credentials or {}).values()}
        # Redaction precedes truncation, which could split a key.
        message = compile_secret_pattern(secrets).sub(REDACTED, str(error))
        if len(message) > _MAX_ERROR_MESSAGE_LENGTH:
            message = message[:_MAX_ERROR_MESSAGE_LENGTH] + "..."
        error.args = (f"{error.model}: {message}",)
        error.__context__ = None
        error.__cause__ = None
        return error.with_traceback(None)  # the transport's frames reference the headers


def _get_rejecting_origins(request: Request) -> set[str]:
    """Return the origins that support schemas but have rejected the schema of `request`."""
    return request.prefix.get_or_compute("schema rejected by", lambda _: set())


def _parse_json_object(data: bytes) -> JsonObject:
    try:
        body = from_json(data)
    except ValueError:
        if data.lstrip()[:1] in (b"", b"{"):
            raise LMTransportError("The response body is empty, truncated or not valid JSON.") from None
        body = None
    if not isinstance(body, dict):
        raise LMServerError(
            f"The response body is not a JSON object. Check api_base. Body: {data.decode(errors='replace')}"
        )
    return body


def _call_decoder[T](decoder: Callable[[JsonObject], T], body: JsonObject) -> T:
    try:
        return decoder(body)
    except MALFORMED_BODY_ERRORS as error:
        raise LMServerError(f"The response body has an unexpected structure ({error!r}). Body: {body}") from None
