"""`module(fn)`, which converts a function that calls predictors to a module."""

import dis
import inspect
import types
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec, resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, overload

from declaim.core.errors import ConfigurationError
from declaim.modules.forward_wrapper import module_overrides
from declaim.modules.module import Module, loop_free
from declaim.modules.object_graph import is_application_code
from declaim.modules.traversal import contains_module, named_modules
from declaim.runtime.sync_bridge import call_user_function
from declaim.runtime.thread_context import use_context_value
from declaim.signatures.annotations import get_signature


class FunctionModule[R = Any, **P = ...](Module):
    """The result of `module(fn)`.

    The function refers to its predictors by variable, so a copy cannot replace them. Instead, a copy registers its own
    predictors as module overrides for the duration of each call.
    """

    _shared_attribute_names = ("function", "original_modules")

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.__doc__ = function.__doc__
        self.__name__ = getattr(function, "__name__", "function")

    @cached_property
    def _referenced_values(self) -> dict[str, object]:
        """The variables that contain modules. Resolved on first use, so the function may be defined before them."""
        values: dict[str, object] = {}
        for variable_name, value in iterate_referenced_variables(self.function, {id(self)}):
            if not contains_module(value, exclude=self):
                continue
            name = variable_name
            if isinstance(value, Module):
                name = getattr(value, "name", None) or variable_name
            if values.setdefault(name, value) is not value:
                raise ConfigurationError(f"Two predictors are named {name!r}. Pass a different name= to one.")
        self.original_modules = [module for _, module in named_modules(values, exclude=self)]
        self._own_modules = list(self.original_modules)  # `copy_program` replaces these, but not the originals
        return values

    def _get_child_attributes(self) -> Iterator[tuple[str, object]]:
        for name, value in self._referenced_values.items():
            if isinstance(value, Module):
                modules = named_modules(value, exclude=self, direct_only=True)
                predictors = [module for _, module in modules if module.is_predictor]
                if len(predictors) == 1 and predictors[0].name == name:
                    yield name, predictors[0]  # a named ChainOfThought has the path `name`, not `name.predict`
            yield name, value

    def get_entry_function(self) -> Callable[..., Any]:
        return self.function

    def _override_modules(self) -> AbstractContextManager[None]:
        self._referenced_values  # noqa: B018 - initializes the two lists below
        pairs = zip(self.original_modules, self._own_modules, strict=True)
        overrides = {id(original): override for original, override in pairs if original is not override}
        return use_context_value(module_overrides, {**(module_overrides.get() or {}), **overrides})

    if TYPE_CHECKING:  # a signature without overloads gives clearer errors, and is assignable to Callable

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

        async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    @loop_free
    async def aforward(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._override_modules():
            return await call_user_function(self.function, *args, **kwargs)


def _iterate_code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_names(constant)


def _resolve_lazy_import(value: Any) -> object:
    """Return the object that a `lazy import` of Python 3.15 stands for, or None if that import fails."""
    if type(value) is not getattr(types, "LazyImportType", None):
        return value
    with suppress(ImportError):  # the function may never use it
        return value.resolve()
    return None


def _import_local_modules(code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """Import and yield the application's modules that `code` imports when it runs."""
    own_package = str(namespace.get("__name__")).partition(".")[0]
    constants: list[Any] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"):
            constants.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level, imported_names = constants[-2:]
            with suppress(ImportError, ValueError):
                name = resolve_name("." * level + instruction.argval, namespace.get("__package__"))
                spec = find_spec(name.partition(".")[0])
                if spec and is_application_code(name, spec.origin, [own_package]):
                    __import__(name, fromlist=imported_names or ())  # also imports the submodules that it names
                    yield import_module(name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _import_local_modules(constant, namespace)


def iterate_referenced_variables(function: Callable[..., object], visited_ids: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield `(name, value)` for each variable that `function` reads, directly or through the functions it refers to."""
    function = inspect.unwrap(function)
    if (
        not isinstance(function, FunctionType)
        or id(function) in visited_ids
        or str(function.__module__).startswith("declaim.")
    ):
        return
    visited_ids.add(id(function))
    names = list(dict.fromkeys(_iterate_code_names(function.__code__)))
    variables = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is not assigned yet
            variables.append((name, cell.cell_contents))
    variables += [(parameter.name, parameter.default) for parameter in get_signature(function).parameters.values()]
    variables = [(name, _resolve_lazy_import(value)) for name, value in variables]
    python_modules = [value for _, value in variables if isinstance(value, ModuleType)]
    python_modules += _import_local_modules(function.__code__, function.__globals__)
    for python_module in python_modules:  # as in `steps.draft(...)`; submodules are appended during the loop
        namespace = vars(python_module)
        members = [(name, _resolve_lazy_import(namespace[name])) for name in names if name in namespace]
        variables += members
        python_modules += [
            value for _, value in members if isinstance(value, ModuleType) and value not in python_modules
        ]
    for name, value in variables:
        if isinstance(value, FunctionType):
            yield from iterate_referenced_variables(value, visited_ids)
        else:
            yield name, value


@overload
def module[**P, T](function: Callable[P, Coroutine[Any, Any, T]]) -> FunctionModule[T, P]: ...
@overload
def module[**P, T](function: Callable[P, T]) -> FunctionModule[T, P]: ...
def module(function: Callable[..., object]) -> FunctionModule:
    """Convert a function to a module that can be optimized and saved.

    The module's predictors are those that the function, or a function that it calls, reads from a global or enclosing
    variable. A predictor's path is its `name`, or else the variable's name. One created inside the function is not
    found.

    Args:
        function: A sync or async function.
    """
    return FunctionModule(function)
