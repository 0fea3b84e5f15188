"""Detects errors in a field declaration that pydantic would report only at call time, or not at all."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from decimal import Decimal
from typing import Annotated, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import PydanticUndefined, ValidationError

from declaim.core.errors import SignatureError
from declaim.signatures.annotations import has_annotated_members, resolve_annotations, resolve_local_classes, walk_types
from declaim.signatures.fields import Field, SignatureField
from declaim.signatures.json_schema import build_type_adapter
from declaim.signatures.type_aliases import expand_aliases

_COLLECTION_TYPES = (list, tuple, set, frozenset, dict)
_UNSIZED_TYPES = (int, float, bool, Decimal, date)
_INCOMPATIBLE_TYPES = {
    **dict.fromkeys(("gt", "ge", "lt", "le", "multiple_of"), (str, *_COLLECTION_TYPES)),
    **dict.fromkeys(("min_length", "max_length"), _UNSIZED_TYPES),
    "pattern": (*_UNSIZED_TYPES, *_COLLECTION_TYPES),
}
_BOUND_PAIRS = (("ge", "le"), ("gt", "le"), ("ge", "lt"), ("gt", "lt"), ("min_length", "max_length"))


def validate_field(owner: str, field: SignatureField) -> SignatureField:
    """Return `field` with its default converted to the declared type. Raises `SignatureError` if it is invalid."""
    qualified_name = f"{owner}.{field.name}"
    resolve_local_classes(field.annotation, set())
    if field.role == "output":
        for cls in _walk_classes(field.annotation, set()):
            if getattr(cls, "input_only", False) is True:
                raise SignatureError(f"{qualified_name} is an output, but {cls.__name__} is an input-only type.")
    _validate_constraints(qualified_name, field)
    if any(getattr(item, "alias", None) for item in getattr(field.annotation, "__metadata__", ())):
        raise SignatureError(
            f"{qualified_name} has an alias in its type. Pass alias= to InputField or OutputField instead."
        )
    default = field.default
    if default is PydanticUndefined or default is None or type(default) is field.annotation:
        return field
    # As in pydantic, a default need not meet the constraints: `""` may mean "not provided".
    adapter = build_type_adapter(owner, {"default": Field(field.name, field.annotation)})
    try:
        return replace(field, default=adapter.validate_python({"default": default})["default"])
    except ValidationError as error:
        raise SignatureError(
            f"The default of {qualified_name}, {default!r}, does not match its type: {error.errors()[0]['msg']}."
        ) from None


def _walk_classes(annotation: object, visited: set[type]) -> Iterator[type]:
    """Yield the classes in a type and, recursively, in the fields of those classes."""
    for cls in walk_types(expand_aliases(annotation)):
        if isinstance(cls, type) and cls not in visited:
            visited.add(cls)
            yield cls
            member_types: list[object] = []
            if issubclass(cls, BaseModel):
                member_types = [member.annotation for member in cls.model_fields.values()]
            elif has_annotated_members(cls):
                with suppress(NameError):  # left for pydantic to resolve or report
                    member_types = list(resolve_annotations(cls, strict=True).values())
            for member in member_types:
                yield from _walk_classes(member, visited)


def _validate_constraints(qualified_name: str, field: Field) -> None:
    constraints = {name: value for name, value in field.constraints.items() if value is not None}
    for name in constraints:
        for cls in _iter_union_origins(field.annotation):
            if isinstance(cls, type) and cls in _INCOMPATIBLE_TYPES.get(name, ()):
                hint = "Change the type, or constrain the items: list[Annotated[int, Field(ge=0)]]."
                raise SignatureError(f"{qualified_name} has {name}=, which does not apply to {cls.__name__}. {hint}")
    for lower_name, upper_name in _BOUND_PAIRS:
        lower = constraints.get(lower_name)
        upper = constraints.get(upper_name)
        if not isinstance(lower, int | float | Decimal) or not isinstance(upper, int | float | Decimal):
            continue
        is_exclusive = lower_name == "gt" or upper_name == "lt"
        if lower > upper or (lower == upper and is_exclusive):
            raise SignatureError(
                f"No value of {qualified_name} can satisfy both {lower_name}={lower} and {upper_name}={upper}."
            )


def _iter_union_origins(annotation: object) -> Iterator[object]:
    """Yield the outermost class of each member of a union."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _iter_union_origins(get_args(annotation)[0])
    elif origin is Union:
        for member in get_args(annotation):
            yield from _iter_union_origins(member)
    else:
        yield origin or annotation
