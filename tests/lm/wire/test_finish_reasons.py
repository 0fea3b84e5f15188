"""How replies end: abnormal finish reasons, gateways' irregular responses, and Gemini's continuation."""

import json

import pytest
from support.apis import ANTHROPIC, CHAT, GEMINI, RESPONSES, join_deltas, parametrize_streaming, send_request
from support.http_stub import make_chat_reply, make_chat_stream, make_error_reply, make_sse_response

import declaim
from declaim import ContextWindowExceededError, LMInvalidRequestError, LMRefusalError, LMServerError

USAGE_EVENT = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}


def make_gemini_reply(text, finish_reason="STOP", **fields):
    candidate = {"content": {"parts": [{"text": text}]}, "finishReason": finish_reason, **fields}
    body = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5}}
    return lambda request: make_sse_response([body]) if ":stream" in request.path else body


@parametrize_streaming
@pytest.mark.parametrize(
    ("reason", "error_class", "retryable"),
    [
        ("guardrail_intervened", LMRefusalError, False),
        ("SAFETY", LMRefusalError, False),
        ("network_error", LMServerError, True),
        ("model_context_window_exceeded", ContextWindowExceededError, False),
        ("future_reason", LMServerError, False),
    ],
)
def test_abnormal_chat_finish_reason_raises_with_usage(reason, error_class, retryable, streamed, stub):
    reply = (
        make_chat_stream(["The"], finish_reason=reason) if streamed else make_chat_reply("The", finish_reason=reason)
    )
    stub.replies = [reply]
    with pytest.raises(error_class) as error_info:
        send_request(CHAT.create_lm(stub), streamed=streamed)
    assert (error_info.value.retryable, error_info.value.usage.total_tokens) == (retryable, 15)


@pytest.mark.parametrize(
    ("reason", "expected"), [("MAX_TOKENS", "length"), ("eos", "stop"), ("end_turn", "stop"), (None, "stop")]
)
def test_upstream_finish_reason_is_normalized(reason, expected, stub):
    stub.replies = [make_chat_reply("The", finish_reason=reason)]
    assert send_request(CHAT.create_lm(stub)).finish_reason == expected


@pytest.mark.parametrize(
    ("api", "reply", "error_class"),
    [
        (ANTHROPIC, {"content": [{"type": "text", "text": "The"}], "stop_reason": "future_reason"}, LMServerError),
        (GEMINI, make_gemini_reply("The", "ESCALATION"), LMRefusalError),
        (GEMINI, make_gemini_reply("The", "MODEL_ARMOR"), LMRefusalError),
        (RESPONSES, {"status": "incomplete", "incomplete_details": {"reason": "future_reason"}}, LMServerError),
        (RESPONSES, {"status": "failed", "error": {"code": "bio_policy"}}, LMRefusalError),
        (RESPONSES, {"status": "failed", "error": {"code": "misalignment_policy_violation"}}, LMRefusalError),
        (RESPONSES, {"status": "failed", "error": {"code": "data_residency_mismatch"}}, LMInvalidRequestError),
        (RESPONSES, {"status": "failed", "error": {"code": "image_too_large"}}, LMInvalidRequestError),
        (RESPONSES, {"status": "failed", "error": {"code": "empty_image_file"}}, LMInvalidRequestError),
    ],
)
def test_permanent_failure_is_not_retried(api, reply, error_class, stub):
    stub.replies = [reply]
    with pytest.raises(error_class):
        send_request(api.create_lm(stub, num_retries=2))
    assert len(stub.requests) == 1


def test_stream_without_finish_reason_requires_usage_and_end_marker(stub):
    text_event = {"choices": [{"delta": {"content": "Hi."}}]}
    stub.replies = [make_sse_response([text_event, USAGE_EVENT, "[DONE]"])]
    assert send_request(CHAT.create_lm(stub), streamed=True).text == "Hi."
    assert send_request(CHAT.create_lm(stub), streamed=True, max_tokens=5).finish_reason == "length"
    for ending in USAGE_EVENT, "[DONE]":
        stub.replies = [make_sse_response([text_event, ending])]
        with pytest.raises(declaim.LMTransportError):
            send_request(CHAT.create_lm(stub), streamed=True)


@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        ([("f", '{"a": 1}'), ("f", '{"a": 2}')], [("f", {"a": 1}), ("f", {"a": 2})]),
        (
            [("f", ""), (None, '{"a": 1}'), ("f", ""), (None, '{"a"'), (None, ": 2}")],
            [("f", {"a": 1}), ("f", {"a": 2})],
        ),
        ([("f", ""), ("g", "")], [("f", {}), ("g", {})]),
        ([("f", '{"a": "}'), ("f", '{"}'), ("f", "")], [("f", {"a": "}{"})]),
    ],
)
def test_streamed_tool_calls_without_index_or_id_are_separated(fragments, expected, stub):
    calls = [{"id": "", "function": {"name": name, "arguments": arguments}} for name, arguments in fragments]
    events = [{"choices": [{"delta": {"tool_calls": [call]}}]} for call in calls]
    stub.replies = [make_sse_response([*events, {"choices": [{"finish_reason": "tool_calls"}]}])]
    reply = send_request(CHAT.create_lm(stub), streamed=True)
    assert [(call["name"], json.loads(call["arguments"])) for call in reply.tool_calls] == expected


def test_turn_split_across_choices_is_merged(stub):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    messages = [{"content": "Checking."}, *({"tool_calls": [call]} for call in calls)]
    stub.replies = [{"choices": [{"message": message, "finish_reason": "tool_calls"} for message in messages]}]
    reply = send_request(CHAT.create_lm(stub))
    assert (reply.text, [call["name"] for call in reply.tool_calls], reply.others) == ("Checking.", ["f", "g"], ())


@parametrize_streaming
def test_gemini_continuation_is_retried_and_concatenated(streamed, stub):
    stub.replies = [
        make_gemini_reply("one ", "CONTINUATION", continuationToken="QQ=="),
        make_error_reply(503, headers={"retry-after": "0"}),
        make_gemini_reply("two ", "CONTINUATION", continuationToken="Qg=="),
        make_gemini_reply("three"),
    ]
    deltas = [] if streamed else None
    reply = send_request(GEMINI.create_lm(stub, num_retries=1), deltas=deltas)
    assert (reply.text, reply.finish_reason) == ("one two three", "stop")
    assert (reply.usage.requests, reply.usage.total_tokens) == (3, 45)
    assert [request.json.get("continuationToken") for request in stub.requests] == [None, "QQ==", "QQ==", "Qg=="]
    assert not streamed or join_deltas(deltas, "text") == reply.text


def test_gemini_continuation_is_limited_by_budget_and_by_count(stub):
    stub.replies = [make_gemini_reply("more ", "CONTINUATION", continuationToken="QQ==")]
    with declaim.Budget(lm_calls=2), pytest.raises(declaim.BudgetExceeded):
        send_request(GEMINI.create_lm(stub))
    assert len(stub.requests) == 2
    reply = send_request(GEMINI.create_lm(stub))
    assert (reply.finish_reason, reply.usage.requests) == ("length", 33)
