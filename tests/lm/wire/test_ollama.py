"""The Ollama codec, for the features that the 135M model in test_ollama_server.py lacks."""

import random

import pytest
from support.apis import WEATHER_TOOL, join_deltas, make_ollama_reply, parametrize_streaming, send_request
from support.http_stub import StubResponse

import declaim
from declaim import LM
from declaim.lm.http.json_lines import JsonLinesParser


def make_lm(stub, **options):
    return LM("ollama/m", api_base=stub.url, num_retries=0, **options)


def test_options_are_translated_and_truncation_is_disabled(stub):
    stub.replies = [make_ollama_reply("Hi.")]
    options = {"num_ctx": 8192, "top_k": 20, "max_tokens": 9, "stop": "END", "options": {"future": 1}}
    make_lm(stub, keep_alive="1h", reasoning_effort="none", response_format={"type": "json_object"}, **options)(
        "Hello."
    )
    assert stub.requests[0].json == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hello."}],
        "stream": False,
        "truncate": False,
        "shift": False,
        "think": False,
        "format": "json",
        "keep_alive": "1h",
        "options": {"num_ctx": 8192, "top_k": 20, "num_predict": 9, "stop": ["END"], "future": 1},
    }


@pytest.mark.parametrize(
    "options",
    [{"num_cxt": 1}, {"logit_bias": {}}, {"tool_choice": "required"}, {"num_ctx": 1, "model_type": "responses"}],
)
def test_ignored_option_raises_before_any_request(options, stub):
    with pytest.raises(declaim.LMUnsupportedFeatureError, match=next(iter(options))):
        make_lm(stub, **options)("Hello.")
    assert not stub.requests


@parametrize_streaming
def test_tool_calls_and_thinking_round_trip(streamed, stub):
    function = {"name": "weather", "arguments": {"city": "Tromsø"}}
    stub.replies = [make_ollama_reply(thinking="Look it up.", tool_calls=[{"function": function}] * 2)]
    lm = make_lm(stub)
    reply = send_request(lm, tools=[WEATHER_TOOL], streamed=streamed)
    first_id, second_id = (call["id"] for call in reply.tool_calls)
    assert reply.finish_reason == "tool_calls" and first_id != second_id
    send_request(lm, [reply.message, {"role": "tool", "tool_call_id": first_id, "content": "Snow."}])
    assistant_turn, tool_turn = stub.requests[1].json["messages"]
    assert (assistant_turn["thinking"], assistant_turn["tool_calls"][0]["function"]) == ("Look it up.", function)
    assert (tool_turn["tool_name"], tool_turn["content"]) == ("weather", "Snow.")


def test_image_bytes_are_sent_and_url_is_rejected(stub):
    stub.replies = [make_ollama_reply("A cat.")]
    image = {"type": "image", "mime_type": "image/png"}
    deltas = []
    send_request(make_lm(stub), [{"role": "user", "content": [{**image, "data": "AAAA"}]}], deltas=deltas)
    assert stub.requests[0].json["messages"][0]["images"] == ["AAAA"] and join_deltas(deltas, "text") == "A cat."
    with pytest.raises(declaim.LMUnsupportedFeatureError, match="URL"):
        send_request(make_lm(stub), [{"role": "user", "content": [{**image, "url": f"{stub.url}/a.png"}]}])


@pytest.mark.parametrize(
    ("last_line", "error_class"), [("", declaim.LMTransportError), ('{"error": "crashed"}', declaim.LMServerError)]
)
def test_interrupted_stream_raises(last_line, error_class, stub):
    chunks = ['{"message": {"content": "The"}, "done": false}\n', last_line]
    stub.replies = [StubResponse(chunks=chunks, headers={"Content-Type": "application/x-ndjson"})]
    with pytest.raises(error_class):
        send_request(make_lm(stub), streamed=True)


def test_aborted_reply_raises(stub):
    stub.replies = [{"message": {"content": "aaaa"}, "done": False}]
    with pytest.raises(declaim.LMServerError, match="aborted"):
        make_lm(stub)("Hello.")


def test_provider_identity_matches_stored_request_keys():
    assert LM("ollama/m").provider.identity == "chat http://localhost:11434/v1 m"


def test_json_lines_do_not_depend_on_chunking():
    rng = random.Random(0)
    for _ in range(200):
        lines = ["é\u2028x".encode() * rng.randint(1, 4) for _ in range(rng.randint(1, 5))]
        data = rng.choice([b"\n", b"\n\n"]).join(lines)
        size = rng.randint(1, 20)
        parser = JsonLinesParser()
        parsed = [line for start in range(0, len(data), size) for line in parser.feed_chunk(data[start : start + size])]
        assert parsed + parser.feed_eof() == lines
