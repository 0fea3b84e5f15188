"""`Evaluate` and its concurrent row loop."""

import dataclasses
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from math import isfinite
from pathlib import Path
from time import perf_counter
from typing import Any

from declaim.core.atomic_write import StrPath
from declaim.core.errors import ConfigurationError, DataError
from declaim.core.example import Example, get_input_keys
from declaim.core.validation import require_int
from declaim.data.examples import convert_to_examples
from declaim.evaluation.errors import EvaluationError, FailureMonitor, describe_error
from declaim.evaluation.result import EvaluationResult
from declaim.evaluation.scoring import MetricAdapter, MetricFunction, RowResult, score_row
from declaim.modules.batch_rounds import enter_batch_row, run_in_rounds
from declaim.modules.module import Module
from declaim.modules.ray_options import RayOption, distribute_function
from declaim.modules.state.program_hash import compute_program_hash
from declaim.reporting.formatting import format_single_line
from declaim.runtime.callbacks import CallbackStep
from declaim.runtime.concurrency import for_each
from declaim.runtime.progress import open_progress_bar
from declaim.runtime.settings import get_run_defaults
from declaim.runtime.sync_bridge import run_in_thread, run_sync
from declaim.signatures.labels import dump_valid_labels
from declaim.tracing.reply_log import ReplyLog

DEFAULT_THREADS = 8

type Metrics = MetricFunction | Mapping[str, MetricFunction]

_logger = logging.getLogger("declaim")


async def for_each_row(
    process_row: Callable[[int], Coroutine[object, None, None]], row_count: int, *, limit: int, metric: MetricAdapter
) -> None:
    """Await `process_row(index)` for every row, at most `limit` at a time. The first exception stops the rest.

    `process_row` must not need an event loop. A sync metric may block, so it needs a thread, and a thread switch
    costs more CPU time than a row. Each worker therefore moves to a thread once and stays there, where sync
    `forward` methods also run without a switch.
    """
    if metric.is_async:
        await for_each(process_row, range(row_count), limit=limit)
        return
    pending_indices = deque(range(row_count))

    def process_pending_rows() -> None:
        try:
            while True:
                try:
                    index = pending_indices.popleft()
                except IndexError:
                    return
                run_sync(process_row(index))
        finally:
            pending_indices.clear()  # After an error, no other worker may start a row.

    if limit == 1:
        await run_in_thread(process_pending_rows)  # Uses a sync caller's own thread, for programs with thread affinity.
    else:
        await for_each(lambda _: run_in_thread(process_pending_rows), range(min(limit, row_count)), limit=limit)


@dataclass(kw_only=True, repr=False, eq=False)
class Evaluate:
    """Score programs on `devset` with `metric`: `Evaluate(devset=rows, metric=same_team)(program)`.

    A row that fails scores `failure_score` and is counted separately from wrong answers. A broken run raises instead:
    a fatal error such as an invalid API key propagates, a bug in the metric raises `MetricError`, and
    `EvaluationError` is raised when all rows, the first 10 rows or any 50 consecutive rows fail.

    A call can override any option.

    Args:
        devset: The rows: examples, dicts, a data frame or a dataset.
        metric: A function or module of `(example, pred)` that returns a bool, a number or a `Score`; or a dict of
            them by name, of which the first gives `score`.
        num_threads: The maximum number of concurrent rows. By default, 8.
        display_progress: Whether to show a progress bar in a terminal or notebook.
        display_table: Print the summary and this many rows, or all rows for True.
        max_errors: The number of failed rows that aborts the run. It replaces the rules for 10 and 50 rows.
        provide_traceback: Whether to log the traceback of each failed row.
        failure_score: The score of a row that fails.
        run_dir: A directory that stores each model reply on arrival and serves it to later runs that make the same
            request. The program and the metric always run again.
        reuse_tools: Whether `run_dir` also stores and serves tool results.
        ray: Run the program and the metric on a Ray cluster, as for `forward_all`.
        save_as_csv: A file to which the rows are written as CSV.
        save_as_json: A file to which the totals and the rows are written as JSON.
    """

    devset: object = None
    metric: Metrics | None = None
    num_threads: int | None = None
    display_progress: bool = True
    display_table: bool | int = False
    max_errors: int | None = None
    provide_traceback: bool | None = False
    failure_score: float = 0.0
    run_dir: StrPath | None = None
    reuse_tools: bool = False
    ray: RayOption = False
    save_as_csv: StrPath | None = None
    save_as_json: StrPath | None = None

    def __post_init__(self) -> None:
        if self.num_threads is not None:
            require_int("num_threads", self.num_threads)
        if self.max_errors is not None and (not isinstance(self.max_errors, int | float) or self.max_errors < 0):
            raise ConfigurationError(f"max_errors must be a number >= 0, got {self.max_errors!r}.")
        if not isinstance(self.failure_score, int | float) or not isfinite(self.failure_score):
            raise ConfigurationError(f"failure_score must be a finite number, got {self.failure_score!r}.")
        if isinstance(self.devset, Iterator):  # It would be exhausted after the first program.
            self.devset = list(self.devset)

    def __call__(
        self,
        program: Callable[..., object],
        metric: Metrics | None = None,
        devset: object = None,
        **options: Any,
    ) -> EvaluationResult:
        return run_sync(self.acall(program, metric, devset, **options))

    async def acall(
        self,
        program: Callable[..., object],
        metric: Metrics | None = None,
        devset: object = None,
        **options: Any,
    ) -> EvaluationResult:
        """Evaluate `program` from async code.

        Args:
            program: A module or a function.
            metric: Overrides the constructor's `metric`.
            devset: Overrides the constructor's `devset`.
            **options: Override the constructor's other options. None keeps the constructor's value.
        """
        option_names = [field.name for field in dataclasses.fields(self)]
        for name in options:
            if name not in option_names:
                raise ConfigurationError(f"Evaluate has no option {name!r}. Use one of: {', '.join(option_names)}.")
        arguments = {"metric": metric, "devset": devset, **options}
        overrides = {name: value for name, value in arguments.items() if value is not None}
        evaluator = dataclasses.replace(self, **get_run_defaults(self) | overrides)
        inputs = {"program": program, "metric": evaluator.metric, "devset": evaluator.devset}
        with CallbackStep("evaluate", self, inputs) as step:
            result = await evaluator._evaluate_program(program)
            step.output = result
        return result

    async def _evaluate_program(self, program: Callable[..., object]) -> EvaluationResult:
        if self.metric is None or self.devset is None:
            raise ConfigurationError("Evaluate needs both devset= and metric=, in the constructor or in the call.")
        if self.reuse_tools and self.run_dir is None:
            raise ConfigurationError("reuse_tools stores tool results in the run directory, so it needs run_dir=.")
        if not callable(program) or isinstance(program, type):
            raise ConfigurationError(f"program must be a module instance or a function, got {program!r}.")
        metrics = _adapt_metrics(self.metric)
        examples = prepare_examples(program, self.devset, "devset")
        for path in filter(None, (self.save_as_csv, self.save_as_json)):
            _prepare_output_path(Path(path))
        valid_labels = dump_valid_labels(program.get_declared_fields()[1]) if isinstance(program, Module) else {}
        program_hash = compute_program_hash(program)
        date = datetime.now(UTC).replace(microsecond=0)
        start_time = perf_counter()
        reply_log = nullcontext() if self.run_dir is None else ReplyLog(self.run_dir, tools=self.reuse_tools)
        with reply_log:
            rows = await self._score_rows(program, examples, metrics)
        _require_any_reply(rows)
        name = getattr(program, "__name__", type(program).__name__)
        seconds = perf_counter() - start_time
        result = EvaluationResult(
            rows,
            program=name,
            metric=next(iter(metrics)),
            seconds=seconds,
            program_hash=program_hash,
            date=date,
            valid_labels=valid_labels,
        )
        self._report_result(result)
        return result

    async def _score_rows(
        self, program: Callable[..., object], examples: Sequence[Example], metrics: Mapping[str, MetricAdapter]
    ) -> list[RowResult]:
        metric = next(iter(metrics.values()))
        named_metrics = metrics if isinstance(self.metric, Mapping) else {}
        rows: dict[int, RowResult] = {}
        failure_monitor = FailureMonitor(len(examples), self.max_errors)
        score_example = distribute_function(
            self.ray,
            partial(
                score_row, program, metric=metric, failure_score=float(self.failure_score), named_metrics=named_metrics
            ),
        )
        score_sum = 0.0

        async def process_row(index: int) -> None:
            nonlocal score_sum
            with enter_batch_row():
                row = await score_example(examples[index])
            rows[index] = row
            if row.error is not None:
                if self.provide_traceback:
                    _logger.error("Row %d failed", index, exc_info=row.error)
                failure_monitor.record_failure(index, row.error)
            if self.display_progress:
                score_sum += row.score
                bar.set_postfix_str(f"score {100 * score_sum / len(rows):.1f}", refresh=False)
                bar.update(1)

        async def run_loop[T](process_item: Callable[[T], Coroutine[object, None, None]], items: Iterable[T]) -> None:
            item_list = list(items)
            limit = self.num_threads or DEFAULT_THREADS
            await for_each_row(lambda index: process_item(item_list[index]), len(item_list), limit=limit, metric=metric)

        with open_progress_bar(len(examples), "Evaluating", enabled=self.display_progress) as bar:
            await run_in_rounds(
                run_loop,
                process_row,
                range(len(examples)),
                program=program,
                ray=self.ray,
                run_dir=self.run_dir,
                show_progress=self.display_progress,
            )
        return [rows[index] for index in range(len(examples))]

    def _report_result(self, result: EvaluationResult) -> None:
        errors = [row.error for row in result.results if row.error is not None]
        if errors:
            _logger.warning(
                "%d of %d rows failed and scored %g; see result.failures. The first: %s",
                len(errors),
                len(result.results),
                self.failure_score,
                format_single_line(describe_error(errors[0]), 500),
            )
        if self.display_table:
            limit = None if self.display_table is True else self.display_table
            print(result, result.table(limit), sep="\n\n")
        if self.save_as_csv:
            result.save_csv(self.save_as_csv)
        if self.save_as_json:
            result.save_json(self.save_as_json)


def _adapt_metrics(metric: Metrics) -> dict[str, MetricAdapter]:
    """Return the adapter of each metric, by name."""
    if not isinstance(metric, Mapping):
        adapter = MetricAdapter(metric)
        return {adapter.name: adapter}
    if not metric or not all(isinstance(name, str) and name for name in metric):
        raise ConfigurationError(f"A dict of metrics needs one or more non-empty str keys, got {list(metric)}.")
    adapters = {name: MetricAdapter(function) for name, function in metric.items()}
    for name, adapter in adapters.items():
        adapter.name = name
    return adapters


def prepare_examples(program: Callable[..., object], rows: object, parameter_name: str) -> list[Example]:
    """Convert `rows` to examples with marked inputs for `program`. A `DataError` names `parameter_name`."""
    examples = list(convert_to_examples(rows, program))
    if not examples:
        raise DataError(f"{parameter_name} has no rows.")
    if any(get_input_keys(example) is None for example in examples):
        raise DataError(
            f"The program does not declare its inputs, so the rows of {parameter_name} must mark them: "
            "use Example(...).with_inputs('name', ...) or load_examples(..., inputs=[...])."
        )
    return examples


def _require_any_reply(rows: Sequence[RowResult]) -> None:
    """Raise if every model call failed. No row fails in that case if the program catches model errors."""
    last_error = None
    for row in rows:
        for exchange in row.trace.exchanges:
            if exchange.reply:
                return
            if row.error is None:  # A failed row is reported. The others may have needed no model.
                last_error = exchange.error
    if last_error:
        raise EvaluationError(f"Every model call failed, though the program caught the errors. The last: {last_error}")


def _prepare_output_path(path: Path) -> None:
    """Validate `path` and create its parent directory before any request is sent."""
    if path.is_dir():
        raise ConfigurationError(f"{path} is a directory. save_as_csv and save_as_json must be file paths.")
    path.parent.mkdir(parents=True, exist_ok=True)
