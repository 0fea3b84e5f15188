"""The tool loop. An episode is one call of a predictor that has tools, and consists of one or more steps."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from declaim.adapters.parser import ParsedReply
from declaim.agents.attachments import has_result_media
from declaim.agents.call_options import dump_call_options, restore_call_options
from declaim.agents.history import (
    convert_trajectories_to_text,
    map_trajectories,
    omit_oldest_trajectories,
    replace_history,
)
from declaim.agents.suspension import (
    EpisodeState,
    Suspended,
    ToolRound,
    load_suspension,
    run_pending_calls,
    validate_edited_arguments,
)
from declaim.agents.tool_call_formats import ParsedStep, ToolCallFormat, assign_call_ids
from declaim.agents.trajectory import COMPLETED_OBSERVATION, TrajectoryStep, get_trajectory_key
from declaim.agents.transcript import MAX_OVERFLOW_RETRIES, Transcript
from declaim.core.errors import (
    AdapterParseError,
    ConfigurationError,
    ContextWindowExceededError,
    DataError,
    DeclaimError,
    LMInvalidRequestError,
)
from declaim.core.example import Prediction, make_prediction
from declaim.core.messages import Message, Reply, Request, ToolCall
from declaim.core.metadata import Metadata, Repair, ToolResult
from declaim.core.usage import Usage
from declaim.modules.completion import CompletionRequest, rejected_reply_to_message
from declaim.runtime.calls import Call, get_current_call
from declaim.runtime.sync_bridge import call_user_function
from declaim.tools.approval import Approval
from declaim.tools.parameters import parse_arguments
from declaim.tools.result_formatting import make_error_result, serialize_tool_value
from declaim.tools.runner import ResumeAnswers, ToolRunner

if TYPE_CHECKING:
    from declaim.modules.predict import Predict

type AgentEventType = Literal["thought", "tool_call", "tool_result", "tool_error", "repeated_tool_call", "parse_failed"]

_REPEATED_CALL_NOTICE = "You have made this same call before."
_EARLY_FINISH_NOTICE = "Not finished, since this reply called other tools too. Read their results first."


class StepLimitError(DeclaimError):
    """An agent reached its step limit without producing an answer.

    Args:
        message: The error message.
        trajectory: The steps that the agent completed.
        steps: The number of steps taken.
    """

    kind = "bad_response"

    def __init__(self, message: str, *, trajectory: dict[str, Any], steps: int) -> None:
        super().__init__(message)
        self.trajectory = trajectory
        self.steps = steps


@dataclass(frozen=True, slots=True)
class AgentEvent:
    """An event in one step of an agent.

    Args:
        type: `thought`, `tool_call`, `tool_result`, `tool_error`, `repeated_tool_call` or `parse_failed`.
        step: The step number, starting at 1.
        text: The thought, the call's arguments, the result or the error message, depending on `type`.
        tool: The tool's name, for events about a tool call.
        result: The tool's result, for events about a completed call.
    """

    type: AgentEventType
    step: int
    text: str
    tool: str | None = None
    result: ToolResult | None = None


class Episode:
    """One run of the tool loop, started from inputs or resumed from a suspension."""

    def __init__(
        self, predictor: Predict[Any], args: tuple[object, ...], kwargs: dict[str, Any], max_steps: int | None = None
    ) -> None:
        assert predictor.tool_loop is not None
        self.predictor = predictor
        self.config = predictor.tool_loop
        self.args = args
        self.kwargs = kwargs
        self.max_steps = self.config.validate_step_limit(predictor.max_turns if max_steps is None else max_steps)
        self.on_event: Callable[[AgentEvent], object] | None = None
        self.runner = ToolRunner(self.config.tools, reuse_results=self.config.reuses_results)
        self.resumed_state: EpisodeState | None = None
        self.step_count = 0
        self.is_chat = False  # Whether the caller built the initial messages, so that they cannot be rendered again.
        self.last_thought = ""
        self.last_turn: Message = {"role": "assistant", "content": "(no answer)"}

    @staticmethod
    def from_suspension(
        predictor: Predict[Any],
        suspension: Mapping[str, object] | str,
        approvals: Mapping[str, Approval],
        results: Mapping[str, object],
        call_options: Mapping[str, object],
    ) -> Episode:
        """Create an episode that continues from `suspension` with the caller's `approvals` and `results`."""
        if predictor.tool_loop is None:
            raise ConfigurationError(f"{predictor!r} has no tools, so it cannot resume a suspension.")
        state, answers = load_suspension(suspension, predictor.signature.signature, approvals, results)
        validate_edited_arguments(state.round, answers, predictor.tool_loop.tools)
        try:
            inputs = predictor.signature.compiled.inputs.coerce_values(state.inputs)
        except AdapterParseError as error:
            raise DataError(f"The suspension's inputs do not match the agent's signature: {error}") from None
        kwargs = inputs | restore_call_options(predictor, state.call_options, call_options)
        episode = predictor.tool_loop.create_episode(predictor, (), kwargs, state.max_steps)
        episode.resumed_state = state
        episode.runner.answers = answers
        return episode

    async def run_as_call(self) -> Prediction:
        """Run the episode, and record it as a call of the predictor."""
        with Call("module", self.predictor, self.kwargs, self.args) as call:
            prediction = await self.run_loop()
            call.output = prediction
        return prediction

    async def continue_chat(self, completion: CompletionRequest) -> tuple[Prediction, list[Message]]:
        """Run the episode from a chat that the caller built. Return the prediction and the turns to append."""
        self.is_chat = True
        prediction = await self.run_loop(completion)
        turns = [turn for step in self.transcript.steps for turn in step]
        return prediction, [*turns, self.last_turn]

    async def run_loop(self, completion: CompletionRequest | None = None) -> Prediction:
        """Take steps until the model answers or the step limit is reached."""
        self._set_completion(completion or await self.predictor.abuild_completion_request(self.args, self.kwargs))
        self.transcript = Transcript(self.completion.messages, media_types=self.call_format.media_types)
        try:
            if self.resumed_state:
                await self._restore_state(self.resumed_state)
            return await self._run_steps()
        except DeclaimError as error:
            # Tools may have had side effects, so the caller needs to know which calls ran.
            if not isinstance(error, Suspended):
                vars(error)["trajectory"] = self.transcript.build_trajectory()
            raise

    async def _run_steps(self) -> Prediction:
        reply = None
        parse_error = None
        consecutive_errors = 0
        prediction = self._find_submitted_answer()  # by a call that a resume has completed
        if prediction is not None:
            return prediction
        while len(self.transcript.steps) < self.max_steps:
            reply, step = await self._request_step()
            prediction = await self._execute_step(reply, step)
            if prediction is not None:
                return prediction
            parse_error = step.error
            consecutive_errors = consecutive_errors + 1 if parse_error else 0
            if parse_error and self.config.extracts_outputs and consecutive_errors > self.completion.max_repairs:
                if self.transcript.results:  # The tool results may contain the answer.
                    break
                parse_error.usage = sum(get_current_call().usage.values(), Usage())
                raise parse_error
        if self.config.extracts_outputs:
            return self._build_prediction(reply, None, exhausted=True)
        detail = f", and the last reply was rejected ({parse_error})" if parse_error else ""
        raise StepLimitError(
            f"The agent produced no answer in {self.max_steps} step(s){detail}. "
            f"Inspect this error's .trajectory, or increase {self.config.limit_name}.",
            trajectory=self.transcript.build_trajectory(),
            steps=self.max_steps,
        ) from parse_error

    def _set_completion(self, completion: CompletionRequest) -> None:
        assign_call_ids(completion.messages, "nearest")
        self.completion = completion
        sample_count = completion.options.get("n") or completion.lm.kwargs.get("n") or 1
        if sample_count > 1:
            raise ConfigurationError(
                f"n must be 1 with tools, got {sample_count}. Use BestOfN to run the agent several times."
            )
        assert isinstance(completion.adapter, ToolCallFormat)
        self.call_format: ToolCallFormat = completion.adapter
        self.runner.extra_tool_names = self.call_format.extra_tool_names

    async def _restore_state(self, state: EpisodeState) -> None:
        self.transcript = replace(state.transcript, media_types=self.call_format.media_types)
        self.runner.timed_out_keys = set(state.timed_out_keys)
        self.step_count = len(state.transcript.steps) + 1
        for result in state.transcript.results:
            self.runner.record_result(result)
        await run_pending_calls(state, self.runner)
        # An approval must not apply to a later call with the same id.
        self.runner.answers = ResumeAnswers()
        await self._complete_round(state.round)
        if state.prompt_digest != self._compute_prompt_digest():
            self.transcript.convert_steps_to_text()

    async def _request_step(self) -> tuple[Reply, ParsedStep]:
        self.step_count = len(self.transcript.steps) + 1
        reply = await self._send_request()
        step = self.call_format.parse_step(reply, self.completion.inputs, f"call_{self.step_count}")
        self.last_thought = step.thought
        return reply, step

    async def _send_request(self) -> Reply:
        overflow_count = 0
        while True:
            completion = self.completion
            request = Request(completion.prefix, self.transcript.messages, completion.options)
            try:
                return await completion.lm.send(request)
            except ContextWindowExceededError:
                inputs = omit_oldest_trajectories(self.predictor.signature, completion.inputs)
                if inputs and not self.is_chat:
                    await self._render_again(inputs)
                    continue
                overflow_count += 1
                if overflow_count > MAX_OVERFLOW_RETRIES or not self.transcript.drop_oldest_steps():
                    raise
            except LMInvalidRequestError:
                if completion.prefix.tools and not completion.lm.provider.capabilities().tools:
                    # The server rejected native tool calls: render the request again in the prompted format.
                    await self._render_again(completion.inputs)
                elif not await self._remove_result_media():
                    raise

    async def _render_again(self, inputs: Mapping[str, object]) -> None:
        kwargs = replace_history(self.predictor.signature, self.kwargs, inputs)
        self._set_completion(await self.predictor.abuild_completion_request(self.args, kwargs))
        self.transcript.replace_initial_messages(self.completion.messages)

    async def _remove_result_media(self) -> bool:
        """Send a notice instead of the media in tool results from now on. Return False if the request had none."""
        transcript = self.transcript
        if not transcript.media_types or not has_result_media(transcript.messages):
            return False
        transcript.media_types = frozenset()
        if self.is_chat:
            transcript.convert_steps_to_text()
        else:
            signature = self.predictor.signature
            await self._render_again(convert_trajectories_to_text(signature, self.completion.inputs, self.config.tools))
        return True

    async def _execute_step(self, reply: Reply, step: ParsedStep) -> Prediction | None:
        """Act on one reply. Return the prediction if the reply ends the episode."""
        if step.error and step.repair_turn:
            self.transcript.repairs.append(Repair(reply.text, str(step.error)))
            self.transcript.add_step([rejected_reply_to_message(reply), step.repair_turn])
            await self._emit_event("parse_failed", str(step.error))
            return None
        if step.answer:
            return self._build_prediction(reply, step.answer)
        if step.thought:
            await self._emit_event("thought", step.thought)
        terminal_names = [self.call_format.match_terminal_tool(call["name"]) for call in step.calls]
        if all(terminal_names):
            return await self._handle_terminal_call(reply, step, str(terminal_names[0]))
        self.completion.lm.keep(reply)
        calls = _ensure_unique_ids(step.calls)
        runnable_calls = [call for call, terminal in zip(calls, terminal_names, strict=True) if not terminal]
        for call in runnable_calls:
            await self._emit_event("tool_call", call["arguments"], call["name"])
        run_results = iter(await self._run_calls(runnable_calls))
        results = [
            reject_call(call, _EARLY_FINISH_NOTICE) if terminal else next(run_results)
            for call, terminal in zip(calls, terminal_names, strict=True)
        ]
        await self._complete_round(ToolRound(reply.message, step.thought, step.calls, results))
        return self._find_submitted_answer()

    async def _run_calls(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        return await self.runner.run_calls(calls)

    def _find_submitted_answer(self) -> Prediction | None:
        """Return the prediction if the latest tool call produced the outputs, which only an `RLM`'s calls can."""
        return None

    async def _handle_terminal_call(self, reply: Reply, step: ParsedStep, name: str) -> Prediction | None:
        """Parse the outputs from the arguments of a call to `finish` or to a stop tool."""
        arguments_text = step.calls[0]["arguments"]
        arguments = parse_arguments(arguments_text)
        final_step = TrajectoryStep(step.thought, name, arguments, COMPLETED_OBSERVATION)
        can_extract = self.config.extracts_outputs and name not in self.config.tools
        answer = None
        try:
            if len({call["arguments"] for call in step.calls}) > 1:
                raise AdapterParseError("there are several final answers. Give one")
            if arguments or not can_extract:
                answer = self.call_format.parse_outputs(arguments_text, self.completion.inputs)
        except AdapterParseError as error:
            if can_extract:
                return self._build_prediction(reply, None, final_step)
            reason = "; ".join(map(str, error.failures)) or str(error)
            self.transcript.repairs.append(Repair(arguments_text, reason))
            await self._emit_event("parse_failed", reason)
            results = [reject_call(call, f"InvalidArguments: {reason}. Call {name} again.") for call in step.calls]
            await self._complete_round(ToolRound(reply.message, step.thought, step.calls, results))
            return None
        if answer:
            self._stream_outputs(arguments_text)
        return self._build_prediction(reply, answer, final_step)

    def _stream_outputs(self, outputs_text: str) -> None:
        """Send outputs that arrived as a call's arguments to stream observers, as if they were reply text."""
        lm_call = Call("lm", self.completion.lm, None)
        for observer in lm_call.observers:
            if observer.streams:
                observer.delta_arrived(lm_call, {"kind": "restart", "text": ""})
                observer.delta_arrived(lm_call, {"kind": "text", "text": outputs_text})

    async def _complete_round(self, tool_round: ToolRound) -> None:
        """Append a round to the transcript, or raise `Suspended` if any of its calls is pending."""
        transcript = self.transcript
        if tool_round.pending:
            suspension = self._capture_state(tool_round).to_suspension(self.predictor.signature.signature)
            raise Suspended(suspension, self._find_enclosing_module_name())
        for index, result in enumerate(tool_round.results):
            event_type: AgentEventType = "tool_error" if result.error else "tool_result"
            if self.runner.record_result(result):
                note = "It was not run again." if self.config.reuses_results else "Repeating it is unlikely to help."
                result = replace(result, text=f"{result.text}\n[{_REPEATED_CALL_NOTICE} {note}]")
                tool_round.results[index] = result
                event_type = "repeated_tool_call"
            await self._emit_event(event_type, result.text, result.name, result)
            transcript.thoughts.append("" if index else tool_round.thought)
        transcript.calls += tool_round.calls
        transcript.results += tool_round.results
        result_turns = self.call_format.format_results(tool_round.calls, tool_round.results, transcript.media_types)
        transcript.add_step([tool_round.message, *result_turns])

    def _find_enclosing_module_name(self) -> str | None:
        """Return the class name of the outermost module that called the agent, if any."""
        modules = [call.owner for call in get_current_call().iter_call_stack() if call.kind == "module"]
        enclosing = [module for module in modules if getattr(module, "_action_predictor", None) is not self.predictor]
        return type(enclosing[-1]).__name__ if enclosing else None

    def _capture_state(self, tool_round: ToolRound) -> EpisodeState:
        signature = self.predictor.signature
        inputs = map_trajectories(signature, self.completion.inputs, serialize_tool_value)
        return EpisodeState(
            id=self.resumed_state.id if self.resumed_state else os.urandom(16).hex(),
            inputs=signature.compiled.inputs.dump_values(inputs),
            call_options=dump_call_options(self.predictor, self.kwargs),
            max_steps=self.max_steps,
            prompt_digest=self._compute_prompt_digest(),
            timed_out_keys=sorted(self.runner.timed_out_keys),
            transcript=self.transcript,
            round=tool_round,
        )

    def _compute_prompt_digest(self) -> str:
        return Request(self.completion.prefix, (), {}).digest(self.completion.lm.identity)

    def _build_prediction(
        self, reply: Reply | None, answer: ParsedReply | None, *final_steps: TrajectoryStep, exhausted: bool = False
    ) -> Prediction:
        call = get_current_call()
        transcript = self.transcript
        metadata = Metadata(
            fields=answer.fields if answer else {},
            usage_by_model=call.usage,
            repairs=tuple(transcript.repairs),
            span_id=call.id,
            tool_calls=tuple(transcript.calls),
            tool_results=tuple(transcript.results),
            exhausted=exhausted,
        )
        if reply and not exhausted:
            self.completion.lm.keep(reply)
            final_reply = replace(reply, text=reply.tool_calls[0]["arguments"]) if reply.tool_calls else reply
            self.last_turn = rejected_reply_to_message(final_reply)
            metadata.raw = reply.text
            metadata.thinking = reply.thinking
            metadata.model = reply.model
            metadata.constrained = reply.constrained
            metadata.cached = reply.cached
        values = dict(answer.values) if answer else {}
        values[get_trajectory_key(self.predictor.signature)] = transcript.build_trajectory(*final_steps)
        return make_prediction(values, metadata)

    async def _emit_event(
        self, event_type: AgentEventType, text: str, tool: str | None = None, result: ToolResult | None = None
    ) -> None:
        if self.on_event:
            await call_user_function(self.on_event, AgentEvent(event_type, self.step_count, text, tool, result))


def reject_call(call: ToolCall, reason: str) -> ToolResult:
    return make_error_result(call["id"], call["name"], parse_arguments(call["arguments"]), "tool_error", reason)


def _ensure_unique_ids(calls: Sequence[ToolCall]) -> Sequence[ToolCall]:
    """Suffix duplicate ids. Some servers give every call the same id, and an approval must apply to one call."""
    if len({call["id"] for call in calls}) == len(calls):
        return calls
    return [{**call, "id": f"{call['id']}_{index}"} for index, call in enumerate(calls)]
