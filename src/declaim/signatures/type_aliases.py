"""Expands `type X = ...` aliases, so that no other module has to recognize them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ForwardRef, Literal, TypeAliasType, TypeVar, get_args, get_origin


class _NotExpandableError(Exception):
    """The alias is recursive or has an unresolved name. pydantic resolves it, or reports the name."""


def expand_aliases(annotation: Any) -> Any:
    """Replace each alias in `annotation` with its value. A recursive alias is left unchanged."""
    if not _is_alias(annotation):
        return _map_arguments(annotation, expand_aliases)
    try:
        return _expand_alias(annotation, {}, ())
    except _NotExpandableError, NameError:
        return annotation


def _is_alias(annotation: object) -> bool:
    return isinstance(get_origin(annotation) or annotation, TypeAliasType)


def _expand_alias(annotation: Any, bindings: Mapping[object, object], enclosing_aliases: tuple[object, ...]) -> Any:
    """Expand a part of the value of the last of `enclosing_aliases`, whose type parameters are bound in `bindings`."""

    def expand_argument(argument: object) -> object:
        return _expand_alias(argument, bindings, enclosing_aliases)

    if isinstance(annotation, str | ForwardRef):
        raise _NotExpandableError
    if isinstance(annotation, TypeVar):
        return bindings.get(annotation, annotation)
    if not _is_alias(annotation):
        return _map_arguments(annotation, expand_argument)
    alias = get_origin(annotation) or annotation
    parameters = alias.__type_params__
    if alias in enclosing_aliases or not all(isinstance(parameter, TypeVar) for parameter in parameters):
        raise _NotExpandableError
    arguments = map(expand_argument, get_args(annotation))
    return _expand_alias(alias.__value__, dict(zip(parameters, arguments, strict=False)), (*enclosing_aliases, alias))


def replace_iterables(annotation: Any) -> Any:
    """Replace `Iterable[X]` with `list[X]`. pydantic would return a single-use iterator that validates lazily."""
    annotation = _map_arguments(annotation, replace_iterables)
    if (get_origin(annotation) or annotation) is not Iterable:
        return annotation
    list_type: Any = list
    return list_type[get_args(annotation) or Any]


def _map_arguments(annotation: Any, transform: Callable[[Any], Any]) -> Any:
    """Apply `transform` to the type arguments of `annotation`. If none changes, return the same object."""
    origin: Any = get_origin(annotation)
    if origin is None or origin is Literal:
        return annotation
    arguments = get_args(annotation)
    type_count = 1 if origin is Annotated else len(arguments)  # the other arguments are metadata
    transformed = (*map(transform, arguments[:type_count]), *arguments[type_count:])
    if all(new is old for new, old in zip(transformed, arguments, strict=True)):
        return annotation
    return origin[transformed]
