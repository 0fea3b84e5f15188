"""Run candidates on rows. Every rollout of every optimizer goes through `run_rollout_jobs`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from declaim.core.errors import BudgetExceeded
from declaim.core.example import Example
from declaim.evaluation.evaluate import for_each_row
from declaim.evaluation.scoring import MetricAdapter, RowResult, score_row
from declaim.modules.copying import copy_inputs
from declaim.modules.knn.demos import demo_exclusion
from declaim.modules.module import Module
from declaim.modules.ray_options import RayOption, distribute_function
from declaim.modules.state.params import Params, with_params
from declaim.optimizers.engine.candidate import is_derived_from
from declaim.optimizers.engine.training_rows import TrainingRow
from declaim.runtime.calls import Call
from declaim.runtime.settings import context, use_resampling
from declaim.runtime.sync_bridge import run_sync
from declaim.runtime.thread_context import use_context_value


@dataclass(frozen=True, slots=True)
class RolloutJob:
    """The complete input of one rollout."""

    program: Module
    params: Params
    row: TrainingRow
    settings: Mapping[str, Any]  # Arguments of `context`, applied to the program but not to the metric.
    sample_index: int  # A value above 0 requests a new sample from the model.
    bootstrap: bool
    failure_score: float

    async def run_and_score(self, metric: MetricAdapter) -> RowResult:
        """Run the rollout, and score its result with `metric`."""
        inputs = copy_inputs(self.program, self.row.inputs)  # `forward` may mutate them
        example = Example.copy(self.row.example, **inputs)
        result = await score_row(
            self.program,
            example,
            metric,
            bootstrap=self.bootstrap,
            failure_score=self.failure_score,
            scope=self._enter_program_scope(),
        )
        result.example = self.row.example
        return result

    @contextmanager
    def _enter_program_scope(self) -> Iterator[None]:
        program = self.program
        sampling = use_resampling(self.sample_index) if self.sample_index else nullcontext()
        # A step's path is relative to the root call. An overridden `__call__` runs outside one.
        root_call = Call("module", program, dict(self.row.inputs)) if program.has_custom_call else nullcontext()
        demo_filter = use_context_value(demo_exclusion, partial(is_derived_from, self.row))
        with with_params(program, self.params), demo_filter, context(**self.settings), sampling, root_call:
            yield


def run_rollout_jobs(
    jobs: Sequence[RolloutJob],
    metric: MetricAdapter,
    *,
    max_concurrency: int,
    ray: RayOption,
    create_scope: Callable[[int], AbstractContextManager[object]],
    on_result: Callable[[int, RowResult], None],
) -> None:
    """Start `jobs` in order, each inside `create_scope(index)`, and call `on_result(index, result)` for each.

    When a budget is exhausted, the requests in flight are already charged, so they complete before `BudgetExceeded`
    is raised.
    """
    budget_errors: list[BudgetExceeded] = []
    run_job = distribute_function(ray, lambda index: jobs[index].run_and_score(metric))

    async def process_job(index: int) -> None:
        if budget_errors:
            return
        try:
            with create_scope(index):
                result = await run_job(index)
        except BudgetExceeded as error:
            budget_errors.append(error)
        else:
            on_result(index, result)

    run_sync(for_each_row(process_job, len(jobs), limit=min(max_concurrency, len(jobs)), metric=metric))
    if budget_errors:
        raise budget_errors[0]
