"""The serializable state of an episode that waits for approvals or tool results."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from declaim.agents.transcript import Transcript
from declaim.core.errors import DataError, InputError
from declaim.core.messages import JsonObject, Message, ToolCall
from declaim.core.metadata import ToolResult
from declaim.tools.approval import Approval, Decision, PendingCall, ensure_decision, get_call_id, make_pending_id
from declaim.tools.result_formatting import dump_tool_result, make_error_result, serialize_tool_value
from declaim.tools.runner import INTERRUPTED_NOTICE, PENDING_ERROR_CODE, ResumeAnswers, SuspensionSignal, ToolRunner
from declaim.tools.toolset import ToolSet

FORMAT_VERSION = 1
MAX_RECORDED_RUNS = 1024

_NEED_DESCRIPTIONS = {"approval": "approval", "result": "a result"}


class Suspension(TypedDict):
    """The state of a suspended agent, as JSON data to store and pass to `resume`.

    Editing it cannot transfer an approval to another call. It can change the messages that the model receives, so
    store it where only your own code can write.

    Attributes:
        version: The format version.
        id: The identifier of the episode.
        signature: The agent's signature, as a string.
        pending: The calls that the caller must answer.
        state: The internal state of the episode.
    """

    version: int
    id: str
    signature: str
    pending: list[PendingCall]
    state: dict[str, Any]


class Suspended(SuspensionSignal):
    """An agent stopped to wait for approvals or results. Pass `suspension` and the answers to its `resume`.

    Args:
        suspension: The agent's state.
        inside: The name of the module that called the agent, if any. `resume` does not continue its `forward`.
    """

    def __init__(self, suspension: Suspension, inside: str | None = None) -> None:
        needs = ", ".join(f"{call['name']} needs {_NEED_DESCRIPTIONS[call['needs']]}" for call in suspension["pending"])
        location = f" in {inside}'s forward, around the agent's call," if inside else ""
        warning = f" resume returns the agent's own result, and never runs the rest of {inside}." if inside else ""
        super().__init__(
            f"The agent is waiting: {needs}. Decide approvals with a callback, using `with declaim.approving(...)`, "
            f"or catch Suspended{location} and answer each of its .pending calls with "
            f"agent.resume(error.suspension, approvals={{id: True}}, results={{id: value}}).{warning}"
        )
        self.inside = inside
        self.suspension = suspension

    @property
    def pending(self) -> list[PendingCall]:
        """The calls that the caller must answer."""
        return self.suspension["pending"]


@dataclass(slots=True)
class ToolRound:
    """The tool calls of one reply. `results` has one item per call, which may be pending."""

    message: Message
    thought: str
    calls: Sequence[ToolCall]
    results: list[ToolResult]

    @property
    def pending(self) -> list[PendingCall]:
        calls_by_id: dict[str, PendingCall] = {}
        for result in self.results:
            if result.error == PENDING_ERROR_CODE:
                calls_by_id.update({call["id"]: call for call in result.value["pending"]})
        return list(calls_by_id.values())


@dataclass(slots=True)
class EpisodeState:
    """The contents of a suspension. `prompt_digest` identifies the model and prefix that produced the transcript."""

    id: str
    inputs: JsonObject
    call_options: JsonObject
    max_steps: int
    prompt_digest: str
    timed_out_keys: list[str]
    transcript: Transcript
    round: ToolRound

    def to_suspension(self, signature: str) -> Suspension:
        """Return a deep copy of the state that contains only JSON values."""
        results = [dump_tool_result(result) for result in self.round.results]
        data = {
            "version": FORMAT_VERSION,
            "id": self.id,
            "signature": signature,
            "pending": self.round.pending,
            "state": {
                "inputs": self.inputs,
                "call_options": self.call_options,
                "limit": self.max_steps,
                "prompt": self.prompt_digest,
                "unknown": self.timed_out_keys,
                "transcript": self.transcript.to_dict(),
                "round": [self.round.message, self.round.thought, self.round.calls, results],
            },
        }
        suspension: Suspension = json.loads(json.dumps(data, default=serialize_tool_value))
        return suspension


def load_suspension(
    suspension: Mapping[str, object] | str,
    signature: str,
    approvals: Mapping[str, Approval],
    results: Mapping[str, object],
) -> tuple[EpisodeState, ResumeAnswers]:
    """Parse and validate a suspension and the caller's answers, before any tool runs."""
    try:
        data = json.loads(suspension if isinstance(suspension, str | bytes) else json.dumps(suspension))
        state = _parse_state(data, signature)
        script_logs = {
            result.id: result.value["log"] for result in state.round.results if result.error == PENDING_ERROR_CODE
        }
    except DataError:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}"
        raise DataError(f"The suspension is malformed ({reason}). Pass the .suspension of Suspended.") from None
    pending = state.round.pending
    _validate_answers(pending, approvals, results)
    answers = ResumeAnswers(
        pending_calls={get_call_id(call["id"]): call for call in pending},
        approvals={get_call_id(pending_id): ensure_decision(approval) for pending_id, approval in approvals.items()},
        results={get_call_id(pending_id): value for pending_id, value in results.items()},
        script_logs=script_logs,
    )
    return state, answers


def _parse_state(data: JsonObject, signature: str) -> EpisodeState:
    if data["version"] != FORMAT_VERSION:
        raise DataError(f"The suspension has format version {data['version']!r}, expected {FORMAT_VERSION}.")
    if data["signature"] != signature:
        raise DataError(f"The suspension has signature {data['signature']!r}, but the agent has {signature!r}.")
    stored = data["state"]
    message, thought, calls, stored_results = stored["round"]
    results = [ToolResult(**result) for result, _ in zip(stored_results, calls, strict=True)]
    state = EpisodeState(
        id=data["id"],
        inputs=stored["inputs"],
        call_options=dict(stored.get("call_options", {})),  # 0.1.0 did not store them
        max_steps=stored["limit"],
        prompt_digest=stored["prompt"],
        timed_out_keys=stored["unknown"],
        transcript=Transcript.from_dict(stored["transcript"]),
        round=ToolRound(message, thought, calls, results),
    )
    pending = state.round.pending
    if not pending or not all(map(_has_valid_hash, pending)) or data["pending"] != pending:
        raise DataError("The suspension's pending calls were modified. Change arguments with a Decision.")
    return state


def _has_valid_hash(call: PendingCall) -> bool:
    return call["id"] == make_pending_id(get_call_id(call["id"]), call["name"], call["arguments"])


def validate_edited_arguments(tool_round: ToolRound, answers: ResumeAnswers, tools: ToolSet) -> None:
    """Raise `InputError` if an approval has invalid arguments. No call has run yet, so the caller can try again."""
    for result in tool_round.results:
        if result.error != PENDING_ERROR_CODE or result.name not in tools:
            continue
        tools_by_name = {tool.name: tool for tool in tools[result.name].walk()}
        for call in result.value["pending"]:
            decision = answers.approvals.get(get_call_id(call["id"]))
            if decision and decision.arguments is not None and call["name"] in tools_by_name:
                tools_by_name[call["name"]].parameters.validate_arguments(dict(decision.arguments))


def _validate_answers(
    pending: Sequence[PendingCall], approvals: Mapping[str, Approval], results: Mapping[str, object]
) -> None:
    needs_by_id = {call["id"]: call["needs"] for call in pending}
    id_list = ", ".join(needs_by_id)
    for name, answers in (("approvals", approvals), ("results", results)):
        if not isinstance(answers, Mapping):
            raise InputError(f"{name} must be a mapping from pending call ids to answers. The ids are: {id_list}.")
        for pending_id in answers:
            if pending_id not in needs_by_id:
                raise InputError(f"{name} has {pending_id!r}, but the pending calls are: {id_list}.")
    for pending_id, need in needs_by_id.items():
        approved = approvals.get(pending_id, False)
        if not isinstance(approved, bool | Decision):
            raise InputError(f"approvals[{pending_id!r}] must be True or False, or a Decision, got {approved!r}.")
        has_one_answer = (pending_id in approvals) != (pending_id in results)
        if not has_one_answer or (approved and need == "result"):
            expected = "True or False in approvals"
            if need != "approval":
                expected = "a value in results, or False in approvals"
            raise InputError(f"The pending call {pending_id!r} needs exactly one answer: {expected}.")


# The results of the approved calls that this process has started, or None while one runs. Resuming the same
# suspension again, as a retry or a duplicate request does, reuses them.
_recorded_runs: dict[str, ToolResult | None] = {}
_recorded_runs_lock = threading.Lock()


async def run_pending_calls(state: EpisodeState, runner: ToolRunner) -> None:
    """Replace the pending results in `state.round`, running each call unless this process has already run it."""
    results = state.round.results
    run_keys = {
        index: json.dumps([state.id, len(state.transcript.steps), result.id, _get_pending_ids(result)])
        for index, result in enumerate(results)
        if result.error == PENDING_ERROR_CODE
    }
    with _recorded_runs_lock:
        recorded = {index: _recorded_runs[key] for index, key in run_keys.items() if key in _recorded_runs}
        if None in recorded.values():
            raise InputError("This suspension is already being resumed, and its calls are still running.")
        new_keys = {index: key for index, key in run_keys.items() if index not in recorded}
        _recorded_runs.update(dict.fromkeys(new_keys.values()))
    calls: list[ToolCall] = [{**state.round.calls[index], "id": results[index].id} for index in new_keys]
    outcomes = [_make_interrupted_result(results[index]) for index in new_keys]
    try:
        outcomes = await runner.run_calls(calls)
    finally:
        with _recorded_runs_lock:
            for (index, key), outcome in zip(new_keys.items(), outcomes, strict=True):
                _recorded_runs[key] = outcome
                call_ids = map(get_call_id, _get_pending_ids(results[index]))
                if not any(runner.answers.approvals.get(call_id) for call_id in call_ids):
                    del _recorded_runs[key]  # No approval was used, so a later resume may answer differently.
            for key in list(_recorded_runs)[:-MAX_RECORDED_RUNS]:
                del _recorded_runs[key]
    for index, result in [*recorded.items(), *zip(new_keys, outcomes, strict=True)]:
        results[index] = result or results[index]


def _get_pending_ids(result: ToolResult) -> list[str]:
    return [call["id"] for call in result.value["pending"]]


def _make_interrupted_result(pending: ToolResult) -> ToolResult:
    return make_error_result(pending.id, pending.name, pending.arguments, "tool_timeout", INTERRUPTED_NOTICE)
