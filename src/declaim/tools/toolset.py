"""A collection of tools by name, and the matching of the names that a model writes."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from declaim.core.errors import ConfigurationError, SignatureError
from declaim.core.messages import ToolSpec
from declaim.tools.tool import Tool

if TYPE_CHECKING:
    from declaim.tools.mcp import MCPConnection

type ToolLike = Tool | Callable[..., object] | Mapping[str, Any]
type Tools = ToolSet | Iterable[ToolLike]

_NAMESPACED_NAME = re.compile(r"[\w.:/-]+(?:[.:/]|__)([\w-]+)")
_MAX_NAMESPACED_CHARS = 200  # Bounds the regular expression's backtracking.
_MAX_QUOTED_CHARS = 100


class ToolSet(Mapping[str, Tool]):
    """An immutable mapping from names to tools, which agents can share.

    Args:
        tools: Functions, `Tool`s, other sets, and definitions with `name`, `description` and `parameters`.
    """

    def __init__(self, tools: Tools = ()) -> None:
        if callable(tools) or isinstance(tools, str) or not isinstance(tools, Iterable):
            raise SignatureError(f"tools is a {type(tools).__name__}. Pass a list, such as tools=[search].")
        if isinstance(tools, Mapping) and not isinstance(tools, ToolSet):
            raise SignatureError("tools is a mapping. Pass a list, and name a tool with Tool(func, name=...).")
        self._tools: dict[str, Tool] = {}
        items = [tools] if isinstance(tools, ToolSet) else tools
        for item in items:
            for tool in _convert_to_tools(item):
                if tool.name in self._tools:
                    raise SignatureError(f"Two tools are named {tool.name!r}. Rename one with Tool(func, name=...).")
                self._tools[tool.name] = tool

    @classmethod
    def code_mode(
        cls,
        tools: Tools,
        *,
        language: Literal["javascript", "python"] = "javascript",
        timeout: float = 10.0,
        memory_mb: int = 64,
        max_calls: int = 200,
    ) -> Self:
        """Create a set with one tool, `run_js` or `run_python`, that runs a model's script. Requires the `code` extra.

        Args:
            tools: The tools that a script can call. They keep their own timeouts and approvals.
            language: The language of the scripts.
            timeout: The time limit of a script in seconds, excluding the time spent in its tools.
            memory_mb: The heap limit of the interpreter, in megabytes.
            max_calls: The maximum number of tool calls in one script.
        """
        if language == "python":
            from declaim.tools.code_mode.python_tool import PythonTool

            return cls([PythonTool(ToolSet(tools), timeout=timeout, memory_mb=memory_mb, max_calls=max_calls)])
        if language != "javascript":
            raise ConfigurationError(f"language must be 'javascript' or 'python', got {language!r}.")
        from declaim.tools.code_mode.js_tool import JavaScriptTool

        return cls([JavaScriptTool(ToolSet(tools), timeout=timeout, memory_mb=memory_mb, max_calls=max_calls)])

    @staticmethod
    def mcp(server: object, *, needs_approval: bool | Iterable[str] = False, timeout: float = 60.0) -> MCPConnection:
        """Return a sync and async context manager that provides an MCP server's tools. Requires the `mcp` extra.

        Args:
            server: A command as a list of arguments, a URL, or any other value that `mcp.Client` accepts.
            needs_approval: The names of the tools that require approval, or True for all of them.
            timeout: The time limit in seconds for connecting, and for each call.
        """
        from declaim.tools.mcp import MCPConnection

        return MCPConnection(server, needs_approval, timeout)

    def definitions(self) -> ToolSet:
        """Return the tools without their functions, so that an agent suspends on every call and the caller runs it."""
        return ToolSet([tool.copy(func=None) for tool in self.values()])

    def specs(self, descriptions: Mapping[str, str] | None = None) -> list[ToolSpec]:
        """Return the definitions that are sent to a model.

        Args:
            descriptions: Overrides of the tools' descriptions, by tool name.
        """
        return [tool.spec(descriptions or {}) for tool in self.values()]

    def match(self, written: str) -> str | None:
        """Return the name of the tool that a model's call refers to, or None.

        Args:
            written: The name in the call. A tool's name before normalization, such as `notes.read`, also matches.
        """
        if written in self._tools:
            return written
        for name, tool in self._tools.items():
            if tool.given_name == written:
                return name
        return match_name(written, self._tools)

    def __getitem__(self, name: str) -> Tool:
        return self._tools[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tools)

    def __len__(self) -> int:
        return len(self._tools)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __repr__(self) -> str:
        return f"ToolSet({list(self)})"


def _convert_to_tools(item: ToolLike) -> Iterable[Tool]:
    if isinstance(item, ToolSet):
        return item.values()
    if isinstance(item, Mapping):
        return [Tool.from_spec(item.get("function", item))]  # Chat Completions nests a definition under "function".
    return [item if isinstance(item, Tool) else Tool(item)]


def match_name(requested_name: str, names: Iterable[str]) -> str | None:
    """Return the only name that matches `requested_name`, ignoring case, quotes and a namespace prefix."""
    known_names = list(names)
    if requested_name in known_names:
        return requested_name
    unquoted = requested_name.strip().strip("'\"`").strip()
    candidates = [unquoted]
    if len(unquoted) <= _MAX_NAMESPACED_CHARS:
        namespaced = _NAMESPACED_NAME.fullmatch(unquoted)
        if namespaced:
            candidates.append(namespaced[1])
    for candidate in candidates:
        if candidate in known_names:
            return candidate
        matches = [name for name in known_names if name.lower() == candidate.lower()]
        if matches:
            return matches[0] if len(matches) == 1 else None
    return None


def describe_unknown_name(requested_name: str, names: Iterable[str]) -> str:
    """Return the message for a model whose `requested_name` matches no tool, with any similar names."""
    known_names = list(names)
    quoted = requested_name[:_MAX_QUOTED_CHARS]
    similar = [name for name in known_names if name.lower() in quoted.lower() or quoted.lower() in name.lower()]
    similar = similar or difflib.get_close_matches(quoted, known_names)
    hint = f" Did you mean {' or '.join(similar)}?" if similar and quoted else ""
    return f"There is no tool named {quoted!r}, so nothing was run.{hint} The tools are: {', '.join(known_names)}."
