import json
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode, get_current_span
from support.traced import Pipeline, make_counting_lm, using_tools

import declaim
from declaim import DummyLM, OpenTelemetry, Predict

CONVENTIONS = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}
# The package's constants predate the move to open-telemetry/semantic-conventions-genai, which renamed this attribute.
CONVENTIONS.discard("gen_ai.usage.cache_creation.input_tokens")
CONVENTIONS.add("gen_ai.usage.cache_write.input_tokens")


def configure_exporter(**options):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    declaim.configure(callbacks=[OpenTelemetry(tracer_provider=provider, **options)])
    return provider.get_tracer("app"), exporter.get_finished_spans


def lookup(name: str) -> str:
    """Find a person."""
    return f"PRIVATE file on {name}"


def run_agent():
    lm = using_tools(("lookup", {"name": "PRIVATE"}))
    Predict("question -> answer", tools=[lookup], lm=lm, name="clerk", temperature=0.5, stop="END")(question="PRIVATE")


def test_spans_follow_conventions_and_omit_content():
    _, get_finished_spans = configure_exporter()
    run_agent()
    with pytest.raises(declaim.AdapterParseError, match="PRIVATE"):
        Predict("q -> n: int", lm=DummyLM([{"n": "PRIVATE"}] * 2))(q="PRIVATE")

    chat, tool, _, agent, *_, failed = spans = get_finished_spans()
    assert [span.name for span in spans[:4]] == [chat.name, "execute_tool lookup", chat.name, "invoke_agent clerk"]
    assert (chat.name, chat.kind, chat.parent.span_id) == ("chat scripted", SpanKind.CLIENT, agent.context.span_id)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "acme",
        "gen_ai.request.model": "scripted",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.stop_sequences": ("END",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
    }
    assert {name: chat.attributes[name] for name in expected} == expected
    assert tool.attributes["gen_ai.tool.call.id"] == "call_0"
    assert (failed.status.status_code, failed.attributes["error.type"]) == (StatusCode.ERROR, "AdapterParseError")
    assert {name for span in spans for name in span.attributes if name.startswith("gen_ai.")} <= CONVENTIONS
    assert not any("PRIVATE" in span.to_json() for span in spans)


def test_include_content_adds_messages_and_tool_data():
    _, get_finished_spans = configure_exporter(include_content=True)
    run_agent()
    first, tool, second, _ = get_finished_spans()
    assert json.loads(first.attributes["gen_ai.output.messages"])[0]["parts"] == [
        {"type": "tool_call", "id": "call_0", "name": "lookup", "arguments": {"name": "PRIVATE"}}
    ]
    assert json.loads(second.attributes["gen_ai.input.messages"])[-1]["parts"] == [
        {"type": "tool_call_response", "id": "call_0", "response": "PRIVATE file on PRIVATE"}
    ]
    assert json.loads(tool.attributes["gen_ai.tool.call.arguments"]) == {"name": "PRIVATE"}
    assert {
        name for span in get_finished_spans() for name in span.attributes if name.startswith("gen_ai.")
    } <= CONVENTIONS


def test_concurrent_rows_nest_under_applications_span():
    tracer, get_finished_spans = configure_exporter()
    with declaim.context(lm=make_counting_lm()), tracer.start_as_current_span("request") as request:
        Pipeline().batch([{"question": str(n)} for n in range(8)])
        assert get_current_span() is request
    names = {span.context.span_id: span.name for span in get_finished_spans()}
    edges = [(names[span.parent.span_id], span.name) for span in get_finished_spans() if span.parent]
    root = "invoke_workflow Pipeline"
    assert sorted(edges) == sorted([("request", root), *[(root, "Predict"), ("Predict", "chat dummy")] * 2] * 8)


def test_missing_otel_extra_is_named_in_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(declaim.MissingExtraError, match=r"declaim\[otel\]"):
        OpenTelemetry()
