"""`Module`: the base class of every program, and the call path that every program goes through."""

import inspect
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, TextIO, Unpack, overload

from declaim.core.errors import ConfigurationError
from declaim.core.example import Prediction, ShadowableProperty, get_stored_metadata, set_metadata
from declaim.core.metadata import Metadata
from declaim.modules import traversal
from declaim.modules.confidence.inheritance import get_inherited_fields
from declaim.modules.copying import copy_program
from declaim.modules.forward_wrapper import get_unwrapped_forward, is_async_method, module_overrides, wrap_forward
from declaim.modules.object_graph import get_class_attributes
from declaim.runtime.call_log import CallLog
from declaim.runtime.calls import Call
from declaim.runtime.sync_bridge import (
    call_user_function,
    flatten_batches,
    iterate_batches_sync,
    run_in_thread,
    run_on_event_loop,
    run_sync,
)
from declaim.runtime.thread_context import install_hooks

if TYPE_CHECKING:
    from declaim.core.atomic_write import StrPath
    from declaim.embeddings.embedder import EmbedderLike
    from declaim.lm.lm import LM
    from declaim.modules.batch_options import BatchKeywords
    from declaim.modules.predict import Predict
    from declaim.modules.ray_options import RayOption
    from declaim.modules.streaming import StreamEvent
    from declaim.modules.wrappers import Mapped
    from declaim.signatures.fields import Field


class _HasForward[**P, T](Protocol):
    def forward(self, *args: P.args, **kwargs: P.kwargs) -> T: ...


class _HasAsyncForward[**P, T](Protocol):
    def forward(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]: ...


class _HasAforward[**P, T](Protocol):
    def aforward(self, *args: P.args, **kwargs: P.kwargs) -> Coroutine[Any, Any, T]: ...


class _SyncCallable[**P, T](Protocol):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T: ...


@dataclass(frozen=True, slots=True)
class Deferred[T]:
    """A type-checked call that has not run yet. `forward_all` accepts an iterable of them."""

    module: Module
    args: tuple[object, ...]
    kwargs: dict[str, Any]


def loop_free[F: Callable[..., object]](aforward: F) -> F:
    """Mark a library `aforward` that suspends only through the sync bridge, so a sync call needs no event loop."""
    aforward.loop_free = True  # type: ignore[attr-defined]
    return aforward


class Module(traversal.ModuleNode):
    """A program: predictors stored as attributes, and ordinary Python in `forward` or `aforward`.

    Both `module(...)` and `await module.acall(...)` work, whichever of the two methods is defined.
    """

    _sync_method: ClassVar[bool] = True
    _async_method: ClassVar[str | None] = None
    _loop_free: ClassVar[bool] = False
    has_custom_call: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        prepare_module_class(cls)

    if not TYPE_CHECKING:  # hidden from type checkers, so that calling a module with neither method is a type error

        def forward(self, /, *args, **kwargs):
            if not hasattr(self, "aforward"):
                raise ConfigurationError(f"{type(self).__name__} must define `forward` or `aforward`.")
            return run_sync(run_on_event_loop(self.aforward(*args, **kwargs)))

    @overload
    def __call__[**P, T](self: _HasAsyncForward[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__[**P, T](self: _HasForward[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def __call__[**P, T](self: _HasAforward[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def __call__(self: Any, /, *args: object, **kwargs: object) -> object:
        if not self._sync_method:
            return run_sync(invoke_module(self, args, kwargs, inside_call=True))
        if overrides := module_overrides.get():
            self = overrides.get(id(self), self)
        with Call("module", self, kwargs, args) as call:
            install_hooks()  # threads that `forward` starts belong to this call
            call.output = attach_total_usage(self.forward(*args, **kwargs), call)
        return call.output

    @overload
    async def acall[**P, T](self: _HasAsyncForward[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def acall[**P, T](self: _HasForward[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def acall[**P, T](self: _HasAforward[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def acall(self: Any, /, *args: object, **kwargs: object) -> object:
        """Call the module from async code. A sync `forward` runs in a thread, and cancellation reaches its calls.

        Args:
            *args: The module's positional inputs.
            **kwargs: The module's keyword inputs.
        """
        return await invoke_module(self, args, kwargs, inside_call=True)

    def stream[**P, T](self: _SyncCallable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Generator[StreamEvent | T]:
        """Yield events while the call runs, then its result. Closing the generator closes the request.

        Args:
            *args: The module's positional inputs.
            **kwargs: The module's keyword inputs.
        """
        from declaim.modules.streaming import stream_event_batches

        return iterate_batches_sync(stream_event_batches(self, args, kwargs))

    def astream[**P, T](
        self: _SyncCallable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncGenerator[StreamEvent | T]:
        """Yield the items of `stream` asynchronously.

        Args:
            *args: The module's positional inputs.
            **kwargs: The module's keyword inputs.
        """
        from declaim.modules.streaming import stream_event_batches

        return flatten_batches(stream_event_batches(self, args, kwargs))

    def defer[**P, T](self: _SyncCallable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Deferred[T]:
        """Create a call for `forward_all` without running it, so that a batch's inputs are type-checked.

        Args:
            *args: The module's positional inputs.
            **kwargs: The module's keyword inputs.
        """
        return Deferred(self, args, kwargs)  # type: ignore[arg-type]

    @overload
    def batch[T](
        self: _SyncCallable[..., T],
        examples: Iterable[object],
        num_threads: int | None = None,
        *,
        return_failed_examples: Literal[False] = False,
        max_concurrency: int | None = None,
        disable_progress_bar: bool = False,
        ray: RayOption = False,
        **options: Unpack[BatchKeywords],
    ) -> list[T | Exception]: ...
    @overload
    def batch[T](
        self: _SyncCallable[..., T],
        examples: Iterable[object],
        num_threads: int | None = None,
        *,
        return_failed_examples: Literal[True],
        max_concurrency: int | None = None,
        disable_progress_bar: bool = False,
        ray: RayOption = False,
        **options: Unpack[BatchKeywords],
    ) -> tuple[list[T | None], list[Any], list[Exception]]: ...
    def batch[T](
        self: _SyncCallable[..., T],
        examples: Iterable[object],
        num_threads: int | None = None,
        *,
        return_failed_examples: bool = False,
        max_concurrency: int | None = None,
        disable_progress_bar: bool = False,
        ray: RayOption = False,
        **options: Unpack[BatchKeywords],
    ) -> object:
        """Run `forward_all` on the input fields of each example.

        Args:
            examples: Rows, which may also contain labels.
            num_threads: DSPy's name for `max_concurrency`.
            max_concurrency: The maximum number of rows in flight; 64 by default.
            return_failed_examples: Whether to return `(results, failed_rows, exceptions)`, with None for each failure.
            disable_progress_bar: Whether to hide the progress bar.
            ray: Runs the rows on a Ray cluster, as in `forward_all`.
            **options: `max_errors`, `provide_traceback`, `timeout` and `straggler_limit`, as for `Parallel`.
        """
        from declaim.modules.batch import run_examples
        from declaim.modules.batch_options import BatchOptions

        batch_options = BatchOptions(
            num_threads=num_threads if max_concurrency is None else max_concurrency,
            return_failed_examples=return_failed_examples,
            disable_progress_bar=disable_progress_bar,
            **options,
        )
        return run_examples(self, examples, batch_options, ray)

    def map[**P, T, U](self: _SyncCallable[P, T], function: Callable[[T], U]) -> Mapped[U, P]:
        """Return a module that transforms this module's result.

        Args:
            function: Takes the result and returns the new result.
        """
        from declaim.modules.wrappers import Mapped

        return Mapped(self, function)

    def and_then[**P, T, U](self: _SyncCallable[P, T], function: Callable[[T], U]) -> Mapped[U, P]:
        """Return a module that transforms this module's result or rejects it.

        Args:
            function: Takes the result and returns the new result. Its `ValueError` becomes a `ConversionError`.
        """
        from declaim.modules.wrappers import Converted

        return Converted(self, function)

    def with_metadata[**P, T](self: _SyncCallable[P, T]) -> Mapped[tuple[T, Metadata], P]:
        """Return a module whose result is `(value, metadata)`."""
        from declaim.modules.wrappers import WithMetadata

        return WithMetadata(self)

    def named_predictors(self) -> list[tuple[str, Predict[Any]]]:
        """Return `(path, predictor)` once for each predictor, with the first path that reaches it."""
        return traversal.named_predictors(self)

    def predictors(self) -> list[Predict[Any]]:
        """Return each predictor once."""
        return [predictor for _, predictor in traversal.named_predictors(self)]

    named_parameters = named_predictors
    parameters = predictors

    def named_sub_modules(self) -> list[tuple[str, Module]]:
        """Return this module with the path "self", then each sub-module with a path such as "self.respond"."""
        return [(path if module is self else f"self.{path}", module) for path, module in traversal.named_modules(self)]

    def input_names(self) -> list[str]:
        """Return the names of the inputs, in order."""
        from declaim.modules.introspection import get_input_names

        return get_input_names(self)

    def get_declared_fields(self) -> tuple[Mapping[str, Field], Mapping[str, Field]]:
        """Return the input fields and the output fields, by name."""
        from declaim.modules.introspection import get_module_interface

        interface = get_module_interface(self)
        return interface.inputs, interface.outputs

    def set_lm(self, lm: LM | None) -> None:
        """Set the model of every predictor.

        Args:
            lm: The model, or None to use the configured one.
        """
        for predictor in Module.predictors(self):
            predictor.lm = lm

    def get_lm(self) -> LM | None:
        """Return the model that all predictors share. Raises `ConfigurationError` if their models differ."""
        lms = {path: predictor.lm for path, predictor in traversal.named_predictors(self)}
        if len({id(lm) for lm in lms.values()}) > 1:
            details = ", ".join(f"{path}: {lm.model if lm else 'the configured LM'}" for path, lm in lms.items())
            raise ConfigurationError(f"The predictors use different LMs ({details}). Read `.lm` on one predictor.")
        return next(iter(lms.values()), None)

    def freeze(self) -> Self:
        """Make optimizers skip this module when it is a sub-module. An optimizer's result is already frozen."""
        self.frozen = True
        return self

    def unfreeze(self) -> Self:
        """Let optimizers change this module when it is a sub-module."""
        self.frozen = False
        return self

    @property
    def _compiled(self) -> bool:
        """DSPy's name for `frozen`, which DSPy programs assign directly."""
        return self.frozen

    @_compiled.setter
    def _compiled(self, frozen: bool) -> None:
        self.frozen = frozen

    def deepcopy(self) -> Self:
        """Return a copy that has its own learned state and data. It shares models, clients and other resources."""
        return copy_program(self)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return copy_program(self, memo)

    def reset_copy(self) -> Self:
        """Return a copy whose predictors, outside frozen sub-modules, have no demos, classifier or model."""
        program = copy_program(self)
        for _, predictor in traversal.get_tunable_predictors(program):
            predictor.reset()
        return program

    @ShadowableProperty
    def candidate_programs(self) -> list[dict[str, Any]]:
        """On an optimizer's result: each scored candidate's `program`, `score`, `subscores` and `label`, best first."""
        programs: list[dict[str, Any]] = _get_candidate_archive(self).build_programs(self)
        return programs

    @ShadowableProperty
    def detailed_results(self) -> Any:
        """On an optimizer's result: `candidates`, `val_aggregate_scores`, `val_subscores` and `best_idx`."""
        return _get_candidate_archive(self).build_detailed_results(self)

    def dump_state(self) -> dict[str, Any]:
        """Return the JSON data that `save` writes."""
        from declaim.modules.state.json_state import dump_state

        return dump_state(self)

    def load_state(
        self, state: Mapping[str, object], *, load_lm: bool = False, embedder: EmbedderLike | None = None
    ) -> Self:
        """Validate all of `state`, then apply it.

        Args:
            state: Data from `dump_state`, or from DSPy.
            load_lm: Whether to replace each predictor's model with the saved one.
            embedder: The embedder of a saved classifier or of nearest demos, if it is a function or a hosted model.
        """
        from declaim.modules.state.json_state import load_state

        load_state(self, state, load_lm=load_lm, embedder=embedder)
        return self

    def save(self, path: StrPath, save_program: bool = False) -> None:
        """Write the learned state as JSON, atomically.

        Args:
            path: The file to write, or a directory if `save_program` is set.
            save_program: Whether to pickle the whole program, including its code.
        """
        from declaim.modules.state.json_state import save_state
        from declaim.modules.state.pickling import save_with_code

        if save_program:
            save_with_code(self, path)
        else:
            save_state(self, path)

    def load(self, path: StrPath, *, load_lm: bool = False, embedder: EmbedderLike | None = None) -> Self:
        """Validate and apply the state in a file.

        Args:
            path: A file written by `save` or by DSPy.
            load_lm: Whether to replace each predictor's model with the saved one.
            embedder: The embedder of a saved classifier or of nearest demos, if it is a function or a hosted model.
        """
        from declaim.modules.state.json_state import load_state_file

        load_state_file(self, path, load_lm=load_lm, embedder=embedder)
        return self

    def get_entry_function(self) -> Callable[..., Any]:
        """Return the function whose parameters are this module's inputs."""
        from declaim.modules.introspection import get_named_parameters

        method_name = self._async_method or "forward"
        if self.has_custom_call and get_named_parameters(self):
            method_name = "__call__"
        method: Callable[..., object] = getattr(self, method_name)
        return method

    @cached_property
    def _call_log(self) -> CallLog:
        return CallLog()

    @cached_property
    def history(self) -> CallLog:
        """The most recent model calls made under this module."""
        return self._call_log

    def inspect_history(self, n: int = 1, *, file: TextIO | None = None) -> None:
        """Print the most recent requests made under this module, each with its reply.

        Args:
            n: The number of requests.
            file: The output stream; stdout by default.
        """
        from declaim.lm.history import print_history

        print_history(self._call_log, n, file=file)

    def __getstate__(self) -> dict[str, Any]:
        class_modules = {  # a class that is pickled by name would lose their learned state
            name: value
            for name, value in get_class_attributes(type(self)).items()
            if traversal.contains_module(value, exclude=self)
        }
        return class_modules | self._get_copyable_attributes()

    def __repr__(self) -> str:
        arguments = ", ".join(f"{path}={predictor!r}" for path, predictor in traversal.named_predictors(self))
        return f"{type(self).__name__}({arguments})"


def _get_candidate_archive(module: Module) -> Any:
    archive = getattr(getattr(module, "_optimization_report", None), "candidate_archive", None)
    if archive is None:
        raise AttributeError("Only the program that an optimizer returned has candidates. They are not saved.")
    return archive


def prepare_module_class(cls: type[Module]) -> None:
    """Wrap the `forward` and `aforward` that `cls` defines, and record how to call its instances."""
    for name in ("forward", "aforward"):
        method = vars(cls).get(name)
        if inspect.isfunction(method):
            setattr(cls, name, wrap_forward(get_unwrapped_forward(method) or method))
    # The most derived class that defines either method decides, so an inherited one never bypasses an override.
    namespace = next(vars(base) for base in cls.__mro__ if "forward" in vars(base) or "aforward" in vars(base))
    forward_is_async = "forward" in namespace and is_async_method(namespace["forward"])
    cls._sync_method = "forward" in namespace and not forward_is_async
    if "aforward" in namespace:
        cls._async_method = "aforward"
    else:
        cls._async_method = "forward" if forward_is_async else None
    cls._loop_free = hasattr(namespace.get("aforward"), "loop_free")
    cls.has_custom_call = cls.__call__ is not Module.__call__


async def invoke_module(
    module: Any, args: tuple[object, ...], kwargs: dict[str, Any], *, inside_call: bool = False
) -> Any:
    """Call a module, through its class's `__call__` if that is overridden. Loop-free.

    Args:
        module: The module to call.
        args: Its positional inputs.
        kwargs: Its keyword inputs.
        inside_call: Whether the caller is `Module.__call__` or `acall`, in which case the override is not called.
    """
    if overrides := module_overrides.get():
        module = overrides.get(id(module), module)
    if module.has_custom_call and not inside_call:
        return await call_user_function(module.__call__, *args, **kwargs)
    with Call("module", module, kwargs, args) as call:
        if module._loop_free:
            result = await module.aforward(*args, **kwargs)
        else:
            install_hooks()
            if module._async_method:
                result = await run_on_event_loop(getattr(module, module._async_method)(*args, **kwargs))
            else:
                result = await run_in_thread(partial(module.forward, *args, **kwargs))
        call.output = attach_total_usage(result, call)
    return call.output


def attach_total_usage(result: object, call: Call) -> Any:
    """Return `result`, with the total usage of `call` in its metadata if it is a prediction."""
    if not isinstance(result, Prediction):
        return result
    metadata = get_stored_metadata(result)
    if metadata is not None and metadata.usage_by_model == call.usage:
        return result
    result = result.__copy__()  # `forward` may hold the original, which must keep its own usage
    if metadata:
        set_metadata(result, replace(metadata, usage_by_model=call.usage))
    else:
        fields = get_inherited_fields(result, call) if call.measured_fields else {}
        set_metadata(result, Metadata(fields=fields, usage_by_model=call.usage, span_id=call.id))
    return result
