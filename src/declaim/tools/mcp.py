"""Tools of an MCP server, called through the official `mcp` package."""

import asyncio
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from declaim.core.errors import ConfigurationError, InputError
from declaim.core.media import Media
from declaim.core.optional_dependencies import require_extra
from declaim.runtime.sync_bridge import get_running_loop_or_none, run_in_thread, run_sync
from declaim.runtime.thread_pool import submit_task
from declaim.tools.mcp_client import MCPToolError, ReconnectingClient, describe_connection_error, is_response_lost
from declaim.tools.result_formatting import create_media
from declaim.tools.tool import MAX_NAME_CHARS, Tool, UnknownOutcomeError
from declaim.tools.toolset import ToolSet

with require_extra("mcp", "Using an MCP server"):
    from mcp import Client, ClientSession, MCPError, StdioServerParameters, types


def create_mcp_tool(session: Client | ClientSession | ReconnectingClient, definition: types.Tool) -> Tool:
    """Create a tool that forwards its calls to the current event loop, the only one on which `session` works."""
    session_loop = get_running_loop_or_none()
    if session_loop is None:
        raise ConfigurationError("Call Tool.from_mcp_tool on the session's event loop, or use ToolSet.mcp(server).")

    async def call_tool(**arguments: object) -> object:
        if not session_loop.is_running():
            raise ConfigurationError(
                f"The MCP connection of tool {definition.name!r} is closed. Call the tool inside its `with` block."
            )
        request = asyncio.run_coroutine_threadsafe(session.call_tool(definition.name, arguments), session_loop)
        try:
            result = await asyncio.wrap_future(request)
        except MCPError as error:
            if is_response_lost(error):
                raise UnknownOutcomeError(f"The connection to the MCP server failed during {name}: {error}.") from error
            raise
        return _extract_value(result)

    name = definition.name
    if len(name) > MAX_NAME_CHARS or not re.search(r"[A-Za-z0-9]", name):  # valid in MCP, but not for providers
        name = _make_hashed_name(name)
    spec = {"name": name, "description": definition.description, "parameters": definition.input_schema}
    tool = Tool.from_spec(spec, call_tool)
    tool.given_name = definition.name
    hints = definition.annotations
    tool.is_destructive = bool(hints and hints.destructive_hint and not hints.read_only_hint)
    return tool


def _make_hashed_name(name: str) -> str:
    """Return a valid tool name that ends with a hash of `name`, so that similar names stay distinct."""
    suffix = f"_{zlib.crc32(name.encode()):08x}"
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[: MAX_NAME_CHARS - len(suffix)] + suffix


def _extract_value(result: types.CallToolResult) -> object:
    """Return the structured content or the text. With media, return a list of that value and the media."""
    blocks = [_convert_block(block) for block in result.content]
    text = "\n".join(block for block in blocks if isinstance(block, str))
    if result.is_error:
        raise MCPToolError(text)
    value = result.structured_content
    if value is None:
        value = text
    elif isinstance(value, dict) and list(value) == ["result"]:
        # Servers wrap a result that is not an object, because older protocol versions allow only objects.
        value = value["result"]
    media = [block for block in blocks if not isinstance(block, str)]
    if not media:
        return value
    return media if value == "" else [value, *media]


def _convert_block(block: types.ContentBlock) -> str | Media:
    if block.type == "resource_link":
        return str(block.uri)
    content = block.resource if block.type == "resource" else block
    if isinstance(content, types.TextContent | types.TextResourceContents):
        return content.text
    data = content.blob if isinstance(content, types.BlobResourceContents) else content.data
    mime_type = content.mime_type or ""
    if mime_type.startswith(("image/", "audio/", "application/pdf")):
        with suppress(InputError):
            return create_media({"mime_type": mime_type, "data": data})
    return f"[The tool returned {block.type} content, which cannot be shown here.]"


class MCPConnection:
    """A sync and async context manager that provides a server's tools, callable from any thread or event loop."""

    def __init__(self, server: Any, needs_approval: bool | Iterable[str], timeout: float) -> None:
        if isinstance(server, str) and "://" not in server:
            raise ConfigurationError(
                f"server {server!r} is not a URL. Pass a command as a list, such as ['python', 'server.py']."
            )
        if isinstance(server, list | tuple):
            command, *args = map(os.fspath, server)
            server = StdioServerParameters(command=command, args=args)
        self._server = server
        self._needs_approval = needs_approval if isinstance(needs_approval, bool) else set(needs_approval)
        self._timeout = timeout

    async def __aenter__(self) -> ToolSet:
        connected: Future[ToolSet] = Future()
        self._close_requested: Future[None] = Future()
        self._closed = submit_task(lambda: asyncio.run(self._run_session(connected)))
        try:
            return await run_in_thread(connected.result)
        except BaseException:
            self._close_requested.set_result(None)
            raise

    async def __aexit__(self, *_: object) -> None:
        self._close_requested.set_result(None)
        await run_in_thread(self._closed.result)

    def __enter__(self) -> ToolSet:
        return run_sync(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        run_sync(self.__aexit__())

    async def _run_session(self, connected: Future[ToolSet]) -> None:
        client = ReconnectingClient(self._server, self._timeout)
        try:
            async with asyncio.timeout(self._timeout):
                tools = await _list_tools(client)
            connected.set_result(self._build_toolset(tools))
        except Exception as error:  # noqa: BLE001 - raised to the caller that waits for the connection
            connected.set_exception(self._make_connection_error(error))
        else:
            await asyncio.wrap_future(self._close_requested)
        finally:
            await client.close()

    def _make_connection_error(self, cause: Exception) -> ConfigurationError:
        location = getattr(self._server, "command", None) or "at that address"
        reason = describe_connection_error(cause, self._timeout)
        error = ConfigurationError(f"The MCP server {location} cannot be used: {reason}")
        error.__cause__ = cause
        return error

    def _build_toolset(self, tools: dict[str, Tool]) -> ToolSet:
        if isinstance(self._needs_approval, set):
            approval_names = self._needs_approval
        else:
            approval_names = set(tools) if self._needs_approval else set()
        unknown_names = approval_names - set(tools)
        if unknown_names:  # A misspelled name would let the intended tool run without approval.
            raise ConfigurationError(
                f"needs_approval names {min(unknown_names)!r}, but its tools are: {', '.join(tools)}."
            )
        return ToolSet(
            tool.copy(needs_approval=name in approval_names, timeout=self._timeout) for name, tool in tools.items()
        )


async def _list_tools(client: ReconnectingClient) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    cursor = None
    used_cursors: set[str | None] = {None}
    while True:
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError:
            if cursor != "":  # An empty cursor is valid, but some servers send it on their last page.
                raise
            break
        tools.update({definition.name: create_mcp_tool(client, definition) for definition in page.tools})
        cursor = page.next_cursor
        if cursor in used_cursors:
            break
        used_cursors.add(cursor)
    _rename_colliding_tools(tools)
    return tools


def _rename_colliding_tools(tools: dict[str, Tool]) -> None:
    """Rename each tool whose normalized name is also another tool's, as with `notes.read` and `notes_read`."""
    name_counts = Counter(tool.name for tool in tools.values())
    for server_name, tool in tools.items():
        if name_counts[tool.name] > 1 and tool.name != server_name:
            tool.name = _make_hashed_name(server_name)
