"""Modules that wrap another module and transform its result."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from declaim.core.errors import ConfigurationError, ConversionError
from declaim.core.example import Prediction, metadata_of
from declaim.core.metadata import Metadata
from declaim.core.usage import Usage
from declaim.modules.module import Module, invoke_module, loop_free
from declaim.runtime.calls import Call, Observer, get_current_call, use_observer
from declaim.runtime.sync_bridge import call_user_function


class Wrapper[R = Any, **P = ...](Module):
    """A module that takes the same inputs as the `module` that it wraps."""

    def __init__(self, module: Callable[..., object]) -> None:
        if not isinstance(module, Module):
            raise ConfigurationError(f"{type(self).__name__} wraps a Module. Convert a function with module(fn).")
        self.module: Module = module

    if TYPE_CHECKING:  # a signature without overloads gives clearer errors, and is assignable to Callable

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...  # type: ignore[override]

        async def acall(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...  # type: ignore[override]


class Mapped[R = Any, **P = ...](Wrapper[R, P]):
    """The result of `Module.map`. It adds no segment to predictor paths, so saved state loads with or without it."""

    def __init__(self, module: Callable[..., object], function: Callable[[Any], R]) -> None:
        super().__init__(module)
        self.function: Callable[[Any], Any] = function  # an attribute typed with R would make R invariant

    def _get_child_attributes(self) -> Iterable[tuple[str, object]]:
        return [("", self.module), ("function", self.function)]

    @loop_free
    async def aforward(self, /, *args: object, **kwargs: object) -> R:
        result: R = await call_user_function(self.function, await invoke_module(self.module, args, kwargs))
        return result


class Converted[R = Any, **P = ...](Mapped[R, P]):
    """The result of `Module.and_then`."""

    @loop_free
    async def aforward(self, /, *args: object, **kwargs: object) -> R:
        value = await invoke_module(self.module, args, kwargs)
        try:
            result: R = await call_user_function(self.function, value)
        except ConversionError as error:
            raise _attach_reply_and_usage(error, value) from error.__cause__
        except ValueError as error:
            if type(error) not in (ValueError, ValidationError):  # the caller may catch its own subclass
                raise
            raise _attach_reply_and_usage(ConversionError(f"The result was rejected: {error}"), value) from error
        return result


def _attach_reply_and_usage(error: ConversionError, value: object) -> ConversionError:
    if not error.raw:
        error.raw = metadata_of(value).raw if isinstance(value, Prediction) else ""
    error.usage = sum(get_current_call().usage.values(), Usage())
    return error


class _LastMetadataObserver(Observer):
    def __init__(self) -> None:
        self.metadata = Metadata()

    def call_ended(self, call: Call) -> None:
        if isinstance(call.output, Prediction):
            self.metadata = metadata_of(call.output)


class WithMetadata[**P = ...](Mapped[Any, P]):
    """The result of `Module.with_metadata`. It returns the last prediction's metadata, with the total usage."""

    def __init__(self, module: Callable[..., object]) -> None:
        super().__init__(module, tuple)

    @loop_free
    async def aforward(self, /, *args: object, **kwargs: object) -> tuple[object, Metadata]:
        observer = _LastMetadataObserver()
        with use_observer(observer):
            value = await invoke_module(self.module, args, kwargs)
        return value, replace(observer.metadata, usage_by_model=get_current_call().usage)
