"""The trajectories in a `History` input, which are the tool calls and results of a conversation's earlier turns."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from declaim.adapters.input_formatting import get_input_layout
from declaim.agents.attachments import format_result_text
from declaim.agents.trajectory import TrajectoryStep, flatten_steps, get_trajectory_key, parse_trajectory
from declaim.agents.transcript import count_steps_to_drop
from declaim.core.metadata import ToolResult
from declaim.signatures.signature import SignatureMeta
from declaim.tools.result_formatting import MAX_RESULT_CHARS, make_tool_result, restore_media, serialize_tool_value
from declaim.tools.toolset import ToolSet

OMITTED_TRAJECTORY = "[The tool calls and results of this turn are left out to fit the context window.]"


def iter_trajectories(signature: SignatureMeta, inputs: Mapping[str, Any]) -> Iterator[object]:
    """Yield the trajectory of each earlier turn that has one, oldest first."""
    for name in get_input_layout(signature.compiled).history_fields:
        key = get_trajectory_key(signature)
        if inputs.get(name):
            yield from (row[key] for row in inputs[name].messages if row.get(key))


def map_trajectories(
    signature: SignatureMeta, inputs: Mapping[str, Any], convert: Callable[[object], object]
) -> dict[str, Any]:
    """Return a copy of the validated `inputs` with `convert` applied to each earlier trajectory, oldest first."""
    converted = dict(inputs)
    for name in get_input_layout(signature.compiled).history_fields:
        key = get_trajectory_key(signature)
        if inputs.get(name):
            rows = [{**row, key: convert(row[key])} if row.get(key) else row for row in inputs[name].messages]
            converted[name] = inputs[name].model_copy(update={"messages": rows})
    return converted


def replace_history(signature: SignatureMeta, kwargs: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call with each `History` replaced by that in the validated `inputs`."""
    replaced = dict(kwargs)
    for name in get_input_layout(signature.compiled).history_fields:
        replaced.pop(signature.input_fields[name].key, None)
        replaced[name] = inputs[name]
    return replaced


def make_step_result(step: TrajectoryStep, tools: ToolSet) -> ToolResult:
    """Return the result of a stored step, truncated as its tool truncates results."""
    max_chars = tools[step.tool_name].max_result_chars if step.tool_name in tools else MAX_RESULT_CHARS
    return make_tool_result("", step.tool_name, step.tool_args, restore_media(step.observation), max_chars)


def convert_trajectories_to_text(signature: SignatureMeta, inputs: Mapping[str, Any], tools: ToolSet) -> dict[str, Any]:
    """Return `inputs` with each earlier observation as truncated text without media."""

    def convert_trajectory(trajectory: object) -> object:
        if trajectory == OMITTED_TRAJECTORY:
            return trajectory
        steps = [
            step._replace(observation=format_result_text(make_step_result(step, tools), ()))
            for step in parse_trajectory(trajectory)
        ]
        return serialize_tool_value(flatten_steps(steps))

    return map_trajectories(signature, inputs, convert_trajectory)


def omit_oldest_trajectories(signature: SignatureMeta, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return `inputs` with the older half of the remaining trajectories replaced by a note, or None if none remains."""
    remaining_count = sum(trajectory != OMITTED_TRAJECTORY for trajectory in iter_trajectories(signature, inputs))
    if not remaining_count:
        return None
    omit_count = count_steps_to_drop(remaining_count)

    def omit_trajectory(trajectory: object) -> object:
        nonlocal omit_count
        if not omit_count or trajectory == OMITTED_TRAJECTORY:
            return trajectory
        omit_count -= 1
        return OMITTED_TRAJECTORY

    return map_trajectories(signature, inputs, omit_trajectory)
