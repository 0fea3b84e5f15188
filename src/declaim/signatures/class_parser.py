"""Parses the fields and validators that a class body declares."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, get_args, get_origin

from declaim.core.errors import SignatureError
from declaim.signatures.annotations import Namespace, get_unresolved_annotations, iter_user_frames, resolve_annotation
from declaim.signatures.compiled import ModelValidator
from declaim.signatures.fields import InputField, OutputField, SignatureField
from declaim.signatures.type_aliases import expand_aliases

type DecoratorInfos = dict[str, Any]  # pydantic's private decorator records, by method name

_SYNTAX_HINT = "Write `name: type = InputField()` or `name: type = OutputField()`."


def parse_class_fields(cls: type, body: Namespace) -> dict[str, SignatureField]:
    """Return the fields of one class body in declaration order, without inherited fields."""
    _reject_malformed_fields(cls, body)
    annotations = get_unresolved_annotations(cls)
    assigned = {name: value for name, value in body.items() if isinstance(value, SignatureField)}
    names = [*annotations] if assigned.keys() <= annotations.keys() else [*assigned, *annotations]
    fields = {}
    for name in dict.fromkeys(names):
        if name not in annotations:
            fields[name] = assigned[name].bind_name(name)
            continue
        annotation = annotations[name]
        if name not in assigned and (name.startswith("_") or "ClassVar" in str(annotation)[:20]):
            continue
        if name in assigned and annotation is assigned[name]:
            annotation = name  # in a mixin's `date: date = ...`, the annotation evaluates to the class attribute
        annotation, inline_field = _split_inline_field(_resolve_field_type(annotation, cls, name))
        if name in assigned:
            fields[name] = assigned[name].bind_name(name, annotation)
        elif inline_field:
            default = body.get(name, inline_field.default)
            fields[name] = replace(inline_field.bind_name(name, annotation), default=default)
        elif get_origin(annotation) is not ClassVar and hasattr(cls, "_compiled"):
            raise SignatureError(f"{cls.__name__}.{name} is neither an input nor an output. {_SYNTAX_HINT}")
    return fields


def _reject_malformed_fields(cls: type, body: Namespace) -> None:
    for name, value in body.items():
        if isinstance(value, SignatureField):
            continue
        element = value[0] if isinstance(value, tuple) and value else value
        if element is InputField or element is OutputField or isinstance(element, SignatureField):
            raise SignatureError(f"{cls.__name__}.{name} is missing parentheses or ends in a comma. {_SYNTAX_HINT}")


def _split_inline_field(annotation: object) -> tuple[object, SignatureField | None]:
    """Split `Annotated[int, OutputField()]` into the type and the field."""
    expanded = expand_aliases(annotation)
    arguments = get_args(expanded) if get_origin(expanded) is Annotated else ()
    field = next((argument for argument in arguments if isinstance(argument, SignatureField)), None)
    if field is None:
        return annotation, None
    remaining = tuple(argument for argument in arguments if argument is not field)
    if len(remaining) == 1:
        return remaining[0], field
    return Annotated[remaining], field


def _resolve_field_type(annotation: object, cls: type, name: str) -> object:
    if isinstance(annotation, type) and not get_args(annotation):
        return annotation
    scope = {key: value for key, value in vars(cls).items() if not isinstance(value, SignatureField)}
    for outer_scope in _iter_enclosing_scopes(cls):
        scope = {**outer_scope, **scope}
    try:
        return resolve_annotation(annotation, cls, local_names=scope)
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise SignatureError(
            f"The type of {cls.__name__}.{name} cannot be resolved: {error}. "
            "Define or import it before the signature, outside `if TYPE_CHECKING`."
        ) from None


def _iter_enclosing_scopes(cls: type) -> Iterator[Namespace]:
    """Yield the namespaces that are visible to the class statement, innermost first."""
    global_names: Namespace | None = None
    for frame in iter_user_frames():
        if frame.f_globals.get("__name__", "builtins") == cls.__module__:
            global_names = global_names or frame.f_globals
            if cls.__qualname__.startswith(frame.f_code.co_qualname + "."):
                yield frame.f_locals
            elif frame.f_code.co_name == "<module>":
                yield frame.f_locals
                break
    yield global_names or getattr(sys.modules.get(cls.__module__), "__dict__", {})


def extract_decorators(body: dict[str, Any]) -> DecoratorInfos:
    """Unwrap the methods in `body` that have a pydantic decorator, and return the decorators' arguments."""
    proxies = {name: value for name, value in body.items() if type(value).__name__ == "PydanticDescriptorProxy"}
    body.update({name: proxy.wrapped for name, proxy in proxies.items()})
    return {name: proxy.decorator_info for name, proxy in proxies.items()}


def apply_decorators(cls: type, fields: dict[str, SignatureField], decorators: DecoratorInfos) -> list[ModelValidator]:
    """Add each `@field_validator` to its entries in `fields`, and return the model validators."""
    model_validators: list[ModelValidator] = []
    for method_name, info in decorators.items():
        import pydantic

        qualified_name = f"{cls.__name__}.{method_name}"
        info_type = type(info).__name__
        if info_type == "ModelValidatorDecoratorInfo" and info.mode == "after":
            model_validators.append((cls, getattr(cls, method_name)))
            continue
        if info_type != "FieldValidatorDecoratorInfo":
            raise SignatureError(
                f'{qualified_name}: a signature supports only @field_validator and @model_validator(mode="after").'
            )
        validator_class = getattr(pydantic, f"{info.mode.title()}Validator")
        validator = validator_class(getattr(cls, method_name))
        field_names = list(fields) if "*" in info.fields else info.fields
        for name in field_names:
            if name in fields:
                fields[name] = replace(fields[name], validators=(*fields[name].validators, validator))
            elif info.check_fields is not False:
                raise SignatureError(f"{qualified_name} validates {name!r}, but the fields are: {', '.join(fields)}.")
    return model_validators
