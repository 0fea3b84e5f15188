"""Types that are a finite set of labels: `Literal`, `Enum`, `bool` and their unions."""

from collections.abc import Mapping, Sequence
from enum import Enum
from types import NoneType
from typing import Annotated, Literal, Union, get_args, get_origin

from declaim.core.serialization import to_json_value
from declaim.signatures.fields import Field


def list_labels(annotation: object) -> list[object]:
    """Return every value of the type `annotation`, or an empty list if it is not a finite set of labels."""
    labels: list[object] = []
    for member in get_union_members(annotation):
        if get_origin(member) is Literal:
            labels += get_args(member)
        elif member is bool:
            labels += [True, False]
        elif member is NoneType:
            labels.append(None)
        elif isinstance(member, type) and issubclass(member, Enum):
            labels += member
        else:
            return []
    return labels


def dump_valid_labels(fields: Mapping[str, Field]) -> dict[str, list[object]]:
    """Return the labels of each field as JSON data. The list is empty if the field is not a finite set of labels."""
    return {name: [*map(to_json_value, list_labels(field.annotation))] for name, field in fields.items()}


def format_label(label: object) -> str:
    """Return the text of a label: the value of an enum member, with JSON's spelling of None, True and False."""
    value = label.value if isinstance(label, Enum) else label
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def get_union_members(annotation: object) -> Sequence[object]:
    """Return the members of a union, or `annotation` alone, without `Annotated` metadata."""
    if get_origin(annotation) is Annotated:
        return get_union_members(get_args(annotation)[0])
    if get_origin(annotation) is Union:
        return [member for argument in get_args(annotation) for member in get_union_members(argument)]
    return [annotation]
