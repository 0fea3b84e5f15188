"""The JSON Lines trace format. The `_Stored` types define version 1."""

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NotRequired, TypedDict

from pydantic import AfterValidator, ConfigDict, TypeAdapter, ValidationError, with_config

from declaim.core.atomic_write import StrPath, replace_atomically
from declaim.core.errors import DataError
from declaim.core.messages import Prefix, Request
from declaim.core.usage import Usage
from declaim.tracing.request_keys import decode_reply
from declaim.tracing.snapshot import encode_json_line
from declaim.tracing.trace import ErrorRecord, LMCallRecord, Span, SpanKind, ToolRun, Trace

FORMAT = "declaim.trace"
VERSION = 1


class TraceWriter:
    """Append trace records to the open binary `file`."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self._prefix_ids: dict[bytes, int] = {}  # of the prefixes already written, by content
        self._write_record({"type": FORMAT, "version": VERSION})

    def write_span(self, span: Span, position: int) -> None:
        """Write `span`, whose index in the trace is `position`. Spans may be written in any order."""
        self._write_record(
            {
                "type": "span",
                "position": position,
                "id": span.id,
                "parent_id": span.parent_id,
                "after_id": span.after_id,
                "kind": span.kind,
                "name": span.name,
                "sequence": span.sequence,
                "started": span.started,
                "seconds": span.seconds,
                "inputs": span.inputs,
                "outputs": span.outputs,
                "error": span.error,
                "usage_by_model": span.usage_by_model,
                "exchanges": [*map(self._encode_exchange, span.exchanges, [None, *span.exchanges], strict=False)],
                "tool_runs": span.tool_runs,
            }
        )

    def write_end_marker(self) -> None:
        """Mark the file as complete."""
        self._write_record({"type": "end"})

    def _encode_exchange(self, exchange: LMCallRecord, previous: LMCallRecord | None) -> dict[str, object]:
        messages = exchange.request.messages
        previous_messages = previous.request.messages if previous else ()
        shared_count = len(previous_messages) if messages[: len(previous_messages)] == previous_messages else 0
        # Without this, the file size for an agent would be quadratic in its step count.
        continuation = {"continues": True} if shared_count else {}
        try:
            request_hash = exchange.request_hash
        except ValueError:  # the request is not JSON-serializable
            request_hash = None
        return {
            "endpoint": exchange.endpoint,
            "request_hash": request_hash,
            "prefix": self._write_prefix_once(exchange.request.prefix),
            **continuation,
            "messages": messages[shared_count:],
            "options": exchange.request.options,
            "started": exchange.started,
            "seconds": exchange.seconds,
            "reply": exchange.reply,
            "error": exchange.error,
        }

    def _write_prefix_once(self, prefix: Prefix) -> int:
        content = prefix.get_or_compute("trace", lambda prefix: encode_json_line(_get_prefix_fields(prefix)))
        if content not in self._prefix_ids:
            self._write_record({"type": "prefix", "id": len(self._prefix_ids), **_get_prefix_fields(prefix)})
            self._prefix_ids[content] = len(self._prefix_ids)
        return self._prefix_ids[content]

    def _write_record(self, record: dict[str, object]) -> None:
        self.file.write(encode_json_line(record) + b"\n")


def _get_prefix_fields(prefix: Prefix) -> dict[str, object]:
    return {"messages": prefix.messages, "schema": prefix.schema, "tools": prefix.tools}


def write_trace(trace: Trace, path: StrPath) -> None:
    """Replace the file at `path` with `trace`, atomically."""
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        writer = TraceWriter(file)
        for position, span in enumerate(trace.spans):
            writer.write_span(span, position)
        if trace.complete:
            writer.write_end_marker()


@with_config(ConfigDict(extra="allow"))
class _StoredMessage(TypedDict):
    role: str
    content: str | list[dict[str, object]]


def _validate_message(message: dict[str, Any]) -> dict[str, Any]:
    _MESSAGE_ADAPTER.validate_python(message)  # its result has another key order, which would change the hash
    return message


_StoredMessages = list[Annotated[dict[str, Any], AfterValidator(_validate_message)]]


class _StoredToolCall(TypedDict):
    id: str
    name: str
    arguments: str


def _validate_tool_call(tool_call: dict[str, str]) -> dict[str, str]:
    _TOOL_CALL_ADAPTER.validate_python(tool_call)
    return tool_call


class _StoredToken(TypedDict):
    token: str
    logprob: float


class _StoredTokenLogprob(_StoredToken):
    top_logprobs: list[_StoredToken]


class _StoredReply(TypedDict):
    text: str
    usage: dict[str, int | float | None]
    finish_reason: Literal["stop", "length", "tool_calls"]
    thinking: str
    tool_calls: list[Annotated[dict[str, str], AfterValidator(_validate_tool_call)]]
    native: dict[str, object] | None
    constrained: bool
    others: list[_StoredReply]
    model: str
    cached: bool
    logprobs: NotRequired[list[_StoredTokenLogprob]]


class _StoredExchange(TypedDict):
    endpoint: str
    prefix: int
    continues: NotRequired[bool]  # `messages` extend those of the span's previous exchange
    messages: _StoredMessages
    options: dict[str, object]
    started: float
    seconds: float
    reply: _StoredReply | None
    error: ErrorRecord | None


class _StoredSpan(TypedDict):
    position: int
    id: str
    parent_id: str | None
    after_id: NotRequired[str | None]
    kind: SpanKind
    name: str
    started: float
    seconds: float
    inputs: dict[str, object]
    outputs: dict[str, object]
    error: ErrorRecord | None
    usage_by_model: dict[str, Usage]
    exchanges: list[_StoredExchange]
    tool_runs: list[ToolRun]


class _StoredPrefix(TypedDict):
    id: int
    messages: _StoredMessages
    schema: dict[str, object] | None
    tools: list[dict[str, object]]


_MESSAGE_ADAPTER = TypeAdapter(_StoredMessage)
_TOOL_CALL_ADAPTER = TypeAdapter(_StoredToolCall)
_RECORD_ADAPTERS: dict[str, TypeAdapter[Any]] = {"span": TypeAdapter(_StoredSpan), "prefix": TypeAdapter(_StoredPrefix)}


def read_trace(path: StrPath) -> Trace:
    """Read the trace file at `path`. Warn if it is truncated, and raise `DataError` if it is invalid."""
    records = _read_records(Path(path))
    _, header = next(records, (0, {}))
    _check_header(path, header)
    prefixes: dict[int, Prefix] = {}
    spans: dict[str, tuple[int, Span]] = {}
    complete = False
    for line_number, record in records:
        try:
            if complete:
                raise ValueError("the trace ended on an earlier line, and a file contains only one trace")
            if record == {"type": "end"}:
                complete = True
                continue
            if record.get("type") not in ("span", "prefix"):
                raise ValueError("its type is not 'span', 'prefix' or 'end'")
            data = _RECORD_ADAPTERS[record["type"]].validate_python(record)
            if record["type"] == "prefix":
                prefixes[data["id"]] = Prefix(data["messages"], data["schema"], data["tools"])
            else:
                position = data.pop("position")
                spans[data["id"]] = (position, _decode_span(data, prefixes))
        except (ValueError, TypeError) as error:
            raise DataError(f"{path}, line {line_number}: {_describe_error(error)}. Record the trace again.") from None
    if not complete:
        warnings.warn(f"{path} is truncated. Loaded its {len(spans)} complete spans.", stacklevel=3)
    return Trace(_sort_spans(spans), complete)


def _read_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        # A crash can truncate a multi-byte character.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            is_first_record = True
            for line_number, line in enumerate(file, 1):
                if line.isspace():
                    continue
                try:
                    record = json.loads(line.encode())
                except ValueError, RecursionError:
                    record = None
                if isinstance(record, dict):
                    yield line_number, record
                elif is_first_record or not line.endswith("\n"):
                    return  # the file is not a trace, or this is its truncated last line
                else:
                    raise DataError(f"{path}, line {line_number}: not a JSON object in UTF-8. Record the trace again.")
                is_first_record = False
    except OSError as error:
        raise DataError(f"The trace {path} cannot be read: {error.strerror}.") from error


def _check_header(path: StrPath, header: dict[str, object]) -> None:
    if header.get("type") != FORMAT or not isinstance(header.get("version"), int | float):
        raise DataError(
            f"{path} is not a trace. A trace is JSON Lines in UTF-8 that starts with "
            f'{{"type":"{FORMAT}","version":{VERSION}}}, as capture(path) and Trace.save write it.'
        )
    if header.get("version") != VERSION:
        raise DataError(
            f"{path} has format version {header.get('version')!r}, but this declaim reads version {VERSION}. "
            "Upgrade declaim."
        )


def _decode_span(data: dict[str, Any], prefixes: dict[int, Prefix]) -> Span:
    previous = None
    for exchange in data["exchanges"]:
        if exchange.get("continues"):
            if previous is None:
                raise ValueError("its first exchange continues another")
            exchange["messages"] = previous + exchange["messages"]
        previous = exchange["messages"]
    data["exchanges"] = [_decode_exchange(exchange, prefixes) for exchange in data["exchanges"]]
    return Span(**data)


def _decode_exchange(data: dict[str, Any], prefixes: dict[int, Prefix]) -> LMCallRecord:
    if data["prefix"] not in prefixes:
        raise ValueError(f"no earlier line defines prefix {data['prefix']}")
    request = Request(prefixes[data["prefix"]], data["messages"], data["options"])
    reply = data["reply"] and decode_reply(data["reply"])
    return LMCallRecord(data["endpoint"], request, data["started"], data["seconds"], reply, data["error"])


def _sort_spans(spans: dict[str, tuple[int, Span]]) -> Iterator[Span]:
    seen_ids: set[str] = set()
    for _, span in sorted(spans.values(), key=lambda entry: entry[0]):
        if span.parent_id not in seen_ids:  # the parent was still running when the file was truncated
            span.parent_id = None
        seen_ids.add(span.id)
        yield span


def _describe_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    return str(error)
