"""The manual's MLflow and Langfuse recipes, run against a loopback OTLP collector."""

import base64
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from support.served import run_server

PAGE = Path(__file__).parents[2] / "docs" / "traces.md"
PROGRAM = """
step = {"next_tool_name": "find_order", "next_tool_args": {}}
tools = [declaim.Tool(lambda: "shipped", "find_order")]
declaim.RespAct("question -> answer", tools, lm=declaim.DummyLM([step, {"answer": "Yes."}]))(question="Is it sent?")
"""
LANGFUSE_HEADERS = {
    "authorization": f"Basic {base64.b64encode(b'pk:sk').decode()}",
    "x-langfuse-ingestion-version": "4",
}


@pytest.mark.parametrize(
    ("marker", "path", "expected_headers"),
    [
        ("MLFLOW_TRACKING_URI", "/v1/traces", {"x-mlflow-experiment-id": "7"}),
        ("LANGFUSE_BASE_URL", "/api/public/otel/v1/traces", LANGFUSE_HEADERS),
    ],
)
def test_recipe_exports_one_trace(marker, path, expected_headers):
    spans = []
    headers = {}

    async def receive_spans(request):
        headers.update(request.headers)
        for resource in ExportTraceServiceRequest.FromString(await request.body()).resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return Response(media_type="application/x-protobuf")

    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    [setup] = [block for block in blocks if "def export_traces" in block]
    [recipe] = [block for block in blocks if marker in block]
    with run_server(Starlette(routes=[Route(path, receive_spans, methods=["POST"])])) as client:
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("OTEL_")},
            marker: f"http://127.0.0.1:{client.port}",
            "NO_PROXY": "127.0.0.1",
            "MLFLOW_EXPERIMENT_ID": "7",
            "LANGFUSE_PUBLIC_KEY": "pk",
            "LANGFUSE_SECRET_KEY": "sk",
        }
        subprocess.run([sys.executable, "-c", setup + recipe + PROGRAM], env=environment, check=True)

    assert expected_headers.items() <= headers.items()
    operations = sorted(span.name.split()[0] for span in spans)
    assert operations == ["chat", "chat", "execute_tool", "invoke_agent", "invoke_workflow"]
    assert len({span.trace_id for span in spans}) == sum(not span.parent_span_id for span in spans) == 1
    attributes = {item.key: item.value for span in spans for item in span.attributes}
    assert "Is it sent?" in attributes["gen_ai.input.messages"].string_value
    assert attributes["gen_ai.tool.call.result"].string_value == "shipped"
    assert "gen_ai.usage.input_tokens" in attributes
