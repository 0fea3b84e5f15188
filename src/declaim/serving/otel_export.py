"""Export a server's requests and calls to an OTLP collector."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from declaim.core.optional_dependencies import require_extra
from declaim.runtime.calls import use_observer
from declaim.serving.monitoring import get_request_report, get_route_label
from declaim.tracing.otel import OpenTelemetry


def require_otlp_exporter() -> None:
    """Raise an error that names the extra to install, unless the exporter is installed."""
    with require_extra("otlp", "Exporting spans"):
        importlib.import_module("opentelemetry.exporter.otlp.proto.http.trace_exporter")


@contextmanager
def export_spans(app: ASGIApp) -> Iterator[ASGIApp]:
    """Wrap `app` so that each request is a span, which continues the client's trace. Flush the spans on exit."""
    from opentelemetry import propagate, trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if "OTEL_SERVICE_NAME" not in os.environ and "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        resource = Resource.create({"service.name": "declaim"})
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    tracer = provider.get_tracer("declaim")
    observer = OpenTelemetry(tracer_provider=provider)

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await app(scope, receive, send)
            return
        parent = propagate.extract(Headers(scope=scope))
        route = get_route_label(scope)
        with (
            tracer.start_as_current_span(f"POST {route}", parent, trace.SpanKind.SERVER) as span,
            use_observer(observer),
        ):
            await app(scope, receive, send)
            report = get_request_report(scope)
            span.set_attribute("http.request.method", "POST")
            span.set_attribute("http.route", route)
            span.set_attribute("http.response.status_code", report.status)
            span.set_attribute("declaim.request_id", report.request_id)
            if report.status >= 500:
                span.set_status(trace.StatusCode.ERROR)

    try:
        yield handle_request
    finally:
        provider.shutdown()
