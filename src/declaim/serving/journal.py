"""The record of a run's model calls, tool calls and approvals, from which another process can continue the run.

The other process calls the module again with the same inputs, and each recorded call returns its recorded outcome.
A tool's start is written before the tool runs, so a tool is never run twice, at whatever point a process is killed.
"""

import asyncio
import itertools
import json
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NoReturn

from pydantic import PydanticUserError, TypeAdapter

from declaim.core.errors import DeclaimError, ReplayError
from declaim.core.messages import Reply
from declaim.core.metadata import ToolResult
from declaim.runtime.calls import Call, current_call
from declaim.runtime.sync_bridge import run_on_event_loop
from declaim.serving.run_entry import Record, RunEntry
from declaim.signatures.annotations import resolve_annotations
from declaim.tools.approval import PendingCall
from declaim.tools.code_mode.base import ScriptTool
from declaim.tools.result_formatting import dump_tool_result, make_error_result, serialize_tool_value
from declaim.tools.runner import INTERRUPTED_NOTICE
from declaim.tracing.replay import rebuild_error
from declaim.tracing.request_keys import as_cached_reply, compute_lineage, decode_reply, hash_text, snapshot_call_inputs
from declaim.tracing.trace import ErrorRecord

DIVERGENCE_TIMEOUT_SECONDS = 5.0
_POLL_SECONDS = 0.02


type _Kind = Literal["lm", "tool", "approval"]


def merge_records(records: Iterable[Record]) -> list[Record]:
    """Return one record for each `index`, in the order of their first writes. A later write adds members."""
    merged: defaultdict[int, Record] = defaultdict(dict)
    for record in records:
        merged[record["index"]].update(record)
    return [record for record in merged.values() if "kind" in record]


class RunJournal:
    """A call interceptor that serves a run's recorded calls, and records the new ones.

    Args:
        entry: The destination of new records.
        recorded: The result of `merge_records` for the records of earlier processes.
    """

    def __init__(self, entry: RunEntry, recorded: list[Record]) -> None:
        self.divergence: ReplayError | None = None
        self._entry = entry
        self._indexes = itertools.count(max((record["index"] for record in recorded), default=0) + 1)
        self._active_tool_indexes: dict[Call, int] = {}
        self._lock = threading.Lock()
        self._unserved: dict[str, list[Record]] = {}
        # A tool is entered again only if the run was waiting inside it. The calls inside any other tool never recur.
        finished = {record["index"] for record in recorded if "result" in record or "error" in record}
        waiting = {index for record in recorded if record["kind"] == "approval" for index in record["tools"]}
        self._reentered_indexes = waiting - finished
        for record in recorded:
            if self._reentered_indexes.issuperset(record["tools"]):
                self._unserved.setdefault(record["key"], []).append(record)

    async def intercept_call(self, call: Call, live: Callable[[], Awaitable[Any]]) -> Reply | ToolResult:
        if call.kind == "lm":
            return await self._intercept_lm_call(call, live)
        return await self._intercept_tool_call(call, live)

    async def get_approval_record(self, pending: PendingCall) -> Record:
        """Return the recorded approval request for `pending`, or else a new, unwritten record."""
        key = _compute_tool_key("approval", pending["name"], pending["arguments"])
        parent = current_call.get()
        return await self._find_record(key, parent) or self._create_record("approval", key, parent)

    def check_complete(self) -> None:
        """Raise `ReplayError` if the run has ended without repeating every recorded call."""
        if self.divergence or self._unserved:
            self._raise_divergence("it ended without repeating all of its recorded calls")

    async def _intercept_lm_call(self, call: Call, live: Callable[[], Awaitable[Reply]]) -> Reply:
        try:
            key = call.inputs.digest(call.owner.model)
        except ValueError:  # an option of a custom provider has no JSON form
            key = replace(call.inputs, options={}).digest(call.owner.model)
        record = await self._find_record(key, call.parent)
        if record and "error" in record:
            raise rebuild_error(ErrorRecord(**record["error"]), call.owner.model)
        if record:
            return as_cached_reply(decode_reply(record["reply"]))
        record = self._create_record("lm", key, call.parent)
        try:
            reply = await live()
        except Exception as error:
            self._entry.unwritten.append({**record, "error": ErrorRecord.from_exception(error)})
            raise
        record["reply"] = reply
        self._entry.unwritten.append(record)
        return reply

    async def _intercept_tool_call(self, call: Call, live: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        key = _compute_tool_key("tool", call.owner.name, call.inputs)
        record = await self._find_record(key, call.parent)
        if record is None:
            record = self._create_record("tool", key, call.parent)
            self._entry.unwritten.append(record)
            await self._entry.flush_records()
        elif record["index"] not in self._reentered_indexes:
            return self._restore_tool_outcome(call, record)
        elif call.owner.is_approval_required():
            self._raise_divergence(f"it waits inside the approved tool {call.owner.name}, which must not run twice")
        index = record["index"]
        self._active_tool_indexes[call] = index
        try:
            result = await live()
        except Exception as error:
            self._entry.unwritten.append({"index": index, "error": ErrorRecord.from_exception(error)})
            raise
        finally:
            del self._active_tool_indexes[call]
        stored = dump_tool_result(result)
        self._entry.unwritten.append({"index": index, "result": stored, "types": _collect_type_names(result.value)})
        await self._entry.flush_records()
        return result

    def _restore_tool_outcome(self, call: Call, record: Record) -> ToolResult:
        if "error" in record:
            raise rebuild_error(ErrorRecord(**record["error"]), None)
        caller = call.parent.owner if call.parent else None
        is_model_call = getattr(caller, "is_predictor", False) or isinstance(caller, ScriptTool)
        if "result" not in record:
            if not is_model_call:
                raise DeclaimError(f"{call.owner.name}: {INTERRUPTED_NOTICE}")
            return make_error_result(call.id, call.owner.name, call.inputs, "tool_timeout", INTERRUPTED_NOTICE)
        result = ToolResult(**record["result"])
        if _collect_type_names(result.value) == record["types"]:
            return result
        with suppress(LookupError, PydanticUserError, TypeError, ValueError):  # no usable annotation
            value = _validate_return_value(call.owner.func, result.value)
            if _collect_type_names(value) == record["types"]:
                return replace(result, value=value)
        if not is_model_call:  # the user's code would receive a value of another type
            self._raise_divergence(f"the return annotation of {call.owner.name} cannot restore its result")
        return result

    def _create_record(self, kind: _Kind, key: str, parent: Call | None) -> Record:
        tool_indexes = []
        if parent and self._active_tool_indexes:
            active = self._active_tool_indexes.copy()
            tool_indexes = [active[call] for call in parent.iter_call_stack() if call in active]
        lineage = _compute_call_lineage(parent)
        return {"index": next(self._indexes), "kind": kind, "key": key, "tools": tool_indexes, "lineage": lineage}

    async def _find_record(self, key: str, parent: Call | None) -> Record | None:
        """Remove and return the record of a call. Return None for a new call, once every record has been served."""
        if self.divergence:
            raise self.divergence
        if not self._unserved:
            return None
        with self._lock:
            if candidates := self._unserved.get(key):
                # Concurrent branches can make equal calls with different outcomes.
                lineage = _compute_call_lineage(parent)
                record = min(candidates, key=lambda record: (record["lineage"] != lineage, record["index"]))
                candidates.remove(record)
                if not candidates:
                    del self._unserved[key]
                return record
        await run_on_event_loop(self.wait_for_replay())
        return None

    async def wait_for_replay(self) -> None:
        """Wait until concurrent branches have repeated their calls. If they do not, the run has diverged."""
        idle_seconds = 0.0
        while key_count := len(self._unserved):
            if idle_seconds >= DIVERGENCE_TIMEOUT_SECONDS:
                self._raise_divergence("it made a model or tool call that differs from the recorded one")
            await asyncio.sleep(_POLL_SECONDS)
            idle_seconds = idle_seconds + _POLL_SECONDS if len(self._unserved) == key_count else 0.0

    def _raise_divergence(self, reason: str) -> NoReturn:
        self.divergence = self.divergence or ReplayError(f"The run cannot be replayed: {reason}.")
        raise self.divergence


def _compute_call_lineage(parent: Call | None) -> int:
    lineage = 0
    for call in parent.iter_call_stack() if parent else ():
        if call.kind == "module" and call.parent:  # the root's inputs are the same for every call
            lineage = compute_lineage(lineage, snapshot_call_inputs(call))
    return lineage


def _compute_tool_key(kind: _Kind, name: str, arguments: object) -> str:
    return hash_text(f"{kind} {name} {_encode_unordered(serialize_tool_value(arguments))}")


def _encode_unordered(value: object) -> str:
    """Encode JSON data regardless of order, because the order of a `set` argument differs between processes."""
    if isinstance(value, dict):
        members = [json.dumps(name) + _encode_unordered(item) for name, item in value.items()]
        return f"{{{','.join(sorted(members))}}}"
    if isinstance(value, list):
        return f"[{','.join(sorted(map(_encode_unordered, value)))}]"
    return json.dumps(value)


def _collect_type_names(value: object) -> list[str]:
    """Return the names of the types of `value` and of the items in its containers, in sorted order."""
    names = set()
    visited_ids = set()
    stack = [value]
    while stack:
        item = stack.pop()
        names.add(type(item).__qualname__)
        if isinstance(item, dict | list | tuple | set | frozenset) and id(item) not in visited_ids:
            visited_ids.add(id(item))
            stack += item
            if isinstance(item, dict):
                stack += item.values()
    return sorted(names)


def _validate_return_value(function: Callable[..., object], data: object) -> object:
    return TypeAdapter(resolve_annotations(function)["return"]).validate_json(json.dumps(data))
