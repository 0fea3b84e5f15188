"""The messages and tool calls of an episode. Messages are only appended, so each request extends the previous one."""

from dataclasses import dataclass, field
from typing import Any, Self

from pydantic_core import to_json

from declaim.agents.attachments import attach_media, format_result_text
from declaim.agents.trajectory import TrajectoryStep, flatten_steps
from declaim.core.messages import JsonObject, Message, ToolCall, append_text
from declaim.core.metadata import Repair, ToolResult
from declaim.tools.result_formatting import dump_tool_result

MAX_OVERFLOW_RETRIES = 3

# The keys are part of the suspension format.
_ATTRIBUTES_BY_KEY = {
    "opening": "initial_messages",
    "steps": "steps",
    "starts": "call_offsets",
    "dropped": "dropped_count",
    "restated": "first_verbatim_step",
    "thoughts": "thoughts",
    "calls": "calls",
    "results": "results",
    "repairs": "repairs",
}


def format_dropped_steps_note(count: int) -> str:
    return f"Your first {count} step(s) were taken, but are left out here to fit the context window."


def count_steps_to_drop(remaining_count: int) -> int:
    """Return half of `remaining_count`, so that few retries suffice and the cached prefix rarely changes."""
    return max(1, remaining_count // 2)


@dataclass(slots=True)
class Transcript:
    """The history of an episode.

    Each item of `steps` is one reply and the turns that respond to it. `thoughts`, `calls` and `results` have one
    item per tool call.
    """

    initial_messages: list[Message]
    steps: list[list[Message]] = field(default_factory=list)
    call_offsets: list[int] = field(default_factory=lambda: [0])  # Index of each step's first call, then the total.
    dropped_count: int = 0  # Steps before this index are not sent.
    first_verbatim_step: int = 0  # Steps before this index are sent as text instead of turns.
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[ToolResult] = field(default_factory=list)
    repairs: list[Repair] = field(default_factory=list)
    media_types: frozenset[str] = frozenset()  # The types of media that the model receives. Not stored.
    messages: list[Message] = field(init=False)

    def __post_init__(self) -> None:
        self._rebuild_messages()

    def add_step(self, turns: list[Message]) -> None:
        self.steps.append(turns)
        self.call_offsets.append(len(self.results))
        self.messages = self.messages + turns  # A new list, because earlier requests refer to the old one.

    def append_note(self, note: str) -> None:
        """Append `note` to the last turn, which has not been sent yet."""
        self.steps[-1][-1] = append_text(self.steps[-1][-1], f"\n\n{note}")
        self.messages = [*self.messages[:-1], append_text(self.messages[-1], f"\n\n{note}")]

    def build_trajectory(self, *final_steps: TrajectoryStep) -> dict[str, Any]:
        steps = map(TrajectoryStep.from_result, self.thoughts, self.results, strict=False)
        return flatten_steps([*steps, *final_steps])

    def drop_oldest_steps(self) -> bool:
        """Exclude the older half of the remaining steps from requests. Return False if no step remains."""
        if self.dropped_count == len(self.steps):
            return False
        self.dropped_count += count_steps_to_drop(len(self.steps) - self.dropped_count)
        if any("native" in step[0] for step in self.steps[self.dropped_count :]):
            self.first_verbatim_step = len(self.steps)
        self._rebuild_messages()
        return True

    def convert_steps_to_text(self) -> None:
        """Send the existing steps as text in all later requests.

        Providers reject an echoed turn if any earlier content has changed, and some reject a tool call without its
        reasoning. Neither rule applies to text.
        """
        self.first_verbatim_step = len(self.steps)
        self._rebuild_messages()

    def replace_initial_messages(self, messages: list[Message]) -> None:
        """Replace the messages that precede the steps, which are then sent as text."""
        self.initial_messages = messages
        self.convert_steps_to_text()

    def _rebuild_messages(self) -> None:
        self.first_verbatim_step = max(self.first_verbatim_step, self.dropped_count)
        notes = [format_dropped_steps_note(self.dropped_count)] if self.dropped_count else []
        start = self.call_offsets[self.dropped_count]
        end = self.call_offsets[self.first_verbatim_step]
        if end > start:
            steps = [
                TrajectoryStep(thought, result.name, result.arguments, format_result_text(result, self.media_types))
                for thought, result in zip(self.thoughts[start:end], self.results[start:end], strict=True)
            ]
            notes.append(f"Go on from these steps of yours: {to_json(flatten_steps(steps, start)).decode()}")
        input_turn = self.initial_messages[-1]
        if notes:
            input_turn = append_text(input_turn, "\n\n" + "\n".join(notes))
            input_turn = attach_media(input_turn, self.results[start:end], self.media_types)
        verbatim_turns = [turn for step in self.steps[self.first_verbatim_step :] for turn in step]
        self.messages = [*self.initial_messages[:-1], input_turn, *verbatim_turns]

    def to_dict(self) -> JsonObject:
        data = {key: getattr(self, attribute) for key, attribute in _ATTRIBUTES_BY_KEY.items()}
        data["results"] = [dump_tool_result(result) for result in self.results]
        data["repairs"] = [[repair.raw, repair.reason] for repair in self.repairs]
        return data

    @classmethod
    def from_dict(cls, data: JsonObject) -> Self:
        attributes = {_ATTRIBUTES_BY_KEY[key]: value for key, value in data.items()}
        attributes["results"] = [ToolResult(**result) for result in data["results"]]
        attributes["repairs"] = [Repair(*repair) for repair in data["repairs"]]
        return cls(**attributes)
