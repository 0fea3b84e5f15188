"""Code mode in JavaScript."""

import json
from typing import Any

from declaim.core.messages import JsonObject
from declaim.core.metadata import ToolResult
from declaim.tools.code_mode.base import ScriptOutcome, ScriptTool
from declaim.tools.code_mode.process_pool import acquire_worker
from declaim.tools.code_mode.script_run import ScriptError, ScriptRun
from declaim.tools.result_formatting import serialize_tool_value
from declaim.tools.runner import ToolRunner
from declaim.tools.toolset import ToolSet

DESCRIPTION = (
    "Run JavaScript as the body of an async function, and get back what it returns and logs. Do as much as you can "
    "in one script. Await every call; Promise.all runs calls at once. A failed call throws. There are no files, "
    "network, timers or imports, and nothing is kept between scripts."
)

_RESERVED_IDENTIFIERS = (
    "arguments await break case catch class console const continue debugger default delete do else enum eval export "
    "extends false finally for function globalThis if import in instanceof let new null return static super switch "
    "this throw true try typeof undefined var void while with yield Array Error Infinity JSON Map Math NaN Number "
    "Object Promise Set String Symbol TypeError isFinite"
)
_MAX_SAFE_INTEGER = 2**53 - 1


class JavaScriptTool(ScriptTool):
    """The `run_js` tool."""

    language = "JavaScript"
    reserved_identifiers = frozenset(_RESERVED_IDENTIFIERS.split())
    functions_heading = "Each of these async functions takes one object of arguments:"
    empty_result_text = "The script returned nothing. Use `return` to see a value."

    def __init__(self, tools: ToolSet, *, timeout: float, memory_mb: int, max_calls: int) -> None:
        super().__init__("run_js", DESCRIPTION, tools, timeout=timeout, memory_mb=memory_mb, max_calls=max_calls)

    async def perform(self, call_id: str, values: dict[str, Any], data: JsonObject, runner: ToolRunner) -> ToolResult:
        script = ScriptRun(call_id, runner.create_nested_runner(self.tools), self._max_calls, _convert_for_javascript)
        tools = [[identifier, tool.name, list(tool.args)] for identifier, tool in self._tools_by_identifier.items()]
        request = {
            "code": values["code"],
            "tools": tools,
            "max_memory_bytes": self._max_memory_bytes,
            "timeout": self._script_timeout,
        }
        try:
            with acquire_worker() as worker:
                response = await worker.send_message(request, self._script_timeout)
                while "calls" in response:
                    outcomes = await script.run_calls(response["calls"])
                    if script.pending:
                        break
                    response = await worker.send_message(outcomes, self._script_timeout)
        except ScriptError as error:
            response = {"error": str(error)}
        outcome = ScriptOutcome(response.get("printed", ()), response.get("value"), response.get("error"))
        return self._build_result(script, data, outcome)


def _convert_for_javascript(value: object) -> object:
    """Convert `value` to JSON data without NaN or Infinity, which `JSON.parse` rejects, or unsafe integers."""
    text = json.dumps(serialize_tool_value(value))
    return json.loads(text, parse_constant=lambda _: None, parse_int=_parse_integer)


def _parse_integer(digits: str) -> int | dict[str, str]:
    # JavaScript would round a larger integer. The worker converts "$bigint" to a BigInt.
    number = int(digits)
    return number if abs(number) <= _MAX_SAFE_INTEGER else {"$bigint": digits}
