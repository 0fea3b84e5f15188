"""A candidate: one assignment of all the learnable parameters of a program."""

from collections.abc import Hashable, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from declaim.core.example import Example, get_input_keys, get_row_fields, set_input_keys
from declaim.modules.module import Module
from declaim.modules.state.params import Demo, Params, PredictorParams
from declaim.optimizers.engine.training_rows import TrainingRow, compute_digest, serialize_fields

POOL_SAMPLE_SIZE = 50  # The demos of a nearest-neighbor pool from which its mean demo length is estimated.

type ParamChanges = dict[str, dict[str, object]]  # New parameter values, by predictor path and parameter name.


class SourcedDemo(Example):
    """A demo that records its source row. Its own inputs may be those of a later step of the program."""

    __slots__ = ("_source_hash",)
    _source_hash: bytes

    @classmethod
    def from_row(cls, row: TrainingRow, inputs: Mapping[str, object], outputs: Mapping[str, object]) -> Self:
        """Create a demo with the fields `inputs` and `outputs`, derived from `row`."""
        demo = cls({**inputs, **outputs})
        set_input_keys(demo, frozenset(inputs))
        demo._source_hash = row.input_hash
        return demo

    def __reduce__(self) -> tuple[Any, ...]:
        # The optimized program holds plain examples.
        return Example.with_inputs, (Example(self), *(get_input_keys(self) or ()))

    def __copy__(self) -> Any:
        return Example(self)


def get_source_hash(demo: SourcedDemo) -> bytes:
    """Return the input hash of the row from which `demo` was created."""
    return demo._source_hash


def is_derived_from(row: TrainingRow, demo: Demo) -> bool:
    """Return whether `demo` was created from a row with the inputs of `row`."""
    if isinstance(demo, SourcedDemo):
        return demo._source_hash == row.input_hash
    fields = get_row_fields(demo)
    return not row.inputs.keys().isdisjoint(fields) and agree_on_shared_fields(fields, row.inputs)


def agree_on_shared_fields(first: Mapping[str, object], second: Mapping[str, object]) -> bool:
    """Return whether every key that is in both mappings has the same serialized value in both."""
    names = first.keys() & second.keys()
    first_values = {name: first[name] for name in names}
    second_values = {name: second[name] for name in names}
    return serialize_fields(first_values) == serialize_fields(second_values)


class Candidate:
    """The `params` of every predictor, and a `label` for reports. Equality ignores the label.

    `program` is a copy of the student with other models, which the params then apply to.
    """

    def __init__(self, params: Params, label: str, program: Module | None = None) -> None:
        self.program = program
        self.params = params
        self.label = label

    def with_changes(self, label: str, changes: Mapping[str, Mapping[str, object]]) -> Candidate:
        """Return a new candidate with `changes` applied, by predictor path and parameter name."""
        return Candidate(self.params | changes, label, self.program)

    def without_classifier(self, path: str) -> Candidate:
        """Return a candidate in which the model answers every call of the predictor at `path`."""
        classifier = self.params[path].classifier
        if classifier is None:
            return self
        return self.with_changes(f"{self.label}, with no classifier", {path: {"classifier": classifier.to_disabled()}})

    def get_params_for_row(self, row: TrainingRow) -> Params:
        """Return the params without the demos that were derived from `row`."""
        changes = {}
        for path, params in self.params.items():
            demos = params.demos or ()
            other_demos = [demo for demo in demos if not is_derived_from(row, demo)]
            if len(other_demos) < len(demos):
                changes[path] = {"demos": other_demos}
        return self.params | changes if changes else self.params

    @cached_property
    def _key(self) -> Hashable:
        return tuple(
            (compute_digest(_serialize_params(params)), params.nearest, params.classifier)
            for params in self.params.values()
        )

    @cached_property
    def prompt_length(self) -> float:
        """The approximate number of characters that this candidate adds to the program's prompts."""
        total = 0.0
        for params in self.params.values():
            total += len(_serialize_params(params))
            if params.nearest and params.nearest.pool:
                sample = params.nearest.pool[:POOL_SAMPLE_SIZE]
                sample_length = sum(len(serialize_fields(get_row_fields(demo))) for demo in sample)
                total += params.nearest.k * sample_length / len(sample)
        return total

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and self._key == other._key and self.program is other.program

    def __hash__(self) -> int:
        return hash(self._key)


def build_program(template: Module, params: Params) -> Module:
    """Return a frozen copy of `template` with a candidate's `params`, and none of the state that only a search uses."""
    program = params.applied_to(template)
    predictors = dict(program.named_predictors())
    for path, predictor_params in params.items():
        predictor = predictors[path]
        # `template` may be another candidate's program, so a parameter that is None replaces its value too.
        predictor.nearest = predictor_params.nearest
        predictor.tool_descriptions = copy(predictor_params.tool_descriptions)
        classifier = predictor_params.classifier
        if classifier and classifier.is_enabled:
            predictor.classifier = replace(classifier, validation_estimates={})
        else:
            predictor.classifier = None
    return program.freeze()


def _serialize_params(params: PredictorParams) -> str:
    demos = [serialize_fields(get_row_fields(demo)) for demo in params.demos or ()]
    return "\n".join([repr(params.instruction), serialize_fields(params.tool_descriptions or {}), *demos])
