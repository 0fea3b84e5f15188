"""A Python session on the Monty interpreter, in a worker process without file, network or environment access."""

import json
import os
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import Any, ClassVar

from declaim.core.errors import ConfigurationError
from declaim.core.optional_dependencies import require_extra
from declaim.runtime.sync_bridge import run_on_event_loop
from declaim.tools.code_mode.base import ScriptOutcome
from declaim.tools.code_mode.script_run import ScriptError
from declaim.tools.result_formatting import serialize_tool_value

with require_extra("code", "Running a model's Python"):
    import pydantic_monty as monty

MAX_VALUE_DEPTH = 100
MAX_VALUE_SIZE = 32 * 2**20  # In characters, where each item counts as `_ITEM_SIZE`.
MAX_PRINTED_CHARS = 1_000_000
MAX_TRACEBACK_CHARS = 2000

_ITEM_SIZE = 32
_UNLIMITED_SUSPENSIONS = 2**31  # The time limit bounds them instead.

# Receives the positional and keyword arguments as JSON data. It returns JSON data, or an exception for the script.
type HostFunction = Callable[[list[Any], dict[str, Any]], Awaitable[object]]


class StopScript(Exception):
    """A host function ends the script without an error."""


class PythonSandbox:
    """A session whose variables persist between scripts. It starts on first use.

    Scripts are deterministic, so that they can be run again: the clock stands still, and `random` has a fixed seed.

    Args:
        timeout: The time limit of each script in seconds, excluding the time spent in host functions.
        max_memory_bytes: The heap limit of the session.
        clock: The current time for scripts, as a POSIX timestamp.
    """

    # Monty's threads do not survive a fork, so a child of the process that started them would wait forever.
    _runtime_pid: ClassVar[int | None] = None

    def __init__(self, timeout: float, max_memory_bytes: int, clock: float) -> None:
        if PythonSandbox._runtime_pid not in (None, os.getpid()):
            raise ConfigurationError(
                "Python scripts cannot run in a process that was forked after its parent ran one. "
                "Fork before the first script, or use the 'forkserver' or 'spawn' start method."
            )
        PythonSandbox._runtime_pid = os.getpid()
        self._timeout = timeout
        self._max_memory_bytes = max_memory_bytes
        self._clock = clock
        self._exit_stack = AsyncExitStack()
        self._session: monty.AsyncMontySession | None = None
        self._elapsed_seconds = 0.0
        self.is_usable = True  # False after a script was stopped midway, which leaves the heap undefined.

    async def run_script(
        self, code: str, functions: Mapping[str, HostFunction], variables: dict[str, Any] | None = None
    ) -> ScriptOutcome:
        """Assign `variables`, then run `code`. Its value is that of its last expression."""
        session = self._session or await run_on_event_loop(self._start_session())
        output = _PrintBuffer()
        self._elapsed_seconds = 0.0
        self.is_usable = False
        value_json = None
        error_text = None
        try:
            snapshot = await self._advance_script(
                lambda: session.feed_start(code, inputs=variables, print_callback=output.append_text)
            )
            value = await self._run_to_completion(snapshot, functions)
            self.is_usable = True
            if value is not None:
                value_json = json.dumps(_convert_value(value))
        except StopScript:
            pass
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            self.is_usable = not isinstance(error.exception(), TimeoutError | MemoryError)
            error_text = _shorten_traceback(error.display())
        except (monty.MontyError, ScriptError, ValueError) as error:
            error_text = str(error)
        return ScriptOutcome(output.get_lines(), value_json, error_text)

    async def close(self) -> None:
        """End the worker process."""
        self.is_usable = False
        await run_on_event_loop(self._exit_stack.aclose())

    async def _start_session(self) -> monty.AsyncMontySession:
        # One pool for each session: a shared pool would make nested agents wait for each other's workers.
        pool = await self._exit_stack.enter_async_context(monty.AsyncMonty(min_processes=0, max_processes=1))
        checkout = pool.checkout(
            limits={
                "max_feed_duration_secs": self._timeout,
                "max_memory": self._max_memory_bytes,
                "max_suspensions": _UNLIMITED_SUSPENSIONS,
            },
            os_policy={
                "datetime": datetime.fromtimestamp(self._clock, UTC),
                "random_start": {"seed": 0},
                "sleep": "zero",
            },
        )
        self._session = await self._exit_stack.enter_async_context(checkout)
        return self._session

    async def _advance_script(self, resume: Callable[[], Awaitable[monty.AsyncSnapshot]]) -> monty.AsyncSnapshot:
        """Run the script until it completes or needs the host."""
        # The worker's own clock excludes round trips, of which a loop can make any number.
        if self._elapsed_seconds > self._timeout:
            raise ScriptError(f"TimeoutError: the script passed its time limit of {self._timeout:g} s.")

        async def await_snapshot() -> monty.AsyncSnapshot:
            return await resume()

        start_time = time.monotonic()
        snapshot = await run_on_event_loop(await_snapshot())
        self._elapsed_seconds += time.monotonic() - start_time
        return snapshot

    async def _run_to_completion(self, snapshot: Any, functions: Mapping[str, HostFunction]) -> object:
        while not isinstance(snapshot, monty.MontyComplete):
            if isinstance(snapshot, monty.AsyncNameLookupSnapshot) and snapshot.variable_name in functions:
                snapshot = await self._bind_function(snapshot)
            elif _is_host_call(snapshot) and snapshot.function_name in functions:
                snapshot = await self._answer_call(snapshot, functions[snapshot.function_name])
            else:
                # No mount, module or OS handler is configured, so this raises an error in the script.
                snapshot = await self._advance_script(snapshot.resume_auto)
        return snapshot.output

    async def _bind_function(self, snapshot: monty.AsyncNameLookupSnapshot) -> monty.AsyncSnapshot:
        def call_host_function() -> None:
            """Stand for a host function, of which only the name is sent to the worker."""

        call_host_function.__name__ = snapshot.variable_name
        return await self._advance_script(lambda: snapshot.resume(value=call_host_function))

    async def _answer_call(self, snapshot: monty.AsyncFunctionSnapshot, function: HostFunction) -> monty.AsyncSnapshot:
        try:
            args, kwargs = _convert_value([snapshot.args, snapshot.kwargs])
        except ValueError as error:
            value: object = error
        else:
            value = await function(args, kwargs)
        result: Any = {"exception": value} if isinstance(value, Exception) else {"return_value": value}
        if not snapshot.allow_eager_await:
            return await self._advance_script(lambda: snapshot.resume(result))
        # Host functions are synchronous, but models often await them.
        call_id = snapshot.call_id
        waiting = await self._advance_script(lambda: snapshot.resume({"future": ...}))
        assert isinstance(waiting, monty.AsyncFutureSnapshot)
        return await self._advance_script(lambda: waiting.resume({call_id: result}))


def _is_host_call(snapshot: object) -> bool:
    return isinstance(snapshot, monty.AsyncFunctionSnapshot) and not snapshot.is_os_function


class _PrintBuffer:
    """The first `MAX_PRINTED_CHARS` characters of a script's output."""

    def __init__(self) -> None:
        self._chunks: list[str] = []
        self._char_count = 0

    def append_text(self, _stream: str, text: str) -> None:
        if self._char_count < MAX_PRINTED_CHARS:
            self._chunks.append(text[: MAX_PRINTED_CHARS - self._char_count])
        self._char_count += len(text)

    def get_lines(self) -> list[str]:
        lines = ["".join(self._chunks).removesuffix("\n")] if self._chunks else []
        if self._char_count > MAX_PRINTED_CHARS:
            lines.insert(0, f"[The script printed {self._char_count:,} characters. Only their start was kept.]")
        return lines


def _shorten_traceback(text: str) -> str:
    if len(text) <= MAX_TRACEBACK_CHARS:
        return text
    half = MAX_TRACEBACK_CHARS // 2
    return f"{text[:half]}\n...\n{text[-half:]}"


def _convert_value(root: object) -> Any:
    """Convert a script's value to JSON data, or raise `ValueError`.

    The size is bounded here because shared references let a small heap expand to exponentially large JSON.
    """
    remaining_size = MAX_VALUE_SIZE

    def convert_item(value: object, depth: int) -> object:
        nonlocal remaining_size
        remaining_size -= _ITEM_SIZE + (len(value) if isinstance(value, str | bytes) else 0)
        if isinstance(value, int):
            remaining_size -= len(str(value))  # Raises ValueError above Python's limit on digits.
        if remaining_size < 0 or depth > MAX_VALUE_DEPTH:
            raise ValueError("The value is too large or too deeply nested to leave the script. Use a part of it.")
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, monty.MontyClassProxy):
            value = value.attributes
        if isinstance(value, dict):
            return {str(convert_item(key, depth + 1)): convert_item(item, depth + 1) for key, item in value.items()}
        if isinstance(value, set | frozenset):
            # Sorted, because a set's order differs between processes, and a resumed script must repeat its calls.
            return sorted((convert_item(item, depth + 1) for item in value), key=repr)
        if isinstance(value, list | tuple | deque):
            return [convert_item(item, depth + 1) for item in value]
        return serialize_tool_value(value)

    return convert_item(root, 0)
