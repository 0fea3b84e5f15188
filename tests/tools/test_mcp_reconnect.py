"""MCP servers that exit and restart, as real processes."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import mcp
import pytest
from support.agents import get_tool_results, make_call

import declaim
from declaim import ToolSet

SUPPORT_DIRECTORY = Path(__file__).parents[1] / "support"
STDIO_SERVER = [sys.executable, str(SUPPORT_DIRECTORY / "mcp_server.py")]
HTTP_SERVER_CODE = """
import socket, sys, uvicorn
from mcp_server import server
config = uvicorn.Config(server.streamable_http_app(), log_config=None)
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""


@contextmanager
def run_http_server(port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        port = listener.getsockname()[1]
        command = [sys.executable, "-P", "-c", f"import sys; sys.path.append({str(SUPPORT_DIRECTORY)!r})"]
        command[-1] += HTTP_SERVER_CODE
        process = subprocess.Popen([*command, str(listener.fileno())], pass_fds=[listener.fileno()])
    with process:
        try:
            yield process, port
        finally:
            process.kill()


def test_call_that_ends_the_server_is_not_repeated(tmp_path):
    path = tmp_path / "calls"
    crash = make_call("append_then_exit", path=str(path))
    with ToolSet.mcp(STDIO_SERVER) as tools:
        lost, repeated, *added = get_tool_results(tools, crash, crash, [make_call("add", a=1), make_call("add", a=2)])
    assert path.read_text() == "x" and lost.error == repeated.error == "tool_timeout"
    assert "outcome is unknown" in lost.text and [result.value for result in added] == [2, 3]


def test_exit_between_calls_fails_no_call():
    with ToolSet.mcp(STDIO_SERVER) as tools:
        first_pid = tools["get_pid"]()
        os.kill(first_pid, signal.SIGKILL)
        second_pid = tools["get_pid"]()
        assert first_pid != second_pid == tools["get_pid"]()
    with pytest.raises(ProcessLookupError):
        os.kill(second_pid, 0)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_http_server_is_used_again_after_a_restart(tmp_path, monkeypatch, mode):
    monkeypatch.setattr("declaim.tools.mcp_client.Client", partial(mcp.Client, mode=mode))
    monkeypatch.setattr("declaim.tools.mcp_client.PING_TIMEOUT_SECONDS", 60)  # The ping waits for the restart.
    path = tmp_path / "calls"
    with run_http_server() as (process, port), ToolSet.mcp(f"http://127.0.0.1:{port}/mcp") as tools:
        process.kill()
        process.wait()
        with run_http_server(port):
            added, lost = get_tool_results(tools, make_call("add", a=1), make_call("append_then_exit", path=str(path)))
        assert added.value == 2 and lost.error == "tool_timeout" and path.read_text() == "x"
        [unsent] = get_tool_results(tools, make_call("add", a=1))
        assert unsent.error == "tool_error" and "was not sent" in unsent.text
        with run_http_server(port):
            assert tools["add"](a=2) == 3


def test_image_content_becomes_an_image():
    with ToolSet.mcp(STDIO_SERVER) as tools:
        [result] = get_tool_results(tools, make_call("plot"))
    assert result.value == ["A chart.", declaim.Image(b"\x89PNG\r\n\x1a\n")] and result.media[0]["type"] == "image"
