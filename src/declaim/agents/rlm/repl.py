"""The Python session of an `RLM`, whose variables persist between scripts.

The session is a function of the inputs and of the earlier results. Each result's `state` holds the log of its script's
calls, so a new process restores the variables by running the scripts again, without repeating a call. One mechanism
thus serves a resume, a replay that diverges, and the rollback of a script that exceeded a limit.
"""

import json
import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, TypedDict

from declaim.agents.rlm.sub_lm import SubLM
from declaim.core.errors import AdapterParseError, ConfigurationError
from declaim.core.messages import JsonObject
from declaim.core.metadata import ToolResult
from declaim.tools.code_mode.base import ScriptOutcome
from declaim.tools.code_mode.python_sandbox import PythonSandbox, StopScript
from declaim.tools.code_mode.python_tool import INTERPRETER_DESCRIPTION, PythonTool, bind_arguments, strip_code_fence
from declaim.tools.code_mode.script_run import ScriptRun
from declaim.tools.runner import ToolRunner
from declaim.tools.toolset import ToolSet

_ROLLBACK_NOTICE = "The variables are as they were before this script."
_RESET_NOTICE = "[The earlier scripts' variables could not be restored. Only the inputs were defined.]"


class ScriptState(TypedDict):
    """The `state` of a script's result. The keys are part of the formats of suspensions and traces."""

    clock: float
    log: list[JsonObject]
    is_kept: bool  # Whether later scripts see this script's assignments.
    is_first: bool  # Whether the script ran in a session without earlier scripts.
    lm_call_count: int  # The episode's total, after this script.
    outputs: str | None  # The valid arguments of SUBMIT, as JSON text.


class ReplTool(PythonTool):
    """The `run_python` tool of an `RLM`. Each episode runs the copy that its `Repl` holds."""

    description = f"{INTERPRETER_DESCRIPTION} Variables and functions are kept between scripts."
    repl: Repl | None = None

    async def perform(self, call_id: str, values: dict[str, Any], data: JsonObject, runner: ToolRunner) -> ToolResult:
        if self.repl is None:
            return await super().perform(call_id, values, data, runner)
        script = self.create_script_run(call_id, runner)
        outcome, state = await self.repl.run_script(values["code"], script)
        result = self._build_result(script, data, outcome)
        if script.pending:
            return result
        # The value is the text, since that is what a demo or a later turn shows to the model.
        return replace(result, value=result.text, state=state)

    def get_identifiers(self) -> list[str]:
        """Return the names of the inner tools in a script."""
        return list(self._tools_by_identifier)


class Repl:
    """The session of one episode.

    Args:
        tool: The agent's tool, which has the limits and the inner tools.
        variables: The inputs, as JSON data.
        sub_lm: The target of `llm_query`.
        get_results: Returns the results of the episode's completed calls.
        output_keys: The parameters of `SUBMIT`.
        parse_outputs: Raises `AdapterParseError` for invalid arguments of `SUBMIT`, given as JSON text.
    """

    def __init__(
        self,
        tool: ReplTool,
        variables: dict[str, Any],
        sub_lm: SubLM,
        get_results: Callable[[], Sequence[ToolResult]],
        output_keys: list[str],
        parse_outputs: Callable[[str], object],
    ) -> None:
        self.tool = copy(tool)
        self.tool.repl = self
        query_tools = {query_tool.name: query_tool for query_tool in sub_lm.create_tools()}
        self.tool.tools = ToolSet({**tool.tools, **query_tools}.values())
        self._variables = variables
        self._sub_lm = sub_lm
        self._get_results = get_results
        self._output_keys = output_keys
        self._parse_outputs = parse_outputs
        self._sandbox: PythonSandbox | None = None
        self._applied_count = 0  # The number of results whose scripts the sandbox reflects.
        self._outputs: str | None = None

    async def run_script(self, code: str, script: ScriptRun) -> tuple[ScriptOutcome, ScriptState]:
        """Run `code` after the episode's earlier scripts."""
        results = [result for result in self._get_results() if result.state]
        clock = results[0].state["clock"] if results else script.get_start_time(time.time())
        counted = [*(result.state for result in results), *script.log]
        self._sub_lm.call_count = max((item.get("lm_call_count", 0) for item in counted), default=0)
        is_reset = False
        if not (self._sandbox and self._sandbox.is_usable and self._applied_count == len(results)):
            is_reset = not await self._restore_session(results, clock)
            if is_reset:
                await self._restore_session([], clock)
        assert self._sandbox is not None
        outcome = await self._execute_code(code, script)
        self._applied_count = len(results) + 1
        if script.pending:
            script.set_start_time(clock)
            script.log[-1]["lm_call_count"] = self._sub_lm.call_count
        if is_reset:
            outcome = replace(outcome, printed=[_RESET_NOTICE, *outcome.printed])
        if outcome.error is not None and not self._sandbox.is_usable:
            outcome = replace(outcome, error=f"{outcome.error}\n{_ROLLBACK_NOTICE}")
        if self._outputs is not None:
            outcome = replace(outcome, printed=[*outcome.printed, "Submitted."])
        state = ScriptState(
            clock=clock,
            log=script.log,
            is_kept=self._sandbox.is_usable,
            is_first=is_reset or not results,
            lm_call_count=self._sub_lm.call_count,
            outputs=self._outputs,
        )
        return outcome, state

    async def close(self) -> None:
        """End the worker process, if one is running."""
        if self._sandbox:
            await self._sandbox.close()

    async def _restore_session(self, results: Sequence[ToolResult], clock: float) -> bool:
        """Start a session and run the scripts of `results` in it. Return whether each ended as it did before."""
        await self.close()
        self._sandbox = self.tool.create_sandbox(clock)
        outcome = await self._sandbox.run_script("None", {}, self._variables)
        if outcome.error is not None:
            raise ConfigurationError(f"The inputs could not be loaded. Increase memory_mb or timeout: {outcome.error}")
        start = max((index for index, result in enumerate(results) if result.state["is_first"]), default=0)
        for result in results[start:]:
            if not result.state["is_kept"]:
                continue
            script = self.tool.create_script_run(result.id, ToolRunner(ToolSet()))
            script.replay_log(result.state["log"])
            outcome = await self._execute_code(result.arguments["code"], script)
            has_same_end = (outcome.error is None) == (result.error is None) and script.call_count == len(script.log)
            if not (self._sandbox.is_usable and has_same_end):
                return False
        return True

    async def _execute_code(self, code: str, script: ScriptRun) -> ScriptOutcome:
        assert self._sandbox is not None
        self._outputs = None
        functions = {**self.tool.bind_functions(script), "SUBMIT": self._submit_outputs}
        return await self._sandbox.run_script(strip_code_fence(code), functions)

    async def _submit_outputs(self, args: list[Any], kwargs: dict[str, Any]) -> Exception:
        """End the script if the arguments are valid outputs, or else return the error to raise in it."""
        outputs = bind_arguments(self._output_keys, args, kwargs)
        if len(args) == 1 and not kwargs and isinstance(args[0], dict) and args[0].keys() == set(self._output_keys):
            outputs = args[0]
        if outputs is None or outputs.keys() - self._output_keys:
            return TypeError(f"SUBMIT takes ({', '.join(self._output_keys)}), each once.")
        outputs_text = json.dumps(outputs, ensure_ascii=False)
        try:
            self._parse_outputs(outputs_text)
        except AdapterParseError as error:
            return ValueError(f"SUBMIT was rejected: {'; '.join(map(str, error.failures)) or error}")
        self._outputs = outputs_text
        raise StopScript
