"""The tree of calls in progress, on which callbacks, traces, streams, replay and usage totals are built."""

import itertools
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, Protocol, Self

from declaim.core.messages import Delta
from declaim.core.metadata import FieldMetadata
from declaim.core.usage import Usage
from declaim.runtime.settings import get_setting
from declaim.runtime.thread_context import (
    call_variable,
    create_scope_variable,
    current_scope,
    leave_ended_scopes,
    use_context_value,
)


class Observer:
    """Receives the events of each call in its scope, on the thread that makes the call."""

    streams = False  # if True, providers stream, and each chunk is passed to `delta_arrived`

    def call_started(self, call: Call) -> None: ...

    def delta_arrived(self, call: Call, delta: Delta) -> None: ...

    def call_ended(self, call: Call) -> None: ...


class CallInterceptor(Protocol):
    """Intercepts LM and tool calls, and may return a recorded result instead of executing them."""

    async def intercept_call(self, call: Call, live: Callable[[], Awaitable[Any]]) -> Any:
        """Return the recorded `Reply` or `ToolResult`, or `await live()`. Must be loop-free."""


current_call: ContextVar[Call | None] = call_variable
current_observers: ContextVar[tuple[Observer, ...]] = create_scope_variable("declaim.observers", ())
current_interceptors: ContextVar[tuple[CallInterceptor, ...]] = create_scope_variable("declaim.sources", ())

_call_counter = itertools.count(1)
_process_token = os.urandom(4).hex()
# Lock striping by root call. A single lock would cause contention and a GIL switch on every call.
_usage_locks = [threading.Lock() for _ in range(61)]


def _reset_after_fork() -> None:
    global _process_token, _usage_locks
    _process_token = os.urandom(4).hex()
    _usage_locks = [threading.Lock() for _ in _usage_locks]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


class Call:
    """One call. Use it as a context manager, and set `output` before the block exits.

    | kind | owner | inputs | output |
    |---|---|---|---|
    | module | the `Module` | keyword arguments (positional ones are in `args`) | its result |
    | lm | the `LM` | the `Request`, with all options merged | the `Reply` |
    | tool | the `Tool` | its arguments as JSON data | the `ToolResult` |
    """

    __slots__ = (
        "_token",
        "args",
        "error",
        "has_ended",
        "id",
        "inputs",
        "kind",
        "measured_fields",
        "observers",
        "output",
        "owner",
        "parent",
        "scope",
        "usage",
    )

    def __init__(
        self, kind: Literal["module", "lm", "tool"], owner: Any, inputs: Any, args: tuple[object, ...] = ()
    ) -> None:
        self.kind = kind
        self.owner = owner
        self.inputs = inputs
        self.args = args
        self.id = f"{_process_token}-{next(_call_counter)}"
        callbacks = get_setting("callbacks")  # first, because it leaves the scopes that have ended
        self.parent = current_call.get()
        self.scope = current_scope.get()
        self.has_ended = False
        self.observers: tuple[Observer, ...] = (*current_observers.get(), *callbacks)
        self.usage: dict[str, Usage] = {}  # by model
        # By output name: the latest value under this call whose confidence was measured, and its metadata.
        self.measured_fields: dict[str, tuple[object, FieldMetadata]] | None = None
        self.output: Any = None
        self.error: BaseException | None = None

    def __enter__(self) -> Self:
        for observer in self.observers:
            observer.call_started(self)
        self._token = current_call.set(self)
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        current_call.reset(self._token)
        self.has_ended = True
        if self.observers:
            self.error = error
            for observer in self.observers:
                observer.call_ended(self)

    def get_named_inputs(self) -> dict[str, Any]:
        """Return the inputs as one dict, keyed by name, for any kind of call."""
        if self.kind == "lm":
            return {"messages": self.inputs.chat, **self.inputs.options}
        # Looked up on the class, because a user's module may have an instance attribute of that name.
        names = type(self.owner).input_names(self.owner) if self.args else ()
        return {**dict(zip(names, self.args, strict=False)), **self.inputs}

    def get_plain_output(self) -> Any:
        """Return a module's result, the text of each choice of an LM call, or a tool's return value."""
        if self.output is None or self.kind == "module":
            return self.output
        if self.kind == "lm":
            return [reply.text for reply in (self.output, *self.output.others)]
        return self.output.value

    def iter_call_stack(self) -> Iterator[Call]:
        """Yield this call, then its ancestors from the parent to the root."""
        call: Call | None = self
        while call:
            yield call
            call = call.parent

    @property
    def is_made_by_provider(self) -> bool:
        """Whether an LM call encloses this call."""
        return self.parent is not None and any(call.kind == "lm" for call in self.parent.iter_call_stack())

    def add_usage(self, model: str, usage: Usage) -> None:
        """Add `usage` to the totals for `model` of this call and of its ancestors."""
        root = self
        while root.parent:
            root = root.parent
        with _usage_locks[hash(root) % len(_usage_locks)]:
            call: Call | None = self
            while call:
                totals = call.usage
                totals[model] = totals[model] + usage if model in totals else usage
                call = call.parent

    def run_with_interceptors[T](self, live: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        """Pass this call through the interceptors in scope, innermost first. `live` executes the actual call."""
        for source in current_interceptors.get():
            live = partial(source.intercept_call, self, live)
        return live()


def use_observer(observer: Observer) -> AbstractContextManager[None]:
    """Add `observer` to the observers in scope for the duration of a `with` block."""
    leave_ended_scopes()
    return use_context_value(current_observers, (*current_observers.get(), observer))


def suppress_streaming() -> AbstractContextManager[None]:
    """Hide the calls in a `with` block from the observers that stream."""
    observers = tuple(observer for observer in current_observers.get() if not observer.streams)
    return use_context_value(current_observers, observers)


def use_interceptor(source: CallInterceptor) -> AbstractContextManager[None]:
    """Add `source` as the innermost call interceptor for the duration of a `with` block."""
    leave_ended_scopes()
    return use_context_value(current_interceptors, (*current_interceptors.get(), source))


def get_current_call() -> Call:
    """Return the current call. The caller must be running inside one."""
    call = current_call.get()
    assert call is not None
    return call
