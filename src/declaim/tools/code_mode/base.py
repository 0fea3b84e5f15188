"""Code mode: one tool whose argument is a script that calls other tools."""

import json
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from declaim.core.errors import ConfigurationError, SignatureError
from declaim.core.messages import JsonObject, ToolSpec
from declaim.core.metadata import ToolResult
from declaim.core.validation import require_int, require_positive
from declaim.tools.code_mode.script_run import ScriptError, ScriptRun
from declaim.tools.result_formatting import format_tool_value, make_error_result, make_tool_result, restore_media
from declaim.tools.runner import PENDING_ERROR_CODE, ToolRunner
from declaim.tools.tool import Tool
from declaim.tools.toolset import ToolSet


@dataclass(frozen=True, slots=True)
class ScriptOutcome:
    """The end of a script: its printed lines, and its value as JSON text or its error."""

    printed: Sequence[str] = ()
    value_json: str | None = None
    error: str | None = None


class ScriptTool(Tool):
    """A tool that runs a script. Inner tools keep their timeouts and approvals, and return untruncated results."""

    language: ClassVar[str]
    reserved_identifiers: ClassVar[Container[str]]
    functions_heading: ClassVar[str]
    empty_result_text: ClassVar[str]

    def __init__(self, name: str, desc: str, tools: ToolSet, *, timeout: float, memory_mb: int, max_calls: int) -> None:
        self.tools = tools
        self._script_timeout = require_positive("timeout", timeout)
        self._max_memory_bytes = require_int("memory_mb", memory_mb) * 2**20
        self._max_calls = require_int("max_calls", max_calls)
        self._tools_by_identifier = self._assign_identifiers(name)
        repeatable = any(tool.repeatable for tool in tools.values())
        super().__init__(self._run_standalone, name, desc, timeout=None, repeatable=repeatable)

    def spec(self, descriptions: Mapping[str, str]) -> ToolSpec:
        spec = super().spec(descriptions)
        lines = [spec["description"], self.functions_heading]
        for identifier, tool in self._tools_by_identifier.items():
            inner_spec = tool.spec(descriptions)
            lines.append(f"- {identifier}: {inner_spec['description']}")
            lines.append(f"  Arguments: {json.dumps(inner_spec['parameters'])}")
        return {**spec, "description": "\n".join(lines)}

    def walk(self) -> Iterator[Tool]:
        yield self
        yield from self.tools.values()

    async def _run_standalone(self, code: str) -> object:
        result = await self.perform("script", {"code": code}, {"code": code}, ToolRunner(ToolSet()))
        if result.error == PENDING_ERROR_CODE:
            raise ConfigurationError(
                "The script requires an approval or a result. Use an agent, or `with approving(...)`."
            )
        if result.error:
            raise ScriptError(result.text)
        return result.value

    def _build_result(self, script: ScriptRun, data: JsonObject, outcome: ScriptOutcome) -> ToolResult:
        call_id = script.call_id
        if script.pending:
            state = {"pending": script.pending, "log": script.log}
            return ToolResult(call_id, self.name, data, state, "", PENDING_ERROR_CODE)
        lines = [*script.get_edit_notices(), *outcome.printed]
        if outcome.error is not None:
            text = "\n".join([outcome.error, *script.describe_succeeded_calls(), *lines])
            return make_error_result(call_id, self.name, data, "tool_error", text, self.max_result_chars)
        value = restore_media(json.loads(outcome.value_json or "null"))
        result = make_tool_result(call_id, self.name, data, value, None)
        if outcome.value_json is not None:
            lines.append(result.text)
        if not lines:
            lines = [self.empty_result_text, *script.describe_succeeded_calls()]
        return replace(result, text=format_tool_value("\n".join(lines), self.max_result_chars))

    def _assign_identifiers(self, own_name: str) -> dict[str, Tool]:
        tools_by_identifier: dict[str, Tool] = {}
        for tool in self.tools.values():
            if tool.stop or isinstance(tool, ScriptTool) or tool.name == own_name:
                raise SignatureError(f"A script cannot call {tool.name!r}. Pass it to the agent outside of code_mode.")
            identifier = re.sub(r"^(?=\d)|-", "_", tool.name)
            if identifier in self.reserved_identifiers:
                identifier += "_"
            existing = tools_by_identifier.setdefault(identifier, tool)
            if existing is not tool:
                raise SignatureError(
                    f"Tools {existing.name!r} and {tool.name!r} are both {identifier} in {self.language}. Rename one."
                )
        return tools_by_identifier
