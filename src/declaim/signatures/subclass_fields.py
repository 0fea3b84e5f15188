"""Serializes the fields that a dataclass subclass adds. pydantic does that only for its own models and dataclasses."""

import dataclasses
from collections.abc import Collection, Mapping

from pydantic_core import to_jsonable_python


def add_subclass_fields(value: object, dumped: object, declared_classes: Collection[type]) -> None:
    """Add to `dumped`, the JSON data of `value`, the fields of each subclass of one of `declared_classes`."""
    pairs: list[tuple[object, object]] = []
    if isinstance(value, Mapping) and isinstance(dumped, dict):
        pairs += zip(value.values(), dumped.values(), strict=False)
    elif isinstance(value, Collection) and isinstance(dumped, list):
        pairs += zip(value, dumped, strict=False)
    elif isinstance(dumped, dict):
        pairs += [(getattr(value, key, None), data) for key, data in dumped.items()]
        for name in _get_added_field_names(value, declared_classes):
            if name not in dumped:
                dumped[name] = to_jsonable_python(getattr(value, name), by_alias=True)
    for item, data in pairs:
        add_subclass_fields(item, data, declared_classes)


def _get_added_field_names(value: object, declared_classes: Collection[type]) -> list[str]:
    if not dataclasses.is_dataclass(value) or hasattr(value, "__pydantic_serializer__"):
        return []
    bases = [cls for cls in declared_classes if isinstance(value, cls)]
    if not bases:
        return []
    # A field of every declared base was either serialized or excluded on purpose.
    inherited_names = set.intersection(*({field.name for field in dataclasses.fields(base)} for base in bases))
    return [field.name for field in dataclasses.fields(value) if field.name not in inherited_names]
