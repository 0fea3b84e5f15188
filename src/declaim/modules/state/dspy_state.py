"""Convert state saved by DSPy, which lists a predictor's fields by position, without names or types."""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from declaim.core.errors import DataError
from declaim.signatures.annotations import format_type_name

if TYPE_CHECKING:
    from declaim.modules.predict import Predict

type _DspyEntry = Mapping[str, Any]  # the unvalidated JSON of one predictor

PLACEHOLDER_DESCRIPTION = re.compile(r"\$\{(\w+)\}")  # saved for a field that has no description
DEFAULT_INSTRUCTION = re.compile(r"Given the fields [\w`, ]*, produce the fields [\w`, ]*\.")
REACT_INSTRUCTION_MARKER = "You are an Agent. In each episode"  # starts the generated part of ReAct's instruction
REACT_STEP_FIELD_COUNT = 4  # trajectory, next_thought, next_tool_name and next_tool_args
LM_KEYS = ("model", "api_base", "temperature", "max_tokens")


def _is_predictor_entry(entry: object) -> bool:
    return isinstance(entry, Mapping) and "demos" in entry and "signature" in entry


def is_dspy_state(state: object) -> bool:
    """Return whether `state` has the structure that DSPy saves."""
    return isinstance(state, Mapping) and (_is_predictor_entry(state) or any(map(_is_predictor_entry, state.values())))


def convert_dspy_state(state: Mapping[str, Any], predictors: Mapping[str, Predict]) -> dict[str, object]:
    """Return each predictor entry of `state` in this library's format, by path."""
    if _is_predictor_entry(state):
        entries = {"self": state}
    else:
        entries = {path: entry for path, entry in state.items() if _is_predictor_entry(entry)}
    converted: dict[str, object] = {}
    for path, entry in entries.items():
        try:
            converted[path] = _convert_entry(path, entry, predictors[path]) if path in predictors else entry
        except (KeyError, TypeError, AttributeError) as error:
            raise DataError(f"DSPy's state of predictor {path!r} is corrupt: {error!r}.") from None
    return converted


def _convert_entry(path: str, entry: _DspyEntry, predictor: Predict) -> dict[str, object]:
    if predictor.tool_loop and predictor.tool_loop.extracts_outputs:
        entry = _remove_react_scaffolding(entry, predictor)
    elif "trajectory" in predictor.signature.input_fields and path.endswith("extract.predict"):
        entry = {**entry, "demos": [_convert_trajectory(demo) for demo in entry["demos"]]}
    fields = predictor.signature.fields
    saved_fields = entry["signature"]["fields"]
    saved_labels = [saved["prefix"].rstrip(":") for saved in saved_fields]
    if len(saved_fields) != len(fields) or any(
        _is_different_field(saved, name, fields) for saved, name in zip(saved_fields, fields, strict=True)
    ):
        raise DataError(
            f"The fields of predictor {path!r} have changed since DSPy saved it: "
            f"it had {', '.join(saved_labels)} and has {', '.join(fields)}."
        )
    fields_by_role: dict[str, dict[str, object]] = {"inputs": {}, "outputs": {}}
    for field, saved in zip(fields.values(), saved_fields, strict=True):
        desc = field.desc if PLACEHOLDER_DESCRIPTION.fullmatch(saved["description"]) else saved["description"]
        fields_by_role[f"{field.role}s"][field.name] = {"type": format_type_name(field.annotation), "desc": desc}
    instruction = entry["signature"]["instructions"]
    if DEFAULT_INSTRUCTION.fullmatch(instruction):
        instruction = predictor.instruction
    saved_lm = entry.get("lm") or {}
    lm = {key: saved_lm[key] for key in LM_KEYS if saved_lm.get(key) is not None}
    return {"instruction": instruction, **fields_by_role, "demos": entry["demos"], "lm": lm or None}


def _remove_react_scaffolding(entry: _DspyEntry, predictor: Predict) -> _DspyEntry:
    """Reduce a ReAct predictor's entry to the task. DSPy adds its tool loop to the instruction and the fields."""
    saved_signature = entry["signature"]
    inputs = saved_signature["fields"][:-REACT_STEP_FIELD_COUNT]
    outputs = [{"prefix": name, "description": f"${{{name}}}"} for name in predictor.signature.output_fields]
    task = saved_signature["instructions"].partition(REACT_INSTRUCTION_MARKER)[0].strip()
    return {
        **entry,
        "signature": {"instructions": task or predictor.instruction, "fields": [*inputs, *outputs]},
        "demos": [_convert_trajectory(demo) for demo in entry["demos"]],
    }


def _convert_trajectory(demo: Mapping[str, object]) -> Mapping[str, object]:
    from declaim.agents.trajectory import flatten_steps, parse_demo_steps

    steps = parse_demo_steps(demo, "trajectory")
    if steps is None:
        return demo
    return {**demo, "trajectory": flatten_steps(steps)}


def _is_different_field(saved: Mapping[str, str], name: str, field_names: Iterable[str]) -> bool:
    """Return whether `saved` is identifiable as a field other than `name`."""
    if placeholder := PLACEHOLDER_DESCRIPTION.fullmatch(saved["description"]):
        return placeholder[1] != name
    # The prefix is the name in title case, unless a user or an optimizer changed it.
    names_by_label = {_normalize_label(field_name): field_name for field_name in field_names}
    return names_by_label.get(_normalize_label(saved["prefix"]), name) != name


def _normalize_label(label: str) -> str:
    return "".join(filter(str.isalnum, label)).casefold()
