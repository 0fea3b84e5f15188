"""Update the `models` section of a program's document after the models of its steps were replaced."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from declaim.lm.lm import LM
from declaim.program_files.builder import ProgramPlan
from declaim.program_files.schema import ModelSpec, SamplingOptions, StepSpec

_SECTIONS_AFTER_MODELS = ("tools", "inputs", "outputs", "steps")


def assign_step_model(plan: ProgramPlan, step_name: str, lm: LM, entry_name: str) -> ProgramPlan:
    """Return a plan in which a step uses `lm`, under `entry_name` or, if that names another model, a numbered name."""
    options = {name: value for name, value in lm.kwargs.items() if name in SamplingOptions.model_fields}
    entry: object = ModelSpec(model=lm.model, options=SamplingOptions(**options)).model_dump(exclude_defaults=True)
    if not options:
        entry = lm.model
    steps = dict(plan.data["steps"])
    other_names = {step.get("model") for name, step in steps.items() if name != step_name}
    models = dict(plan.data.get("models", {}))
    if steps[step_name].get("model") not in other_names:
        models.pop(steps[step_name].get("model"), None)
    names = (entry_name if number == 1 else f"{entry_name}_{number}" for number in count(1))
    name = next(name for name in names if models.get(name, entry) == entry)
    models[name] = entry
    steps[step_name] = _sort_step_keys({**steps[step_name], "model": name})
    data = {key: value for key, value in plan.data.items() if key not in ("models", *_SECTIONS_AFTER_MODELS)}
    data["models"] = dict(sorted(models.items()))
    data |= {key: plan.data[key] for key in _SECTIONS_AFTER_MODELS if key in plan.data}
    return replace(plan, data={**data, "steps": steps})


def _sort_step_keys(step: Mapping[str, Any]) -> dict[str, Any]:
    keys = [field.alias or name for name, field in StepSpec.model_fields.items()]
    return {key: step[key] for key in keys if key in step}
