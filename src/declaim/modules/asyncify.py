"""`asyncify`: call a module or a sync function from async code."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from weakref import WeakValueDictionary

from declaim.modules.module import Module, invoke_module
from declaim.runtime.settings import get_setting
from declaim.runtime.sync_bridge import run_in_thread


def asyncify[**P, T](module: Callable[P, T]) -> Callable[P, Awaitable[T]]:
    """Return an async function that calls `module`.

    Args:
        module: A module, or a sync function, which then runs in a thread.
    """
    semaphores: WeakValueDictionary[tuple[object, int], asyncio.Semaphore] = WeakValueDictionary()

    async def call_async(*args: P.args, **kwargs: P.kwargs) -> T:
        limit = get_setting("async_max_workers")
        semaphore = None
        if limit is not None:
            semaphore = semaphores.setdefault((asyncio.get_running_loop(), limit), asyncio.Semaphore(limit))
        async with semaphore or nullcontext():
            if isinstance(module, Module):
                result: T = await invoke_module(module, args, kwargs)
                return result
            return await run_in_thread(partial(module, *args, **kwargs))

    return call_async
