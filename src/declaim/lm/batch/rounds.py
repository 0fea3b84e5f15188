"""Run rows in rounds: each round runs the unfinished rows until they need a reply, and then waits for the batches."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from declaim.core.usage import Usage
from declaim.lm.batch.execution import BatchRowExecution, RowState, RowSuspended
from declaim.lm.batch.request_queue import BatchQueue
from declaim.lm.batch.scope import current_batch_sender
from declaim.runtime.calls import Call, Observer, current_call, current_observers, use_interceptor
from declaim.runtime.settings import context, get_setting
from declaim.runtime.sync_bridge import run_on_event_loop
from declaim.runtime.thread_context import use_context_value

type RowLoop = Callable[[Callable[[Any], Coroutine[Any, None, None]], Iterable[Any]], Awaitable[object]]

_current_row: ContextVar[tuple[BatchRounds[Any], RowState] | None] = ContextVar("declaim.batch_row", default=None)


class BatchRounds[T]:
    """Run rows until none is suspended.

    Args:
        run_loop: Awaits a function on each of some items, concurrently.
        process_item: Runs one row inside `enter_current_row`, and then records its result.
        directory: The run directory, if there is one.
        show_progress: Whether to show the progress of jobs.
        expects_batches: Whether the program is known to use a batch LM before any row has run.
    """

    def __init__(
        self,
        run_loop: RowLoop,
        process_item: Callable[[T], Coroutine[Any, None, None]],
        directory: Path | None,
        *,
        show_progress: bool,
        expects_batches: bool,
    ) -> None:
        self._run_loop = run_loop
        self._process_item = process_item
        self._queue = BatchQueue(directory, show_progress)
        self._expects_batches = expects_batches
        self._has_irreproducible_rows = False
        self._suspended_rows: list[tuple[RowState, T]] = []

    async def run_items(self, items: Iterable[T]) -> None:
        """Process every item. Loop-free."""
        try:
            await self._run_loop(self._run_row, ((RowState(number), item) for number, item in enumerate(items)))
            while self._suspended_rows:
                if await self._is_reproducible():
                    await run_on_event_loop(self._queue.run_round())
                else:
                    self._queue.discard_requests()
                rows = sorted(self._suspended_rows, key=lambda row: row[0].number)
                self._suspended_rows = []
                await self._run_loop(self._run_row, rows)
        finally:
            self._queue.close()

    async def _is_reproducible(self) -> bool:
        """Run one row again before paying for replies that a program with varying prompts could never use."""
        row, item = self._suspended_rows.pop()
        await self._run_loop(self._run_row, [(row, item)])
        return not row.is_irreproducible and bool(self._suspended_rows)

    async def _run_row(self, row_and_item: tuple[RowState, T]) -> None:
        row, item = row_and_item
        try:
            with use_context_value(_current_row, (self, row)):
                await self._process_item(item)
        except RowSuspended:
            self._suspended_rows.append(row_and_item)
        else:
            row.memo.clear()

    @contextmanager
    def enter_row(self, row: RowState) -> Iterator[None]:
        """Intercept the calls in the block, and raise `RowSuspended` at its end if a call has suspended the row."""
        execution = BatchRowExecution(row, self._queue, has_irreproducible_rows=self._has_irreproducible_rows)
        events = _EventBuffer()
        try:
            with ExitStack() as stack:
                stack.enter_context(use_context_value(_current_row, None))
                stack.enter_context(use_context_value(current_batch_sender, execution))
                stack.enter_context(use_interceptor(execution))
                if self._expects_batches or self._queue.is_used:
                    stack.enter_context(events.defer_observers())
                yield
        except (RowSuspended, BaseExceptionGroup, Exception) as error:
            if not execution.is_suspended:
                raise
            # Each unwound call refers to the error, so its frames would be reference cycles for the garbage collector.
            error.__traceback__ = None
        finally:
            self._has_irreproducible_rows |= row.is_irreproducible
            if not execution.is_suspended:
                events.deliver_events()
        if execution.is_suspended:
            events.discard_events()
            raise RowSuspended


@contextmanager
def enter_current_row() -> Iterator[None]:
    """Enter the row that `BatchRounds` is processing, if there is one."""
    rounds_and_row = _current_row.get()
    if rounds_and_row is None:
        yield
        return
    rounds, row = rounds_and_row
    with rounds.enter_row(row):
        yield


class _EventBuffer(Observer):
    """Withhold the calls of an execution from the enclosing scopes, which must see only a row's last execution."""

    def __init__(self) -> None:
        self.pending_events: list[Callable[[], None]] = []
        self._enclosing_call = current_call.get()
        self._top_level_calls: list[Call] = []

    @contextmanager
    def defer_observers(self) -> Iterator[None]:
        observers = (*current_observers.get(), *get_setting("callbacks"))
        proxies = (_DeferredObserver(observer, self.pending_events) for observer in observers)
        with context(callbacks=[]), use_context_value(current_observers, (self, *proxies)):
            yield

    def call_started(self, call: Call) -> None:
        if self._enclosing_call and call.parent is self._enclosing_call:
            self._top_level_calls.append(call)

    def deliver_events(self) -> None:
        for deliver_event in self.pending_events:
            deliver_event()
        self.pending_events.clear()

    def discard_events(self) -> None:
        """Subtract the execution's usage from the enclosing call, because the next execution adds it again."""
        self.pending_events.clear()
        for call in self._top_level_calls:
            for model, usage in call.usage.items():
                if call.parent:
                    call.parent.add_usage(model, _negate_usage(usage))


class _DeferredObserver(Observer):
    def __init__(self, observer: Observer, pending_events: list[Callable[[], None]]) -> None:
        self.include_untraced = getattr(observer, "include_untraced", True)
        self._observer = observer
        self._pending_events = pending_events

    def call_started(self, call: Call) -> None:
        self._pending_events.append(partial(self._observer.call_started, call))

    def call_ended(self, call: Call) -> None:
        self._pending_events.append(partial(self._observer.call_ended, call))


def _negate_usage(usage: Usage) -> Usage:
    return Usage(
        -usage.prompt_tokens,
        -usage.completion_tokens,
        -usage.cached_tokens,
        -usage.cache_write_tokens,
        -usage.reasoning_tokens,
        -usage.requests,
        None if usage.cost is None else -usage.cost,
    )
