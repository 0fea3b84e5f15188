"""One HTTP request. This module imports aiohttp, so it is imported only when the first request is sent."""

import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from io import BytesIO
from typing import IO, TYPE_CHECKING

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from declaim.core.errors import LMError, LMInvalidRequestError, LMTimeoutError, LMTransportError
from declaim.lm.http.environment import get_proxy, get_ssl_context
from declaim.lm.http.errors import mark_non_retryable, mark_resendable
from declaim.lm.http.json_lines import JsonLinesParser
from declaim.lm.http.sessions import connection_was_reused, get_session
from declaim.lm.http.sse import SseParser
from declaim.lm.http.timeouts import GracefulTimeout

if TYPE_CHECKING:
    from declaim.lm.http.aws_event_stream import AwsEventStreamParser

MAX_REPLY_BYTES = 64 * 2**20
MAX_STREAM_BYTES = 512 * 2**20  # each streamed token has about 300 bytes of framing
MAX_REDIRECTS = 3
CONNECT_TIMEOUT_SECONDS = 30.0
_DRAIN_TIMEOUT_SECONDS = 0.25
_MAX_INLINE_BODY_BYTES = 2**20  # aiohttp requires a file object for larger bodies

type SseHandler = Callable[[bytes], bool]
type HttpErrorMapper = Callable[[int, Mapping[str, str], bytes], LMError]


class HttpRoute:
    """The precomputed parts of a request: everything except its body.

    Args:
        url: The request URL.
        headers: The request headers.
        stall_timeout: The maximum number of seconds without receiving data.
        bypass_proxy: Whether to ignore the proxy environment variables.
        map_error: Creates the error for a failed response from its status, headers and body.
    """

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str],
        *,
        stall_timeout: float,
        bypass_proxy: bool,
        map_error: HttpErrorMapper,
    ) -> None:
        self._url = URL(url)
        self._origin = self._url.origin()
        self._headers = CIMultiDict(headers)
        self._proxy = None if bypass_proxy else get_proxy(self._url)
        uses_tls = self._url.scheme == "https" or (self._proxy and self._proxy.scheme == "https")
        self._ssl = get_ssl_context() if uses_tls else True
        self._stall_timeout = stall_timeout
        self._client_timeout = aiohttp.ClientTimeout(sock_connect=min(CONNECT_TIMEOUT_SECONDS, stall_timeout))
        self._map_error = map_error

    async def send_request(
        self, body: bytes, on_event: SseHandler | None, credentials: Mapping[str, str] | None = None
    ) -> bytes | None:
        """Send a POST and return the response body, or None if the response was an event stream.

        Args:
            body: The request body.
            on_event: Receives the data of each stream event, and returns True for the final one.
            credentials: Headers for this request only. The route's own headers take precedence.
        """
        headers = self._headers
        if credentials:
            headers = CIMultiDict(credentials)
            headers.update(self._headers)
        url = self._url
        response = None
        try:
            async with GracefulTimeout(self._stall_timeout) as timeout:
                for _ in range(MAX_REDIRECTS + 1):
                    response = None
                    response = await get_session().post(
                        url,
                        data=body if len(body) < _MAX_INLINE_BODY_BYTES else BytesIO(body),
                        headers=headers,
                        allow_redirects=False,
                        proxy=self._proxy,
                        ssl=self._ssl,
                        timeout=self._client_timeout,
                    )
                    if not 300 <= response.status < 400:
                        return await self._read_response(response, on_event, timeout)
                    response.close()
                    url = self._get_redirect_url(response)
            raise LMInvalidRequestError(
                f"{self._origin} has a redirect loop (more than {MAX_REDIRECTS} redirects). Check api_base."
            )
        except _BodyReadError as error:
            failure = self._map_client_error(error.args[0], has_response=True)
        except (aiohttp.ClientError, TimeoutError) as error:
            failure = self._map_client_error(error, has_response=response is not None)
        finally:
            if response is not None and not response.closed:
                response.close()  # closing the connection stops generation on the server
        raise failure  # outside `except`, so that aiohttp's exception, which can hold the headers, is not chained

    async def transfer_data(
        self, method: str, on_chunk: Callable[[bytes], None], body: bytes | IO[bytes] | None, headers: Mapping[str, str]
    ) -> Mapping[str, str]:
        """Send a request whose bodies may be too large for memory, and return the response headers.

        Args:
            method: The HTTP method.
            on_chunk: Receives each part of the response body.
            body: The request body. A file is sent from its start, and stays open.
            headers: Headers that override the route's.
        """
        all_headers = CIMultiDict(self._headers)
        all_headers.update(headers)
        response = None
        try:
            async with GracefulTimeout(self._stall_timeout) as timeout:
                data: bytes | AsyncIterator[bytes] | None
                if isinstance(body, bytes | None):
                    data = body
                else:
                    all_headers["Content-Length"] = str(body.seek(0, os.SEEK_END))
                    data = _read_blocks(body, timeout)
                response = await get_session().request(
                    method,
                    self._url,
                    data=data,
                    headers=all_headers,
                    allow_redirects=False,
                    proxy=self._proxy,
                    ssl=self._ssl,
                    timeout=self._client_timeout,
                )
                if response.status >= 300:
                    raise self._map_error(response.status, response.headers, await response.content.read(2**16))
                async for chunk in response.content.iter_any():
                    on_chunk(chunk)
                    timeout.reset_deadline()
                return response.headers
        except (aiohttp.ClientError, TimeoutError) as error:
            failure = self._map_client_error(error, has_response=True)
        finally:
            if response is not None:
                response.close()
        raise failure

    async def _read_response(
        self, response: aiohttp.ClientResponse, on_event: SseHandler | None, timeout: GracefulTimeout
    ) -> bytes | None:
        succeeded = response.status < 300
        parser = None
        size_limit = MAX_REPLY_BYTES
        # Some compatible servers ignore `stream` and send a single JSON body.
        if on_event and succeeded and response.content_type != "application/json":
            parser = _create_stream_parser(response.content_type)
            size_limit = MAX_STREAM_BYTES
        content = response.content
        chunks = []
        size = 0
        while not content.at_eof():
            timeout.reset_deadline()
            try:
                chunk = await content.readany()
            except Exception as error:  # noqa: BLE001 - aiohttp does not wrap its HTTP parser's errors
                raise _BodyReadError(error) from None
            size += len(chunk)
            if size > size_limit:
                raise LMError(f"The response from {self._origin} exceeds the size limit of {size_limit // 2**20} MiB.")
            if not (parser and on_event):
                chunks.append(chunk)
            elif any(map(on_event, parser.feed_chunk(chunk))):
                # The reply is complete. Reading to the end of the body lets the connection be reused.
                with suppress(Exception):
                    async with GracefulTimeout(_DRAIN_TIMEOUT_SECONDS):
                        await content.readany()
                return None
        if not succeeded:
            raise self._map_error(response.status, response.headers, b"".join(chunks))
        if parser and on_event:
            any(map(on_event, parser.feed_eof()))
            return None
        return b"".join(chunks)

    def _get_redirect_url(self, response: aiohttp.ClientResponse) -> URL:
        try:
            target = response.url.join(URL(response.headers["Location"]))
            if response.status in (307, 308) and target.origin() == self._origin:
                return target
            location = str(target.with_user(None).with_query(None))
        except KeyError, ValueError:
            location = "an invalid URL"
        raise LMInvalidRequestError(
            f"{self._origin} responded with a redirect (HTTP {response.status}) to {location}. The API key and the "
            "prompt were not sent there. If you trust that URL, set api_base to it.",
            status=response.status,
        )

    def _map_client_error(self, error: Exception, *, has_response: bool) -> LMError:
        server = str(self._origin)
        if self._proxy:
            server += f" through the proxy {self._proxy.origin()}"
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return LMTimeoutError(f"Could not connect to {server} within {self._client_timeout.sock_connect:g} s.")
        if isinstance(error, TimeoutError):
            return LMTimeoutError(f"Received no data from {server} for {self._stall_timeout:g} s (stall_timeout).")
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            message = (
                f"The certificate of {server} is not trusted ({error.certificate_error}). "
                "To trust a private certificate authority, set SSL_CERT_FILE to its PEM file."
            )
            return mark_non_retryable(LMTransportError(message))
        if isinstance(error, aiohttp.ClientHttpProxyError):
            failure = LMTransportError(f"Could not connect to {server}: the proxy returned HTTP {error.status}.")
            return failure if error.status >= 500 else mark_non_retryable(failure)
        if isinstance(error, aiohttp.ClientConnectorError):
            return LMTransportError(
                f"Could not connect to {server} ({error.os_error}). Check the address, and that the server is running."
            )
        cause = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
        failure = LMTransportError(f"The connection to {server} failed before the response was complete ({cause}).")
        if not has_response and isinstance(error, aiohttp.ClientConnectionError) and connection_was_reused.get():
            return mark_resendable(failure)  # the server had closed an idle keep-alive connection
        return failure


async def _read_blocks(file: IO[bytes], timeout: GracefulTimeout) -> AsyncIterator[bytes]:
    """Yield the content of `file`. An upload that makes progress has not stalled."""
    file.seek(0)
    while block := file.read(_MAX_INLINE_BODY_BYTES):
        timeout.reset_deadline()
        yield block


def _create_stream_parser(content_type: str) -> SseParser | JsonLinesParser | AwsEventStreamParser:
    if content_type == "application/x-ndjson":
        return JsonLinesParser()
    if content_type != "application/vnd.amazon.eventstream":
        return SseParser()
    from declaim.lm.http.aws_event_stream import AwsEventStreamParser

    return AwsEventStreamParser()


class _BodyReadError(Exception):
    """Wraps an error from reading the response body, to distinguish it from one raised by an event handler."""
