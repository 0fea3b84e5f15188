"""The sources of each step's inputs, the conditions under which it runs, and their static checks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from types import NoneType
from typing import Any, NamedTuple, Union

from declaim.modules.confidence.options import get_confidence
from declaim.program_files.errors import DocumentError, DocumentPath, format_unknown_name
from declaim.program_files.schema import ConfidenceConditionSpec, ConstantSpec, StepSpec
from declaim.program_files.type_compatibility import is_assignable
from declaim.program_files.types import coerce_value
from declaim.signatures.annotations import format_type_name
from declaim.signatures.fields import Field
from declaim.signatures.labels import format_label, list_labels

INPUTS = "inputs"


class FieldReference(NamedTuple):
    """A field of one step's result, or of the program's inputs."""

    step: str
    field: str

    def __str__(self) -> str:
        return f"{self.step}.{self.field}"


class ConfidenceCondition(NamedTuple):
    """Requires the confidence of `field`, or of the whole step if it is None, to be on one side of `threshold`."""

    step: str
    field: str | None
    threshold: float
    is_at_least: bool

    def is_met(self, results: Mapping[str, object]) -> bool:
        """Return whether the step ran and its confidence satisfies the condition."""
        if self.step not in results:
            return False
        confidence = get_confidence(results[self.step], [self.field] if self.field else None)
        return (confidence is not None and confidence >= self.threshold) == self.is_at_least

    def format_comparison(self) -> str:
        """Format the comparison whose result must equal `is_at_least`."""
        source = f"{self.step}.{self.field}" if self.field else self.step
        return f"`confidence of {source} >= {self.threshold}`"


# The labels that each field must have for a step to run. A str key represents a boolean: a confidence comparison, or a
# condition too complex to track.
type _Precondition = Mapping[FieldReference | str, frozenset[object]]


@dataclass(frozen=True)
class StepWiring:
    """The input sources and run condition of one step."""

    name: str
    sources: Mapping[str, Sequence[FieldReference]]  # by input; the first reference whose step ran supplies the value
    constants: Mapping[str, object]
    required: frozenset[str]
    when: Mapping[FieldReference, Sequence[object]]
    dependencies: frozenset[str]
    confidence_conditions: Sequence[ConfidenceCondition] = ()

    def resolve_inputs(self, results: Mapping[str, Any]) -> dict[str, object] | None:
        """Return the step's inputs from the `results` of earlier steps, or None if the step is skipped."""
        for reference, labels in self.when.items():
            if reference.step not in results or results[reference.step][reference.field] not in labels:
                return None
        for condition in self.confidence_conditions:
            if not condition.is_met(results):
                return None
        inputs = dict(self.constants)
        for name, references in self.sources.items():
            if source := find_available_source(references, results):
                inputs[name] = results[source.step][source.field]
            elif name in self.required:
                return None
        return inputs


def find_available_source(references: Sequence[FieldReference], results: Mapping[str, object]) -> FieldReference | None:
    """Return the first of `references` whose step is in `results`."""
    for reference in references:
        if reference.step in results:
            return reference
    return None


class DataflowGraph:
    """Resolves and type-checks field references. Methods raise `DocumentError`.

    Args:
        available_fields: The output fields of each step by step name, and the program's inputs under `INPUTS`.
        measured_steps: The names of the steps that measure confidence.
    """

    def __init__(self, available_fields: Mapping[str, Mapping[str, Field]], measured_steps: Collection[str]) -> None:
        self._measured_steps = measured_steps
        self._available_fields = available_fields
        self._preconditions: dict[str, _Precondition] = {INPUTS: {}}

    def wire_step(
        self, name: str, spec: StepSpec, input_fields: Mapping[str, Field]
    ) -> tuple[StepWiring, dict[str, object]]:
        """Return the wiring of the step `name`, and the canonical data of its `when` and `with` keys."""
        path = ("steps", name, "with")
        for input_name in spec.wires.keys() - input_fields.keys():
            message = format_unknown_name(f"input of {spec.signature} called", input_name, input_fields)
            raise DocumentError((*path, input_name), message)
        sources = {}
        constants = {}
        with_data: dict[str, object] = {}
        for input_name, field in input_fields.items():
            input_path = (*path, input_name)
            wire = spec.wires.get(input_name)
            default_wire = [f"{INPUTS}.{input_name}"]
            if isinstance(wire, ConstantSpec):
                constants[input_name], constant_data = coerce_value(field, wire.value, input_path)
                with_data[input_name] = {"value": constant_data}
            elif wire or input_name in self._available_fields[INPUTS]:
                wire = wire or default_wire
                sources[input_name] = [self._resolve_input_source(field, source, input_path) for source in wire]
                if wire != default_wire:
                    with_data[input_name] = unwrap_singleton(wire)
            elif field.required:
                message = f"the input {input_name!r} has no source. Add `{input_name}: STEP.FIELD` under `with`."
                raise DocumentError(path, message)
        when = {}
        confidence_conditions = []
        when_data: dict[str, object] = {}
        for source, condition in sorted(spec.when.items()):
            condition_path = ("steps", name, "when", source)
            if isinstance(condition, ConfidenceConditionSpec):
                confidence_conditions += self._resolve_confidence_conditions(source, condition, condition_path)
                when_data[source] = condition.model_dump(exclude_none=True)
            else:
                reference, labels = self._resolve_condition(source, condition, condition_path)
                when[reference] = labels
                when_data[source] = unwrap_singleton([format_label(label) for label in labels])
        source_steps = frozenset(reference.step for group in (*sources.values(), when) for reference in group)
        source_steps |= {condition.step for condition in confidence_conditions}
        required = frozenset(input_name for input_name, field in input_fields.items() if field.required)
        wiring = StepWiring(name, sources, constants, required, when, source_steps - {INPUTS}, confidence_conditions)
        return wiring, {"when": when_data, "with": with_data}

    def sort_steps(self, wirings: Sequence[StepWiring]) -> list[StepWiring]:
        """Return `wirings` in topological order, and check that every step can run."""
        index_by_name = {wiring.name: index for index, wiring in enumerate(wirings)}
        sorter = TopologicalSorter({wiring.name: sorted(wiring.dependencies) for wiring in wirings})
        try:
            sorter.prepare()
        except CycleError as error:
            cycle = error.args[1]
            message = f"these steps form a dependency cycle: {' -> '.join(cycle)}."
            raise DocumentError(("steps", cycle[0]), message) from None
        ordered = []
        while ready_names := sorted(sorter.get_ready(), key=index_by_name.__getitem__):
            ordered += [wirings[index_by_name[name]] for name in ready_names]
            sorter.done(*ready_names)
        for wiring in ordered:
            self._preconditions[wiring.name] = self._compute_precondition(wiring)
        return ordered

    def resolve_output(self, name: str, sources: Sequence[str]) -> tuple[Field, list[FieldReference]]:
        """Return the field and references of a program output. Call `sort_steps` first.

        The field is optional if all of its `sources` can be skipped in one run.
        """
        references = [self._parse_reference(source, ("outputs", name)) for source in sources]
        annotations = [self._get_field(reference).annotation for reference in references]
        if self._union_preconditions(references):
            annotations.append(NoneType)
        return Field(name, Union[tuple(annotations)], self._get_field(references[0]).desc), references  # noqa: UP007

    def _parse_reference(self, source: str, path: DocumentPath) -> FieldReference:
        step, separator, field = source.partition(".")
        if not separator:
            message = f"{source[:80]!r} is not STEP.FIELD or inputs.NAME. For a constant, write {{value: ...}}."
            raise DocumentError(path, message)
        if step not in self._available_fields:
            raise DocumentError(path, format_unknown_name("step", step, self._available_fields))
        if field not in self._available_fields[step]:
            valid_sources = [f"{step}.{name}" for name in self._available_fields[step]]
            raise DocumentError(path, format_unknown_name("field", source, valid_sources))
        return FieldReference(step, field)

    def _get_field(self, reference: FieldReference) -> Field:
        return self._available_fields[reference.step][reference.field]

    def _resolve_input_source(self, target: Field, source: str, path: DocumentPath) -> FieldReference:
        reference = self._parse_reference(source, path)
        annotation = self._get_field(reference).annotation
        if not is_assignable(annotation, target.annotation):
            actual = format_type_name(annotation)[:200]
            expected = format_type_name(target.annotation)[:200]
            raise DocumentError(path, f"{reference} is {actual}, but the input {target.name!r} takes {expected}.")
        return reference

    def _resolve_condition(
        self, source: str, label_texts: Sequence[str], path: DocumentPath
    ) -> tuple[FieldReference, list[object]]:
        reference = self._parse_reference(source, path)
        annotation = self._get_field(reference).annotation
        label_by_text = {format_label(label): label for label in list_labels(annotation)}
        if not label_by_text:
            actual = format_type_name(annotation)[:200]
            raise DocumentError(path, f"{reference} is {actual}. `when` requires a list of labels or a bool.")
        selected = {text.lower() if annotation is bool else text for text in label_texts}
        for text in selected - label_by_text.keys():
            raise DocumentError(path, format_unknown_name("label", text, label_by_text))
        return reference, [label for text, label in label_by_text.items() if text in selected]

    def _resolve_confidence_conditions(
        self, source: str, spec: ConfidenceConditionSpec, path: DocumentPath
    ) -> list[ConfidenceCondition]:
        step, separator, field = source.partition(".")
        if separator:
            self._parse_reference(source, path)
        elif step not in self._available_fields:
            raise DocumentError(path, format_unknown_name("step", step, self._available_fields))
        if step not in self._measured_steps:
            raise DocumentError(path, f"{step!r} is not a step with `confidence: true`, so it has no confidence.")
        bounds = {True: spec.confidence_at_least, False: spec.confidence_below}
        conditions = [
            ConfidenceCondition(step, field or None, threshold, is_at_least)
            for is_at_least, threshold in bounds.items()
            if threshold is not None
        ]
        if not conditions:
            raise DocumentError(path, "write `confidence_at_least`, `confidence_below` or both.")
        if len(conditions) == 2 and conditions[0].threshold >= conditions[1].threshold:
            raise DocumentError(path, "`confidence_at_least` must be less than `confidence_below`.")
        return conditions

    def _compute_precondition(self, wiring: StepWiring) -> _Precondition:
        """Intersect the step's `when` with the preconditions of the steps that it requires."""
        terms: list[_Precondition] = [{reference: frozenset(labels)} for reference, labels in wiring.when.items()]
        terms += [self._preconditions[reference.step] for reference in wiring.when]
        for condition in wiring.confidence_conditions:
            terms.append({condition.format_comparison(): frozenset([condition.is_at_least])})
            terms.append(self._preconditions[condition.step])
        for input_name, references in wiring.sources.items():
            if input_name in wiring.required:
                terms.append(self._union_preconditions(references))
        precondition: dict[FieldReference | str, frozenset[object]] = {}
        for term in terms:
            for key, labels in term.items():
                precondition[key] = precondition.get(key, labels) & labels
                if not precondition[key]:
                    raise DocumentError(
                        ("steps", wiring.name),
                        f"this step can never run, because it requires {key} to have two different labels. "
                        "To use whichever branch ran, list both sources: [a.field, b.field].",
                    )
        return {key: labels for key, labels in precondition.items() if labels != self._get_all_labels(key)}

    def _union_preconditions(self, references: Sequence[FieldReference]) -> _Precondition:
        """Return the precondition for at least one of `references` to have a value."""
        branches = [self._preconditions[reference.step] for reference in references]
        differing_keys = {
            key for branch in branches for key in branch if any(other.get(key) != branch[key] for other in branches)
        }
        common = {key: labels for key, labels in branches[0].items() if key not in differing_keys}
        if common in branches:
            return common
        if len(differing_keys) > 1:
            # The key appears in no message: intersecting {True} with itself is never empty.
            return {**common, str(references): frozenset([True])}
        (key,) = differing_keys
        labels = frozenset(label for branch in branches for label in branch[key])
        if labels == self._get_all_labels(key):
            return common
        return {**common, key: labels}

    def _get_all_labels(self, key: FieldReference | str) -> frozenset[object]:
        if isinstance(key, str):
            return frozenset([True, False])
        return frozenset(list_labels(self._get_field(key).annotation))


def unwrap_singleton[T](items: Sequence[T]) -> T | list[T]:
    """Return the only item of `items`, or all of them as a list."""
    return items[0] if len(items) == 1 else list(items)
