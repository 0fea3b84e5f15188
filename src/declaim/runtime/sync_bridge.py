"""The sync bridge: logic is written once, as async, and this module lets sync code call it.

Library coroutines are *loop-free*: they suspend only inside `run_on_event_loop` and `run_in_thread`. With no event
loop running, both block instead, so `run_sync` completes such a coroutine in one step, and a loop runs only for I/O.
"""

import asyncio
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from contextlib import aclosing, suppress
from contextvars import copy_context
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from declaim.runtime.thread_context import close_scope, open_scope
from declaim.runtime.thread_pool import submit_task

get_running_loop_or_none = asyncio._get_running_loop  # `get_running_loop` raises if there is no loop, which is slow

IDLE_SECONDS = 0.1


class _ThreadTask:
    """A sync function run on a worker thread. Cancelling it also cancels the I/O that the function starts."""

    def __init__(self, caller_loop: asyncio.AbstractEventLoop | None) -> None:
        self.caller_loop = caller_loop
        self.cancelled = False
        self.cancel_callback: Callable[[], object] | None = None

    def cancel(self) -> None:
        self.cancelled = True
        if self.cancel_callback is not None:
            self.cancel_callback()

    def start[T](self, work: Callable[[], T]) -> Future[T]:
        def run_work() -> T:
            _thread_state.thread_task = self
            try:
                return work()
            except StopIteration as error:  # an asyncio future rejects it, and would never complete
                raise RuntimeError("StopIteration was raised outside a generator") from error
            finally:
                _thread_state.thread_task = None

        context = copy_context()
        return submit_task(lambda: context.run(run_work))

    def set_cancel_callback(self, cancel_callback: Callable[[], object]) -> None:
        self.cancel_callback = cancel_callback
        if self.cancelled:
            cancel_callback()


class _PrivateLoop:
    """A thread's private event loop, closed with its connections when the thread ends."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.last_used = time.monotonic()
        self.finalizer = weakref.finalize(self, _close_loop, self.loop)
        _private_loops.add(self)

    def run_until_complete[T](self, coroutine: Coroutine[Any, None, T], thread_task: _ThreadTask | None) -> T:
        loop = self.loop
        if time.monotonic() - self.last_used > IDLE_SECONDS:
            loop.run_until_complete(asyncio.sleep(0))  # process connections that servers closed while idle
        task = loop.create_task(coroutine)
        if thread_task:
            thread_task.set_cancel_callback(lambda: loop.call_soon_threadsafe(task.cancel))
        try:
            return loop.run_until_complete(task)
        finally:
            if not task.done():  # Ctrl-C
                task.cancel()
                loop.run_until_complete(asyncio.wait([task], timeout=0.5))
            self.last_used = time.monotonic()


def _close_loop(loop: asyncio.AbstractEventLoop) -> None:
    if get_running_loop_or_none():
        submit_task(lambda: _close_loop(loop))
    elif not loop.is_running():
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


class _ThreadState(threading.local):
    thread_task: _ThreadTask | None = None
    private_loop: _PrivateLoop | None = None


_thread_state = _ThreadState()
_private_loops: weakref.WeakSet[_PrivateLoop] = weakref.WeakSet()
_idle_loops: deque[_PrivateLoop] = deque(maxlen=4)
_loops_at_fork: list[_PrivateLoop] = []


def _retain_loops() -> None:
    _loops_at_fork.extend(_private_loops)


def _detach_loops() -> None:
    # The child process shares these loops' sockets and selectors with its parent, so it must not use or close them.
    for private_loop in _loops_at_fork:
        private_loop.finalizer.detach()
    _thread_state.private_loop = None
    _thread_state.thread_task = None
    _idle_loops.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_retain_loops, after_in_parent=_loops_at_fork.clear, after_in_child=_detach_loops)


def _block_on[T](coroutine: Coroutine[Any, None, T]) -> T:
    thread_task = _thread_state.thread_task
    if thread_task and thread_task.cancelled:
        coroutine.close()
        raise asyncio.CancelledError
    if thread_task and thread_task.caller_loop:  # run on the caller's loop, to reuse its connection pool
        future = asyncio.run_coroutine_threadsafe(coroutine, thread_task.caller_loop)
        thread_task.set_cancel_callback(future.cancel)
        try:
            return future.result()
        except CancelledError:
            raise asyncio.CancelledError from None
    private_loop = _thread_state.private_loop
    if private_loop is None:
        private_loop = _thread_state.private_loop = _PrivateLoop()
    return private_loop.run_until_complete(coroutine, thread_task)


async def run_on_event_loop[T](coroutine: Coroutine[Any, None, T]) -> T:
    """Await a coroutine that requires an event loop: sockets, sleeps, tasks, or a user's async code."""
    if get_running_loop_or_none():
        return await coroutine
    return _block_on(coroutine)


async def run_in_thread[T](work: Callable[[], T]) -> T:
    """Run blocking `work` without blocking an event loop. It inherits the caller's context variables."""
    loop = get_running_loop_or_none()
    if loop is None:
        return work()
    thread_task = _ThreadTask(loop)
    try:
        return await asyncio.wrap_future(thread_task.start(work))
    except asyncio.CancelledError:
        thread_task.cancel()
        raise


async def call_user_function[T](function: Callable[..., T | Awaitable[T]], /, *args: object, **kwargs: object) -> T:
    """Call a user-supplied `function`, sync or async, which may block or make its own LM calls."""
    open_scope(function)  # threads that it starts belong to the current call
    try:
        if iscoroutinefunction(function):
            result: T = await run_on_event_loop(function(*args, **kwargs))
            return result
        value = await run_in_thread(lambda: function(*args, **kwargs))
        if isawaitable(value):
            return await run_on_event_loop(_await_value(value))
        return value
    finally:
        close_scope(function)


async def _await_value[T](awaitable: Awaitable[T]) -> T:
    return await awaitable


def _run_in_worker_thread[T](work: Callable[[], T]) -> T:
    """Run `work` on a worker thread and block. Used when this thread's loop is running, as it is in Jupyter."""
    thread_task = _ThreadTask(None)
    future = thread_task.start(work)
    try:
        return future.result()
    except KeyboardInterrupt:
        thread_task.cancel()
        with suppress(TimeoutError):
            future.exception(timeout=0.5)
        raise


def run_sync[T](coroutine: Coroutine[Any, None, T]) -> T:
    """Run a loop-free coroutine to completion from sync code. Any other coroutine needs `run_on_event_loop`."""
    if get_running_loop_or_none():
        return _run_in_worker_thread(lambda: run_sync(coroutine))
    thread_task = _thread_state.thread_task
    if thread_task and thread_task.cancelled:
        coroutine.close()
        raise asyncio.CancelledError
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError(f"{coroutine!r} suspended outside `run_on_event_loop`, with no event loop running.")


def iterate_batches_sync[T](batches: AsyncGenerator[list[T]]) -> Generator[T]:
    """Yield the items of `batches` from sync code. Items are batched because each step runs the event loop once."""
    try:
        private_loop = _idle_loops.pop()  # not thread-local: a generator may be advanced from any thread
    except IndexError:
        private_loop = _PrivateLoop()

    def run_step[R](awaitable: Awaitable[R]) -> R:
        def run_on_loop() -> R:
            return private_loop.run_until_complete(_await_value(awaitable), _thread_state.thread_task)

        if get_running_loop_or_none():
            return _run_in_worker_thread(run_on_loop)
        return run_on_loop()

    try:
        while (batch := run_step(anext(batches, None))) is not None:
            yield from batch
    finally:
        if private_loop.finalizer.alive and not private_loop.loop.is_running():
            run_step(batches.aclose())
            _idle_loops.append(private_loop)


async def flatten_batches[T](batches: AsyncGenerator[list[T]]) -> AsyncGenerator[T]:
    """Yield the items of `batches` from async code."""
    async with aclosing(batches):
        async for batch in batches:
            for item in batch:
                yield item
