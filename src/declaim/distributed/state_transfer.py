"""The driver's process state that pickling omits, and the functions that restore it on a worker."""

import pickle
import sys
from annotationlib import ForwardRef
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType
from typing import Annotated, Any, Literal, get_args, get_origin

import cloudpickle

from declaim.lm.provider import Endpoint, Provider, registered_factories
from declaim.lm.provider_binding import ProviderBinding
from declaim.lm.rate_limiter import get_endpoint_rate_limiter
from declaim.modules.function_module import iterate_referenced_variables
from declaim.modules.ray_options import ClusterError
from declaim.modules.traversal import ModuleNode, named_predictors
from declaim.signatures.annotations import get_unresolved_annotations
from declaim.signatures.signature import SignatureMeta

# (function, target, state). The worker calls the function with its copy of the target and the driver's state. The
# function may return module overrides.
type StatePatch = tuple[Callable[[Any, Any], Mapping[int, object] | None], object, object]

# (class name, attribute name, referenced variable name, predictor path)
type _PredictorLocation = tuple[str, str, str, str]


def get_state_patches(value: object, is_picklable: Callable[[object], bool]) -> Iterator[StatePatch]:
    """Yield the patches that make a worker's copy of `value` behave like the driver's."""
    if isinstance(value, SignatureMeta):
        yield _restore_instructions, value, value.instructions
    if isinstance(value, ProviderBinding) and not value.is_built_in:
        yield _restore_rate_limiter, value, id(value.rate_limiter)
    if isinstance(value, type) and issubclass(value, ModuleNode):
        predictors = _find_class_predictors(value)
        if predictors:
            yield _build_module_overrides, value, predictors
    if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
        # String annotations are resolved later, so the worker needs the globals that they name.
        annotations = get_unresolved_annotations(value).values()
        names = [name for annotation in annotations for name in _find_annotation_names(annotation)]
        namespace = _get_globals(value)
        variables = {name: namespace[name] for name in names if name in namespace and is_picklable(namespace[name])}
        if variables:
            yield _restore_globals, value, variables


def _restore_instructions(signature: SignatureMeta, instructions: str) -> None:
    if signature.instructions != instructions:
        signature.instructions = instructions


def _restore_rate_limiter(binding: ProviderBinding, key: int) -> None:
    """Share one limiter among the copies of a user's provider, since each batch sends a new copy."""
    binding.rate_limiter = get_endpoint_rate_limiter(key)


def _find_class_predictors(cls: type) -> dict[_PredictorLocation, object]:
    """Return the predictors in the attributes of `cls`, and in the globals that its methods reference."""
    predictors: dict[_PredictorLocation, object] = {}
    for base in cls.__mro__:
        if base.__module__.startswith("declaim."):
            continue
        for attribute, member in list(vars(base).items()):
            with suppress(ValueError):  # It wraps a callable that has no signature.
                variables = (
                    iterate_referenced_variables(member, set()) if type(member) is FunctionType else [("", member)]
                )
                for name, value in variables:
                    for path, predictor in named_predictors(value, skip_data=True):
                        predictors[base.__qualname__, attribute, name, path] = predictor
    return predictors


def _build_module_overrides(cls: type, driver_predictors: Mapping[_PredictorLocation, object]) -> dict[int, object]:
    return {
        id(predictor): driver_predictors[location]
        for location, predictor in _find_class_predictors(cls).items()
        if location in driver_predictors
    }


def _find_annotation_names(annotation: object) -> Iterator[str]:
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        with suppress(SyntaxError):
            yield from compile(annotation, "", "eval").co_names
    elif get_origin(annotation) is Annotated:
        yield from _find_annotation_names(get_args(annotation)[0])
    elif get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from _find_annotation_names(argument)


def _get_globals(value: type | FunctionType) -> dict[str, object]:
    return value.__globals__ if isinstance(value, FunctionType) else vars(sys.modules["__main__"])


def _restore_globals(value: type | FunctionType, variables: Mapping[str, object]) -> None:
    _get_globals(value).update(variables)


class ProviderRegistrations:
    """Repeats the driver's `register_provider` calls when unpickled. It must precede any LM in the pickle."""

    def __reduce__(self) -> tuple[object, ...]:
        factories = dict.fromkeys(registered_factories, b"")
        for prefix in factories:
            with suppress(Exception):  # An unpicklable factory is an error only for a program that uses it.
                factories[prefix] = cloudpickle.dumps(registered_factories[prefix])
        return _register_providers, (factories,)


def _register_providers(factories: Mapping[str, bytes]) -> None:
    for prefix, data in factories.items():
        # Never fall back to a built-in provider that the driver has replaced.
        registered_factories.setdefault(prefix, _reject_unavailable_provider)
        with suppress(Exception):
            registered_factories[prefix] = pickle.loads(data)


def _reject_unavailable_provider(endpoint: Endpoint) -> Provider:
    raise ClusterError(f"The provider registered as {endpoint.prefix!r} cannot be pickled, or loaded on Ray.")
