"""Prometheus metrics."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from tempfile import TemporaryDirectory

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
    multiprocess,
    values,
)

METRICS_CONTENT_TYPE = CONTENT_TYPE_LATEST
_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_DURATION_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """The metrics of one app. They have their own registry, so that a process can serve several apps."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._registry = registry
        self.in_progress = Gauge(
            "declaim_requests_in_progress", "HTTP requests in progress.", registry=registry, multiprocess_mode="livesum"
        )
        requests = Counter("declaim_requests", "HTTP requests.", ["route", "status"], registry=registry)
        durations = Histogram(
            "declaim_request_duration_seconds",
            "The duration of HTTP requests.",
            ["route"],
            registry=registry,
            buckets=_DURATION_BUCKETS,
        )
        lm_requests = Counter("declaim_lm_requests", "Model requests.", ["model"], registry=registry)
        tokens = Counter("declaim_lm_tokens", "Model tokens.", ["model", "type"], registry=registry)
        # `labels` validates its arguments and takes a lock on every call.
        self._get_requests = cache(requests.labels)
        self._get_durations = cache(durations.labels)
        self._get_lm_requests = cache(lm_requests.labels)
        self._get_tokens = cache(tokens.labels)

    def record_request(self, route: str, status: int, seconds: float, usage: Mapping[str, Mapping[str, int]]) -> None:
        """Count a completed request, whose `usage` is by model."""
        self._get_requests(route, status).inc()
        self._get_durations(route).observe(seconds)
        for model, counts in usage.items():
            self._get_lm_requests(model).inc(counts["requests"])
            self._get_tokens(model, "prompt").inc(counts["prompt_tokens"])
            self._get_tokens(model, "completion").inc(counts["completion_tokens"])

    def render_text(self) -> bytes:
        """Return the metrics in the text format, summed over the worker processes if there are several."""
        if _DIRECTORY_VARIABLE not in os.environ:
            return generate_latest(self._registry)
        registry = CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)


@contextmanager
def share_metrics_between_processes() -> Iterator[None]:
    """Store the metrics that are created in a `with` block in files, which every forked process can read."""
    if _DIRECTORY_VARIABLE in os.environ:
        yield
        return
    previous_class = values.ValueClass
    with TemporaryDirectory(prefix="declaim-metrics-") as directory:
        os.environ[_DIRECTORY_VARIABLE] = directory
        # prometheus_client reads the variable when it is imported, which has already happened.
        values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            values.ValueClass = previous_class
            del os.environ[_DIRECTORY_VARIABLE]


def forget_process(process_id: int | None) -> None:
    """Stop counting the requests that were in progress in a process that has exited."""
    multiprocess.mark_process_dead(process_id)  # type: ignore[no-untyped-call]
