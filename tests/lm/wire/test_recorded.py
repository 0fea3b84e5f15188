"""Real exchanges from the cassettes of pydantic-ai (MIT licence), replayed on loopback."""

import json
import random

import pytest
from support.apis import ANTHROPIC, CHAT, GEMINI, RESPONSES, join_deltas, send_request
from support.http_stub import StubResponse
from support.sdk_types import validate_request_body

import declaim

API_BY_DIRECTORY = {
    "anthropic": ANTHROPIC,
    "compatible": CHAT,
    "gemini": GEMINI,
    "openai-chat": CHAT,
    "openai-responses": RESPONSES,
}

# The expected text prefix, tool names, prompt tokens and completion tokens.
REPLIES = {
    "anthropic/cache_usage": ("Python is a beginner-friendly", [], 1532, 33),
    "anthropic/parallel_tool_calls": ("I'll help you find out", ["retrieve_entity_info"] * 4, 423, 202),
    "anthropic/stream_text": ("2", [], 20, 5),
    "anthropic/stream_thinking": ("Here are the basic steps", [], 43, 282),
    "anthropic/structured_output": ('{"city":"London"', [], 196, 19),
    "anthropic/text": ("2 + 2 = 4", [], 13, 11),
    "anthropic/thinking_echoed": ("Based on the information", [], 566, 126),
    "anthropic/thinking_tool_call": ("I'll help you find the largest", ["get_user_country"], 398, 155),
    "compatible/azure_text": ("The capital of France is **Paris**.", [], 14, 9),
    "compatible/ollama_structured_output": ('{ "city": "Paris"', [], 136, 15),
    "gemini/empty_max_tokens": ("", [], 15, 2),
    "gemini/signature_echoed": ('{\n  "city": "Mexico City"', [], 161, 72),
    "gemini/stream_tool_call": ("", ["get_country"], 29, 212),
    "gemini/structured_output_map": ('{"name": "api-config"', [], 23, 183),
    "gemini/text": ("4", [], 15, 73),
    "gemini/tool_call_signature": ("", ["get_user_country"], 29, 114),
    "openai-chat/reasoning_usage": ("Paris.", [], 13, 11),
    "openai-chat/stream_text_after_tool": ("The capital of the UK is London.", [], 78, 9),
    "openai-chat/stream_tool_call": ("", ["get_capital"], 53, 15),
    "openai-chat/structured_output": ('{"city":"Mexico City"', [], 92, 15),
    "openai-chat/text": ("The capital of France is Paris.", [], 14, 7),
    "openai-chat/tool_call": ("", ["get_temperature"], 50, 15),
    "openai-responses/reasoning_echoed": ("The capital of PotatoLand is", [], 150, 16),
    "openai-responses/reasoning_tool_call": ("", ["get_capital"], 63, 72),
    "openai-responses/stream_text_after_tool": ("The capital of France is Paris.", [], 278, 9),
    "openai-responses/stream_tool_call": ("", ["get_capital"], 255, 16),
    "openai-responses/structured_output": ('{"city":"Mexico City"', [], 89, 16),
    "openai-responses/text": ("Paris", [], 18, 5),
}
FAILURES = {
    "anthropic/error_400_effort": (declaim.LMInvalidRequestError, "effort level"),
    "anthropic/error_404_model": (declaim.LMUnsupportedModelError, "claude-sonet-4-5"),
    "compatible/openrouter_error_429": (declaim.LMRateLimitError, "temporarily rate-limited"),
    "compatible/openrouter_stream_error": (declaim.LMInvalidRequestError, "Token limit reached"),
    "gemini/error_404_model": (declaim.LMUnsupportedModelError, "gemini-3.6-flahs"),
    "gemini/safety_block": (declaim.LMRefusalError, "SAFETY"),
    "openai-chat/error_400_unsupported_value": (declaim.LMInvalidRequestError, "Unsupported value"),
    "openai-chat/error_404_model": (declaim.LMUnsupportedModelError, "gpt-5.2-proo"),
    "openai-responses/error_400_model": (declaim.LMUnsupportedModelError, "gpt-5.2-proo"),
    "openai-responses/error_400_orphan_reasoning": (declaim.LMInvalidRequestError, "Item 'rs_"),
}
STREAMS = [name for name in REPLIES if "/stream_" in name]


@pytest.fixture
def serve_recording(shared, stub):
    """Return a function that serves a recording and returns an LM for its API and the recording."""

    def serve_recording(name):
        record = json.loads((shared / "recorded" / f"{name}.json").read_text("utf-8"))
        stub.replies = [
            StubResponse(record["body"], record["status"], {k.title(): v for k, v in record["headers"].items()})
        ]
        return API_BY_DIRECTORY[name.partition("/")[0]].create_lm(stub), record

    return serve_recording


def test_every_recording_is_covered(shared):
    recording_names = {f"{path.parent.name}/{path.stem}" for path in (shared / "recorded").glob("*/*.json")}
    assert recording_names == {*REPLIES, *FAILURES} and len(recording_names) == 38


@pytest.mark.parametrize("name", REPLIES)
def test_recorded_reply_is_decoded(serve_recording, name):
    start, tools, prompt_tokens, completion_tokens = REPLIES[name]
    reply = send_request(serve_recording(name)[0], streamed=name in STREAMS)
    assert reply.text.startswith(start) and bool(reply.text) == bool(start)
    assert [call["name"] for call in reply.tool_calls] == tools
    assert all(call["id"] and isinstance(json.loads(call["arguments"]), dict) for call in reply.tool_calls)
    assert reply.finish_reason == ("tool_calls" if tools else "length" if "max_tokens" in name else "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt_tokens, completion_tokens)


@pytest.mark.parametrize("name", FAILURES)
def test_recorded_error_is_mapped(serve_recording, name):
    error_class, message_pattern = FAILURES[name]
    with pytest.raises(error_class, match=message_pattern) as caught:
        send_request(serve_recording(name)[0], streamed="stream" in name)
    assert type(caught.value) is error_class


@pytest.mark.parametrize("name", STREAMS)
def test_recorded_stream_is_independent_of_chunking(serve_recording, stub, name):
    lm, record = serve_recording(name)
    expected, data, rng = send_request(lm, streamed=True), record["body"].encode(), random.Random(name)
    for count in (3, 40):
        offsets = sorted(rng.sample(range(1, len(data)), count))
        chunks = [data[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
        stub.replies = [
            StubResponse(chunks=chunks, headers={"Content-Type": "text/event-stream"}, chunk_interval=0.0005)
        ]
        deltas = []
        assert send_request(lm, deltas=deltas) == expected
        assert (join_deltas(deltas, "text"), join_deltas(deltas, "thinking")) == (expected.text, expected.thinking)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("anthropic/stream_thinking", "This is a straightforward question"),
        ("anthropic/thinking_tool_call", "The user is asking about the largest city"),
        ("compatible/ollama_structured_output", "Okay, the user is asking"),
        ("openai-responses/reasoning_tool_call", "I'll check the capital lookup tool"),
    ],
)
def test_thinking_and_commentary_are_separate_from_text(serve_recording, name, start):
    reply = send_request(serve_recording(name)[0], streamed=name in STREAMS)
    assert reply.thinking.startswith(start) and start not in reply.text


def test_cached_and_reasoning_tokens_are_decoded(serve_recording):
    usage = send_request(serve_recording("anthropic/cache_usage")[0]).usage
    assert (usage.cached_tokens, usage.cache_write_tokens) == (1111, 418)
    assert send_request(serve_recording("gemini/text")[0]).usage.reasoning_tokens == 72


@pytest.mark.parametrize(
    ("name", "received", "echoed"),
    [
        ("anthropic/thinking_tool_call", lambda b: b["content"], lambda b: b["messages"][1]["content"]),
        ("openai-responses/reasoning_tool_call", lambda b: b["output"], lambda b: b["input"][1:-1]),
        ("gemini/tool_call_signature", lambda b: b["candidates"][0]["content"], lambda b: b["contents"][1]),
    ],
)
def test_native_turn_is_echoed_unchanged(serve_recording, stub, name, received, echoed):
    lm, record = serve_recording(name)
    reply = send_request(lm)
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "Mexico"}
    send_request(lm, [{"role": "user", "content": "Hello."}, reply.message, result])
    assert echoed(stub.requests[-1].json) == received(record["body"])


@pytest.mark.parametrize(
    ("name", "signature", "expected"),
    [
        ("anthropic/structured_output", "q -> city, country", {"city": "London"}),
        ("compatible/ollama_structured_output", "q -> city, country", {"city": "Paris", "country": "France"}),
        ("gemini/structured_output_map", "q -> name, metadata: dict[str, str]", {"name": "api-config"}),
        ("openai-chat/structured_output", "q -> city, country", {"city": "Mexico City", "country": "Mexico"}),
        ("openai-responses/structured_output", "q -> city, country", {"city": "Mexico City", "country": "Mexico"}),
    ],
)
def test_structured_reply_is_parsed_into_prediction(serve_recording, stub, name, signature, expected):
    result = declaim.Predict(signature, lm=serve_recording(name)[0])(q="Which?")
    assert {field: result[field] for field in expected} == expected and declaim.metadata_of(result).constrained
    validate_request_body(API_BY_DIRECTORY[name.partition("/")[0]].name, stub.requests[0].json)


def test_reply_truncated_during_thinking_raises(serve_recording):
    with pytest.raises(declaim.TruncatedReplyError):
        declaim.Predict("q -> a", lm=serve_recording("gemini/empty_max_tokens")[0])(q="Which?")
