"""Build a program's modules, wiring and canonical data from a document."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from declaim.lm.lm import LM
from declaim.modules.module import Module
from declaim.modules.predict import Predict
from declaim.program_files.bindings import HostBindings
from declaim.program_files.dataflow import INPUTS, DataflowGraph, FieldReference, StepWiring, unwrap_singleton
from declaim.program_files.errors import DocumentError, format_unknown_name, report_errors_at
from declaim.program_files.schema import (
    FORMAT,
    VERSION,
    LearnedStateSpec,
    ModelSpec,
    ProgramDocument,
    StepSpec,
    validate_document,
)
from declaim.program_files.steps import (
    apply_strategy,
    build_function_step,
    build_module_step,
    get_step_outputs,
    get_step_predictors,
    validate_step_keys,
)
from declaim.program_files.types import TypeDeclarations
from declaim.program_files.yaml_loader import DocumentSource
from declaim.signatures.fields import Field
from declaim.signatures.signature import Signature, make_signature_from_fields

_LEARNED_STATE_KEYS = {*LearnedStateSpec.model_fields, "reason", "extract"}


@dataclass(frozen=True)
class ProgramPlan:
    """The immutable part of a program."""

    data: Mapping[str, Any]  # the canonical document, without learned state
    signature: type[Signature]
    wirings: Sequence[StepWiring]  # in topological order
    outputs: Mapping[str, Sequence[FieldReference]]
    instructions: Mapping[str, str]  # by step: the instruction of its signature
    fields: Mapping[str, object]  # by step: `snapshot_fields` at build time
    settings: Mapping[str, object]  # by step: `snapshot_settings` at build time
    is_chain: bool  # whether each step depends on the previous one


def build_program(
    source: DocumentSource, bindings: HostBindings
) -> tuple[ProgramPlan, dict[str, Module], list[dict[str, Any]]]:
    """Return the plan, the steps and the lineage of `source`. Raises `DataError` with the line number."""
    with source.locate_errors():
        document = validate_document(source.data)
        declarations = TypeDeclarations(document)
        for name in bindings.models.keys() - document.models.keys():
            raise DocumentError(("models",), format_unknown_name("model to replace called", name, document.models))
        models = {name: bindings.resolve_model(name, spec) for name, spec in document.models.items()}
        steps = {name: _build_step(name, document, declarations, models, bindings) for name in document.steps}
        plan = _build_plan(document, declarations, steps)
        for name, spec in document.steps.items():
            steps[name] = apply_strategy(steps[name], spec, bindings, ("steps", name))
        return plan, steps, document.lineage


def _build_step(
    name: str,
    document: ProgramDocument,
    declarations: TypeDeclarations,
    models: Mapping[str, LM],
    bindings: HostBindings,
) -> Module:
    path = ("steps", name)
    spec = document.steps[name]
    if name == INPUTS:
        raise DocumentError(path, f"`{INPUTS}` is reserved for the program's inputs. Rename the step.")
    validate_step_keys(spec, path)
    if spec.signature not in declarations.signatures:
        message = format_unknown_name("signature", spec.signature, declarations.signatures)
        raise DocumentError((*path, "signature"), message)
    signature = declarations.signatures[spec.signature]
    if spec.function:
        function = bindings.get_function(spec.function, (*path, "function"))
        return build_function_step(spec.function, function, signature, path)
    if spec.model is not None and spec.model not in models:
        raise DocumentError((*path, "model"), format_unknown_name("entry under `models` called", spec.model, models))
    tools = []
    for index, tool_name in enumerate(spec.tools):
        tool_path = (*path, "tools", index)
        if tool_name not in document.tools:
            message = format_unknown_name("entry in the file's `tools` called", tool_name, document.tools)
            raise DocumentError(tool_path, message)
        tools.append(bindings.get_tool(tool_name, tool_path))
    lm = bindings.lm if spec.model is None else models[spec.model]
    # Each step gets a copy of the signature, because `instructions` is mutable.
    return build_module_step(spec, signature.with_instructions(signature.instructions), lm, tools, bindings, path)


def _build_plan(document: ProgramDocument, declarations: TypeDeclarations, steps: Mapping[str, Any]) -> ProgramPlan:
    if len(steps) > 1 and (document.inputs is None or not document.outputs):
        raise DocumentError((), "a program with several steps must declare its `inputs` and `outputs`.")
    first_step = next(iter(steps))
    input_fields, input_data = declarations.build_fields(document.inputs or {}, "input", ("inputs",))
    if document.inputs is None:
        wired_names = document.steps[first_step].wires
        step_inputs = steps[first_step].signature.input_fields
        input_fields = [field for name, field in step_inputs.items() if name not in wired_names]

    step_outputs = {name: get_step_outputs(module) for name, module in steps.items()}
    measured_steps = {name for name, spec in document.steps.items() if spec.confidence}
    graph = DataflowGraph({INPUTS: {field.name: field for field in input_fields}, **step_outputs}, measured_steps)
    wirings = []
    step_data = {}
    for name, spec in document.steps.items():
        wiring, wiring_data = graph.wire_step(name, spec, steps[name].signature.input_fields)
        wirings.append(wiring)
        step_data[name] = _dump_step(spec, wiring_data)
    wirings = graph.sort_steps(wirings)

    output_sources = document.outputs or {name: [f"{first_step}.{name}"] for name in step_outputs[first_step]}
    output_fields = []
    output_references = {}
    for name, sources in output_sources.items():
        field, references = graph.resolve_output(name, sources)
        output_fields.append(field)
        output_references[name] = references
    with report_errors_at("outputs"):
        program_name = document.name or "Program"
        signature = make_signature_from_fields(program_name, input_fields, output_fields, document.description or None)

    return ProgramPlan(
        data=_dump_document(document, declarations, input_data, step_data),
        signature=signature,
        wirings=wirings,
        outputs=output_references,
        instructions={
            name: declarations.signatures[spec.signature].instructions for name, spec in document.steps.items()
        },
        fields={name: snapshot_fields(module) for name, module in steps.items()},
        settings={name: snapshot_settings(module) for name, module in steps.items()},
        is_chain=all(previous.name in current.dependencies for previous, current in pairwise(wirings)),
    )


def snapshot_fields(step: Module) -> list[list[Field]]:
    """Return the fields of each predictor of `step`, to detect later modification."""
    return [list(predictor.signature.fields.values()) for predictor in get_step_predictors(step).values()]


def snapshot_settings(step: Module) -> list[tuple[object, ...]]:
    """Return the options and tool names of each predictor of `step`, to detect later modification."""
    return [
        (
            _get_explicit_options(predictor),
            type(predictor.adapter),
            predictor.max_repairs,
            predictor.max_turns,
            list(predictor.tools),
        )
        for predictor in get_step_predictors(step).values()
    ]


def _get_explicit_options(predictor: Predict[Any]) -> dict[str, object]:
    options = dict(predictor.config)
    if predictor.confidence:  # a key, not another tuple item, so that snapshots in older pickles stay equal
        options["confidence"] = predictor.confidence
    return options


def _dump_document(
    document: ProgramDocument, declarations: TypeDeclarations, input_data: object, step_data: object
) -> dict[str, object]:
    data = {
        "format": FORMAT,
        "version": VERSION,
        "name": document.name,
        "description": document.description.strip(),
        **declarations.data,
        "models": {name: _dump_model(spec) for name, spec in sorted(document.models.items())},
        "tools": sorted(set(document.tools)),
        "inputs": input_data,
        "outputs": {name: unwrap_singleton(sources) for name, sources in document.outputs.items()},
        "steps": step_data,
    }
    # An explicit empty `inputs` differs from an omitted one, which defaults to the step's inputs.
    return {key: value for key, value in data.items() if value or (key == "inputs" and document.inputs is not None)}


def _dump_model(spec: ModelSpec) -> object:
    data = spec.model_dump(exclude_defaults=True)
    return data if len(data) > 1 else spec.model


def _dump_step(spec: StepSpec, wiring_data: Mapping[str, object]) -> dict[str, object]:
    """Return the step's canonical data, with `when` and `with` taken from `wiring_data` and omitted if empty."""
    data = spec.model_dump(exclude_defaults=True, by_alias=True, exclude=_LEARNED_STATE_KEYS)
    return {key: wiring_data.get(key, value) for key, value in data.items() if wiring_data.get(key, True)}
