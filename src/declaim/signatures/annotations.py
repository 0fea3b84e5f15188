"""Reads and resolves annotations. No other module evaluates them.

Annotations are read with `Format.FORWARDREF`, so a name that is imported only under `TYPE_CHECKING` is an error only
where its type is required. String annotations (`from __future__ import annotations`) resolve in the same way.
"""

import dataclasses
import inspect
import sys
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FrameType, NoneType, SimpleNamespace
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

type Namespace = Mapping[str, object]


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return `inspect.signature(function)`, with each undefined name in an annotation left as a `ForwardRef`."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def get_unresolved_annotations(owner: object) -> dict[str, Any]:
    """Return the annotations of a function or of one class body. They can contain strings and `ForwardRef` objects."""
    return get_annotations(owner, format=Format.FORWARDREF)


def resolve_annotations(
    function: Callable[..., object], *, local_names: Namespace | None = None, strict: bool = False
) -> dict[str, Any]:
    """Return the type of each annotated parameter, and the return type under "return". `Annotated` metadata is kept.

    Args:
        function: Any callable. For a class, the result has the types of its members, inherited ones included.
        local_names: Names to look up before the globals of the defining module.
        strict: Raise `NameError` for an annotation that cannot be resolved. By default, that annotation is omitted.
    """
    if isinstance(function, type):
        return _resolve_member_annotations(function, local_names, strict)
    signature = get_signature(function)
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    annotations["return"] = signature.return_annotation
    resolved = {}
    for name, annotation in annotations.items():
        if annotation is signature.empty:
            continue
        try:
            resolved[name] = resolve_annotation(annotation, function, local_names=local_names)
        except NameError, AttributeError, SyntaxError, TypeError:
            if strict:
                raise
    return resolved


def resolve_annotation(annotation: object, owner: object, *, local_names: Namespace | None = None) -> Any:
    """Return the type that one annotation denotes. Raises `NameError` if it contains an undefined name.

    Args:
        annotation: An annotation from `get_signature` or `get_unresolved_annotations`.
        owner: The callable or class that has the annotation.
        local_names: Names to look up before the globals of the module that defines `owner`.
    """
    definition = _unwrap_callable(owner)
    module = inspect.getmodule(definition)
    global_names = getattr(definition, "__globals__", vars(module) if module else {})
    type_parameters = {parameter.__name__: parameter for parameter in getattr(definition, "__type_params__", ())}
    holder = SimpleNamespace(__annotations__={"value": annotation})
    hints = get_type_hints(holder, global_names, {**type_parameters, **(local_names or {})}, include_extras=True)
    return hints["value"]


def _unwrap_callable(function: Any) -> object:
    """Return the object beneath any decorators and `functools.partial` layers."""
    function = inspect.unwrap(function)
    while isinstance(function, partial):
        function = inspect.unwrap(function.func)
    return function


def _resolve_member_annotations(cls: type, local_names: Namespace | None, strict: bool) -> dict[str, Any]:
    if strict:
        return get_type_hints(cls, localns=local_names, include_extras=True)
    hints = get_type_hints(cls, localns=local_names, include_extras=True, format=Format.FORWARDREF)
    return {name: hint for name, hint in hints.items() if not _contains_forward_reference(hint)}


def _contains_forward_reference(annotation: object) -> bool:
    return any(isinstance(part, ForwardRef) for part in walk_types(annotation))


def iter_user_frames() -> Iterator[FrameType]:
    """Yield the calling frames outside this library, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_globals.get("__name__", "").startswith("declaim."):
            yield frame
        frame = frame.f_back


def walk_types(annotation: object) -> Iterator[object]:
    """Yield `annotation` and, recursively, its type arguments."""
    yield annotation
    for argument in get_args(annotation):
        yield from walk_types(argument)


def resolve_local_classes(annotation: object, visited: set[type]) -> None:
    """Resolve, in place, the annotations of each class in `annotation` that is defined inside a function.

    String annotations can name that function's locals, which are accessible only while it runs.
    """
    for cls in walk_types(annotation):
        if isinstance(cls, type) and "<locals>" in cls.__qualname__ and cls not in visited:
            visited.add(cls)
            with suppress(NameError):  # reported with the field's name when the validator is built
                for member_type in _resolve_local_class(cls):
                    resolve_local_classes(member_type, visited)


def _resolve_local_class(cls: type) -> list[object]:
    local_names: dict[str, object] = {cls.__name__: cls}
    for frame in iter_user_frames():
        if cls.__qualname__.startswith(frame.f_code.co_qualname + "."):
            local_names = {**frame.f_locals, **local_names}
    if issubclass(cls, BaseModel):
        cls.model_rebuild(raise_errors=False, _types_namespace=local_names)
        return [field.annotation for field in cls.model_fields.values()]
    if not has_annotated_members(cls):
        return []
    hints = resolve_annotations(cls, local_names=local_names, strict=True)
    cls.__annotations__.update({name: hints[name] for name in cls.__annotations__})
    for name, field in getattr(cls, "__dataclass_fields__", {}).items():
        field.type = hints[name]
    return list(hints.values())


def has_annotated_members(cls: type) -> bool:
    """Return whether `cls` is a dataclass, or a dict or tuple subclass, as every TypedDict and NamedTuple is."""
    return dataclasses.is_dataclass(cls) or issubclass(cls, dict | tuple)


def format_type_name(annotation: object) -> str:
    """Format a type canonically: `Optional[List[Item]]` and `list[Item] | None` both give "list[Item] | None"."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return format_type_name(arguments[0])
    if origin is Literal:
        return f"Literal[{', '.join(sorted(map(repr, arguments)))}]"
    if origin is Union:
        return " | ".join(sorted(map(format_type_name, arguments), key=lambda name: (name == "None", name)))
    if arguments:
        return f"{format_type_name(origin)}[{', '.join(map(format_type_name, arguments))}]"
    if annotation is ...:
        return "..."
    if annotation in (None, NoneType):
        return "None"
    return str(getattr(origin or annotation, "__name__", annotation))
