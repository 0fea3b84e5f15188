"""A predictor's rendered request prefix, and the change detection that invalidates it."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from declaim.core.example import Example, get_row_fields
from declaim.modules.state.params import Demo
from declaim.runtime.thread_context import create_scope_variable

if TYPE_CHECKING:
    from declaim.adapters.adapter import Adapter
    from declaim.modules.predict import Predict
    from declaim.signatures.signature import Signature

# `Refine`'s advice for each predictor. It is appended after the inputs, so the cached prefix stays valid.
critic_advice: ContextVar[Mapping[Predict[Any], str] | None] = create_scope_variable("declaim.advice", None)


class MutationDetector:
    """Detect in-place changes by keeping a shallow copy of each mutable object under a value.

    Python compares container items by identity before equality, so comparing all of them is one pass in C.
    """

    __slots__ = ("_container_copies", "_containers", "_dataclass_fields", "_model_copies", "_models")

    def __init__(self, root: object) -> None:
        self._containers: list[list[object] | set[object] | dict[str, object]] = []
        self._models: list[BaseModel] = []
        self._dataclass_fields: list[tuple[object, str, object]] = []
        visited_ids: set[int] = set()
        stack = [root]
        while stack:
            value = stack.pop()
            if id(value) not in visited_ids:
                visited_ids.add(id(value))
                stack.extend(self._track_value(value))
        self._container_copies = [container.copy() for container in self._containers]
        self._model_copies = [vars(model).copy() for model in self._models]

    def _track_value(self, value: object) -> Iterable[object]:
        """Record `value` if it is mutable, and return its children."""
        if isinstance(value, list | set | dict):
            self._containers.append(value)
            return value.values() if isinstance(value, dict) else value
        if isinstance(value, Example | BaseModel):
            if isinstance(value, BaseModel) and value.model_config.get("validate_assignment"):
                self._models.append(value)  # each assignment replaces its `__dict__`
            else:
                self._containers.append(vars(value))
            return vars(value).values()
        if dataclasses.is_dataclass(value_type := type(value)):
            fields = [(value, field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value_type)]
            self._dataclass_fields += fields
            return [field_value for _, _, field_value in fields]
        return value if isinstance(value, tuple) else ()

    def is_unchanged(self) -> bool:
        """Return whether every tracked object still equals its copy."""
        try:
            if self._containers != self._container_copies:
                return False
            if self._models and list(map(vars, self._models)) != self._model_copies:
                return False
        except ValueError:  # comparing a replaced array gives no single truth value
            return False
        if not self._dataclass_fields:
            return True
        return all(getattr(instance, name, None) is value for instance, name, value in self._dataclass_fields)


class CachedPrompt:
    """The fixed prefix of a predictor's requests, valid until one of its sources changes."""

    __slots__ = ("_demos", "_instruction", "_mutation_detector", "adapter", "prefix", "signature")

    def __init__(self, adapter: Adapter, signature: type[Signature], instruction: str, demos: Sequence[Demo]) -> None:
        self.adapter = adapter
        self.signature = signature
        self._instruction = instruction
        self._demos = demos
        self._mutation_detector = MutationDetector(demos)
        self.prefix = adapter.prefix(signature, instruction, [get_row_fields(demo) for demo in demos])

    def is_valid_for(
        self, adapter: Adapter, signature: type[Signature], instruction: str, demos: Sequence[Demo]
    ) -> bool:
        """Return whether the prefix was rendered from these arguments, and `demos` is unchanged since."""
        return (
            self.adapter is adapter
            and self.signature is signature
            and self._instruction == instruction
            and self._demos is demos
            and self._mutation_detector.is_unchanged()
        )


def warn_about_unlabeled_demos(predictor: Predict[Any], demos: Sequence[Demo]) -> None:
    """Warn about demos that have no output field. They are not an error, since predictors may share one list."""
    if not demos:
        return
    output_fields = predictor.demo_signature.output_fields.values()
    output_names = {name for field in output_fields for name in (field.name, field.key)} | {"next_tool_name"}
    unlabeled = [demo for demo in map(get_row_fields, demos) if output_names.isdisjoint(demo)]
    if unlabeled:
        warnings.warn(
            f"{predictor!r} omits {len(unlabeled)} of its {len(demos)} demo(s), which have none of its output fields. "
            f"The first has the fields: {', '.join(map(str, unlabeled[0]))}.",
            stacklevel=2,
        )
