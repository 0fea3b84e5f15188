"""Token log probabilities in each API."""

import pytest
from support.apis import override_base_url, parametrize_streaming, send_request
from support.http_stub import make_chat_reply, make_sse_response
from support.sdk_types import validate_request_body
from support.token_logprobs import build_logprobs, make_logprob_reply

from declaim import LM

TOKENS = [{"Yes": 0.75, "No": 0.25}, "."]
ENTRIES = build_logprobs(*TOKENS)


@parametrize_streaming
def test_chat_completions_logprobs_are_decoded(stub, streamed):
    chunks = [{"delta": {"content": entry["token"]}, "logprobs": {"content": [entry]}} for entry in ENTRIES]
    events = [{"choices": [chunk]} for chunk in [*chunks, {"finish_reason": "stop", "logprobs": None}]]
    stub.replies = [make_sse_response(events) if streamed else make_logprob_reply(*TOKENS)]
    assert send_request(LM("openai/m", api_base=stub.url), streamed=streamed, logprobs=True).logprobs == ENTRIES


def test_a_character_that_spans_tokens_is_assigned_to_the_last(stub):
    body = make_chat_reply("é")
    entries = [{"token": "\\xc3", "bytes": [0xC3], "logprob": -1}, {"token": "\\xa9", "bytes": [0xA9], "logprob": None}]
    body["choices"][0]["logprobs"] = {"content": entries}
    stub.replies = [body]
    tokens = send_request(LM("openai/m", api_base=stub.url), logprobs=True).logprobs
    assert [(token["token"], token["logprob"]) for token in tokens] == [("", -1), ("é", -9999)]


def test_responses_logprobs_are_requested_with_include(stub, monkeypatch):
    override_base_url(monkeypatch, "openai", stub)
    part = {"type": "output_text", "text": "Yes.", "logprobs": ENTRIES}
    stub.replies = [{"status": "completed", "output": [{"type": "message", "content": [part]}]}]
    assert send_request(LM("openai/gpt-4.1", api_key="dummy"), logprobs="auto").logprobs == ENTRIES
    body = stub.requests[0].json
    assert (body["include"], body["top_logprobs"]) == (["message.output_text.logprobs"], 20)
    validate_request_body("responses", body)


def test_gemini_logprobs_are_decoded(stub, monkeypatch):
    override_base_url(monkeypatch, "gemini", stub)
    token = {"token": "Yes", "logProbability": -0.5}
    result = {"chosenCandidates": [token], "topCandidates": [{"candidates": [token]}]}
    candidate = {"content": {"parts": [{"text": "Yes"}]}, "finishReason": "STOP", "logprobsResult": result}
    stub.replies = [{"candidates": [candidate]}]
    reply = send_request(LM("gemini/gemini-2.0-flash", api_key="dummy"), logprobs=True, top_logprobs=1)
    assert reply.logprobs == [{"token": "Yes", "logprob": -0.5, "top_logprobs": [{"token": "Yes", "logprob": -0.5}]}]
    assert stub.requests[0].json["generationConfig"] == {"responseLogprobs": True, "logprobs": 1}


@pytest.mark.parametrize("model", ["anthropic/claude-sonnet-4-5", "openai/gpt-6", "gemini/gemini-2.5-flash"])
def test_models_without_logprobs_declare_it(model):
    assert not LM(model, api_key="dummy").capabilities.logprobs
