"""Copy a program: its modules and the user's data, but not the models, clients and other resources that it uses."""

import sys
from array import array
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from enum import Enum, auto
from functools import lru_cache, partial, update_wrapper
from io import BytesIO, StringIO
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from pydantic import BaseModel

from declaim.core.example import Example
from declaim.modules.object_graph import (
    ATOMIC_TYPES,
    COLLECTION_TYPES,
    IMMUTABLE_MAPPING_TYPES,
    get_children,
    get_class_attributes,
    is_application_code,
)
from declaim.modules.traversal import ModuleNode, contains_module, named_modules

_CALLABLE_TYPES = (partial, MethodType, FunctionType)
_IMMUTABLE_TYPES = (tuple, frozenset, *IMMUTABLE_MAPPING_TYPES)
_STATELESS_BASE_MODULES = frozenset({"abc", "typing", "collections", "collections.abc"})


class _CopyPolicy(Enum):
    DATA = auto()  # copied member by member
    DEEPCOPY = auto()  # copied by `copy.deepcopy`
    REFERENCE = auto()  # copied only if it refers to a copied object: a function, a tool
    RESOURCE = auto()  # shared, unless it holds a module: a client, a connection


@lru_cache(maxsize=1024)
def _get_copy_policy(cls: type, packages: frozenset[str]) -> _CopyPolicy:
    if issubclass(cls, (*COLLECTION_TYPES, SimpleNamespace, Example)):
        return _CopyPolicy.DATA
    if issubclass(cls, BaseModel | bytearray | array | BytesIO | StringIO):
        return _CopyPolicy.DEEPCOPY
    has_library_base = any(str(base.__module__).startswith("declaim.") for base in cls.__mro__)
    if has_library_base or issubclass(cls, (*_CALLABLE_TYPES, CellType)):
        return _CopyPolicy.REFERENCE
    if hasattr(cls, "__deepcopy__"):
        return _CopyPolicy.DEEPCOPY
    if cls is object or hasattr(cls, "__del__"):  # a copy's finalizer would close the original's resources
        return _CopyPolicy.RESOURCE
    for base in cls.__mro__[:-1]:
        module_name = str(base.__module__)
        path = getattr(sys.modules.get(module_name), "__file__", None)
        if module_name not in _STATELESS_BASE_MODULES and not is_application_code(module_name, path, packages):
            return _CopyPolicy.RESOURCE
    return _CopyPolicy.DATA


class _Copier:
    """Copies data, and each object from which copied data or a copied module is reachable.

    Args:
        program: The module whose packages count as the user's own code, even if they are installed.
        modules: The modules that are being copied.
        memo: The copies by the original's id, as in `copy.deepcopy`. It has an entry for each of `modules`.
    """

    def __init__(self, program: object, modules: Collection[ModuleNode], memo: dict[int, Any]) -> None:
        self._program = program
        self._packages = frozenset(str(type(module).__module__).partition(".")[0] for module in (program, *modules))
        self._memo = memo
        self._module_ids = {id(module) for module in modules}
        self._children_by_id: dict[int, list[object]] = {}
        self._parent_ids: dict[int, list[int]] = defaultdict(list)
        self._copied_ids: set[int] = set()

    def select_objects(self, root: object, *, copy_data: bool) -> None:
        """Decide which of the objects under `root` `copy_value` copies."""
        pending_ids = list(self._module_ids)
        data_ids: set[int] = set()
        stack = [(root, copy_data)]
        while stack:
            value, is_data = stack.pop()
            if issubclass(type(value), ModuleNode):
                continue
            cls: type = type(value)
            policy = _get_copy_policy(cls, self._packages)
            is_data = is_data and policy in (_CopyPolicy.DATA, _CopyPolicy.DEEPCOPY)
            if id(value) in data_ids or (id(value) in self._children_by_id and not is_data):
                continue
            if is_data:
                data_ids.add(id(value))
                if not issubclass(cls, _IMMUTABLE_TYPES):
                    pending_ids.append(id(value))
            children = self._children_by_id[id(value)] = self._list_children(value, policy)
            for child in children:
                if type(child) not in ATOMIC_TYPES:
                    self._parent_ids[id(child)].append(id(value))
                    stack.append((child, is_data))
        while pending_ids:
            self._copied_ids.add(pending_ids[-1])
            pending_ids.extend(self._parent_ids.pop(pending_ids.pop(), ()))

    def _list_children(self, value: object, policy: _CopyPolicy) -> list[object]:
        is_opaque = policy in (_CopyPolicy.DEEPCOPY, _CopyPolicy.RESOURCE)
        if is_opaque and not contains_module(value, exclude=self._program):
            return []
        return list(get_children(value)[2])

    def copy_value(self, value: Any) -> Any:
        """Return the copy of `value`, or `value` if it is shared."""
        if id(value) not in self._copied_ids:
            return value
        if id(value) in self._memo:
            return self._memo[id(value)]
        self._memo.setdefault(id(self._memo), []).append(value)  # keeps its id from being reused, as `deepcopy` does
        cls: type = type(value)
        children = self._children_by_id[id(value)]
        if not children and _get_copy_policy(cls, self._packages) is _CopyPolicy.DEEPCOPY:
            with suppress(TypeError, RuntimeError):  # it holds a lock, a connection or a tensor with a gradient
                return deepcopy(value, self._memo)
            if not isinstance(value, BaseModel):
                return value
            children = list(get_children(value)[2])
            self.select_objects(children, copy_data=True)
        if issubclass(cls, (*_IMMUTABLE_TYPES, *_CALLABLE_TYPES)):
            return self._memo.setdefault(id(value), _rebuild_immutable(value, list(map(self.copy_value, children))))
        container = self._memo[id(value)] = _create_container(value)  # before its children, so that cycles terminate
        _set_children(container, value, list(map(self.copy_value, children)))
        self.copy_class_attributes(value, container)
        return container

    def copy_class_attributes(self, original: object, instance_copy: object) -> None:
        """Give `instance_copy` its own copy of each class attribute of `original` that holds a copied module."""
        if not self._module_ids or not hasattr(instance_copy, "__dict__"):
            return
        for name, value in get_class_attributes(type(original)).items():
            if name not in vars(instance_copy) and contains_module(value, exclude=self._program):
                self.select_objects(value, copy_data=False)
                vars(instance_copy)[name] = self.copy_value(value)


def copy_program[N: ModuleNode](root: N, memo: dict[int, Any] | None = None, *, copy_data: bool = True) -> N:
    """Copy each module under `root`, and the user's data in their attributes.

    Args:
        root: The program to copy.
        memo: The memo of an enclosing `copy.deepcopy` call.
        copy_data: If False, only the objects that hold a module are copied.
    """
    if memo is None:
        memo = {}
    all_modules = [module for _, module in named_modules(root)]
    modules = [module for module in all_modules if id(module) not in memo]
    memo.update({id(module): object.__new__(type(module)) for module in modules})
    memo.setdefault(id(memo), []).extend(modules)
    states = [module._get_copyable_attributes() for module in modules]
    traversed_states = [
        {name: value for name, value in state.items() if name not in module._shared_attribute_names}
        for module, state in zip(modules, states, strict=True)
    ]
    copier = _Copier(root, all_modules, memo)
    copier.select_objects(traversed_states, copy_data=copy_data)
    for module, state, traversed_state in zip(modules, states, traversed_states, strict=True):
        module_copy = memo[id(module)]
        vars(module_copy).update(state | copier.copy_value(traversed_state))
        copier.copy_class_attributes(module, module_copy)
        module_copy._detach_state()
    root_copy: N = memo[id(root)]
    return root_copy


def copy_inputs(program: object, inputs: Mapping[str, object]) -> dict[str, object]:
    """Return a copy of `inputs` that `program` may mutate. Modules and resources in it are shared."""
    values = dict(inputs)
    if ATOMIC_TYPES.issuperset(map(type, values.values())):
        return values
    copier = _Copier(program, (), {})
    copier.select_objects(values, copy_data=True)
    copied_values: dict[str, object] = copier.copy_value(values)
    return copied_values


def _create_container(value: Any) -> object:
    if type(value) is CellType:
        return CellType()
    if isinstance(value, (*COLLECTION_TYPES, SimpleNamespace, BaseModel, Example)):
        return copy(value)
    try:
        return object.__new__(type(value))  # `copy` would run a `__getstate__` that omits attributes
    except TypeError:  # an extension type
        return copy(value)


def _rebuild_immutable(value: Any, children: list[Any]) -> object:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), children)
    if isinstance(value, frozenset):
        return frozenset.__new__(type(value), children)
    if isinstance(value, IMMUTABLE_MAPPING_TYPES):
        return type(value)(dict(zip(value, children, strict=True)))
    if isinstance(value, partial):
        return partial(children[0], *children[1], **children[2])
    if isinstance(value, MethodType):
        return MethodType(value.__func__, children[0])
    function = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, tuple(children))
    function.__kwdefaults__ = value.__kwdefaults__
    return update_wrapper(function, value)


def _set_children(container: Any, original: object, children: list[object]) -> None:
    if type(container) is CellType:
        container.cell_contents = children[0]
    elif isinstance(container, set):
        container.clear()
        container.update(children)
    elif isinstance(container, deque):
        container.clear()
        container.extend(children)
    else:
        for key, child in zip(list(get_children(original)[1]), children, strict=True):
            if isinstance(container, list | dict):
                container[key] = child
            else:
                object.__setattr__(container, key, child)
