"""Execution of a model's tool calls. A call that fails produces an error result, which is sent to the model."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf

from declaim.core.errors import AdapterParseError, BudgetExceeded, ConfigurationError, DeclaimError, is_fatal
from declaim.core.messages import JsonObject, ToolCall
from declaim.core.metadata import ToolResult
from declaim.runtime.budget import current_budgets, get_remaining_seconds
from declaim.runtime.calls import Call
from declaim.runtime.sync_bridge import run_on_event_loop
from declaim.tools.approval import Decision, PendingCall, make_call_key, make_pending_id, request_approval
from declaim.tools.parameters import parse_arguments
from declaim.tools.result_formatting import MAX_RESULT_CHARS, format_tool_value, make_error_result, make_tool_result
from declaim.tools.tool import Tool, UnknownOutcomeError
from declaim.tools.toolset import ToolSet, describe_unknown_name

# The error code of a result that waits for the caller. Its value is {"pending": [...], "log": [...]}.
PENDING_ERROR_CODE = "waiting"

CANCELLATION_TIMEOUT_SECONDS = 0.1

INTERRUPTED_NOTICE = "This call was interrupted. Its outcome is unknown: it may have taken effect."
_UNKNOWN_OUTCOME_NOTICE = "Its outcome is unknown: it may still take effect, and it will not be run again."


class SuspensionSignal(DeclaimError):
    """The base class of `Suspended`. The runner needs it to detect a suspension inside a tool that wraps an agent."""

    kind = "bad_request"


@dataclass(slots=True)
class ResumeAnswers:
    """The caller's answers to a suspension, by call id. An approval applies only to its entry in `pending_calls`."""

    pending_calls: Mapping[str, PendingCall] = field(default_factory=dict)
    approvals: Mapping[str, Decision] = field(default_factory=dict)
    results: Mapping[str, object] = field(default_factory=dict)
    script_logs: Mapping[str, list[JsonObject]] = field(default_factory=dict)  # The calls of each suspended script.


@dataclass(slots=True)
class _ValidatedCall:
    id: str
    tool: Tool
    values: dict[str, object]
    data: JsonObject
    key: str
    edit_notice: str = ""  # Appended to the result, if an approval changed the arguments.

    def apply_decision(self, decision: Decision) -> _ValidatedCall:
        """Return the call with the arguments of `decision`. Raise `InputError` if they are invalid."""
        if decision.arguments is None:
            return self
        values, data = self.tool.parameters.validate_arguments(dict(decision.arguments))
        if data == self.data:
            return self
        notice = f"The user changed the arguments of {self.tool.name} to {format_tool_value(data, None)}."
        notice = format_tool_value(notice + _format_reason(decision), MAX_RESULT_CHARS)
        return _ValidatedCall(self.id, self.tool, values, data, make_call_key(self.tool.name, data), f"[{notice}]")

    def make_error_result(self, code: str, message: str) -> ToolResult:
        return make_error_result(self.id, self.tool.name, self.data, code, message, self.tool.max_result_chars)

    def make_exception_result(self, error: BaseException) -> ToolResult:
        message = type(error).__name__
        with suppress(Exception):  # The exception's `__str__` may raise.
            message = f"{message}: {error}"
        return self.make_error_result("tool_error", message)


class ToolRunner:
    """Runs the tool calls of one episode, and records those that timed out.

    Args:
        tools: The tools that the model may call.
        reuse_results: Whether a repeated call returns the earlier result, unless its tool is repeatable.
    """

    def __init__(self, tools: ToolSet, *, reuse_results: bool = False) -> None:
        self.tools = tools
        self.reuse_results = reuse_results
        self.extra_tool_names: Sequence[str] = ()  # Listed in the prompt, but handled by the loop.
        self.results_by_key: dict[str, ToolResult] = {}
        self.timed_out_keys: set[str] = set()
        self.answers = ResumeAnswers()
        self.edit_notices: dict[str, str] = {}  # By call id, for the latest calls whose arguments were changed.

    def create_nested_runner(self, tools: ToolSet) -> ToolRunner:
        """Create a runner for the calls that one tool makes to `tools`."""
        runner = ToolRunner(tools)
        runner.timed_out_keys = self.timed_out_keys
        runner.answers = self.answers
        return runner

    async def run_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """Validate and authorize all of `calls`, then run them concurrently. Return the results in call order."""
        results: dict[int, ToolResult] = {}
        runnable: dict[int, _ValidatedCall] = {}
        first_indexes: dict[str, int] = {}
        duplicates: dict[int, int] = {}  # From the index of a duplicate to the index of its first occurrence.
        self.edit_notices = {}
        validated_calls = [self._validate_call(call) for call in calls]
        for index, call in enumerate(validated_calls):
            if isinstance(call, ToolResult):
                results[index] = call
                continue
            if self.reuse_results and not call.tool.repeatable:
                first_index = first_indexes.setdefault(call.key, index)
                if first_index != index:
                    duplicates[index] = first_index
                    continue
            authorized = await self._authorize_call(call)
            if isinstance(authorized, ToolResult):
                results[index] = authorized
            else:
                runnable[index] = authorized
        if len(runnable) == 1:  # A single call needs no task or event loop.
            index, call = runnable.popitem()
            results[index] = await self._run_recorded_call(call)
        elif runnable:
            completed = await run_on_event_loop(
                _run_concurrently([self._run_recorded_call(call) for call in runnable.values()])
            )
            results.update(zip(runnable, completed, strict=True))
        for index, result in results.items():
            if result.id in self.edit_notices:
                results[index] = replace(result, text=f"{result.text}\n{self.edit_notices[result.id]}")
        for index, first_index in duplicates.items():
            results[index] = replace(results[first_index], id=calls[index]["id"])
        return [results[index] for index in range(len(calls))]

    def record_result(self, result: ToolResult) -> bool:
        """Record a completed call. Return whether it repeats an earlier call to a tool that is not repeatable."""
        tool = self.tools.get(result.name)
        if tool is None or tool.repeatable:
            return False
        return self.results_by_key.setdefault(make_call_key(result.name, result.arguments), result) is not result

    def _validate_call(self, call: ToolCall) -> _ValidatedCall | ToolResult:
        """Return the validated call, or its result if it must not run."""
        call_id = call["id"]
        arguments_text = call["arguments"]
        name = self.tools.match(call["name"])
        if name is None:
            reason = describe_unknown_name(call["name"], [*self.tools, *self.extra_tool_names])
            return make_error_result(call_id, call["name"], parse_arguments(arguments_text), "tool_not_found", reason)
        tool = self.tools[name]
        try:
            values, data = tool.parameters.parse_json(arguments_text)
            pending = self.answers.pending_calls.get(call_id)
            if pending and data != pending["arguments"]:
                # A generated default or the order of a set can differ between parses. Use what the caller approved.
                data = pending["arguments"]
                values, _ = tool.parameters.parse_json(json.dumps(data))
        except AdapterParseError as error:
            reason = "; ".join(map(str, error.failures)) or str(error)
            reason = f"InvalidArguments: {reason}. Nothing was run. {name} takes: {', '.join(tool.args) or 'nothing'}."
            return make_error_result(call_id, name, parse_arguments(arguments_text), "tool_error", reason)
        return self._resolve_repeated_call(_ValidatedCall(call_id, tool, values, data, make_call_key(name, data)))

    def _resolve_repeated_call(self, call: _ValidatedCall) -> _ValidatedCall | ToolResult:
        """Return `call`, or its result if it repeats a call that must not run again."""
        if call.key in self.timed_out_keys:
            return call.make_error_result("tool_timeout", f"This call timed out earlier. {_UNKNOWN_OUTCOME_NOTICE}")
        if self.reuse_results and call.key in self.results_by_key:
            return replace(self.results_by_key[call.key], id=call.id)
        return call

    async def _authorize_call(self, call: _ValidatedCall) -> _ValidatedCall | ToolResult:
        """Return `call` if it may run, or else its supplied, pending or denied result."""
        tool = call.tool
        answers = self.answers
        if tool.func is not None and not tool.is_approval_required() and call.id not in answers.pending_calls:
            return call
        if call.id in answers.results:
            value = answers.results[call.id]
            if isinstance(value, Exception):
                return call.make_exception_result(value)
            return make_tool_result(call.id, tool.name, call.data, value, tool.max_result_chars)
        pending = PendingCall(
            id=make_pending_id(call.id, tool.name, call.data),
            name=tool.name,
            arguments=call.data,
            needs="approval" if tool.func else "result",
        )
        decision = answers.approvals.get(call.id)
        if decision and answers.pending_calls[call.id] != pending:
            decision = None
        if decision is None and tool.func:
            decision = await request_approval(pending, tool.parameters.validate_arguments)
        if decision is None:
            return ToolResult(call.id, tool.name, call.data, {"pending": [pending], "log": []}, "", PENDING_ERROR_CODE)
        if not decision.approved:
            message = f"The user declined this call, so it was not run.{_format_reason(decision)}"
            return call.make_error_result("tool_denied", message)
        call = call.apply_decision(decision)
        if call.edit_notice:
            self.edit_notices[call.id] = call.edit_notice
        return self._resolve_repeated_call(call)

    async def _run_recorded_call(self, call: _ValidatedCall) -> ToolResult:
        """Run `call` as a node of the call tree, where a replay can supply its result."""
        with Call("tool", call.tool, call.data) as node:
            result: ToolResult = await node.run_with_interceptors(lambda: self._run_with_timeout(call))
            if result.id != call.id:
                result = replace(result, id=call.id)
            node.output = result
        if result.error == "tool_timeout":
            self.timed_out_keys.add(call.key)
        return result

    async def _run_with_timeout(self, call: _ValidatedCall) -> ToolResult:
        tool = call.tool
        timeout = min(tool.timeout or inf, get_remaining_seconds(current_budgets.get()))
        if timeout == inf:
            return await self._run_tool(call)
        if timeout > 0:
            task = await run_on_event_loop(_wait_for_task(lambda: self._run_tool(call), timeout))
            if task and task.cancelled():
                return call.make_exception_result(asyncio.CancelledError("the tool was cancelled"))
            if task:
                return task.result()
        if timeout != tool.timeout:
            raise BudgetExceeded(
                f"The budget's seconds ran out during a call of {tool.name}, whose outcome is unknown. "
                "Increase Budget(seconds=)."
            )
        message = f"{tool.name} gave no result in {timeout:g} s. {_UNKNOWN_OUTCOME_NOTICE}"
        return call.make_error_result("tool_timeout", message)

    async def _run_tool(self, call: _ValidatedCall) -> ToolResult:
        try:
            return await call.tool.perform(call.id, call.values, call.data, self)
        except SuspensionSignal as error:
            raise ConfigurationError(
                f"An agent inside tool {call.tool.name!r} suspended, and a tool call cannot be resumed. "
                "Run the outer agent inside `with approving(...)`, or give it the inner agent's tools."
            ) from error
        except UnknownOutcomeError as error:
            return call.make_error_result("tool_timeout", f"{error} {_UNKNOWN_OUTCOME_NOTICE}")
        except (Exception, SystemExit) as error:  # A tool that wraps a command-line parser exits on bad input.
            if is_fatal(error):
                raise
            return call.make_exception_result(error)


def _format_reason(decision: Decision) -> str:
    return f" Reason: {decision.reason}" if decision.reason else ""


async def _wait_for_task(
    start: Callable[[], Awaitable[ToolResult]], timeout: float
) -> asyncio.Future[ToolResult] | None:
    """Run `start()` as a task and return it once done, or None after `timeout` seconds.

    `asyncio.wait_for` would block on a tool that ignores its cancellation.
    """
    task = asyncio.ensure_future(start())
    try:
        await asyncio.wait([task], timeout=timeout)
        return task if task.done() else None
    finally:
        await _cancel_tasks([task])


async def _run_concurrently(awaitables: Sequence[Awaitable[ToolResult]]) -> list[ToolResult]:
    # `asyncio.TaskGroup` would block on a tool that ignores its cancellation.
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel_tasks(tasks)


async def _cancel_tasks(tasks: Sequence[asyncio.Future[ToolResult]]) -> None:
    unfinished = [task for task in tasks if task.cancel()]
    if unfinished:
        await asyncio.wait(unfinished, timeout=CANCELLATION_TIMEOUT_SECONDS)
