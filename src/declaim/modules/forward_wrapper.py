"""The wrapper around a user's `forward` and `aforward`, which records a call that bypasses `Module.__call__`."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import TYPE_CHECKING, Any

from declaim.runtime.calls import Call, current_call
from declaim.runtime.thread_context import create_scope_variable, install_hooks

if TYPE_CHECKING:
    from declaim.modules.module import Module

# Modules to call instead of others, by id. This is how a copy of `module(fn)` calls its own predictors.
module_overrides: ContextVar[Mapping[int, Module] | None] = create_scope_variable("declaim.module_overrides", None)


def is_async_method(method: Callable[..., object]) -> bool:
    """Return whether `method`, or any function that it wraps, is a coroutine function."""
    return inspect.iscoroutinefunction(inspect.unwrap(method, stop=inspect.iscoroutinefunction))


def _is_being_called(module: object) -> bool:
    # A separate function, because the wrapper below is pickled by value with a user's class, and a context variable
    # cannot be pickled.
    call = current_call.get()
    return call is not None and call.owner is module


@contextmanager
def _record_direct_call(module: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Iterator[Call]:
    overrides = module_overrides.get() or {}
    with Call("module", overrides.get(id(module), module), kwargs, args) as call:
        install_hooks()
        yield call


def wrap_forward(method: Callable[..., Any]) -> Callable[..., object]:
    """Wrap `forward` or `aforward` so that a direct call is still recorded, and warns the first time."""
    has_warned = False
    is_async = is_async_method(method)

    @wraps(method)
    def forward_wrapper(self: object, /, *args: object, **kwargs: object) -> object:
        nonlocal has_warned
        if _is_being_called(self):
            return method(self, *args, **kwargs)
        if not has_warned:
            has_warned = True
            usage = "await module.acall(...)" if is_async else "module(...)"
            message = f"{type(self).__name__}.{method.__name__} was called directly. Write {usage} instead."
            warnings.warn(message, stacklevel=2)
        if is_async:
            return record_async_call(self, args, kwargs)
        return record_call(self, args, kwargs)

    def record_call(module: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        with _record_direct_call(module, args, kwargs) as call:
            call.output = method(call.owner, *args, **kwargs)
        return call.output

    async def record_async_call(module: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        with _record_direct_call(module, args, kwargs) as call:
            call.output = await method(call.owner, *args, **kwargs)
        return call.output

    return forward_wrapper


def get_unwrapped_forward(value: object) -> Callable[..., object] | None:
    """Return the user's method if `value` is the wrapper of a `forward` or `aforward`, and otherwise None."""
    if inspect.isfunction(value) and value.__code__.co_qualname == "wrap_forward.<locals>.forward_wrapper":
        method: Callable[..., object] = vars(value)["__wrapped__"]
        return method
    return None
