"""Bounded concurrent iteration."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator

from declaim.core.validation import require_int
from declaim.runtime.sync_bridge import run_on_event_loop

# Items between yields to the event loop. Work that never suspends (cache hits) must not block timers or cancellation.
YIELD_INTERVAL = 32


def validate_concurrency(limit: int) -> int:
    """Return `limit` if it is a valid concurrency limit, and raise `ConfigurationError` otherwise."""
    return require_int("Concurrency", limit)


async def for_each[T](work: Callable[[T], Awaitable[object]], items: Iterable[T], *, limit: int) -> None:
    """Await `work(item)` for each item. The first exception cancels the other calls and propagates.

    Args:
        work: The async function to apply.
        items: The items, which are consumed lazily.
        limit: The maximum number of concurrent calls.
    """
    await run_on_event_loop(_run_workers(work, iter(items), validate_concurrency(limit)))


async def _run_workers[T](work: Callable[[T], Awaitable[object]], items: Iterator[T], limit: int) -> None:
    # Not `asyncio.TaskGroup`: it ignores a `CancelledError` that `work` raises, which would drop an item silently,
    # and a `KeyboardInterrupt` in one of its tasks stops the event loop before the calling task can handle it.
    loop = asyncio.get_running_loop()
    workers: list[asyncio.Task[None]] = []
    outcome: asyncio.Future[BaseException | None] = loop.create_future()
    running_count = 0

    async def run_worker() -> None:
        nonlocal running_count
        if outcome.done():
            return
        try:
            for index, item in enumerate(items):
                if index == 0 and len(workers) < limit:
                    start_worker()  # lazily, so that a short input starts few workers
                await work(item)
                if index % YIELD_INTERVAL == YIELD_INTERVAL - 1:
                    await asyncio.sleep(0)
                if outcome.done():
                    return
        except BaseException as error:  # noqa: BLE001 - re-raised in the calling task, including KeyboardInterrupt
            if not outcome.done():
                outcome.set_result(error)
        running_count -= 1
        if not running_count and not outcome.done():
            outcome.set_result(None)

    def start_worker() -> None:
        nonlocal running_count
        running_count += 1
        workers.append(loop.create_task(run_worker()))

    start_worker()
    try:
        failure = await outcome
    finally:
        await cancel_tasks(workers)
    if failure:
        raise failure


async def cancel_tasks[T](tasks: Iterable[asyncio.Task[T]]) -> None:
    """Cancel the unfinished `tasks`, and wait until they have exited and released their connections."""
    unfinished = [task for task in tasks if task.cancel()]
    if unfinished:
        await asyncio.wait(unfinished)
