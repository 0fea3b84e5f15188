"""Tool calls as prompted steps, for a model that has no native tool calls."""

import re
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from declaim.adapters.parser import parse_reply
from declaim.agents.attachments import attach_media, format_result_text
from declaim.agents.tool_call_formats import FieldValues, ParsedStep, ToolCallFormat, encode_arguments
from declaim.agents.tool_prompt import build_step_schema, describe_tools
from declaim.agents.trajectory import (
    TrajectoryStep,
)
from declaim.core.errors import AdapterParseError, FieldFailure
from declaim.core.messages import Message, Prefix, Reply, ToolCall, append_text
from declaim.core.metadata import ToolResult
from declaim.signatures.fields import Field
from declaim.signatures.signature import SignatureMeta, make_signature_from_fields
from declaim.signatures.validator import FieldSetValidator
from declaim.tools.result_formatting import format_tool_value, serialize_tool_value

# Less strict than the schema in the prompt: a wrong tool name or argument becomes an observation, not a parse error.
_STEP_VALIDATOR = FieldSetValidator(
    "Step",
    [
        Field("next_thought", Any, default=""),
        Field("next_tool_name", str | None, default=None),
        Field("next_tool_args", Any, default=None),
    ],
)
_THOUGHT_VALIDATOR = FieldSetValidator(
    "Thought", [Field("reasoning", Any, default=""), Field("next_thought", Any, default="")]
)
_MISSING_NAME_FAILURE = FieldFailure("next_tool_name", "next_tool_name", "missing")
# Not `str`: a single string input is rendered without a label, so a tool result would look like a user request.
_OBSERVATION_SIGNATURE = make_signature_from_fields("Observed", [Field("observation", Any)], [])


class PromptedCallFormat(ToolCallFormat):
    """Each reply has `next_thought`, `next_tool_name` and `next_tool_args`, and each result is a user turn."""

    @cached_property
    def _step_signature(self) -> SignatureMeta:
        names = tuple(spec["name"] for spec in self.specs)
        step_names = set(_STEP_VALIDATOR.fields)
        return make_signature_from_fields(
            "Step",
            [field for field in self.signature.input_fields.values() if step_names.isdisjoint((field.name, field.key))],
            [Field("next_thought", str), Field("next_tool_name", Literal[names]), Field("next_tool_args", dict)],
        )

    def _offers_finish_tool(self) -> bool:
        return True

    def prefix(self, signature: SignatureMeta, instruction: str, demos: Sequence[FieldValues]) -> Prefix:
        guide = (
            "Work in steps. In each step, call one of these tools, and its result comes back as an observation. "
            f"When the observations give the answer, call {self.finish_names[0]}."
        )
        base = self.adapter.prefix(self._step_signature, f"{instruction}\n{guide}\n{describe_tools(self.specs)}", [])
        turns = [turn for demo in demos for turn in self.demo_turns(signature, demo)]
        return Prefix([*base.messages, *turns], base.schema and build_step_schema(self.specs))

    def parse_step(self, reply: Reply, inputs: FieldValues, default_call_id: str) -> ParsedStep:
        if reply.finish_reason == "length":
            return self._parse_answer(reply, inputs)
        if _contains_field(reply.text, "next_tool_name"):
            try:
                values = self._parse_fields(_STEP_VALIDATOR, reply, inputs)
            except AdapterParseError as error:
                return self._make_error_step(error)
            name = values["next_tool_name"]
            arguments = values["next_tool_args"]
            # A terminal call without arguments is an answer if the reply also contains output fields.
            if name and (arguments or not self.match_terminal_tool(name) or not self._contains_outputs(reply)):
                call = ToolCall(id=default_call_id, name=name, arguments=encode_arguments(arguments))
                return ParsedStep(format_tool_value(values["next_thought"] or "", None), [call])
        if self._contains_outputs(reply):
            step = self._parse_answer(reply, inputs)
            return replace(step, thought=step.thought or self._parse_reasoning(reply, inputs))
        missing_name = AdapterParseError("next_tool_name: missing", failures=[_MISSING_NAME_FAILURE], raw=reply.text)
        return self._make_error_step(missing_name)

    def _parse_fields(self, validator: FieldSetValidator, reply: Reply, inputs: FieldValues) -> dict[str, Any]:
        """Parse the fields of `validator`. The other fields of a step or of the signature are ignored."""
        signature_keys = [field.key for field in self.signature.fields.values()]
        known_keys = [*_STEP_VALIDATOR.fields, *_THOUGHT_VALIDATOR.fields, *signature_keys]
        return parse_reply(
            validator, reply.text, prefer=self.adapter.format, input_keys=known_keys, inputs=inputs
        ).values

    def _make_error_step(self, error: AdapterParseError) -> ParsedStep:
        return ParsedStep(error=error, repair_turn=self.adapter.repair_turn(self._step_signature, error))

    def _parse_reasoning(self, reply: Reply, inputs: FieldValues) -> str:
        """Return the thought that accompanies an answer, or an empty string."""
        with suppress(AdapterParseError):
            if any(_contains_field(reply.text, name) for name in _THOUGHT_VALIDATOR.fields):
                values = self._parse_fields(_THOUGHT_VALIDATOR, reply, inputs)
                return format_tool_value(values["reasoning"] or values["next_thought"] or "", None)
        return ""

    def _contains_outputs(self, reply: Reply) -> bool:
        """Return whether `reply` labels an output field. Unlabelled text may be reasoning, so it is no answer."""
        return any(_contains_field(reply.text, field.key) for field in self.signature.output_fields.values())

    def format_results(
        self, calls: Sequence[ToolCall], results: Sequence[ToolResult], media_types: Container[str]
    ) -> list[Message]:
        text = format_result_text(results[0], media_types)
        [turn] = self.adapter.input_turns(_OBSERVATION_SIGNATURE, {"observation": text})
        turn = attach_media(turn, results[:1], media_types)
        # Without a reminder, a small model repeats its last call until the step limit.
        reminder = "If that is enough to answer,"
        if self.is_embedded:  # with the shorter one, SmolLM3 answers with the first of two results
            reminder = "Check what the task still needs. If a step remains, call its tool. Otherwise"
        return [append_text(turn, f"\n\n{reminder} call {self.finish_names[0]}.")]

    def _format_episode(
        self, steps: list[TrajectoryStep], final_step: TrajectoryStep | None, outputs: dict[str, object]
    ) -> list[Message]:
        turns = self._format_steps(steps)
        if final_step is None:
            if not outputs:
                return turns[:-1]
            final_step = TrajectoryStep("I can answer now.", self.finish_names[0], {}, None)
        if final_step.tool_name not in self.tools:
            final_step = final_step._replace(tool_name=self.finish_names[0])
            if outputs:
                validator = self.signature.compiled.outputs
                arguments = {
                    validator.fields[name].key: value for name, value in validator.dump_values(outputs).items()
                }
                final_step = final_step._replace(tool_args=arguments)
        return [*turns, self._make_step_turn(final_step)]

    def _make_step_turn(self, step: TrajectoryStep) -> Message:
        values = {
            "next_thought": step.thought,
            "next_tool_name": step.tool_name,
            "next_tool_args": serialize_tool_value(step.tool_args),
        }
        return {"role": "assistant", "content": self.adapter.output_text(self._step_signature, values)}


def _contains_field(text: str, key: str) -> bool:
    """Return whether `key` occurs in `text` as a JSON key, a marker or a label."""
    if f'"{key}":' in text:
        return True
    return bool(re.search(rf"""(?im)(?:^|["'{{,#*]) *{re.escape(key)}(?:["'*]{{0,2}} ?:| ?##)""", text))
