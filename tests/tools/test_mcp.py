"""MCP, against a real server on stdio and over HTTP."""

import sys
from pathlib import Path

import mcp
import pytest
from mcp.server.lowlevel import Server
from support.agents import AGENT_FACTORIES, configure_script, get_tool_results, make_call
from support.mcp_server import server
from support.served import run_server

import declaim
from declaim import ConfigurationError, Tool, ToolSet

SERVER = [sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_server.py")]


def test_agent_calls_stdio_server_tools(tmp_path):
    marker_path = tmp_path / "mark"
    with ToolSet.mcp([*SERVER, marker_path], needs_approval=["erase"]) as tools:
        assert (tools["add"].desc, list(tools["add"].args)) == ("Add two integers.", ["a", "b"])
        calls = [
            make_call("add", a="2"),
            make_call("notes_read", title="todo"),
            make_call("notes_read", title="x"),
            make_call("add"),
        ]
        added, note, failed, invalid = get_tool_results(tools, calls)
        assert (added.value, note.value["body"]) == (3, "buy milk")
        assert "no note called x" in failed.text and failed.error == invalid.error == "tool_error"

        [waited] = get_tool_results([tools["wait"].copy(timeout=0.1)], make_call("wait", seconds=60))
        assert waited.error == "tool_timeout"

        configure_script("native", make_call("erase"), {"answer": 1})
        agent = AGENT_FACTORIES["ReAct"](tools)
        with pytest.raises(declaim.Suspended) as error_info:
            agent(question="?")
        assert not marker_path.exists()
        agent.resume(error_info.value.suspension, approvals={error_info.value.pending[0]["id"]: True})
        assert marker_path.read_text() == "erased"
    with pytest.raises(ConfigurationError, match="closed"):
        tools["add"](a=1)


async def test_tool_from_user_session():
    async with mcp.Client(mcp.StdioServerParameters(command=SERVER[0], args=SERVER[1:])) as client:
        tools = [Tool.from_mcp_tool(client, definition) for definition in (await client.list_tools()).tools]
        configure_script("typed", make_call("add", a=2, b=5), {"answer": 7})
        assert (await AGENT_FACTORIES["ReAct"](tools).acall(question="?")).trajectory["observation_0"] == 7


async def test_unknown_name_in_needs_approval_is_rejected():
    with pytest.raises(ConfigurationError, match="needs_approval names 'erace'"):
        async with ToolSet.mcp(SERVER, needs_approval=["erace"]):
            pass


def test_server_start_failure_raises(tmp_path):
    with pytest.raises(ConfigurationError, match="cannot be used"), ToolSet.mcp([tmp_path / "absent"]):
        pass


def test_agent_calls_http_server_tools():
    with run_server(server.streamable_http_app()) as client:
        with ToolSet.mcp(f"http://127.0.0.1:{client.port}/mcp") as tools:
            added, note = get_tool_results(tools, [make_call("add", a=2, b=3), make_call("notes.read", title="todo")])
        assert (added.value, note.value["body"]) == (5, "buy milk")
        with (
            pytest.raises(ConfigurationError, match="cannot be used"),
            ToolSet.mcp(f"http://127.0.0.1:{client.port}/x"),
        ):
            pass


def create_echo_server(pages, schema):
    """Return a server whose tools return their name and arguments. `pages` maps a cursor to (names, next cursor)."""

    async def list_tools(_, params):
        cursor = params.cursor if params else None
        if cursor not in pages:
            raise mcp.MCPError(-32602, "Invalid cursor")
        names, next_cursor = pages[cursor]
        tools = [mcp.types.Tool(name=name, input_schema=schema) for name in names]
        return mcp.types.ListToolsResult(tools=tools, next_cursor=next_cursor)

    async def call_tool(_, params):
        return mcp.types.CallToolResult(content=[], structured_content={"name": params.name, **params.arguments})

    return Server("echo", on_list_tools=list_tools, on_call_tool=call_tool)


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        ({None: (["a"], ""), "": (["b"], None)}, ["a", "b"]),
        ({None: (["a"], ""), "": (["a"], "")}, ["a"]),
        ({None: (["a"], "")}, ["a"]),
    ],
)
def test_empty_cursor_is_followed_once(pages, expected):
    with ToolSet.mcp(create_echo_server(pages, {"type": "object"})) as tools:
        assert list(tools) == expected


def test_long_and_colliding_names_call_their_own_tools():
    names = ["a" * 100 + "1", "a" * 100 + "2", "notes.read", "notes_read", "検索"]
    with ToolSet.mcp(create_echo_server({None: (names, None)}, {"type": "object"})) as tools:
        assert [tool()["name"] for tool in tools.values()] == names
        assert all(len(name) <= 64 for name in tools)


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"properties": {}, "additionalProperties": {}},
        {"properties": {"forbidden": False}, "patternProperties": {"^i": {}}},
        {"oneOf": [{"properties": {"id": {"type": "string"}}}]},
        {"$ref": "#/$defs/Query", "$defs": {"Query": {"properties": {"id": {"type": "string"}}}}},
    ],
)
def test_arguments_outside_properties_reach_server(keywords):
    with ToolSet.mcp(create_echo_server({None: (["find"], None)}, {"type": "object", **keywords})) as tools:
        [result] = get_tool_results(tools, make_call("find", id="7"))
    assert result.value == {"name": "find", "id": "7"}
