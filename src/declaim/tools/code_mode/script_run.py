"""The tool calls of a script, in any language.

A suspended script is not kept running. On resume it runs again from the start, and the results of its earlier calls
come from a log, so no call runs twice.
"""

from collections.abc import Callable
from typing import Any

from declaim.core.messages import JsonObject, ToolCall
from declaim.tools.approval import PendingCall
from declaim.tools.runner import PENDING_ERROR_CODE, ToolRunner

_MAX_SUMMARY_ARGUMENT_CHARS = 200


class ScriptError(Exception):
    """A script threw an exception or exceeded a limit."""


class ScriptRun:
    """The tool calls of one run of a script.

    Each entry of `log` has "call": [name, arguments] and, once the call completes, "outcome": [succeeded, value].
    It has a "notice" if an approval changed the arguments.
    """

    def __init__(
        self, call_id: str, runner: ToolRunner, max_calls: int, convert_value: Callable[[object], object]
    ) -> None:
        self.call_id = call_id
        self.runner = runner
        self.max_calls = max_calls
        self.convert_value = convert_value
        self.log: list[JsonObject] = [dict(entry) for entry in runner.answers.script_logs.get(call_id, [])]
        self.call_count = 0
        self.is_replay = False
        self.pending: list[PendingCall] = []

    def replay_log(self, log: list[JsonObject]) -> None:
        """Answer every call from the log of a completed run. Any other call then stops the script."""
        self.log = log
        self.is_replay = True

    def get_start_time(self, default: float) -> float:
        """Return the timestamp that `set_start_time` stored before a suspension, or else `default`."""
        return self.log[0].get("clock", default) if self.log else default

    def set_start_time(self, timestamp: float) -> None:
        """Store `timestamp` in the log. A script without calls cannot be suspended, so it needs none."""
        if self.log:
            self.log[0]["clock"] = timestamp

    async def run_calls(self, calls: list[list[str]]) -> list[Any]:
        """Return the outcomes of `calls`, running those that have none in the log."""
        start = self.call_count
        self.call_count += len(calls)
        if self.call_count > self.max_calls:
            raise ScriptError(f"The script passed its limit of {self.max_calls} tool calls and was stopped.")
        incomplete: dict[str, JsonObject] = {}
        batch = []
        for index, call in enumerate(calls, start):
            if index == len(self.log) and not self.is_replay:
                self.log.append({"call": call})
            elif index == len(self.log) or self.log[index]["call"] != call:
                raise ScriptError("The script made other calls when it was resumed. Do not use random values or dates.")
            if "outcome" not in self.log[index]:
                inner_id = f"{self.call_id}.{index}"
                incomplete[inner_id] = self.log[index]
                batch.append(ToolCall(id=inner_id, name=call[0], arguments=call[1]))
        for result in await self.runner.run_calls(batch):
            if result.error == PENDING_ERROR_CODE:
                self.pending += result.value["pending"]
            else:
                incomplete[result.id]["outcome"] = [not result.error, self.convert_value(result.value)]
        for inner_id, notice in self.runner.edit_notices.items():
            incomplete[inner_id]["notice"] = notice
        return [entry.get("outcome") for entry in self.log[start : self.call_count]]

    def get_edit_notices(self) -> list[str]:
        """Return the notice of each call whose arguments an approval changed."""
        return [entry["notice"] for entry in self.log if "notice" in entry]

    def describe_succeeded_calls(self) -> list[str]:
        """Return a line that lists the calls that succeeded, if any, so that the model does not repeat them."""
        calls = [entry["call"] for entry in self.log if "outcome" in entry and entry["outcome"][0]]
        if not calls:
            return []
        summary = ", ".join(f"{name}({arguments[:_MAX_SUMMARY_ARGUMENT_CHARS]})" for name, arguments in calls)
        return [f"These calls had already succeeded: {summary}"]
