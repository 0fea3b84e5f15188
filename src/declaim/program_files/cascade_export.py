"""Export a `Cascade` as steps that each run when the previous step's confidence is too low."""

from typing import Any

from declaim.core.errors import DataError
from declaim.core.serialization import to_strict_json_value
from declaim.modules.cascade import Cascade
from declaim.modules.introspection import get_module_interface
from declaim.program_files.bindings import HostBindings
from declaim.program_files.export import MODEL_NAME, STEP_NAME, export_module
from declaim.program_files.schema import FORMAT, VERSION


def export_cascade(cascade: Cascade[Any]) -> tuple[dict[str, object], HostBindings]:
    """Return the document data of `cascade`, and bindings for its models, tools and reward functions."""
    condition_suffix = _get_condition_suffix(cascade)
    step_names = [f"stage{number}" for number in range(1, len(cascade.modules) + 1)]
    sections: dict[str, dict[str, Any]] = {"types": {}, "signatures": {}, "models": {}, "steps": {}}
    lms = {}
    embedder = None
    tools: dict[str, Any] = {}
    functions: dict[str, Any] = {}
    for index, (name, module) in enumerate(zip(step_names, cascade.modules, strict=True)):
        document, bindings = export_module(module)
        step = document["steps"][STEP_NAME]
        signature = document["signatures"][step["signature"]]
        if sections["signatures"].setdefault(step["signature"], signature) != signature:
            step["signature"] += name.title()
            sections["signatures"][step["signature"]] = signature
        embedder = embedder or bindings.embedder
        if bindings.lm:
            if "model" not in step:
                raise DataError(
                    f"Cascade cannot be a program file: the model of modules[{index}] has a custom provider object, "
                    "which a file cannot name. Use register_provider, or save state as JSON."
                )
            step["model"] = name
            sections["models"][name] = document["models"][MODEL_NAME]
            lms[name] = bindings.lm
        if index > 0:
            step["when"] = {step_names[index - 1] + condition_suffix: {"confidence_below": cascade.min_confidence}}
        if name != step_names[-1]:
            step.setdefault("confidence", True)
        sections["steps"][name] = step
        _merge_by_name(sections["types"], document["types"], "types")
        _merge_by_name(tools, bindings.tools, "tools")
        _merge_by_name(functions, bindings.functions, "reward functions")
    output_names = get_module_interface(cascade).outputs
    data = {
        "format": FORMAT,
        "version": VERSION,
        **sections,
        "tools": list(tools),
        "inputs": next(iter(sections["signatures"].values()))["inputs"],
        "outputs": {name: [f"{step_name}.{name}" for step_name in reversed(step_names)] for name in output_names},
        "lineage": to_strict_json_value(list(getattr(cascade, "lineage", ()))),
    }
    return data, HostBindings(models=lms, tools=tools, functions=functions, embedder=embedder)


def _get_condition_suffix(cascade: Cascade[Any]) -> str:
    if cascade.fields is None:
        return ""
    if len(cascade.fields) > 1:
        raise DataError(
            "Cascade cannot be a program file: a confidence condition applies to one field or to a whole step, "
            f"but fields is {list(cascade.fields)}."
        )
    return f".{cascade.fields[0]}"


def _merge_by_name(target: dict[str, Any], source: Any, description: str) -> None:
    for name, value in source.items():
        if target.setdefault(name, value) != value:
            raise DataError(f"Cascade cannot be a program file: two {description} are called {name!r}.")
