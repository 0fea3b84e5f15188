"""Find the sub-modules of a program, and their paths.

A *direct* reference goes through modules' instance attributes, lists, tuples, deques, dicts, partials, namespaces and
dataclass fields. Direct references are searched first, so a helper object or a tool never changes a saved path.
"""

import dataclasses
import gc
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

from declaim.modules.object_graph import (
    ATOMIC_TYPES,
    COLLECTION_TYPES,
    get_children,
    get_class_attributes,
    get_instance_attributes,
    has_traversable_attributes,
)
from declaim.runtime.call_log import CallLog

if TYPE_CHECKING:
    from declaim.modules.predict import Predict

_DIRECT_TYPES = (list, tuple, deque, dict, partial, SimpleNamespace)
_SEARCHED_TYPES = (*COLLECTION_TYPES, *_DIRECT_TYPES, MethodType)
MIN_DATA_COLLECTION_LENGTH = 100


class ModuleNode:
    """The interface that traversal requires of a module."""

    is_predictor: ClassVar[bool] = False
    frozen: bool = False
    _shared_attribute_names: ClassVar[tuple[str, ...]] = ()  # attributes that `copy_program` does not traverse

    def _get_child_attributes(self) -> Iterable[tuple[str, object]]:
        """Return `(path segment, value)` for each value that may contain modules. A wrapper's segment is empty."""
        return self._get_copyable_attributes().items()

    def _get_copyable_attributes(self) -> dict[str, object]:
        """Return the initial attributes of a copy. A user's `__getstate__` may omit some, so it is not used."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, CallLog)}

    def get_module_paths(self, target: object) -> dict[int, str]:
        """Return module paths by id. Data collections are searched only if `target` is not found elsewhere."""
        paths = {id(module): path for path, module in named_modules(self, skip_data=True)}
        if id(target) in paths:
            return paths
        return {id(module): path for path, module in named_modules(self)}

    def _detach_state(self) -> None:
        """Stop sharing learned state with the original. Called once on each new copy."""


type _NamedChildren = list[tuple[str, object]]


def _get_named_children(value: Any) -> tuple[_NamedChildren, _NamedChildren]:
    """Return `(path segment, child)` for the direct children of `value`, and for its other children."""
    cls = type(value)
    # A closure gives no path. `copy_program` still follows it, so that a lambda over `self` refers to the copy.
    if cls is FunctionType or cls is CellType:
        return [], []
    if issubclass(cls, ModuleNode):
        attributes = value._get_child_attributes()
        children = [(name and f".{name}", child) for name, child in attributes if type(child) not in ATOMIC_TYPES]
        return children, _get_class_children(value)
    template, keys, values = get_children(value)
    if len(values) >= MIN_DATA_COLLECTION_LENGTH and not _may_contain_module(values):
        return [], []
    if issubclass(cls, set | frozenset):
        values = sorted(values, key=_get_sort_key)
    pairs = zip(keys, values, strict=True)
    children = [(template.format(key), child) for key, child in pairs if type(child) not in ATOMIC_TYPES]
    if issubclass(cls, _DIRECT_TYPES) or (cls is MethodType and isinstance(value.__self__, ModuleNode)):
        return children, []
    if dataclasses.is_dataclass(cls):
        field_segments = {f".{field.name}" for field in dataclasses.fields(cls)}
        return [pair for pair in children if pair[0] in field_segments], children + _get_class_children(value)
    return [], children + _get_class_children(value)


def _get_class_children(value: object) -> _NamedChildren:
    attributes = get_class_attributes(type(value))
    shadowed_names = get_instance_attributes(value) if attributes else ()
    return [(f".{name}", child) for name, child in attributes.items() if name not in shadowed_names]


def _get_sort_key(member: object) -> tuple[str, list[tuple[str, str, str]]]:
    """Return a key that orders the members of a set equally in every process, since their indexes are saved."""
    modules = [module for _, module in named_modules(member, direct_only=True) if module.is_predictor]
    descriptions = [(module.name or "", module.signature.signature, module.instruction) for module in modules]
    return type(member).__name__, descriptions


def _may_contain_module(values: Iterable[object]) -> bool:
    """Search a corpus level by level, building no paths, which is several times faster than `named_modules`."""
    level = list(values)
    visited_ids: set[int] = set()
    visited_types: set[type] = set()
    while level:
        types: set[type] = set(map(type, level))
        if any(issubclass(cls, ModuleNode) for cls in types):
            return True
        container_types = {
            cls
            for cls in types
            if issubclass(cls, _SEARCHED_TYPES) or has_traversable_attributes(cls)  # type: ignore[arg-type]
        }
        if not container_types:
            break
        containers = [value for value in level if type(value) in container_types and id(value) not in visited_ids]
        visited_ids.update(map(id, containers))
        level = gc.get_referents(*containers)
        for cls in container_types - visited_types:
            level += get_class_attributes(cls).values()
        visited_types |= container_types
    return False


def _is_data_collection(value: Any, root: object) -> bool:
    if not issubclass(type(value), COLLECTION_TYPES) or len(value) < MIN_DATA_COLLECTION_LENGTH:
        return False
    first_item = next(iter(get_children(value)[2]))
    return not contains_module(first_item, exclude=root)


def contains_module(value: object, *, exclude: object) -> bool:
    """Return whether `value` is a module or contains one, without traversing `exclude`."""
    return next(named_modules(value, exclude=exclude), None) is not None


def _is_ancestor(module: ModuleNode, root: object) -> bool:
    return any(child is root for _, child in named_modules(module, skip_data=True, direct_only=True))


def named_modules(
    root: object, *, exclude: object = None, skip_data: bool = False, direct_only: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield `(path, module)` once for each module under `root`, depth first.

    Args:
        root: The object to search. Its own path is "self".
        exclude: An object that is neither yielded nor traversed.
        skip_data: Whether to skip each long collection whose first item contains no module.
        direct_only: Whether to follow only direct references.
    """
    visited: dict[int, object] = {id(exclude): exclude}
    stack = [("", root)]
    deferred: deque[tuple[str, object]] = deque()
    is_direct = True
    while stack or (deferred and not direct_only):
        is_direct = is_direct and bool(stack)
        path, value = stack.pop() if stack else deferred.popleft()
        if type(value) in ATOMIC_TYPES or id(value) in visited or (skip_data and _is_data_collection(value, root)):
            continue
        visited[id(value)] = value
        module: Any = value
        if issubclass(type(value), ModuleNode):
            if not is_direct and isinstance(root, ModuleNode) and _is_ancestor(module, root):
                continue  # a back reference, such as an agent's tool that is a method of the agent's parent
            yield path.removeprefix(".") or "self", module
        elif direct_only and issubclass(type(value), set | frozenset):
            continue  # `_get_sort_key` would recurse without end on a member that refers to its set
        direct_children, other_children = _get_named_children(value)
        stack.extend([(path + segment, child) for segment, child in reversed(direct_children)])
        deferred.extend([(path + segment, child) for segment, child in other_children])


def named_predictors(root: object, *, skip_data: bool = False) -> list[tuple[str, Predict[Any]]]:
    """Return `(path, predictor)` for each predictor under `root`. The arguments are those of `named_modules`."""
    return [(path, module) for path, module in named_modules(root, skip_data=skip_data) if module.is_predictor]


def get_tunable_predictors(root: ModuleNode) -> list[tuple[str, Predict[Any]]]:
    """Return the predictors outside every frozen sub-module. `root.frozen` is ignored."""
    frozen_modules = [module for path, module in named_modules(root) if module.frozen and path != "self"]
    frozen_ids = {id(child) for module in frozen_modules for _, child in named_modules(module, exclude=root)}
    return [(path, predictor) for path, predictor in named_predictors(root) if id(predictor) not in frozen_ids]
