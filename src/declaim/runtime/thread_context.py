"""Propagate the library's context variables to the threads and thread pools that users start.

To add a variable, create it with `create_scope_variable`, and set it with `use_context_value`. Other libraries'
context variables are not propagated.

A pool task or a thread keeps its scopes until it returns. A thread that reads from a `queue.Queue` may go on to do
other callers' work, so it leaves each scope when that scope ends.
"""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from functools import cache, partial, wraps
from typing import Any

LIBRARY_THREAD_PREFIX = "declaim-"  # these threads receive a context with each task
POOL_METHOD_NAMES = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")

_default_by_variable: dict[ContextVar[Any], object] = {}
_are_hooks_installed = False
_install_lock = threading.RLock()


def create_scope_variable[T](name: str, default: T) -> ContextVar[T]:
    """Create a context variable that propagates to users' threads.

    Args:
        name: The variable's name, for debugging.
        default: Its value outside every scope. It must never be mutated.
    """
    global _default_by_variable
    variable = ContextVar(name, default=default)
    with _install_lock:
        _default_by_variable = {**_default_by_variable, variable: default}  # other threads may be iterating the old one
    return variable


class _Scope:
    """The lifetime of one `with` block or task, and the variables' values inside it."""

    __slots__ = ("context", "is_open", "owner", "parent")

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self.parent = current_scope.get()
        self.context = copy_context()
        self.is_open = True


current_scope: ContextVar[_Scope | None] = create_scope_variable("declaim.scope", None)
# The innermost `Call`. It has its own `scope` and `has_ended`, since a `_Scope` would add 2 us to every module call.
call_variable: ContextVar[Any] = create_scope_variable("declaim.call", None)
# In a thread that inherited scopes: the values that it inherited.
inherited_values: ContextVar[Context | None] = ContextVar("declaim.inherited_context", default=None)


def open_scope(owner: object) -> None:
    """Start propagating the current values to new threads. Call this after setting a scope variable directly."""
    install_hooks()
    current_scope.set(_Scope(owner))


def close_scope(owner: object) -> None:
    """End the innermost scope that `open_scope(owner)` started."""
    innermost_scope = scope = current_scope.get()
    while scope is not None and scope.owner is not owner:
        scope = scope.parent
    if scope is not None:
        scope.is_open = False
        scope.owner = None
        if scope is innermost_scope:
            current_scope.set(scope.parent)


@contextmanager
def use_context_value[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set `variable` to `value` for the duration of a `with` block."""
    token = variable.set(value)
    is_scope_variable = variable in _default_by_variable
    if is_scope_variable:
        open_scope(token)
    try:
        yield
    finally:
        if is_scope_variable:
            close_scope(token)
        variable.reset(token)


def leave_ended_scopes() -> None:
    """In a worker thread, restore the values of the innermost inherited scope that is still open.

    Call this before starting a call, and before deriving a new scope's value from the current one.
    """
    inherited_context = inherited_values.get()
    if inherited_context is None:
        return
    scope = current_scope.get()
    call = call_variable.get()
    if (scope is None or scope.is_open) and (call is None or not call.has_ended):
        return
    for variable, default in _default_by_variable.items():
        if variable.get() is not inherited_context.get(variable, default):
            return  # a call is in progress, and completes in the scopes in which it started
    while call and call.has_ended:
        call = call.parent
    while scope and not scope.is_open and not (call and call.scope is scope):  # a running call keeps its scopes
        scope = scope.parent
    _set_variables(scope.context if scope else Context())
    current_scope.set(scope)
    call_variable.set(call)
    inherited_values.set(copy_context() if scope or call else None)


def _set_variables(context: Context) -> None:
    for variable, default in _default_by_variable.items():
        variable.set(context.get(variable, default))


class _ScopedFunction:
    """A function that runs in the scopes in which this object was created, on any thread."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self.context = copy_context()

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        thread_context = copy_context()
        _set_variables(self.context)
        open_scope(self)
        try:
            return self.function(*args, **kwargs)
        finally:
            close_scope(self)
            _set_variables(thread_context)

    def __reduce__(self) -> tuple[object, ...]:
        return partial, (self.function,)  # `InterpreterPoolExecutor` pickles its tasks, and cannot share scopes


def _is_in_scope() -> bool:
    leave_ended_scopes()
    return current_scope.get() is not None or call_variable.get() is not None


def _wrap_pool_method(method: Callable[..., object], parameter_name: str | None) -> Callable[..., object]:
    """Wrap a method whose first parameter is a function to run on another thread, or a pool's `__init__`."""

    @wraps(method)
    def call_with_scopes(self: object, /, *args: Any, **kwargs: Any) -> object:
        if not _is_in_scope():
            return method(self, *args, **kwargs)
        if args and callable(args[0]):
            args = (_ScopedFunction(args[0]), *args[1:])
        elif parameter_name in kwargs:
            kwargs[parameter_name] = _ScopedFunction(kwargs[parameter_name])
        unscoped_context = copy_context()  # for the worker threads that `method` starts, which outlive the task
        unscoped_context.run(_set_variables, Context())
        return unscoped_context.run(method, self, *args, **kwargs)

    return call_with_scopes


def _wrap_thread_start(start: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    @wraps(start)
    def start_with_scopes(self: threading.Thread) -> None:
        if _is_in_scope() and self.ident is None and not self.name.startswith(LIBRARY_THREAD_PREFIX):
            vars(self)["run"] = partial(_run_thread, self, self.run, copy_context())
        start(self)

    return start_with_scopes


def _run_thread(thread: threading.Thread, run: Callable[[], None], context: Context) -> None:
    vars(thread).pop("run", None)  # a reference cycle
    if current_scope.get() in (None, context.get(current_scope)):  # otherwise, `Thread(context=)` has its own scopes
        _set_variables(context)
        open_scope(thread)
        inherited_values.set(copy_context())
    run()


def _wrap_queue_get(get: Callable[..., object]) -> Callable[..., object]:
    @wraps(get)
    def get_as_worker(self: object, /, *args: object, **kwargs: object) -> object:
        scope = current_scope.get()
        # A `LifoQueue` is a pool of resources, such as urllib3's connections, and not a source of work.
        if scope and scope.owner is threading.current_thread() and not isinstance(self, queue.LifoQueue):
            scope.is_open = False
        return get(self, *args, **kwargs)

    return get_as_worker


@cache
def install_hooks() -> None:
    """Patch the standard library. Outside a scope, each patched method only calls the original."""
    global _are_hooks_installed
    from multiprocessing.pool import ThreadPool

    hooks: list[tuple[type, str, Callable[[Any], object]]] = [
        (threading.Thread, "start", _wrap_thread_start),
        (queue.Queue, "get", _wrap_queue_get),
        (ThreadPoolExecutor, "submit", partial(_wrap_pool_method, parameter_name=None)),
        (Future, "add_done_callback", partial(_wrap_pool_method, parameter_name="fn")),
        (ThreadPool, "__init__", partial(_wrap_pool_method, parameter_name=None)),
        *((ThreadPool, name, partial(_wrap_pool_method, parameter_name="func")) for name in POOL_METHOD_NAMES),
    ]
    with _install_lock:
        if not _are_hooks_installed:
            for owner, name, wrap in hooks:
                setattr(owner, name, wrap(getattr(owner, name)))
            _are_hooks_installed = True
