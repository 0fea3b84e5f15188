"""The references that discovery and copying follow from one object to others."""

import builtins
import dataclasses
import sys
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import PurePath
from types import CellType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

ATOMIC_TYPES = frozenset({str, bytes, int, float, bool, type(None)})
IMMUTABLE_MAPPING_TYPES: tuple[Any, ...] = (MappingProxyType, getattr(builtins, "frozendict", MappingProxyType))
COLLECTION_TYPES: tuple[Any, ...] = (list, tuple, deque, dict, set, frozenset, *IMMUTABLE_MAPPING_TYPES)
# Apart from these, the library's and the standard library's classes hold no user's module: LMs, loggers, threads.
_CONTAINER_MODULE_PREFIXES = ("collections", "declaim.tools.", "declaim.agents.loop_config", "declaim.core.example")


def is_application_code(module_name: str, path: str | None, packages: Collection[str] = ()) -> bool:
    """Return whether the module at `path` is in one of `packages`, or is not part of an installed distribution."""
    package = module_name.partition(".")[0]
    if package == "declaim" or package in sys.stdlib_module_names:
        return False
    return package in packages or {"site-packages", "dist-packages"}.isdisjoint(PurePath(path or "").parts)


def _is_library_class(cls: type) -> bool:
    package = str(cls.__module__).partition(".")[0]
    return package == "declaim" or package in sys.stdlib_module_names


@lru_cache(maxsize=1024)
def has_traversable_attributes(cls: type) -> bool:
    """Return whether the attributes of an instance of `cls` may refer to a user's modules."""
    if issubclass(cls, type):
        return False
    if cls is SimpleNamespace or dataclasses.is_dataclass(cls):
        return True
    return not _is_library_class(cls) or cls.__module__.startswith(_CONTAINER_MODULE_PREFIXES)


@lru_cache(maxsize=1024)
def _get_slots(cls: type) -> dict[str, MemberDescriptorType]:
    members = (member for base in cls.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    return {name: slot for name, slot in members if type(slot) is MemberDescriptorType and not name.startswith("__")}


def get_instance_attributes(value: object) -> dict[str, object]:
    """Return the attributes in the `__dict__` and the slots of `value`, without calling its `__getattr__`."""
    attributes: dict[str, object] = {}
    with suppress(AttributeError, TypeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    cls: type = type(value)
    for name, slot in _get_slots(cls).items():
        with suppress(AttributeError):  # the slot is not assigned
            attributes[name] = slot.__get__(value)
    return attributes


@lru_cache(maxsize=1024)
def _get_user_bases(cls: type) -> tuple[type, ...]:
    bases = (base for base in reversed(cls.__mro__) if not _is_library_class(base))
    return tuple(base for base in bases if not str(base.__module__).startswith("pydantic."))


def get_class_attributes(cls: type) -> dict[str, object]:
    """Return the data attributes that `cls` and its bases define, outside the library's own classes."""
    attributes = {name: value for base in _get_user_bases(cls) for name, value in vars(base).items()}
    return {
        name: value
        for name, value in attributes.items()
        if not name.startswith("__") and type(value) not in ATOMIC_TYPES and not hasattr(type(value), "__get__")
    }


def get_children(value: Any) -> tuple[str, Iterable[Any], Collection[object]]:
    """Return a path segment template, the keys that fill it, and the objects that the instance `value` refers to."""
    cls: type = type(value)  # `isinstance` would evaluate a lazy proxy, through its `__class__`
    if issubclass(cls, (list, tuple, deque, set, frozenset)):
        return "[{}]", range(len(value)), value
    if issubclass(cls, (dict, *IMMUTABLE_MAPPING_TYPES)):
        return "['{}']", value.keys(), value.values()
    if issubclass(cls, partial):
        return "{}", ("", ".args", ".keywords"), (value.func, value.args, value.keywords)
    if cls is MethodType:
        return "{}", ("",), (value.__self__,)
    if cls is FunctionType:
        return ".{}", value.__code__.co_freevars, value.__closure__ or ()
    if cls is CellType and value != CellType():
        return "{}", ("",), (value.cell_contents,)
    if has_traversable_attributes(cls):  # type: ignore[arg-type]
        attributes = get_instance_attributes(value)
        return ".{}", attributes.keys(), attributes.values()
    return "", (), ()
