"""A real MCP server on stdio. Its only argument is the path of a marker file that `erase` writes."""

import asyncio
import os
import sys
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int = 1) -> int:
    """Add two integers."""
    return a + b


@server.tool(name="notes.read")
def read_note(title: str) -> dict[str, str]:
    """Read a note."""
    if title != "todo":
        raise ToolError(f"no note called {title}")
    return {"title": title, "body": "buy milk"}


@server.tool()
async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "waited"


@server.tool()
def erase() -> str:
    Path(sys.argv[1]).write_text("erased")
    return "erased"


@server.tool()
def get_pid() -> int:
    return os.getpid()


@server.tool()
def append_then_exit(path: str) -> str:
    with open(path, "a") as file:
        file.write("x")
    os._exit(1)


@server.tool()
def plot():
    return ["A chart.", Image(data=b"\x89PNG\r\n\x1a\n", format="png")]


if __name__ == "__main__":
    server.run()
