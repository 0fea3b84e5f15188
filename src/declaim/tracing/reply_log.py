"""The replies of a run directory, stored by request key so that an interrupted run resumes without repeating requests.

The log is one append-only file with one write per record. Processes therefore need no lock, and a kill can truncate
only the record being written. A later run indexes the file in a temporary database, so memory use is constant.

| Record | Fields besides `version` |
|---|---|
| Reply | `request_key`, `lineage`, `reply` |
| Tool result | `request_hash`, `lineage`, `result` |
| Unscoped reply, written by declaim 0.1.0 | `request_hash`, `lineage`, `reply` |
| Claim | `endpoint`, `claimed_by` |
| Discard | `discarded`: the file offsets of replies that are no longer served |

An unscoped reply's hash covers the model name and `api_base`, but not the provider behind them. The first provider that
is served one claims all unscoped replies of that endpoint, and the claim record withholds them from other providers.
"""

import os
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from pydantic_core import from_json

from declaim.core.atomic_write import StrPath
from declaim.core.errors import ConfigurationError, DataError
from declaim.core.messages import Reply
from declaim.core.metadata import ToolResult
from declaim.runtime.calls import Call, current_interceptors
from declaim.runtime.thread_context import close_scope, leave_ended_scopes, open_scope
from declaim.tracing.request_keys import (
    as_cached_reply,
    compute_lineage,
    decode_reply,
    get_request_key,
    get_tool_key,
    hash_text,
    snapshot_call_inputs,
)
from declaim.tracing.snapshot import encode_json_line, snapshot_result

VERSION = 1
FILE_NAME = "replies.jsonl"
_FINISHED_TOOL_ERRORS = (None, "tool_timeout")  # A call that timed out may have had its side effect.

type _Record = dict[str, Any]


class ReplyLog:
    """Serve each reply that earlier runs stored at most once, and append new replies. Errors are not stored.

    Use it as a context manager, or register it as a call interceptor and `close` it.

    Args:
        directory: The run directory.
        on_served: Receives each stored reply that is served, with its original usage.
        tools: Whether to store tool results too. Each is served, as JSON data, to the same call under the same inputs.
    """

    def __init__(
        self, directory: StrPath, on_served: Callable[[Reply], object] | None = None, *, tools: bool = False
    ) -> None:
        self._on_served = on_served
        self._stores_tool_results = tools
        self.path = Path(directory) / FILE_NAME
        self.served_count = 0  # requests answered from the log
        self.live_count = 0  # requests passed on to the provider
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = open(self.path, "ab", buffering=0, opener=_open_private)  # noqa: SIM115
        except OSError as error:
            raise self._make_write_error(error) from error
        # Only records that exist now are served, so a request that is repeated within one run yields two samples.
        self._initial_size = os.fstat(self._file.fileno()).st_size
        self._get_lineage = lru_cache(maxsize=1024)(self._compute_call_lineage)
        try:
            self._initialize_process_state()
        except BaseException:
            self._file.close()
            raise

    def _initialize_process_state(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._index = _RecordIndex(self.path, self._initial_size) if self._initial_size else None

    async def intercept_call(
        self, call: Call, live: Callable[[], Awaitable[Any]], reply_offsets: list[int] | None = None
    ) -> Reply | ToolResult:
        """Return the stored result of `call`, or else await `live` and store its result.

        Args:
            call: A model call or a tool call.
            live: Executes the call.
            reply_offsets: Receives the file offset of the reply's record, for `discard_replies`.
        """
        if self._pid != os.getpid():  # neither the lock nor the database is usable after a fork
            self._initialize_process_state()
        if call.kind == "tool":
            return await self._serve_tool_result(call, live)
        reply, offset = await self._serve_reply(call, live)
        if reply_offsets is not None:
            reply_offsets.append(offset)
        return reply

    def discard_replies(self, offsets: Sequence[int]) -> None:
        """Withhold the replies at `offsets` from later runs, which then send their requests again."""
        if offsets:
            self._append_record({"discarded": offsets})

    async def _serve_reply(self, call: Call, live: Callable[[], Awaitable[Reply]]) -> tuple[Reply, int]:
        request_key = get_request_key(call.owner, call.inputs)
        lineage = self._get_enclosing_lineage(call.parent)
        with self._lock:
            record = None
            if self._index:
                # Unscoped replies are the older ones, and samples are served in the order of recording.
                record = self._pop_unscoped_reply(self._index, call, lineage, request_key)
                record = record or self._index.pop_record(request_key, lineage)
            if record is None:
                self.live_count += 1
            else:
                self.served_count += 1
        if record is None:
            reply = await live()
            return reply, self._append_record({"request_key": request_key, "lineage": lineage, "reply": reply})
        reply = decode_reply(record["reply"])
        if self._on_served:
            self._on_served(reply)
        return as_cached_reply(reply), record["offset"]

    def _pop_unscoped_reply(self, index: _RecordIndex, call: Call, lineage: int, request_key: str) -> _Record | None:
        """Return an unscoped reply to `call` unless another provider has claimed it, and record the first claim."""
        if not index.has_unscoped_replies:
            return None
        endpoint = call.owner.identity
        provider_hash = hash_text(call.owner.request_scope)
        if index.claims.get(endpoint, provider_hash) != provider_hash:
            return None
        request_hash = call.inputs.digest(endpoint)
        if not index.has_record(request_hash, lineage) and index.has_record(request_key, lineage):
            return None  # this row has a newer reply of its own, and must not take another row's
        record = index.pop_record(request_hash, lineage)
        if record and endpoint not in index.claims:
            self._append_record({"endpoint": endpoint, "claimed_by": provider_hash})
            index.claims[endpoint] = provider_hash
        return record

    async def _serve_tool_result(self, call: Call, live: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        if not self._stores_tool_results:
            return await live()
        # The hash includes the lineage, because a tool's side effect for one row does not replace that for another.
        lineage = self._get_lineage(call.parent) if call.parent else 0
        call_hash = hash_text(encode_json_line([lineage, *get_tool_key(call.owner.name, call.inputs)]).decode())
        with self._lock:
            record = self._index.pop_record(call_hash, lineage) if self._index else None
        if record:
            return ToolResult(**record["result"])
        result = await live()
        if result.error in _FINISHED_TOOL_ERRORS:
            self._append_record({"request_hash": call_hash, "lineage": lineage, "result": snapshot_result(result)})
        return result

    def _get_enclosing_lineage(self, call: Call | None) -> int:
        """Return the lineage of the innermost module call, starting at `call`, whose module is not a predictor."""
        while call and (call.kind != "module" or getattr(call.owner, "is_predictor", False)):
            call = call.parent
        return self._get_lineage(call) if call else 0

    def _compute_call_lineage(self, call: Call) -> int:
        return compute_lineage(self._get_enclosing_lineage(call.parent), snapshot_call_inputs(call))

    def _append_record(self, fields: _Record) -> int:
        """Append a record, and return its file offset."""
        # The leading newline terminates a line that a killed process may have left incomplete.
        line = b"\n" + encode_json_line({"version": VERSION, **fields})
        try:
            with self._lock:
                if self._file.closed:
                    return -1
                if self._file.write(line) != len(line):
                    raise OSError("the disk is full")
                return self._file.tell() - len(line) + 1
        except OSError as error:
            raise self._make_write_error(error) from error

    def _make_write_error(self, error: OSError) -> ConfigurationError:
        return ConfigurationError(f"Cannot write replies to {self.path} ({error}). Use another run directory.")

    def close(self) -> None:
        """Close the file and delete the index."""
        with self._lock:
            self._file.close()
            if self._index:
                self._index.close()
                self._index = None
        self._get_lineage.cache_clear()

    def __enter__(self) -> Self:
        leave_ended_scopes()
        self._token = current_interceptors.set((*current_interceptors.get(), self))
        open_scope(self)
        return self

    def __exit__(self, *_: object) -> None:
        close_scope(self)
        current_interceptors.reset(self._token)
        self.close()


class RowReplyTracker:
    """A call interceptor that runs one row through `log`, and can discard the row's replies if it fails."""

    def __init__(self, log: ReplyLog) -> None:
        self._log = log
        self._reply_offsets: list[int] = []

    async def intercept_call(self, call: Call, live: Callable[[], Awaitable[Any]]) -> Reply | ToolResult:
        result = await self._log.intercept_call(call, live, self._reply_offsets)
        if isinstance(result, ToolResult) and result.error in _FINISHED_TOOL_ERRORS:
            # A new reply could request the same action with other arguments, which would repeat its side effect.
            self._reply_offsets.clear()
        return result

    def discard_replies(self) -> None:
        """Make the next run send again each request that followed the row's last finished tool call."""
        self._log.discard_replies(self._reply_offsets)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class _RecordIndex:
    """The records in the first `size` bytes of a log that this run has not served yet."""

    def __init__(self, path: Path, size: int) -> None:
        import sqlite3

        self.claims: dict[str, str] = {}  # the hash of the claiming provider's request scope, by endpoint
        self.has_unscoped_replies = False
        self._discarded_offsets: list[int] = []
        self._file = path.open("rb")
        self._database = sqlite3.connect("", check_same_thread=False)  # a temporary file, deleted on close
        try:
            self._database.execute("PRAGMA journal_mode = OFF")
            self._database.execute("CREATE TABLE unused (offset INTEGER PRIMARY KEY, key, lineage)")
            self._database.executemany("INSERT INTO unused VALUES (?, ?, ?)", self._scan_records(size))
            self._database.executemany("DELETE FROM unused WHERE offset = ?", zip(self._discarded_offsets, strict=True))
            self._database.execute("CREATE INDEX by_key ON unused (key, lineage)")
        except BaseException:
            self.close()
            raise

    def _scan_records(self, size: int) -> Iterator[tuple[int, str, int]]:
        offset = 0
        while offset < size and (line := self._file.readline()):
            entry = self._parse_line(line)
            if entry:
                yield offset, *entry
            offset += len(line)

    def _parse_line(self, line: bytes) -> tuple[str, int] | None:
        """Return the key and lineage of a reply or tool result, or None for any other line."""
        try:
            record = from_json(line, cache_strings=False)
            version = record["version"]
            if version == VERSION:
                return self._register_record(record)
        except ValueError, TypeError, KeyError:
            return None  # truncated by a kill, so its request is sent again
        raise DataError(
            f"{self._file.name} has format version {version!r}, but this declaim reads version {VERSION}. "
            "Upgrade declaim, or use another run directory."
        )

    def _register_record(self, record: _Record) -> tuple[str, int] | None:
        if "claimed_by" in record:
            self.claims.setdefault(record["endpoint"], record["claimed_by"])
            return None
        if "discarded" in record:
            self._discarded_offsets += record["discarded"]
            return None
        if "request_key" in record:
            return record["request_key"], record["lineage"]
        if "reply" in record:
            self.has_unscoped_replies = True
        return record["request_hash"], record["lineage"]

    def has_record(self, key: str, lineage: int) -> bool:
        query = "SELECT 1 FROM unused WHERE key = ? AND lineage = ? LIMIT 1"
        return self._database.execute(query, (key, lineage)).fetchone() is not None

    def pop_record(self, key: str, lineage: int) -> _Record | None:
        """Remove and return the earliest record for `key`, with its `offset`. The same `lineage` is preferred."""
        query = "SELECT offset FROM unused WHERE key = ?"
        row = self._database.execute(f"{query} AND lineage = ? ORDER BY offset LIMIT 1", (key, lineage)).fetchone()
        if row is None:
            row = self._database.execute(f"{query} ORDER BY lineage, offset LIMIT 1", (key,)).fetchone()
        if row is None:
            return None
        self._database.execute("DELETE FROM unused WHERE offset = ?", row)
        self._file.seek(row[0])
        record: _Record = from_json(self._file.readline())
        record["offset"] = row[0]
        return record

    def close(self) -> None:
        self._database.close()
        self._file.close()
