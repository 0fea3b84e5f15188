"""`Program`: a program file as a module."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from declaim.core.atomic_write import StrPath, write_atomically
from declaim.core.errors import DataError, InputError
from declaim.core.example import Prediction, make_prediction, metadata_of
from declaim.core.metadata import Metadata
from declaim.core.serialization import to_strict_json_value
from declaim.lm.lm import LM
from declaim.modules.cascade import Cascade
from declaim.modules.introspection import get_module_interface
from declaim.modules.module import Module, invoke_module, loop_free
from declaim.program_files.bindings import Endpoints, Functions, HostBindings
from declaim.program_files.builder import build_program, snapshot_fields, snapshot_settings
from declaim.program_files.cascade_export import export_cascade
from declaim.program_files.dataflow import INPUTS, FieldReference, StepWiring, find_available_source
from declaim.program_files.export import export_module
from declaim.program_files.schema import build_json_schema
from declaim.program_files.step_models import assign_step_model
from declaim.program_files.steps import STRATEGIES, dump_learned_state
from declaim.program_files.yaml_loader import MAX_FILE_BYTES, DocumentSource, load_yaml_file, parse_yaml
from declaim.program_files.yaml_writer import compute_content_hash, format_canonical_text
from declaim.runtime.concurrency import for_each
from declaim.signatures.signature import Signature
from declaim.tools.toolset import Tools

if TYPE_CHECKING:
    from declaim.embeddings.embedder import EmbedderLike

SUFFIXES = (".yaml", ".yml")


class _BindingOptions(TypedDict, total=False):
    lm: LM | None
    models: Mapping[str, LM]
    tools: Tools | Mapping[str, Any]
    functions: Functions
    endpoints: Endpoints
    embedder: EmbedderLike | None


def _load_program(path: StrPath, **bindings: Unpack[_BindingOptions]) -> Program:
    """Load and validate a program file. No code runs and no request is sent. Raises `DataError` with the line.

    Args:
        path: The file to load.
        tools: The tools that the file may use, as a list or by name.
        functions: The functions that its steps may call, as a list or by name.
        endpoints: The `api_base` URLs that it may use, as a list, or as a dict from URL to API key.
        models: LMs that override entries of the file's `models`, by entry name.
        lm: The LM for every step that `models` does not cover. It overrides any model in the file.
        embedder: The embedder of its classifiers, if it is a function or a hosted model.
    """
    return Program(load_yaml_file(path), HostBindings(**bindings))


class _LoadDescriptor:
    """`Program.load(path)` loads a program file, while `program.load(path)` loads saved state, as on any module."""

    def __get__(self, instance: Program | None, owner: object) -> Callable[..., Program]:
        return _load_program if instance is None else super(Program, instance).load


class Program(Module):
    """A pipeline defined by data. Create one with `Program.load`, `Program.from_text` or `Program.from_module`.

    `steps` holds its modules by name, `signature` its inputs and outputs, and `lineage` its optimizer runs.
    """

    _shared_attribute_names = ("_plan", "lineage")
    load = _LoadDescriptor()

    def __init__(self, source: DocumentSource, bindings: HostBindings) -> None:
        if not isinstance(source, DocumentSource):
            raise InputError("Open a program file with Program.load(path).")
        self._plan, self.steps, lineage = build_program(source, bindings)
        self.lineage: Sequence[Mapping[str, Any]] = tuple(lineage)

    @classmethod
    def from_text(cls, text: str, **bindings: Unpack[_BindingOptions]) -> Self:
        """Load a program from a string.

        Args:
            text: The content of a program file.
            **bindings: `tools`, `functions`, `endpoints`, `models`, `lm` and `embedder`, as for `Program.load`.
        """
        return cls(parse_yaml(text, "The program"), HostBindings(**bindings))

    @classmethod
    def from_module(cls, module: Module) -> Program:
        """Convert a built-in module and its learned state to a program.

        Args:
            module: A `Predict`, `ChainOfThought`, `ReAct` or `RespAct`. It may be wrapped in a `BestOfN` or `Refine`,
                whose reward function the file then references by name. A `Cascade` of them becomes one step per module.

        Raises:
            DataError: The module has a validator, type or option that a program file cannot express.
        """
        if isinstance(module, Program):
            return module.deepcopy()
        data, bindings = export_cascade(module) if type(module) is Cascade else export_module(module)
        return cls(DocumentSource(f"{type(module).__name__} cannot be a program file", data), bindings)

    @staticmethod
    def json_schema() -> dict[str, Any]:
        """Return the JSON Schema of the format, for editors and other tools."""
        return build_json_schema()

    @property
    def signature(self) -> type[Signature]:
        return self._plan.signature

    @property
    def needs(self) -> dict[str, list[str]]:
        """The `models` that the file names, and the `endpoints`, `tools` and `functions` that a host must allow."""
        data = self._plan.data
        models = [model if isinstance(model, dict) else {"model": model} for model in data.get("models", {}).values()]
        steps = data["steps"].values()
        rewards = {step[key]["reward"] for step in steps for key in STRATEGIES if key in step}
        return {
            "models": sorted({model["model"] for model in models}),
            "endpoints": sorted({model["api_base"] for model in models if "api_base" in model}),
            "tools": sorted({tool for step in steps for tool in step.get("tools", ())}),
            "functions": sorted({step["function"] for step in steps if "function" in step} | rewards),
        }

    @property
    def content_hash(self) -> str:
        """The SHA-256 of the program and its learned state, excluding comments, layout, quoting and lineage."""
        return compute_content_hash(self._dump_document())

    def to_text(self) -> str:
        """Return the canonical YAML, with the predictors' current instructions and demos. It contains no API key."""
        for name, module in self.steps.items():
            if snapshot_settings(module) != self._plan.settings.get(name):
                raise DataError(
                    f"The options or tools of the step {name!r} were changed in Python, and such changes are not "
                    "serialized to the program file. Change them in the file, or save state as JSON."
                )
        data = self._dump_document()
        if self.lineage:
            data["lineage"] = to_strict_json_value(list(self.lineage))
        return format_canonical_text(data)

    def save(self, path: StrPath, save_program: bool = False) -> None:
        """Write the program file atomically, or save the program as `Module.save` does.

        Args:
            path: The destination. The extensions .yaml and .yml select the program file format.
            save_program: Whether to pickle the program into the directory `path`, as for `Module.save`.
        """
        if save_program or Path(path).suffix.lower() not in SUFFIXES:
            return super().save(path, save_program)
        content = self.to_text().encode()
        if len(content) > MAX_FILE_BYTES:
            raise DataError(
                f"The program file would exceed the limit of {MAX_FILE_BYTES // 2**20} MiB. Save state as JSON."
            )
        return write_atomically(path, content)

    def set_step_model(self, step_name: str, lm: LM, *, entry_name: str) -> None:
        """Set the model of a step. Unlike `set_lm`, this also changes the `models` that `save` writes.

        Args:
            step_name: A key of `steps`.
            lm: The model. Its name and sampling options are written.
            entry_name: The name of its entry under `models`. A number is appended if another model has that name.
        """
        self.steps[step_name].set_lm(lm)
        self._plan = assign_step_model(self._plan, step_name, lm, entry_name)

    def _dump_document(self) -> dict[str, object]:
        plan = self._plan
        steps = {}
        for name, module in self.steps.items():
            if snapshot_fields(module) != plan.fields.get(name):
                raise DataError(f"The fields of the step {name!r} were changed in Python. Change them in the file.")
            steps[name] = plan.data["steps"][name] | dump_learned_state(module, plan.instructions[name], name)
        return {**plan.data, "steps": steps}

    def _get_child_attributes(self) -> Iterable[tuple[str, Module]]:
        return self.steps.items()

    @loop_free
    async def aforward(self, /, *args: object, **inputs: object) -> Prediction:
        plan = self._plan
        if args:
            example = ", ".join(f"{name}=..." for name in plan.signature.input_fields)
            raise InputError(f"A program takes its inputs by name: program({example}).")
        results: dict[str, Any] = {INPUTS: plan.signature.compiled.inputs.validate(inputs)}
        if plan.is_chain:
            for wiring in plan.wirings:
                await self._run_step(wiring, results)
        else:
            await self._run_steps_concurrently(results)
        output_sources = {name: find_available_source(references, results) for name, references in plan.outputs.items()}
        values = {
            name: reference and results[reference.step][reference.field] for name, reference in output_sources.items()
        }
        step_metadata = {
            wiring.name: metadata_of(results[wiring.name]) for wiring in plan.wirings if wiring.name in results
        }
        return make_prediction(values, _merge_metadata(step_metadata, output_sources))

    def get_returned_steps(self) -> list[Module]:
        """Return the steps whose outputs are all outputs of the program whenever the step runs."""
        returned_fields = {(references[0].step, references[0].field) for references in self._plan.outputs.values()}
        return [
            step
            for name, step in self.steps.items()
            if all((name, field) in returned_fields for field in get_module_interface(step).outputs)
        ]

    async def _run_steps_concurrently(self, results: dict[str, Any]) -> None:
        wirings = self._plan.wirings
        completion_events = {wiring.name: asyncio.Event() for wiring in wirings}

        async def run_when_ready(wiring: StepWiring) -> None:
            for name in wiring.dependencies:
                await completion_events[name].wait()
            await self._run_step(wiring, results)
            completion_events[wiring.name].set()

        await for_each(run_when_ready, wirings, limit=len(wirings))

    async def _run_step(self, wiring: StepWiring, results: dict[str, Any]) -> None:
        inputs = wiring.resolve_inputs(results)
        if inputs is not None:
            try:
                results[wiring.name] = await invoke_module(self.steps[wiring.name], (), inputs)
            except Exception as error:
                error.add_note(f"In the step {wiring.name!r}.")
                raise


def _merge_metadata(
    step_metadata: Mapping[str, Metadata], output_sources: Mapping[str, FieldReference | None]
) -> Metadata:
    """Return the last model step's metadata, with every step's repairs and tool calls and each output's checks."""
    records = [record for record in step_metadata.values() if record.model]
    fields = {}
    for name, source in output_sources.items():
        if source and source.step in step_metadata:
            field_metadata = step_metadata[source.step].fields.get(source.field)
            if field_metadata:
                fields[name] = field_metadata
    return replace(
        records[-1] if records else Metadata(),
        fields=fields,
        cached=bool(records) and all(record.cached for record in records),
        repairs=[repair for record in records for repair in record.repairs],
        tool_calls=[call for record in records for call in record.tool_calls],
        tool_results=[result for record in records for result in record.tool_results],
        exhausted=any(record.exhausted for record in records),
    )
