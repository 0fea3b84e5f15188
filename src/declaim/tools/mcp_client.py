"""An MCP client that reconnects. It sends each tool call at most once."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from declaim.core.optional_dependencies import require_extra

with require_extra("mcp", "Using an MCP server"):
    from mcp import Client, MCPError, types
    from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError

PING_TIMEOUT_SECONDS = 1.0

# The message that the `mcp` package gives an HTTP error response without a JSON-RPC body.
_GATEWAY_ERROR_MESSAGE = "Server returned an error response"


class MCPToolError(Exception):
    """A tool call failed with a known outcome: the server reported a failure, or the call was not sent."""


def is_response_lost(error: MCPError) -> bool:
    """Return whether `error` comes from the transport, so that the server may have acted on the request."""
    if isinstance(error, ConnectionClosedError | RequestTimeoutError) or error.message == _GATEWAY_ERROR_MESSAGE:
        return True
    return error.code == types.CONNECTION_CLOSED and error.__cause__ is not None


def describe_connection_error(error: BaseException, timeout: float) -> str:
    """Return the cause of a failure to connect within `timeout` seconds."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"no response in {timeout:g} s" if isinstance(error, TimeoutError) else str(error)


class _Connection:
    """One connection. A task of its own holds it, because a transport failure cancels the task that opened it."""

    def __init__(self, server: Any, timeout: float) -> None:
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._close_requested = asyncio.Event()
        self._error: Exception | None = None
        self._task = asyncio.create_task(self._hold_open(server, timeout))

    async def _hold_open(self, server: Any, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout) as connect_timeout, Client(server) as client:
                connect_timeout.reschedule(None)
                self._client.set_result(client)
                await self._close_requested.wait()
        except Exception as error:  # noqa: BLE001 - raised by `get_client`
            self._error = error

    @property
    def is_closed(self) -> bool:
        return self._task.done() or self._close_requested.is_set()

    async def get_client(self) -> Client:
        """Wait for the handshake. Raise the error that ended it, if any."""
        futures: list[asyncio.Future[Any]] = [self._client, self._task]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if not self._client.done():
            raise self._error or ConnectionError("the connection was closed")
        return self._client.result()

    async def await_response[T](self, request: Awaitable[T]) -> T:
        """Await `request`, or raise `ConnectionClosedError` if the connection ends first."""
        response = asyncio.ensure_future(request)
        try:
            await asyncio.wait([response, self._task], return_when=asyncio.FIRST_COMPLETED)
            if not response.done():
                raise ConnectionClosedError(code=types.CONNECTION_CLOSED, message="Connection closed")
            return response.result()
        finally:
            response.cancel()

    async def close(self) -> None:
        self._close_requested.set()
        if not self._client.done():
            self._task.cancel()
        await asyncio.wait([self._task])


class ReconnectingClient:
    """A client that replaces a lost connection before its next call. Use it on one event loop.

    Args:
        server: Any value that `mcp.Client` accepts.
        timeout: The time limit in seconds for each attempt to connect.
    """

    def __init__(self, server: Any, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._connection = _Connection(server, timeout)
        self._reconnect_lock = asyncio.Lock()
        self._is_closed = False

    async def list_tools(self, *, cursor: str | None) -> types.ListToolsResult:
        client = await self._connection.get_client()
        return await self._connection.await_response(client.list_tools(cursor=cursor))

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        try:
            connection = await self._get_live_connection()
            client = await connection.get_client()
        except Exception as error:
            reason = describe_connection_error(error, self._timeout)
            raise MCPToolError(f"The MCP server is unavailable ({reason}), so the call was not sent.") from error
        return await connection.await_response(client.call_tool(name, arguments))

    async def _get_live_connection(self) -> _Connection:
        connection = self._connection
        if connection.is_closed or not await _probe_connection(connection):
            async with self._reconnect_lock:
                await connection.close()
                if self._connection is connection and not self._is_closed:
                    self._connection = _Connection(self._server, self._timeout)
        return self._connection

    async def close(self) -> None:
        self._is_closed = True
        await self._connection.close()


async def _probe_connection(connection: _Connection) -> bool:
    """Return False if a ping shows that `connection` is lost.

    Without the ping, a call after a server's exit could not be distinguished from a call that the server started.
    """
    client = await connection.get_client()
    request = client.session.send_request(types.PingRequest(), types.EmptyResult)
    try:
        await asyncio.wait_for(connection.await_response(request), PING_TIMEOUT_SECONDS)
    except TimeoutError:
        return True  # The server may be busy with another call.
    except MCPError as error:
        # An unknown session has no standard error code. Any other response, such as to an unknown method, shows
        # that the connection works.
        return not is_response_lost(error) and "session" not in error.message.lower()
    return True
