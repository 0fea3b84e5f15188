"""Code mode in Python."""

import builtins
import json
import keyword
import re
import time
from functools import partial
from typing import Any

from declaim.core.messages import JsonObject
from declaim.core.metadata import ToolResult
from declaim.tools.code_mode.base import ScriptTool
from declaim.tools.code_mode.python_sandbox import HostFunction, PythonSandbox, StopScript
from declaim.tools.code_mode.script_run import ScriptRun
from declaim.tools.result_formatting import serialize_tool_value
from declaim.tools.runner import ToolRunner
from declaim.tools.tool import Tool
from declaim.tools.toolset import ToolSet

INTERPRETER_DESCRIPTION = (
    "Run Python, and get back what it prints and the value of its last expression. There are no files, network or "
    "packages. You can import re, json, math, collections, itertools, functools, statistics, datetime and csv."
)

_CODE_FENCE = re.compile(r"```(?:py|python|python3)?[ \t]*\n(.*)```", re.DOTALL | re.IGNORECASE)


class PythonTool(ScriptTool):
    """The `run_python` tool."""

    language = "Python"
    reserved_identifiers = frozenset([*keyword.kwlist, *dir(builtins), "SUBMIT"])
    functions_heading = "These functions are defined. They return JSON data, and raise RuntimeError on failure:"
    empty_result_text = "The script printed nothing. Use print() to see a value."
    description = f"{INTERPRETER_DESCRIPTION} Do as much as you can in one script: nothing is kept between scripts."

    def __init__(self, tools: ToolSet, *, timeout: float, memory_mb: int, max_calls: int) -> None:
        super().__init__(
            "run_python", self.description, tools, timeout=timeout, memory_mb=memory_mb, max_calls=max_calls
        )

    async def perform(self, call_id: str, values: dict[str, Any], data: JsonObject, runner: ToolRunner) -> ToolResult:
        script = self.create_script_run(call_id, runner)
        clock = script.get_start_time(time.time())
        sandbox = self.create_sandbox(clock)
        try:
            outcome = await sandbox.run_script(strip_code_fence(values["code"]), self.bind_functions(script))
        finally:
            await sandbox.close()
        script.set_start_time(clock)
        return self._build_result(script, data, outcome)

    def create_script_run(self, call_id: str, runner: ToolRunner) -> ScriptRun:
        """Create the record of one script's calls, which includes those made before a suspension."""
        return ScriptRun(call_id, runner.create_nested_runner(self.tools), self._max_calls, serialize_tool_value)

    def create_sandbox(self, clock: float) -> PythonSandbox:
        """Create a session with this tool's limits, in which the current time is `clock`."""
        return PythonSandbox(self._script_timeout, self._max_memory_bytes, clock)

    def bind_functions(self, script: ScriptRun) -> dict[str, HostFunction]:
        """Return a function for each inner tool, by identifier, whose calls go through `script`."""
        return {name: partial(_call_tool, script, tool) for name, tool in self._tools_by_identifier.items()}


def strip_code_fence(code: str) -> str:
    """Return `code` without a Markdown fence that encloses all of it."""
    fenced = _CODE_FENCE.fullmatch(code.strip())
    return fenced[1] if fenced else code


def bind_arguments(names: list[str], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return the arguments of a call by name, or None if there are too many or one is given twice."""
    if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
        return None
    return dict(zip(names, args, strict=False)) | kwargs


async def _call_tool(script: ScriptRun, tool: Tool, args: list[Any], kwargs: dict[str, Any]) -> object:
    arguments = bind_arguments(list(tool.args), args, kwargs)
    if arguments is None:
        return TypeError(f"{tool.name} takes ({', '.join(tool.args)}), each once.")
    [outcome] = await script.run_calls([[tool.name, json.dumps(arguments)]])
    if script.pending:
        raise StopScript
    succeeded, value = outcome
    return value if succeeded else RuntimeError(value)
