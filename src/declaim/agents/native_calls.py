"""Tool calls in the provider's native format."""

from collections.abc import Container, Sequence

from declaim.agents.attachments import attach_media, format_result_text
from declaim.agents.tool_call_formats import FieldValues, ParsedStep, ToolCallFormat, assign_call_ids, encode_arguments
from declaim.agents.trajectory import (
    TrajectoryStep,
)
from declaim.core.messages import Message, Prefix, Reply, ToolCall
from declaim.core.metadata import ToolResult
from declaim.signatures.signature import SignatureMeta


class NativeCallFormat(ToolCallFormat):
    """The provider's native tool calls. A reply without calls is the answer."""

    def _offers_finish_tool(self) -> bool:
        return self.extracts

    def prefix(self, signature: SignatureMeta, instruction: str, demos: Sequence[FieldValues]) -> Prefix:
        base = self.adapter.prefix(signature, instruction, [], self.specs)
        turns = [turn for demo in demos for turn in self.demo_turns(signature, demo)]
        messages = [*base.messages, *assign_call_ids(turns, "example")]
        return Prefix(messages, base.schema, base.tools, base.needs_thinking_summary)

    def parse_step(self, reply: Reply, inputs: FieldValues, default_call_id: str) -> ParsedStep:
        is_truncated = reply.finish_reason == "length"
        if reply.tool_calls and not is_truncated:  # Truncated arguments can still be valid JSON.
            return ParsedStep(reply.text.strip() or reply.thinking, reply.tool_calls)
        step = self._parse_answer(reply, inputs)
        if step.error and self.extracts and not is_truncated:
            return ParsedStep(step.thought, [{"id": default_call_id, "name": self.finish_names[0], "arguments": "{}"}])
        return step

    def format_results(
        self, calls: Sequence[ToolCall], results: Sequence[ToolResult], media_types: Container[str]
    ) -> list[Message]:
        turns = [
            _make_tool_turn(call, format_result_text(result, media_types), is_error=bool(result.error))
            for call, result in zip(calls, results, strict=True)
        ]
        empty_turn: Message = {"role": "user", "content": []}
        media_turn = attach_media(empty_turn, results, media_types)
        return [*turns, media_turn] if media_turn["content"] else turns

    def _make_step_turn(self, step: TrajectoryStep) -> Message:
        call: ToolCall = {"id": "", "name": step.tool_name, "arguments": encode_arguments(step.tool_args)}
        return {"role": "assistant", "content": step.thought, "tool_calls": [call]}

    def _format_episode(
        self, steps: list[TrajectoryStep], final_step: TrajectoryStep | None, outputs: dict[str, object]
    ) -> list[Message]:
        turns = self._format_steps(steps)
        if outputs:
            final_text = self.adapter.output_text(self.signature, outputs)
        elif final_step:
            final_text = final_step.thought or "I have what I need."
        else:
            final_text = "(The example ends here.)"
        return [*turns, {"role": "assistant", "content": final_text}]


def _make_tool_turn(call: ToolCall, text: str, *, is_error: bool) -> Message:
    turn: Message = {"role": "tool", "content": text or "(empty)", "tool_call_id": call["id"], "name": call["name"]}
    return {**turn, "is_error": True} if is_error else turn
