"""The data model of a trace: one span for each module call, with its model exchanges and tool runs."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

from declaim.core.atomic_write import StrPath
from declaim.core.errors import LMError
from declaim.core.messages import Reply, Request
from declaim.core.metadata import ToolResult
from declaim.core.terminal_escape import escape_control_characters
from declaim.core.usage import Usage
from declaim.tracing.snapshot import make_picklable

type SpanKind = Literal["module", "predictor", "lm", "tool"]


@dataclass(frozen=True, slots=True)
class ErrorRecord:
    """A recorded error: its class name, its message and, for a provider error, the HTTP status."""

    type: str
    message: str
    status: int | None = None

    @classmethod
    def from_exception(cls, error: BaseException) -> Self:
        """Return the record of `error`."""
        status = error.status if isinstance(error, LMError) else None
        return cls(type(error).__name__, str(error), status)

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


@dataclass(slots=True)
class LMCallRecord:
    """One request to a model and its result, including retries. `request.chat` is the complete prompt."""

    endpoint: str
    request: Request
    started: float
    seconds: float = 0.0
    reply: Reply | None = None
    error: ErrorRecord | None = None

    @property
    def request_hash(self) -> str:
        """A hash of the endpoint, options and prompt, which are the values that replay matches."""
        return self.request.digest(self.endpoint)


@dataclass(slots=True)
class ToolRun:
    """One run of a tool. A failure that was reported to the model is in `result`, and a raised one is in `error`."""

    name: str
    arguments: Any
    started: float
    seconds: float = 0.0
    result: ToolResult | None = None
    error: ErrorRecord | None = None

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        result = self.result and replace(self.result, value=make_picklable(self.result.value))
        return ToolRun, (self.name, make_picklable(self.arguments), self.started, self.seconds, result, self.error)


@dataclass(slots=True)
class Span:
    """Describe one call of a predictor or another module, or of a model or tool outside any module.

    Args:
        id: The unique ID of the span.
        parent_id: The ID of the enclosing span, if any.
        kind: "predictor" or "module", or "lm" or "tool" for a call outside any module.
        inputs: A snapshot of the call's inputs.
        started: The start time, in seconds since the epoch.
        owner: The module that was called. It is None in a loaded or unpickled span.
        name: A predictor's path in the outermost captured module, or another module's class name.
        sequence: The number of earlier spans in the trace with the same name.
        seconds: The duration.
        outputs: A prediction's fields, or any other result under the key "value".
        exchanges: The model requests of this call.
        tool_runs: The tool runs of this call.
        usage_by_model: The usage of this call and all nested calls, by model name.
        error: The error that the call raised, if any.
        after_id: The ID of the span that last ended on the same task or thread. It distinguishes concurrent branches.
    """

    id: str
    parent_id: str | None
    kind: SpanKind
    inputs: dict[str, Any]
    started: float
    owner: Any = field(default=None, repr=False, compare=False)
    name: str = ""
    sequence: int = 0
    seconds: float = 0.0
    outputs: dict[str, Any] = field(default_factory=dict)
    exchanges: list[LMCallRecord] = field(default_factory=list, repr=False)
    tool_runs: list[ToolRun] = field(default_factory=list, repr=False)
    usage_by_model: Mapping[str, Usage] = field(default_factory=dict, repr=False)
    error: ErrorRecord | None = None
    after_id: str | None = field(default=None, repr=False)

    @property
    def usage(self) -> Usage:
        """The total usage of this call and all nested calls."""
        return sum(self.usage_by_model.values(), Usage())

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        state = {span_field.name: getattr(self, span_field.name) for span_field in fields(self)}
        state["owner"] = None
        for attribute in ("inputs", "outputs"):
            state[attribute] = {name: make_picklable(value) for name, value in state[attribute].items()}
        return Span, tuple(state.values())


class _SpanNamer:
    """Assigns names and sequence numbers to a trace's spans, in order."""

    __slots__ = ("counts", "lock", "named_count", "paths", "programs")

    def __init__(self) -> None:
        self.named_count = 0
        self.lock = threading.Lock()
        self.counts: dict[str, int] = {}
        self.programs: dict[str | None, object] = {}  # the outermost enclosing module, by span ID
        self.paths: dict[tuple[int, int], str] = {}  # by the ids of program and predictor, which spans keep alive

    def name_new_spans(self, spans: list[Span]) -> None:
        with self.lock:
            for span in spans[self.named_count :]:
                program = self.programs.get(span.parent_id)
                if program is None:
                    program = span.owner
                self.programs[span.id] = program
                span.name = span.name or self._get_predictor_path(span.owner, program)
                span.sequence = self.counts.get(span.name, 0)
                self.counts[span.name] = span.sequence + 1
                self.named_count += 1

    def _get_predictor_path(self, predictor: object, program: Any) -> str:
        key = id(program), id(predictor)
        if key not in self.paths:
            self.paths |= {(id(program), member): path for member, path in program.get_module_paths(predictor).items()}
        # A predictor created inside `forward` has no path.
        return self.paths.setdefault(key, getattr(predictor, "name", None) or type(predictor).__name__)


class Trace:
    """Hold the spans that `capture()` recorded.

    Args:
        spans: The spans, in order of start time.
        complete: False for a trace loaded from a truncated file.
    """

    def __init__(self, spans: Iterable[Span] = (), complete: bool = True) -> None:
        self.complete = complete
        self._spans = [*spans]

    @property
    def spans(self) -> list[Span]:
        """Every span in order of start time, so a parent comes before its children."""
        # Naming traverses the program, so it is deferred: the traces of most evaluation rows are never read.
        namer = vars(self).get("_namer") or vars(self).setdefault("_namer", _SpanNamer())
        namer.name_new_spans(self._spans)
        return self._spans

    def named(self, name: str) -> list[Span]:
        """Return the spans with a given name.

        Args:
            name: A predictor's path or a module's class name.
        """
        return [span for span in self.spans if span.name == name]

    @property
    def exchanges(self) -> list[LMCallRecord]:
        """Every model exchange, in order of start time."""
        exchanges = [exchange for span in self._spans for exchange in span.exchanges]
        return sorted(exchanges, key=lambda exchange: exchange.started)

    @property
    def usage(self) -> Usage:
        """The total usage of all spans."""
        return sum((span.usage for span in self._spans if span.parent_id is None), Usage())

    def save(self, path: StrPath) -> None:
        """Write the trace as JSON Lines. If writing fails, an existing file is unchanged.

        Args:
            path: The file to create or replace.
        """
        from declaim.tracing.trace_file import write_trace

        write_trace(self, path)

    @staticmethod
    def load(path: StrPath) -> Trace:
        """Read a saved trace, whose values are JSON data. A truncated file loads with a warning.

        Args:
            path: A file that `save` or `capture` wrote.
        """
        from declaim.tracing.trace_file import read_trace

        return read_trace(path)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Trace, (self.spans, self.complete)

    def __repr__(self) -> str:
        return f"<Trace of {len(self.spans)} spans{'' if self.complete else ', truncated'}>"

    def __str__(self) -> str:
        """Format the spans as an indented tree, without their values."""
        children: dict[str | None, list[Span]] = {}
        for span in self.spans:
            children.setdefault(span.parent_id, []).append(span)
        lines = []
        stack = [(span, 0) for span in reversed(children.get(None, []))]
        while stack:
            span, depth = stack.pop()
            lines.append("  " * depth + _format_span(span))
            stack += [(child, depth + 1) for child in reversed(children.get(span.id, []))]
        return "\n".join(lines if self.complete else [*lines, "(truncated)"])


def _format_span(span: Span) -> str:
    parts = [span.name, f"{span.seconds * 1000:.1f} ms", f"{span.usage.total_tokens} tokens"]
    if span.tool_runs:
        parts.append(f"ran {', '.join(run.name for run in span.tool_runs)}")
    if span.error:
        parts.append(f"raised {span.error.type}")
    return escape_control_characters("  ".join(parts))
