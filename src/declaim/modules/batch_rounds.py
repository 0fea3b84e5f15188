"""Connect the loops over rows to the providers' batch APIs, at no cost unless an LM has `batch=True`."""

from collections.abc import Callable, Coroutine, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from declaim.core.atomic_write import StrPath
from declaim.lm.batch.scope import batch_lms, current_batch_sender
from declaim.modules.module import Module
from declaim.modules.ray_options import RayOption, is_local_execution
from declaim.runtime.settings import get_setting

if TYPE_CHECKING:
    from declaim.lm.batch.rounds import RowLoop

_NO_SCOPE = nullcontext()


def may_use_batches(ray: RayOption) -> bool:
    """Return whether a loop over rows runs in rounds. A loop inside a row belongs to that row."""
    return bool(batch_lms) and is_local_execution(ray) and current_batch_sender.get() is None


async def run_in_rounds[T](
    run_loop: RowLoop,
    process_item: Callable[[T], Coroutine[Any, None, None]],
    items: Iterable[T],
    *,
    program: object,
    ray: RayOption,
    run_dir: StrPath | None = None,
    show_progress: bool,
) -> None:
    """Await `run_loop(process_item, items)`, and again for the items that waited for a batch. Loop-free.

    Args:
        run_loop: Awaits a function on each of some items, concurrently.
        process_item: Runs the program inside `enter_batch_row`, and then records the row's result.
        items: The rows.
        program: The module or function that the rows call.
        ray: The caller's `ray` option. Rows on Ray workers do not use batches.
        run_dir: The directory that stores the jobs, so that a later run can collect them.
        show_progress: Whether to show the progress of jobs.
    """
    if not may_use_batches(ray):
        await run_loop(process_item, items)
        return
    from declaim.lm.batch.rounds import BatchRounds

    lms = [get_setting("lm")]
    if isinstance(program, Module):
        lms.extend(predictor.lm for predictor in Module.predictors(program))
    expects_batches = any(getattr(lm, "batch", False) for lm in lms)
    directory = None if run_dir is None else Path(run_dir)
    rounds = BatchRounds(
        run_loop, process_item, directory, show_progress=show_progress, expects_batches=expects_batches
    )
    await rounds.run_items(items)


def enter_batch_row() -> AbstractContextManager[None]:
    """Return the scope in which `process_item` runs the program. It must be inside the row's reply log."""
    if not batch_lms:
        return _NO_SCOPE
    from declaim.lm.batch.rounds import enter_current_row

    return enter_current_row()
