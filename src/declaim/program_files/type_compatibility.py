"""Static comparison of field types."""

from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

from declaim.signatures.labels import get_union_members, list_labels


def is_assignable(source: object, target: object) -> bool:
    """Return whether every value of the type `source` is a value of `target`. `Any` is left to run-time validation."""
    if source == target or source is Any or target is Any:
        return True
    source_members = get_union_members(source)
    target_members = get_union_members(target)
    if len(source_members) > 1:
        return all(is_assignable(member, target) for member in source_members)
    [source] = source_members
    if get_origin(source) is Literal:
        # The type is part of the key, because True == 1.
        allowed = {(type(label), label) for member in target_members for label in list_labels(member)}
        return all((type(label), label) in allowed or is_assignable(type(label), target) for label in get_args(source))
    if len(target_members) > 1:
        return any(is_assignable(source, member) for member in target_members)
    return _is_class_assignable(source, target_members[0])


def _is_class_assignable(source: object, target: object) -> bool:
    source_class = get_origin(source) or source
    target_class = get_origin(target) or target
    if source_class is int and target_class is float:
        return True
    if not (isinstance(source_class, type) and isinstance(target_class, type)):
        return False
    if not issubclass(source_class, target_class) or (source_class, target_class) in ((bool, int), (str, Sequence)):
        return False
    source_arguments = get_args(source)
    target_arguments = get_args(target)
    if not source_arguments or not target_arguments:
        return True
    if target_arguments[1:] == (...,) or (source_class is tuple and target_class is not tuple):
        return all(argument is ... or is_assignable(argument, target_arguments[0]) for argument in source_arguments)
    if len(source_arguments) != len(target_arguments):
        return False
    return all(map(is_assignable, source_arguments, target_arguments, strict=True))
