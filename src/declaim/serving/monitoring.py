"""What operators see of a request: its response headers, access log line, metrics and trace file."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from declaim.core.atomic_write import StrPath
from declaim.core.errors import ConfigurationError
from declaim.core.usage import Usage
from declaim.runtime.calls import Call, Observer, current_call
from declaim.serving.metrics import Metrics
from declaim.tracing.capture import capture

CLIENT_CLOSED_STATUS = 499  # as in nginx
_REPORT_KEY = "declaim.report"
_REQUEST_ID = re.compile(rb"[A-Za-z0-9][\w.-]{0,127}")
_ROUTES = {"run", "stream", "resume", "healthz", "metrics", "openapi.json"}
_USAGE_HEADERS = {
    "prompt_tokens": b"declaim-prompt-tokens",
    "completion_tokens": b"declaim-completion-tokens",
    "requests": b"declaim-lm-requests",
}

access_logger = logging.getLogger("declaim.access")

type UsageCounts = dict[str, dict[str, int]]  # by model, then by attribute of `Usage`


@dataclass(slots=True)
class RequestReport:
    """The outcome of one request. The `status` of a stream is that of its last event."""

    request_id: str
    route: str
    status: int = CLIENT_CLOSED_STATUS
    usage: UsageCounts = field(default_factory=dict)

    def get_usage_totals(self) -> dict[str, int]:
        """Return the usage, summed over the models."""
        totals = dict.fromkeys(_USAGE_HEADERS, 0)
        for counts in self.usage.values():
            for name, count in counts.items():
                totals[name] += count
        return totals


def get_request_report(scope: Scope) -> RequestReport:
    """Return the report that `RequestMonitor` created for a request."""
    report: RequestReport = scope[_REPORT_KEY]
    return report


class RunUsageTracker(Observer):
    """Reads the usage of a run, which may span several requests."""

    def __init__(self) -> None:
        self._outer_call = current_call.get()
        # Not the calls themselves, which refer to this observer: the cycle would defer freeing each run.
        self._root_usages: list[dict[str, Usage]] = []
        self._collected: dict[tuple[int, str, str], int] = {}

    def call_started(self, call: Call) -> None:
        if call.parent is self._outer_call:
            self._root_usages.append(call.usage)

    def collect_usage(self) -> UsageCounts:
        """Return the usage since the previous call of this method."""
        usage_counts: UsageCounts = {}
        for index, usage_by_model in enumerate(self._root_usages):
            for model, usage in usage_by_model.copy().items():
                counts = usage_counts.setdefault(model, dict.fromkeys(_USAGE_HEADERS, 0))
                for name in counts:
                    total = getattr(usage, name)
                    counts[name] += total - self._collected.get((index, model, name), 0)
                    self._collected[index, model, name] = total
        return usage_counts


class RequestMonitor:
    """ASGI middleware that adds the response headers, and records each request in the metrics and the access log."""

    def __init__(self, app: ASGIApp, program_hash: str, metrics: Metrics) -> None:
        self._app = app
        self._program_hash = program_hash
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        report = RequestReport(_get_request_id(scope), get_route_label(scope))
        scope[_REPORT_KEY] = report

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *self._create_headers(report)]}
                report.status = message["status"]
            await send(message)

        started = perf_counter()
        self._metrics.in_progress.inc()
        try:
            await self._app(scope, receive, send_with_headers)
        finally:
            seconds = perf_counter() - started
            self._metrics.in_progress.dec()
            self._metrics.record_request(report.route, report.status, seconds, report.usage)
            if access_logger.isEnabledFor(logging.INFO):
                self._log_request(scope, report, seconds)

    def _create_headers(self, report: RequestReport) -> list[tuple[bytes, bytes]]:
        headers = [
            (b"x-request-id", report.request_id.encode()),
            (b"declaim-program-hash", self._program_hash.encode()),
        ]
        if report.status != CLIENT_CLOSED_STATUS:  # a run has responded, which a stream's has not yet
            headers += [(_USAGE_HEADERS[name], b"%d" % count) for name, count in report.get_usage_totals().items()]
        return headers

    def _log_request(self, scope: Scope, report: RequestReport, seconds: float) -> None:
        totals = report.get_usage_totals()
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "request_id": report.request_id,
            "client": scope["client"][0] if scope.get("client") else None,
            "method": scope["method"],
            "route": report.route,
            "status": report.status,
            "seconds": round(seconds, 4),
            "prompt_tokens": totals["prompt_tokens"],
            "completion_tokens": totals["completion_tokens"],
            "lm_requests": totals["requests"],
            "program_hash": self._program_hash,
        }
        access_logger.info("%s", json.dumps(line))


def _get_request_id(scope: Scope) -> str:
    """Return the id that a proxy or the client assigned, if it is safe in a log and a file name, or else a new one."""
    for name, value in scope["headers"]:
        if name == b"x-request-id" and _REQUEST_ID.fullmatch(value):
            return str(value, "ascii")
    return os.urandom(12).hex()


def get_route_label(scope: Scope) -> str:
    """Return the route of a request. A raw path could contain a secret id, and has unbounded cardinality."""
    prefix, _, name = scope["path"].rpartition("/")
    if prefix.endswith("/conversations") and scope["method"] == "DELETE":
        return "/conversations/{id}"
    return f"/{name}" if name in _ROUTES else "other"


def create_trace_directory(directory: StrPath) -> Path:
    """Create `directory` if necessary, readable by its owner only, and return its absolute path."""
    path = Path(directory).absolute()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(f"Cannot create trace_directory {path}: {error.strerror}.") from None
    return path


@contextmanager
def record_trace(directory: Path, request_id: str) -> Iterator[None]:
    """Save the calls of a `with` block as a new trace file in `directory`. A write error is logged, not raised."""
    path = directory / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{request_id}.jsonl"
    with capture() as trace:
        try:
            yield
        finally:
            try:
                path.touch(mode=0o600)
                trace.save(path)
            except OSError as error:
                logging.getLogger("declaim").error("The trace %s was not written: %s", path, error)
