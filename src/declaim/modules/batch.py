"""Run one module on many inputs. Results are in input order, and the result of a failed row is its exception."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextvars import Context, copy_context
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import chain, count, islice
from typing import Any, overload

from declaim.core.errors import DeclaimError, InputError
from declaim.core.example import Example
from declaim.data.examples import RowConverter, convert_to_examples, get_example_inputs
from declaim.modules.batch_options import BatchOptions, split_failures
from declaim.modules.batch_rounds import enter_batch_row, run_in_rounds
from declaim.modules.function_module import module
from declaim.modules.module import Deferred, Module, invoke_module
from declaim.modules.ray_options import ClusterError, RayOption, distribute_function, is_local_execution
from declaim.runtime.concurrency import cancel_tasks, for_each, validate_concurrency
from declaim.runtime.progress import open_progress_bar
from declaim.runtime.sync_bridge import flatten_batches, iterate_batches_sync, run_sync

type _RowJob = Deferred[object] | Exception  # an exception if the row could not be converted to a call
type _Invoker = Callable[[Module, tuple[object, ...], dict[str, object]], Awaitable[object]]

MAX_CONCURRENCY = 64
READ_AHEAD_FACTOR = 16  # an iterator reads at most this many times `max_concurrency` rows past an unfinished row


class RowInterruptedError(DeclaimError):
    """The result of a row that was in flight when its batch was interrupted."""

    retryable = True


class BatchInterrupted(KeyboardInterrupt):
    """Raised on Ctrl-C during a batch.

    Args:
        results: The results of the rows started so far, with a `RowInterruptedError` for each unfinished row.
    """

    def __init__(self, results: list[Any]) -> None:
        finished_count = sum(not isinstance(result, RowInterruptedError) for result in results)
        super().__init__(f"{finished_count} finished rows are in this exception's `.results`.")
        self.results = results


def _is_table(rows: object) -> bool:
    return hasattr(rows, "columns") or hasattr(rows, "column_names")


def _create_jobs(module: Any, inputs: Iterable[object] | None, *, select_inputs: bool = False) -> Iterator[_RowJob]:
    if inputs is None:
        if isinstance(module, Module):
            raise InputError("`inputs` is required with a module: forward_all(module, [{...}, {...}]).")
        return (job for job in module)
    if not isinstance(module, Module):
        raise InputError(f"A batch runs a Module, not a {type(module).__name__}. Wrap a function with module(fn).")
    if isinstance(inputs, str | Mapping):
        raise InputError(f"A batch takes a list of rows, not one {type(inputs).__name__}.")
    if _is_table(inputs):  # a table does not mark its input columns
        inputs = convert_to_examples(inputs, module, labels=False)
    converter = RowConverter(module, labels=False)
    return (_create_job(module, converter, row, index, select_inputs) for index, row in enumerate(inputs))


def _create_job(module: Module, converter: RowConverter, row: Any, index: int, select_inputs: bool) -> _RowJob:
    if type(row) is dict and not select_inputs:
        return Deferred(module, (), row)
    try:
        if getattr(row, "_input_keys", None) is None:
            row = converter.to_example(row, index)
        return Deferred(module, (), get_example_inputs(row))
    except DeclaimError as error:
        return error


def _create_invoker(ray: RayOption, module: object) -> _Invoker:
    """Return `invoke`, or an equivalent that runs on a Ray cluster and sends each module to it once."""
    if is_local_execution(ray):
        return invoke_module
    # Each entry holds its module, so that the module's id is not reused.
    remote_calls: dict[int, tuple[Module, Callable[..., Awaitable[object]]]] = {}

    def get_remote_call(module: Module) -> Callable[..., Awaitable[object]]:
        if id(module) not in remote_calls:
            remote_calls[id(module)] = (module, distribute_function(ray, partial(invoke_module, module)))
        return remote_calls[id(module)][1]

    if isinstance(module, Module):
        get_remote_call(module)  # validates `ray` and captures the settings before any row runs
    return lambda module, args, kwargs: get_remote_call(module)(args, kwargs)


async def _run_job(job: _RowJob, invoker: _Invoker) -> object:
    if isinstance(job, Exception):
        return job
    try:
        return await invoker(job.module, job.args, job.kwargs)
    except ClusterError:
        raise
    except Exception as error:  # noqa: BLE001 - a row's exception is that row's result
        return error


async def _collect_results(
    results: list[object],
    jobs: Iterator[_RowJob],
    source: object,
    limit: int,
    progress: bool,
    invoker: _Invoker,
    options: BatchOptions | None = None,
) -> list[object]:
    """Append each job's result to `results`, which the caller can still read after an interruption."""
    placeholder = RowInterruptedError("The batch was interrupted before this row finished.")
    failure_counter = count(1)

    def start_row(job: _RowJob) -> tuple[int, _RowJob]:
        results.append(placeholder)
        return len(results) - 1, job

    async def run_and_store(indexed_job: tuple[int, _RowJob]) -> None:
        index, job = indexed_job
        with enter_batch_row():
            result = await _run_job(job, invoker)
        results[index] = result
        bar.update(1)
        if options and isinstance(result, Exception):
            options.record_failure(result, next(failure_counter), results)

    row_count = len(source) if isinstance(source, Sized) else None
    with open_progress_bar(row_count, "Running", progress) as bar:
        first_jobs = list(islice(jobs, 1))
        await run_in_rounds(
            partial(for_each, limit=limit),
            run_and_store,
            map(start_row, chain(first_jobs, jobs)),
            program=next((job.module for job in first_jobs if isinstance(job, Deferred)), None),
            ray=invoker is not invoke_module,
            show_progress=progress,
        )
    return results


def _run_batch(
    jobs: Iterator[_RowJob],
    source: object,
    limit: int,
    progress: bool,
    invoker: _Invoker,
    options: BatchOptions | None = None,
) -> list[object]:
    results: list[object] = []
    try:
        return run_sync(_collect_results(results, jobs, source, limit, progress, invoker, options))
    except KeyboardInterrupt:
        raise BatchInterrupted(results) from None


def _run_with_options(jobs: Iterator[_RowJob], rows: Any, options: BatchOptions, invoker: _Invoker) -> Any:
    options = options.apply_settings()
    limit = MAX_CONCURRENCY if options.num_threads is None else options.num_threads
    results = _run_batch(jobs, rows, limit, not options.disable_progress_bar, invoker, options)
    return split_failures(rows, results) if options.return_failed_examples else results


def run_examples(module: Any, examples: Iterable[object], options: BatchOptions, ray: RayOption = False) -> Any:
    """Implement `Module.batch`: run `forward_all` on only the input fields of each row."""
    if options.return_failed_examples and not isinstance(examples, str | Mapping):
        examples = list(convert_to_examples(examples, module, labels=False) if _is_table(examples) else examples)
    jobs = _create_jobs(module, examples, select_inputs=True)
    return _run_with_options(jobs, examples, options, _create_invoker(ray, module))


@overload
def forward_all[T](
    module: Iterable[Deferred[T]], *, max_concurrency: int = ..., progress: bool = ..., ray: RayOption = ...
) -> list[T | Exception]: ...
@overload
def forward_all[T](
    module: Callable[..., T],
    inputs: Iterable[object],
    *,
    max_concurrency: int = ...,
    progress: bool = ...,
    ray: RayOption = ...,
) -> list[T | Exception]: ...
def forward_all(
    module: object,
    inputs: Iterable[object] | None = None,
    *,
    max_concurrency: int = MAX_CONCURRENCY,
    progress: bool = True,
    ray: RayOption = False,
) -> list[Any]:
    """Call a module on each row concurrently, and return each row's result or exception, in order.

    Ctrl-C raises `BatchInterrupted`, which contains the finished results.

    Args:
        module: The module to call. Without `inputs`, an iterable of calls from `Module.defer`.
        inputs: Dicts of keyword arguments, examples or a data frame.
        max_concurrency: The maximum number of rows in flight, over all workers.
        progress: Whether to show a progress bar.
        ray: Runs the rows on a Ray cluster: True for one worker per CPU, a worker count, or a dict of `workers`
            and Ray actor options.
    """
    source = module if inputs is None else inputs
    return _run_batch(_create_jobs(module, inputs), source, max_concurrency, progress, _create_invoker(ray, module))


@overload
async def aforward_all[T](
    module: Iterable[Deferred[T]], *, max_concurrency: int = ..., progress: bool = ..., ray: RayOption = ...
) -> list[T | Exception]: ...
@overload
async def aforward_all[T](
    module: Callable[..., T],
    inputs: Iterable[object],
    *,
    max_concurrency: int = ...,
    progress: bool = ...,
    ray: RayOption = ...,
) -> list[T | Exception]: ...
async def aforward_all(
    module: object,
    inputs: Iterable[object] | None = None,
    *,
    max_concurrency: int = MAX_CONCURRENCY,
    progress: bool = True,
    ray: RayOption = False,
) -> list[Any]:
    """Run `forward_all` asynchronously. On cancellation, `CancelledError.results` contains the finished rows.

    Args:
        module: The module to call. Without `inputs`, an iterable of calls from `Module.defer`.
        inputs: Dicts of keyword arguments, examples or a data frame.
        max_concurrency: The maximum number of rows in flight, over all workers.
        progress: Whether to show a progress bar.
        ray: Runs the rows on a Ray cluster, as in `forward_all`.
    """
    results: list[object] = []
    source = module if inputs is None else inputs
    jobs = _create_jobs(module, inputs)
    try:
        return await _collect_results(results, jobs, source, max_concurrency, progress, _create_invoker(ray, module))
    except asyncio.CancelledError as error:
        error.results = results  # type: ignore[attr-defined]
        raise


async def _iterate_results(
    jobs: Iterator[_RowJob], limit: int, context: Context, invoker: _Invoker
) -> AsyncGenerator[list[Any]]:
    """Yield lists of consecutive finished results, in order, with bounded read-ahead."""
    loop = asyncio.get_running_loop()
    window: deque[asyncio.Task[object]] = deque()
    semaphore = asyncio.Semaphore(limit)

    async def run_with_limit(job: _RowJob) -> object:
        async with semaphore:
            return await _run_job(job, invoker)

    source_error: Exception | None = None
    try:
        while True:
            try:
                while len(window) < limit * READ_AHEAD_FACTOR and (job := next(jobs, None)) is not None:
                    window.append(loop.create_task(run_with_limit(job), context=context.copy()))
            except Exception as error:  # noqa: BLE001 - raised below, after the preceding rows
                source_error = error
                jobs = iter(())
            if not window:
                break
            await window[0]
            finished = []
            while window and window[0].done():
                finished.append(window.popleft().result())
            yield finished
    finally:
        await cancel_tasks(window)
    if source_error:
        raise source_error


def forward_iter[T](
    module: Callable[..., T],
    inputs: Iterable[object],
    *,
    max_concurrency: int = MAX_CONCURRENCY,
    ray: RayOption = False,
) -> Generator[T | Exception]:
    """Yield the results of `forward_all` one at a time, in constant memory.

    Args:
        module: The module to call.
        inputs: Dicts of keyword arguments or examples, which are read lazily.
        max_concurrency: The maximum number of rows in flight, over all workers.
        ray: Runs the rows on a Ray cluster, as in `forward_all`.
    """
    jobs = _create_jobs(module, inputs)
    limit = validate_concurrency(max_concurrency)
    return iterate_batches_sync(_iterate_results(jobs, limit, copy_context(), _create_invoker(ray, module)))


def aforward_iter[T](
    module: Callable[..., T],
    inputs: Iterable[object],
    *,
    max_concurrency: int = MAX_CONCURRENCY,
    ray: RayOption = False,
) -> AsyncGenerator[T | Exception]:
    """Yield the results of `forward_iter` asynchronously.

    Args:
        module: The module to call.
        inputs: Dicts of keyword arguments or examples, which are read lazily.
        max_concurrency: The maximum number of rows in flight, over all workers.
        ray: Runs the rows on a Ray cluster, as in `forward_all`.
    """
    jobs = _create_jobs(module, inputs)
    limit = validate_concurrency(max_concurrency)
    return flatten_batches(_iterate_results(jobs, limit, copy_context(), _create_invoker(ray, module)))


@dataclass
class Parallel(BatchOptions):
    """Run `forward_all` over `(module, inputs)` pairs. Inputs are an example, a dict or a tuple of positional values.

    Args:
        num_threads: The maximum number of pairs in flight; 64 by default.
        max_errors: The number of failed pairs that raises `TooManyErrors`. By default, every pair runs.
        return_failed_examples: Whether to return `(results, failed_inputs, exceptions)`, with None for each failure.
        provide_traceback: Whether to log the traceback of each failure.
        disable_progress_bar: Whether to hide the progress bar.
        timeout: Has no effect. DSPy starts a slow pair again after this time; use `LM(stall_timeout=)` instead.
        straggler_limit: Has no effect, for the same reason.
        access_examples: Whether an example's inputs are keyword arguments. Otherwise the example is one argument.
    """

    num_threads: int | None = None
    _: KW_ONLY
    access_examples: bool = True

    def __call__(self, pairs: Iterable[tuple[Callable[..., object], object]]) -> Any:
        modules_by_id: dict[int, Module] = {}  # by id, because a callable may be unhashable
        rows = []
        calls: list[_RowJob] = []
        for function, row in pairs:
            if id(function) not in modules_by_id:
                modules_by_id[id(function)] = function if isinstance(function, Module) else module(function)
            is_single_argument = isinstance(function, Parallel) or (
                isinstance(row, Example) and not self.access_examples
            )
            rows.append(row)
            calls.append(Deferred(modules_by_id[id(function)], *_to_arguments((row,) if is_single_argument else row)))
        return _run_with_options(iter(calls), rows, self, invoke_module)

    forward = __call__


def _to_arguments(row: object) -> tuple[tuple[object, ...], dict[str, object]]:
    if isinstance(row, tuple):
        return row, {}
    if isinstance(row, Example):
        return (), vars(Example.inputs(row))
    if isinstance(row, Mapping):
        return (), dict(row)
    raise InputError(f"Parallel takes a module's inputs as an example, a dict or a tuple, not a {type(row).__name__}.")
