"""The trajectory format: `thought_0`, `tool_name_0`, `tool_args_0`, `observation_0`, `thought_1` and so on."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple, Self

from declaim.core.errors import InputError
from declaim.core.metadata import ToolResult
from declaim.signatures.signature import SignatureMeta
from declaim.tools.parameters import parse_arguments

COMPLETED_OBSERVATION = "Completed."
MISSING_OBSERVATION = "(not shown in this example)"

_DSPY_KEY = re.compile(r"^\[\[ ## ((?:thought|tool_name|tool_args|observation)_\d+) ## \]\]$", re.MULTILINE)


class TrajectoryStep(NamedTuple):
    """One tool call. If a reply makes several calls, only the first has the thought."""

    thought: str
    tool_name: str
    tool_args: object
    observation: object

    @classmethod
    def from_result(cls, thought: str, result: ToolResult) -> Self:
        """Create a step whose observation is the value of `result`."""
        return cls(thought, result.name, result.arguments, result.value)


def make_unique_name(name: str, used_names: Container[str]) -> str:
    """Append underscores to `name` until it is not in `used_names`."""
    while name in used_names:
        name += "_"
    return name


def get_trajectory_key(signature: SignatureMeta) -> str:
    """Return the output name of the trajectory, which differs from every field of `signature`."""
    return make_unique_name("trajectory", signature.fields)


def flatten_steps(steps: Iterable[TrajectoryStep], start: int = 0) -> dict[str, Any]:
    """Flatten `steps` into a trajectory whose indexes begin at `start`."""
    return {
        f"{part}_{index}": value
        for index, step in enumerate(steps, start)
        for part, value in zip(TrajectoryStep._fields, step, strict=True)
    }


def parse_trajectory(trajectory: object) -> list[TrajectoryStep]:
    """Return the steps of a trajectory, given as a mapping, as an `RLM`'s list, or as the text in DSPy's demos."""
    if isinstance(trajectory, list) and all(isinstance(entry, Mapping) and "code" in entry for entry in trajectory):
        return [
            TrajectoryStep(
                str(entry.get("reasoning") or ""), "run_python", {"code": entry["code"]}, entry.get("output")
            )
            for entry in trajectory
        ]
    if isinstance(trajectory, str):
        parts = _DSPY_KEY.split(trajectory)
        trajectory = {
            key: parse_arguments(text) if key.startswith("tool_args") else text.strip()
            for key, text in zip(parts[1::2], parts[2::2], strict=True)
        }
    if not isinstance(trajectory, Mapping):
        raise InputError(f"trajectory must be a dict with keys such as tool_name_0, got {trajectory!r:.60}.")
    indexes = [key.removeprefix("tool_name_") for key in trajectory if re.fullmatch(r"tool_name_\d+", str(key))]
    return [
        TrajectoryStep(
            str(trajectory.get(f"thought_{index}") or ""),
            str(trajectory[f"tool_name_{index}"]),
            trajectory.get(f"tool_args_{index}") or {},
            trajectory.get(f"observation_{index}", MISSING_OBSERVATION),
        )
        for index in sorted(indexes, key=int)
    ]


def parse_demo_steps(demo: Mapping[str, Any], key: str) -> list[TrajectoryStep] | None:
    """Return the steps of `demo`, or None if it has only labels.

    DSPy's demos store the previous steps under `key`, and the next step in separate `next_*` fields.
    """
    if demo.get(key) is None and "next_tool_name" not in demo:
        return None
    steps = parse_trajectory(demo.get(key) or {})
    if "next_tool_name" in demo:
        steps.append(
            TrajectoryStep(
                demo.get("next_thought", ""),
                demo["next_tool_name"],
                demo.get("next_tool_args", {}),
                MISSING_OBSERVATION,
            )
        )
    return steps
