"""The base class of the tool call formats, which perform no I/O.

A format wraps an adapter and has its rendering methods, so a predictor renders and caches its prompt as usual.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from declaim.adapters.adapter import Adapter, JSONAdapter
from declaim.adapters.input_formatting import get_input_layout
from declaim.adapters.markers import COMPLETED_MARKER, format_marker
from declaim.adapters.parser import ParsedReply
from declaim.agents.history import OMITTED_TRAJECTORY, iter_trajectories, make_step_result
from declaim.agents.trajectory import (
    TrajectoryStep,
    get_trajectory_key,
    make_unique_name,
    parse_demo_steps,
    parse_trajectory,
)
from declaim.core.errors import AdapterParseError, InputError
from declaim.core.messages import Message, Prefix, Reply, ToolCall, ToolSpec, append_text
from declaim.core.metadata import ToolResult
from declaim.core.usage import Usage
from declaim.signatures.signature import SignatureMeta
from declaim.signatures.validator import FieldSetValidator
from declaim.tools.result_formatting import serialize_tool_value
from declaim.tools.tool import is_valid_name
from declaim.tools.toolset import ToolSet, match_name

type FieldValues = Mapping[str, object]

FINISH_NAMES = ("finish", "final", "done")


@dataclass(frozen=True, slots=True)
class ParsedStep:
    """A parsed reply: tool calls, an answer, or a parse error with the turn that requests a repair."""

    thought: str = ""
    calls: Sequence[ToolCall] = ()
    answer: ParsedReply | None = None
    error: AdapterParseError | None = None
    repair_turn: Message | None = None


class ToolCallFormat(ABC):
    """Renders tools, calls and results as messages, and parses replies.

    Args:
        adapter: The adapter that renders and parses the signature's own fields.
        signature: The agent's signature.
        tools: The tools that the model may call.
        descriptions: Overrides of the tools' descriptions, by tool name.
        extracts: Whether another predictor extracts the outputs, so that the loop may end without them.
        media_types: The types of media that the model accepts.
        is_embedded: Whether the model is a `local/` model.
    """

    def __init__(
        self,
        adapter: Adapter,
        signature: SignatureMeta,
        tools: ToolSet,
        descriptions: Mapping[str, str],
        extracts: bool,
        media_types: frozenset[str],
        is_embedded: bool,
    ) -> None:
        self.adapter = adapter
        self.signature = signature
        self.tools = tools
        self.extracts = extracts
        self.media_types = media_types
        self.is_embedded = is_embedded
        self.specs = tools.specs(descriptions)
        self.finish_names = [name for name in FINISH_NAMES if name not in tools] or [make_unique_name("finish", tools)]
        self.extra_tool_names: list[str] = []  # Listed in the prompt, but not in `tools`.
        self._known_names = [*tools, *self.finish_names]
        if self._offers_finish_tool():
            finish_spec: ToolSpec = {
                "name": self.finish_names[0],
                "description": "Give the final answer, once you have all that you need.",
                "parameters": signature.compiled.outputs.json_schema,
            }
            self.specs.append(finish_spec)
            self.extra_tool_names = self.finish_names[:1]

    def match_terminal_tool(self, requested_name: str) -> str | None:
        """Return the name of the finish or stop tool that `requested_name` matches, if any."""
        if requested_name in self.tools:
            return requested_name if self.tools[requested_name].stop else None
        name = match_name(requested_name, self._known_names)
        if name and (name not in self.tools or self.tools[name].stop):
            return name
        return None

    def parse_outputs(self, arguments: str, inputs: FieldValues) -> ParsedReply:
        """Parse and validate the arguments of a finish or stop call as the signature's outputs."""
        parsed = JSONAdapter().parse(self.signature, Reply(arguments.strip() or "{}", Usage()), inputs)
        if self.adapter.format == "markers":
            # The prompt requests markers in the final reply, so a model may write that reply into an argument.
            markers = tuple(format_marker(field.key) for field in self.signature.output_fields.values())
            for value in parsed.values.values():
                if isinstance(value, str) and (value.lstrip().startswith(markers) or COMPLETED_MARKER in value):
                    return self.adapter.parse(self.signature, Reply(value, Usage()), inputs)
        return parsed

    def input_turns(self, signature: SignatureMeta, inputs: dict[str, Any]) -> list[Message]:
        """Render the inputs. Each earlier turn of a `History` includes its tool calls and results."""
        if not self._has_custom_history(signature, inputs):
            return self._format_inputs(signature, inputs)
        inputs = dict(inputs)
        turns: list[Message] = []
        for name in get_input_layout(signature.compiled).history_fields:
            history = inputs.pop(name, None)
            for row in history.messages if history else ():
                turns += self._format_history_row(signature, name, row)
        return [*turns, *self._format_inputs(signature, inputs)]

    def _has_custom_history(self, signature: SignatureMeta, inputs: Mapping[str, Any]) -> bool:
        """Return whether the earlier turns need more than the adapter's own rendering."""
        return any(iter_trajectories(signature, inputs))

    def _format_inputs(self, signature: SignatureMeta, inputs: dict[str, Any]) -> list[Message]:
        return self.adapter.input_turns(signature, inputs)

    def _format_plain_row(self, signature: SignatureMeta, name: str, row: FieldValues) -> list[Message]:
        """Render the inputs and outputs of an earlier turn."""
        return self.adapter.history_turns(signature, name, [row])

    def _format_history_row(self, signature: SignatureMeta, name: str, row: FieldValues) -> list[Message]:
        turns = self._format_plain_row(signature, name, row)
        trajectory = row.get(get_trajectory_key(signature))
        if not trajectory:
            return turns
        if trajectory == OMITTED_TRAJECTORY:
            if turns[0]["role"] == "user":
                turns[0] = append_text(turns[0], f"\n\n{OMITTED_TRAJECTORY}")
            return turns
        # A call to a tool that this agent lacks is kept, since another agent may have taken that turn.
        steps = [
            step
            for step in parse_trajectory(trajectory)
            if is_valid_name(step.tool_name) and not self.match_terminal_tool(step.tool_name)
        ]
        if not steps:
            return turns
        _, outputs = signature.compiled.coerce_row(row, f"A message in {name}")
        user_turns = [turn for turn in turns if turn["role"] == "user"]
        if not outputs:
            return [*user_turns, *self._format_steps(steps)]
        return [*user_turns, *self._format_episode(steps, None, outputs)]

    def demo_turns(self, signature: SignatureMeta, demo: FieldValues) -> list[Message]:
        """Render a demo as a complete episode, omitting calls to tools that the agent does not have."""
        steps = parse_demo_steps(demo, get_trajectory_key(signature))
        if steps is None and self.extracts:
            # A demo without steps would teach the model to skip its tools. The extract predictor uses it instead.
            return []
        compiled = signature.compiled
        inputs = _coerce_demo(compiled.inputs, demo)
        outputs = _coerce_demo(compiled.outputs, demo)
        if any(field.required and name not in outputs for name, field in compiled.output_fields.items()):
            outputs = {}
        steps = steps or []
        final_step = None
        if steps and self.match_terminal_tool(steps[-1].tool_name):
            final_step = steps.pop()
        steps = [step for step in steps if step.tool_name in self.tools]
        if not (steps or outputs) or (compiled.input_fields and not inputs):
            return []
        return [*self.input_turns(signature, inputs), *self._format_episode(steps, final_step, outputs)]

    def _format_steps(self, steps: list[TrajectoryStep]) -> list[Message]:
        """Render stored steps as calls and results. `assign_call_ids` sets their ids."""
        turns: list[Message] = []
        for step in steps:
            call: ToolCall = {"id": "", "name": step.tool_name, "arguments": encode_arguments(step.tool_args)}
            turns.append(self._make_step_turn(step))
            turns += self.format_results([call], [make_step_result(step, self.tools)], self.media_types)
        return turns

    def _parse_answer(self, reply: Reply, inputs: FieldValues) -> ParsedStep:
        try:
            return ParsedStep(reply.thinking, answer=self.adapter.parse(self.signature, reply, inputs))
        except AdapterParseError as error:
            repair_turn = self.adapter.repair_turn(self.signature, error)
            return ParsedStep(reply.text.strip(), error=error, repair_turn=repair_turn)

    @abstractmethod
    def prefix(self, signature: SignatureMeta, instruction: str, demos: Sequence[FieldValues]) -> Prefix:
        """Render the fixed part of every request."""

    @abstractmethod
    def parse_step(self, reply: Reply, inputs: FieldValues, default_call_id: str) -> ParsedStep:
        """Parse one reply. A tool call that has no id gets `default_call_id`."""

    @abstractmethod
    def format_results(
        self, calls: Sequence[ToolCall], results: Sequence[ToolResult], media_types: Container[str]
    ) -> list[Message]:
        """Render the turns that return `results` to the model, with their media of `media_types`."""

    @abstractmethod
    def _make_step_turn(self, step: TrajectoryStep) -> Message:
        """Render the assistant turn that makes the call of `step`."""

    @abstractmethod
    def _offers_finish_tool(self) -> bool:
        """Return whether the prompt lists `finish` as a tool."""

    @abstractmethod
    def _format_episode(
        self, steps: list[TrajectoryStep], final_step: TrajectoryStep | None, outputs: dict[str, object]
    ) -> list[Message]:
        """Render the turns of a demo that follow its inputs."""


def assign_call_ids(turns: list[Message], id_prefix: str) -> list[Message]:
    """Set the ids of the calls in newly rendered demos. Ids must be unique within a request."""
    for index, turn in enumerate(turns):
        for call in turn.get("tool_calls", ()):
            if not call["id"]:
                call["id"] = f"{id_prefix}_{index}"
                turns[index + 1]["tool_call_id"] = call["id"]
    return turns


def encode_arguments(arguments: object) -> str:
    if isinstance(arguments, str):
        return arguments
    if arguments is None:
        return "{}"
    return to_json(serialize_tool_value(arguments)).decode()


def _coerce_demo(validator: FieldSetValidator, demo: FieldValues) -> dict[str, object]:
    try:
        return validator.coerce_values(demo, partial=True)
    except AdapterParseError as error:
        raise InputError(f"A demo does not fit {validator.name}. {'; '.join(map(str, error.failures))}") from None
