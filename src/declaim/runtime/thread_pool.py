"""Worker threads for users' blocking code.

`ThreadPoolExecutor` is unsuitable: it joins its threads at exit, so one hung tool would hang the process, and it
never terminates idle threads.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

type _TaskQueue = SimpleQueue[tuple[Callable[[], object], Future[Any]]]

IDLE_SECONDS = 2.0

_idle_queues: dict[_TaskQueue, None] = {}  # LIFO, so that surplus threads reach the idle timeout

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_queues.clear)


def submit_task[T](work: Callable[[], T]) -> Future[T]:
    """Start `work` immediately on an idle or new daemon thread."""
    try:
        task_queue, _ = _idle_queues.popitem()
    except KeyError:
        task_queue = SimpleQueue()
        threading.Thread(target=_run_worker, args=(task_queue,), name="declaim-worker", daemon=True).start()
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    task_queue.put((work, future))
    return future


def _run_worker(task_queue: _TaskQueue) -> None:
    task = task_queue.get()
    while True:
        _run_task(task_queue, *task)
        del task
        try:
            task = task_queue.get(timeout=IDLE_SECONDS)
        except Empty:
            try:
                del _idle_queues[task_queue]
            except KeyError:  # `submit` claimed this thread after the timeout
                task = task_queue.get()
            else:
                return


def _run_task[T](task_queue: _TaskQueue, work: Callable[[], T], future: Future[T]) -> None:
    try:
        result = work()
    except BaseException as error:  # noqa: BLE001 - propagated to the caller through the future
        _idle_queues[task_queue] = None
        future.set_exception(error)
    else:
        _idle_queues[task_queue] = None
        future.set_result(result)
