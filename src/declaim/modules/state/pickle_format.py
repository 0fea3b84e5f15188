"""Pickle a program without the library's module paths or code, so that both can change between versions."""

import pickle
from types import FunctionType
from typing import Any

import cloudpickle

from declaim.modules.forward_wrapper import get_unwrapped_forward
from declaim.modules.module import Module, prepare_module_class
from declaim.modules.state.pickle_names import get_stored_name, resolve_stored_name


class ProgramPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes each class and function of the library as its stored name."""

    def persistent_id(self, value: object) -> str | None:
        return get_stored_name(value) if isinstance(value, type | FunctionType) else None

    def reducer_override(self, value: object) -> object:
        method = get_unwrapped_forward(value)
        if method is not None:
            return next, (iter([method]),)  # Loads as the user's own method.
        return super().reducer_override(value)


class ProgramUnpickler(pickle.Unpickler):
    """Resolves stored names, and prepares each `Module` subclass that was pickled by value."""

    def persistent_load(self, name: str) -> object:
        return resolve_stored_name(name)

    def find_class(self, module_name: str, name: str) -> Any:
        resolved = super().find_class(module_name, name)
        if not (module_name.startswith("cloudpickle") and name == "_class_setstate"):
            return resolved

        # cloudpickle creates an empty class and sets its attributes afterwards, so `__init_subclass__` saw none.
        def set_class_state(cls: type, state: object) -> None:
            resolved(cls, state)
            if issubclass(cls, Module):
                self.prepare_class(cls)

        return set_class_state

    def prepare_class(self, cls: type[Module]) -> None:
        """Wrap the `forward` and `aforward` of `cls` with this version's code."""
        prepare_module_class(cls)
