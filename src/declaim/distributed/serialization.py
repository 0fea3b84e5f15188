"""Pickling that preserves object identity across processes, and excludes credentials.

The driver and the worker hold the same list of a program's modules, LMs, tools and classes. Later messages refer to
them by index, so a result is an instance of the driver's own class, and a span's owner is the driver's module.
"""

import dataclasses
import io
import os
import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import _lru_cache_wrapper, lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from declaim.core.errors import DeclaimError
from declaim.core.example import Example, Prediction
from declaim.core.metadata import ToolResult
from declaim.distributed.state_transfer import get_state_patches
from declaim.lm.lm import LM
from declaim.lm.provider_binding import Credentials, ProviderBinding, externalize_credentials
from declaim.lm.wire.hosts import HOSTS
from declaim.modules.function_module import FunctionModule, iterate_referenced_variables
from declaim.modules.object_graph import ATOMIC_TYPES
from declaim.modules.ray_options import ClusterError
from declaim.modules.traversal import ModuleNode, named_modules
from declaim.runtime.budget import Budget
from declaim.runtime.thread_context import use_context_value
from declaim.tools.tool import Tool
from declaim.tracing.snapshot import make_picklable
from declaim.tracing.trace import Span

_shared_objects: ContextVar[Sequence[object]] = ContextVar("declaim.distributed.shared_objects")


class WorkerTraceback(Exception):
    """The traceback of an error that was raised on a Ray worker."""


class WorkerSecrets(NamedTuple):
    """The credentials and environment variables of the LMs in a pickle. They are sent separately from it."""

    credentials: Credentials
    environment: dict[str, str | None]

    def __repr__(self) -> str:
        return "WorkerSecrets(...)"  # Error reporters print local variables.


class SerializedValue(NamedTuple):
    """A pickle for a worker. `registry` is the registry that the worker has after loading it."""

    data: bytes
    secrets: WorkerSecrets | None
    registry: SharedObjectRegistry


class SharedObjectRegistry:
    """The objects that exist on both the driver and a worker.

    Args:
        objects: The shared objects, in the same order in both processes.
        module_overrides: On a worker, the driver's predictors, keyed by the id() of their imported copies.
    """

    def __init__(self, objects: Sequence[object] = (), module_overrides: Mapping[int, Any] | None = None) -> None:
        self.objects = objects
        self.module_overrides = module_overrides or {}
        self.indexes_by_id = {id(value): index for index, value in enumerate(objects)}
        self.has_budget = any(isinstance(value, Budget) for value in objects)

    def __contains__(self, value: object) -> bool:
        return id(value) in self.indexes_by_id

    def serialize_for_worker(self, value: object) -> SerializedValue:
        """Pickle `value`, then lists of state patches up to an empty list, then the newly shared objects."""
        new_objects: list[object] = []
        credentials: Credentials = {}
        file = io.BytesIO()
        pickler = _RegistryPickler(file, self, new_objects)
        with externalize_credentials(credentials):
            pickler.dump(value)
            patched_count = 0
            while patched_count < len(new_objects):  # Pickling a patch can add objects that need patches too.
                unpatched = new_objects[patched_count:]
                patched_count = len(new_objects)
                patches = [patch for target in unpatched for patch in get_state_patches(target, self.is_picklable)]
                if patches:
                    pickler.dump(patches)
            pickler.dump([])
            pickler.dump(new_objects)
        secrets = WorkerSecrets(credentials, _get_provider_environment(new_objects)) if credentials else None
        return SerializedValue(file.getvalue(), secrets, self._with_objects(new_objects, self.module_overrides))

    def deserialize_on_worker(self, data: bytes, secrets: WorkerSecrets | None) -> tuple[Any, SharedObjectRegistry]:
        """Load the output of `serialize_for_worker`. Return the value and the extended registry."""
        unpickler = pickle.Unpickler(io.BytesIO(data))
        module_overrides = dict(self.module_overrides)
        with (
            externalize_credentials(secrets.credentials if secrets else {}),
            use_context_value(_shared_objects, self.objects),
        ):
            value = unpickler.load()
            while patches := unpickler.load():
                for apply_patch, target, state in patches:
                    module_overrides.update(apply_patch(target, state) or {})
            new_objects = unpickler.load()
        for new_object in new_objects:
            if isinstance(new_object, FunctionModule):
                _validate_predictors_were_sent(new_object)
        return value, self._with_objects(new_objects, module_overrides)

    def _with_objects(self, new_objects: list[object], module_overrides: Mapping[int, object]) -> SharedObjectRegistry:
        if not new_objects:
            return self
        return SharedObjectRegistry([*self.objects, *new_objects], module_overrides)

    def dumps(self, value: object) -> bytes:
        """Pickle `value`, with each shared object as its index."""
        file = io.BytesIO()
        _RegistryPickler(file, self, None).dump(value)
        return file.getvalue()

    def dumps_outcome(self, value: object) -> bytes:
        """Pickle `value`, with the cause and traceback of each error. An unpicklable error is replaced."""
        file = io.BytesIO()
        _OutcomePickler(file, self, None).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        """Load the output of `dumps` or `dumps_outcome`."""
        with use_context_value(_shared_objects, self.objects):
            return pickle.loads(data)

    def is_picklable(self, value: object) -> bool:
        if type(value) not in ATOMIC_TYPES and id(value) not in self.indexes_by_id:
            try:
                self.dumps(value)
            except Exception:  # noqa: BLE001 - a value's pickling hooks can raise anything
                return False
        return True

    def make_error_picklable(self, error: BaseException) -> BaseException:
        """Return `error` if it survives a round trip, or else a `DeclaimError` with its type and message."""
        try:
            self.loads(self.dumps(error))
        except Exception:  # noqa: BLE001 - a value's pickling hooks can raise anything
            return DeclaimError(f"{type(error).__name__}: {error}")
        return error

    def make_values_picklable(self, values: Mapping[str, object]) -> dict[str, object]:
        """Replace each unpicklable value by its JSON data."""
        return {name: value if self.is_picklable(value) else make_picklable(value) for name, value in values.items()}

    def make_output_picklable(self, output: object) -> object:
        """Return a picklable replacement for the output of a call."""
        if isinstance(output, Example):
            return Prediction(self.make_values_picklable(vars(output)))
        if isinstance(output, ToolResult):
            return dataclasses.replace(output, value=make_picklable(output.value))
        return make_picklable(output)


class _RegistryPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles shared objects by index. If `new_objects` is a list, objects to share are appended to it."""

    def __init__(self, file: io.BytesIO, registry: SharedObjectRegistry, new_objects: list[object] | None) -> None:
        super().__init__(file)
        self.registry = registry
        self.new_objects = new_objects

    def reducer_override(self, value: Any) -> object:
        index = self.registry.indexes_by_id.get(id(value))
        if index is not None:
            return _get_shared_object, (index,)
        if self.new_objects is not None:
            _prepare_for_pickling(value)
            if _should_share(value):
                self.new_objects.append(value)
            if type(value) is FunctionType and _references_modules(value):
                # Pickled by reference, it would call the worker's newly imported predictors instead of the driver's.
                return self._dynamic_function_reduce(value)
        if value is dataclasses.MISSING:  # A dataclass from `__main__` would treat a copy of it as a default value.
            return getattr, (dataclasses, "MISSING")
        if type(value) is _lru_cache_wrapper and value.__module__ == "__main__":  # It would be pickled by reference.
            return _rebuild_cached_function, (value.__wrapped__, value.cache_parameters())
        if type(value) is Span:
            return self._reduce_span(value)
        if isinstance(value, BaseException):
            return self._reduce_error(value)
        return super().reducer_override(value)

    def _reduce_span(self, span: Span) -> object:
        state = {field.name: getattr(span, field.name) for field in dataclasses.fields(span)}
        state["inputs"] = self.registry.make_values_picklable(span.inputs)
        state["outputs"] = self.registry.make_values_picklable(span.outputs)
        if span.owner not in self.registry:
            state["owner"] = None
        return Span, tuple(state.values())

    def _reduce_error(self, error: BaseException) -> object:
        error_type = type(error)
        has_default_reduce = error_type.__reduce__ in (BaseException.__reduce__, DeclaimError.__reduce__)
        has_python_init = isinstance(error_type.__init__, FunctionType)
        if not has_default_reduce or not has_python_init or isinstance(error, BaseExceptionGroup):
            return NotImplemented
        # Pickle would call `__init__` with `error.args`, which fails for most classes with their own parameters.
        return _create_uninitialized_error, (error_type, error.args), vars(error)


class _OutcomePickler(_RegistryPickler):
    def _reduce_error(self, error: BaseException) -> object:
        picklable_error = self.registry.make_error_picklable(error)
        cause = error.__cause__ and self.registry.make_error_picklable(error.__cause__)
        traceback_text = "\n" + "".join(traceback.format_exception(error)).rstrip()
        return _rebuild_error_chain, (self.registry.dumps((picklable_error, cause)), traceback_text)


def _rebuild_error_chain(data: bytes, traceback_text: str) -> object:
    error, cause = pickle.loads(data)
    error.__cause__ = cause
    error.__context__ = WorkerTraceback(traceback_text)
    error.__suppress_context__ = False
    return error


def _get_shared_object(index: int) -> object:
    return _shared_objects.get()[index]


def _rebuild_cached_function(function: Callable[..., object], cache_parameters: Mapping[str, Any]) -> object:
    return lru_cache(**cache_parameters)(function)


def _create_uninitialized_error(error_type: type[BaseException], args: tuple[object, ...]) -> BaseException:
    return error_type.__new__(error_type, *args)


def _should_share(value: object) -> bool:
    if type(value) is FunctionType:
        return value.__module__ == "__main__"
    if isinstance(value, type):
        return value.__module__ != "builtins"
    return isinstance(value, ModuleNode | LM | ProviderBinding | Tool | Budget)


def _prepare_for_pickling(value: object) -> None:
    if isinstance(value, FunctionModule):
        value.predictors()  # Discover them on the driver, where they have their learned state.
    elif isinstance(value, ProviderBinding) and getattr(value.custom_provider, "answers_in_order", False):
        raise ClusterError(
            "A DummyLM with a list of answers cannot run on Ray, because each worker would start at index 0. "
            "Pass it a dict or a function."
        )


def _find_referenced_modules(function: Callable[..., object]) -> list[tuple[str, ModuleNode]]:
    return [
        (name, module)
        for name, value in iterate_referenced_variables(function, set())
        for _, module in named_modules(value)
    ]


def _references_modules(function: FunctionType) -> bool:
    try:
        return bool(_find_referenced_modules(function))
    except ValueError:  # It wraps a callable that has no signature.
        return False


def _validate_predictors_were_sent(module: FunctionModule[Any, ...]) -> None:
    sent_ids = {id(original) for original in module.original_modules}
    for name, referenced in _find_referenced_modules(module.function):
        if referenced.is_predictor and id(referenced) not in sent_ids:
            raise ClusterError(
                f"{module.__name__} accesses {name!r} through an imported module, so a Ray worker would call a new "
                f"copy without its learned state. Import the name directly: from ... import {name}."
            )


def _get_provider_environment(objects: list[object]) -> dict[str, str | None]:
    """Return only the environment variables that the LMs in `objects` read."""
    endpoints = [value.endpoint for value in objects if isinstance(value, ProviderBinding) and value.is_built_in]
    hosts = [HOSTS[endpoint.prefix] for endpoint in endpoints if endpoint.prefix in HOSTS and not endpoint.api_base]
    names = [name for host in hosts for name in (*host.key_variables, *host.base_variables, *host.region_variables)]
    return {name: os.environ.get(name) for name in names}
