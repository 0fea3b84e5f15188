"""Run a program on one row and apply the metric. Used by `Evaluate` and by every optimizer."""

import inspect
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import reduce
from math import isfinite
from operator import add
from time import perf_counter
from typing import Any, Self

from declaim.core.errors import AdapterParseError, BudgetExceeded, ConfigurationError, LMError, is_fatal
from declaim.core.example import Example, Prediction, get_row_fields
from declaim.core.usage import Usage
from declaim.data.examples import get_example_inputs
from declaim.evaluation.errors import MetricError, describe_error
from declaim.modules.module import Module, invoke_module
from declaim.runtime.calls import Call, Observer, current_observers
from declaim.runtime.sync_bridge import call_user_function, get_running_loop_or_none
from declaim.runtime.thread_context import close_scope, leave_ended_scopes, open_scope
from declaim.signatures.annotations import get_signature
from declaim.tracing.capture import capture, suspend_capture
from declaim.tracing.trace import Trace

type MetricFunction = Callable[..., Any]

_POSITIONAL_EXTRAS = ("trace", "pred_name", "pred_trace")
_EXTRA_PARAMETERS = (*_POSITIONAL_EXTRAS, "spans")
_NO_EXTRAS: Mapping[str, object] = {}
_NO_CREDIT: Mapping[str, float] = {}
_NO_METRICS: Mapping[str, MetricAdapter] = {}
_NO_USAGE = Usage()
_NO_SCOPE = nullcontext()


@dataclass(slots=True)
class Score:
    """A metric's result, with feedback. It behaves as its `score` under `float` and `bool`.

    Args:
        score: The score of the row. Higher is better.
        feedback: An explanation, shown in reports and read by optimizers that rewrite instructions.
        credit: Scores of individual steps, by span id or predictor name, so that bootstrapping can keep a correct
            step of a low-scoring run.
    """

    score: float
    feedback: str = ""
    credit: Mapping[str, float] = field(default_factory=dict)

    def __float__(self) -> float:
        return float(self.score)

    def __bool__(self) -> bool:
        return bool(self.score)


@dataclass(slots=True, eq=False)
class RowResult:
    """The result of one row. It unpacks as `(example, prediction, score)`.

    Attributes:
        example: The row.
        prediction: The program's result, or an empty `Prediction` if the program raised.
        score: The metric's score, or the failure score.
        feedback: The metric's feedback.
        credit: The metric's scores of individual steps.
        error: The exception raised by the program or by a model call of the metric, if any.
        trace: The program's calls.
        usage: The requests, tokens and cost of the program.
        judge_usage: The requests, tokens and cost of the metric.
        seconds: The duration of the program, excluding the metric.
        scores: The score of each metric by name, if `Evaluate` was given named metrics. `score` is the first.
    """

    example: Example
    prediction: Any
    score: float
    feedback: str
    credit: Mapping[str, float]
    error: Exception | None
    trace: Trace = field(repr=False)
    usage: Usage
    judge_usage: Usage
    seconds: float
    scores: Mapping[str, float] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.example, self.prediction, self.score))

    def __getitem__(self, index: int | slice) -> Any:
        return (self.example, self.prediction, self.score)[index]

    def __len__(self) -> int:
        return 3


class _RowUsageMeter(Observer):
    """Sum the usage of the model calls made inside its `with` block."""

    _last_error: BaseException | None = None

    def __enter__(self) -> Self:
        self._usages: list[Usage] = []
        leave_ended_scopes()
        self._token = current_observers.set((*current_observers.get(), self))
        open_scope(self)
        return self

    def __exit__(self, *_: object) -> None:
        close_scope(self)
        current_observers.reset(self._token)

    def call_ended(self, call: Call) -> None:
        if call.kind == "lm":
            self._usages += call.usage.values()
            self._last_error = call.error

    def pop_usage(self) -> Usage:
        """Return and reset the usage. Raise a fatal error of the last model call, even if user code caught it."""
        # A program may catch BudgetExceeded to enforce a budget of its own.
        if self._last_error and is_fatal(self._last_error) and not isinstance(self._last_error, BudgetExceeded):
            raise self._last_error
        if not self._usages:
            return _NO_USAGE
        usages = self._usages
        self._usages = []
        return reduce(add, usages)


class MetricAdapter:
    """Call a user's metric in any supported calling convention. Create it once and reuse it for every row.

    Args:
        function: A sync or async function, a module, or another callable instance.
    """

    def __init__(self, function: MetricFunction) -> None:
        if isinstance(function, type):
            raise ConfigurationError(
                f"metric must be a function or an instance, got the class {function!r}. Write {function.__name__}(...)."
            )
        if not callable(function):
            raise ConfigurationError(f"metric must be a callable that takes (example, pred), got {function!r}.")
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.is_async = inspect.iscoroutinefunction(function)
        self._module = function if isinstance(function, Module) else None
        self._positional_names, self._keyword_names = _find_extra_parameters(_get_entry_point(function), self.name)

    @property
    def accepts_pred_name(self) -> bool:
        """Whether the metric can score an individual predictor."""
        return "pred_name" in (*self._positional_names, *self._keyword_names)

    async def compute_score(
        self,
        example: Example,
        prediction: object,
        trace: Trace,
        *,
        bootstrap: bool = False,
        pred_name: str | None = None,
    ) -> Score:
        """Call the metric outside every capture. Model errors propagate; other errors become `MetricError`.

        Args:
            example: The row.
            prediction: The program's result.
            trace: The program's calls.
            bootstrap: Whether to pass the predictor steps as the metric's `trace` argument.
            pred_name: The predictor to score. The metric then also receives the steps.
        """
        extras = _NO_EXTRAS
        if bootstrap or pred_name is not None:
            extras = _build_extra_arguments(trace, pred_name)
        args = example, prediction, *map(extras.get, self._positional_names)
        kwargs = {}
        for name in self._keyword_names:
            kwargs[name] = trace.spans if name == "spans" else extras.get(name)
        try:
            with suspend_capture():
                if self._module is not None:
                    result = await invoke_module(self._module, args, kwargs)
                elif self.is_async or get_running_loop_or_none():
                    result = await call_user_function(self.function, *args, **kwargs)
                else:  # The common case, in which `call_user_function` would take more CPU time than most metrics.
                    result = self.function(*args, **kwargs)
                    if hasattr(type(result), "__await__"):
                        result = await call_user_function(lambda: result)
        except Exception as error:
            if is_fatal(error) or isinstance(error, LMError | AdapterParseError):
                raise
            raise self._build_error(f"raised {describe_error(error)}", example, prediction) from error
        try:
            return _to_score(result)
        except TypeError, ValueError, KeyError, AttributeError:
            expected = "a bool, a finite number, or a Score, Prediction or dict with `score`"
            raise self._build_error(f"returned {reprlib.repr(result)}, not {expected}", example, prediction) from None

    def _build_error(self, problem: str, example: Example, prediction: object) -> MetricError:
        arguments = f"Its arguments were {repr(example)[:300]} and {repr(prediction)[:300]}."
        return MetricError(f"The metric {self.name} {problem.rstrip('.')}. {arguments}")


def _get_entry_point(function: MetricFunction) -> MetricFunction:
    """Return the most derived `forward` or `aforward` of a module, and any other callable unchanged."""
    if isinstance(function, Module):
        for owner in type(function).__mro__:
            for name in ("forward", "aforward"):
                if owner is not Module and name in vars(owner):
                    method: MetricFunction = getattr(function, name)
                    return method
    return function


def _find_extra_parameters(function: MetricFunction, metric_name: str) -> tuple[list[str], list[str]]:
    """Return the extra arguments to pass after the example and the prediction: by position, and by keyword."""
    try:
        signature = get_signature(function)
    except ValueError:  # Some built-in functions have no signature.
        return [], []
    parameters = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    positional_names: list[str] = []
    for parameter, extra_name in zip(parameters[2:], _POSITIONAL_EXTRAS, strict=False):
        if not _accepts_positionally(parameter, extra_name):
            break
        positional_names.append(extra_name)
    bound_names = {parameter.name for parameter in parameters[: 2 + len(positional_names)]}
    keyword_names = [name for name in _EXTRA_PARAMETERS if name in signature.parameters and name not in bound_names]
    try:
        signature.bind(None, None, *positional_names, **dict.fromkeys(keyword_names))
    except TypeError as error:
        raise MetricError(
            f"The metric {metric_name}{signature} must take (example, pred) and optionally `trace`: {error}."
        ) from None
    return positional_names, keyword_names


def _accepts_positionally(parameter: inspect.Parameter, extra_name: str) -> bool:
    if parameter.name in _EXTRA_PARAMETERS:
        return parameter.name == extra_name
    # A third parameter such as `threshold=0.5` is the user's own option, and must keep its default.
    return parameter.default is parameter.empty or (parameter.default is None and extra_name == "trace")


def _build_extra_arguments(trace: Trace, pred_name: str | None) -> Mapping[str, object]:
    spans = [span for span in trace.spans if span.kind == "predictor" and not span.error]
    steps = [(span.owner, span.inputs, Prediction(span.outputs)) for span in spans]
    pred_trace = None
    if pred_name is not None:
        pred_trace = [step for span, step in zip(spans, steps, strict=True) if span.name == pred_name]
    return {"trace": steps, "pred_name": pred_name, "pred_trace": pred_trace}


def _to_score(result: object) -> Score:
    if type(result) is bool or (type(result) is float and isfinite(result)):
        return Score(float(result), "", _NO_CREDIT)
    if isinstance(result, Score):
        result = {"score": result.score, "feedback": result.feedback, "credit": result.credit}
    if not isinstance(result, Example | Mapping):
        return Score(_to_finite_float(result), "", _NO_CREDIT)
    fields = get_row_fields(result)
    credit = {str(key): _to_finite_float(value) for key, value in (fields.get("credit") or _NO_CREDIT).items()}
    return Score(_to_finite_float(fields["score"]), str(fields.get("feedback") or ""), credit)


def _to_finite_float(value: Any) -> float:
    if isinstance(value, str | bytes) or not isfinite(value):
        raise ValueError(value)
    return float(value)


async def score_row(
    program: Callable[..., object],
    example: Example,
    metric: MetricAdapter,
    *,
    bootstrap: bool = False,
    failure_score: float = 0.0,
    scope: AbstractContextManager[object] = _NO_SCOPE,
    named_metrics: Mapping[str, MetricAdapter] = _NO_METRICS,
) -> RowResult:
    """Run `program` on the inputs of `example` and score the result. This coroutine needs no event loop.

    Only errors for which `is_fatal` is true propagate, including `MetricError`. Others are stored in the result.

    Args:
        program: A module or a function.
        example: The row.
        metric: The metric.
        bootstrap: Whether the metric receives the predictor steps as `trace`.
        failure_score: The score of a row that fails.
        scope: Entered around the program but not the metric, so that a teacher's LM never becomes the judge.
        named_metrics: The metrics for `RowResult.scores`, if any. The first must be `metric`.
    """
    inputs = get_example_inputs(example)
    failure = None
    with _RowUsageMeter() as meter:
        start_time = perf_counter()
        with capture() as trace, scope:
            try:
                if isinstance(program, Module):
                    prediction = await invoke_module(program, (), inputs)
                else:
                    prediction = await call_user_function(program, **inputs)
            except Exception as error:
                if is_fatal(error):
                    raise
                prediction = Prediction()
                failure = error
        seconds = perf_counter() - start_time
        row = RowResult(
            example, prediction, failure_score, "", _NO_CREDIT, failure, trace, meter.pop_usage(), _NO_USAGE, seconds
        )
        if named_metrics:
            row.scores = dict.fromkeys(named_metrics, failure_score)
        if failure is None:
            score = await _apply_metric(metric, row, bootstrap)
            if score is not None:
                row.score = score.score
                row.feedback = score.feedback
                row.credit = score.credit
            if named_metrics:
                await _apply_other_metrics(named_metrics, row)
            row.judge_usage = meter.pop_usage()
    return row


async def _apply_metric(metric: MetricAdapter, row: RowResult, bootstrap: bool = False) -> Score | None:
    """Return the score of `row`. If the metric's own model call fails, mark the row as failed and return None."""
    try:
        return await metric.compute_score(row.example, row.prediction, row.trace, bootstrap=bootstrap)
    except (LMError, AdapterParseError) as error:
        if is_fatal(error):
            raise
        row.error = error
        row.feedback = f"{row.feedback}\nThe metric's own model call failed.".lstrip()
        return None


async def _apply_other_metrics(metrics: Mapping[str, MetricAdapter], row: RowResult) -> None:
    """Fill `row.scores`, and append the feedback of each metric after the first, which has already run."""
    first_name, *other_names = metrics
    scores = {**row.scores, first_name: row.score}
    for name in other_names:
        score = await _apply_metric(metrics[name], row)
        if score is None:
            continue
        scores[name] = score.score
        if score.feedback:
            row.feedback = f"{row.feedback}\n{name}: {score.feedback}".lstrip()
    row.scores = scores
