"""Error mapping. The response bodies are handwritten from the providers' API references."""

import email.utils
import gzip
import time

import pytest
from support.apis import CHAT, parametrize_apis, send_request
from support.http_stub import StubResponse, make_error_reply, make_sse_response

import declaim
from declaim.lm.http import sse as event_streams
from declaim.lm.http import transport

DAILY_QUOTA_DETAILS = [{"violations": [{"quotaId": "GenerateRequestsPerDayPerProject"}]}]
CASES = [
    (make_error_reply(401), declaim.LMAuthError),
    (make_error_reply(403), declaim.LMAuthError),
    (make_error_reply(400, details=[{"reason": "API_KEY_INVALID"}]), declaim.LMAuthError),
    (make_error_reply(402), declaim.LMBillingError),
    (make_error_reply(429, code="insufficient_quota"), declaim.LMBillingError),
    (make_error_reply(429, type="project_spend_limit_exceeded"), declaim.LMBillingError),
    (make_error_reply(429, details={"error_code": "enforced_spend_limit_reached"}), declaim.LMBillingError),
    (make_error_reply(429, details=DAILY_QUOTA_DETAILS), declaim.LMBillingError),
    (make_error_reply(400, "Your credit balance is too low"), declaim.LMBillingError),
    (make_error_reply(400, code="context_length_exceeded"), declaim.ContextWindowExceededError),
    (make_error_reply(400, "prompt is too long: 250000 tokens"), declaim.ContextWindowExceededError),
    (make_error_reply(400, "The input token count is too high"), declaim.ContextWindowExceededError),
    (make_error_reply(400, "This model's maximum context length is 8"), declaim.ContextWindowExceededError),
    (make_error_reply(400, code="content_filter"), declaim.LMRefusalError),
    (make_error_reply(500, "image input is not supported"), declaim.LMUnsupportedFeatureError),
    (make_error_reply(413), declaim.LMInvalidRequestError),
    (make_error_reply(422), declaim.LMInvalidRequestError),
    (StubResponse("Not Found", 404), declaim.LMInvalidRequestError),
    (make_error_reply(429), declaim.LMRateLimitError),
    (make_error_reply(402, headers={"Retry-After": "0"}), declaim.LMRateLimitError),
    (make_error_reply(408), declaim.LMTimeoutError),
    (make_error_reply(409), declaim.LMServerError),
    (make_error_reply(529, type="overloaded_error"), declaim.LMServerError),
    (StubResponse(b"<html>\xff Bad gateway</html>", 502), declaim.LMServerError),
    (make_error_reply(200, code=429), declaim.LMRateLimitError),
    (StubResponse("<html>Sign in</html>"), declaim.LMServerError),
    (StubResponse(""), declaim.LMTransportError),
    (StubResponse('{"choices": ['), declaim.LMTransportError),
    (StubResponse('{"a":' * 100_000), declaim.LMTransportError),
    (StubResponse({"choices": []}, fault="half"), declaim.LMTransportError),
    (StubResponse(fault="reset"), declaim.LMTransportError),
]


def capture_error(api, stub, reply, **options):
    stub.replies = [reply]
    with pytest.raises(declaim.LMError) as caught:
        send_request(api.create_lm(stub, **options))
    return caught.value


@pytest.mark.parametrize(("reply", "error_class"), CASES)
def test_response_is_mapped_to_error_class(reply, error_class, stub):
    error = capture_error(CHAT, stub, reply)
    assert (
        type(error) is error_class
        and error.retryable == (error_class.kind == "temporary")
        and error.model == CHAT.model
    )


@parametrize_apis
@pytest.mark.parametrize(
    "malformed", [None, 7, "text", [None], [{"type": "text", "text": 7, "message": 7, "content": 7}]]
)
def test_malformed_body_raises_server_error(api, malformed, stub):
    body = dict.fromkeys(["choices", "output", "content", "candidates"], malformed)
    if api.name == "responses" and isinstance(malformed, list) and malformed[0]:
        body["output"] = [{"type": "message", "content": [{"type": "output_text", "text": 7}]}]
    assert isinstance(capture_error(api, stub, body), declaim.LMServerError)


@pytest.mark.parametrize(
    ("reply", "seconds"),
    [
        (make_error_reply(503, headers={"retry-after": "7"}), 7),
        (make_error_reply(503, headers={"Retry-After": "7", "Retry-After-Ms": "1500"}), 1.5),
        (make_error_reply(503, headers={"Retry-After": "soon"}), None),
        (make_error_reply(503, details=[{"retryDelay": "14s"}]), 14),
    ],
)
def test_retry_after_is_parsed(reply, seconds, stub):
    assert capture_error(CHAT, stub, reply).retry_after == seconds


def test_retry_after_accepts_http_date(stub):
    date = email.utils.formatdate(time.time() + 3600, usegmt=True)
    assert 3000 < capture_error(CHAT, stub, make_error_reply(503, headers={"Retry-After": date})).retry_after <= 3600


def test_should_retry_header_sets_retryable(stub):
    assert not capture_error(CHAT, stub, make_error_reply(500, headers={"x-should-retry": "false"})).retryable
    assert not capture_error(CHAT, stub, make_error_reply(401, headers={"x-should-retry": "true"})).retryable


@pytest.mark.parametrize("fault", ["stall", "hang"])
def test_stall_timeout_ends_attempt(fault, stub):
    error = capture_error(CHAT, stub, StubResponse({"choices": []}, fault=fault), stall_timeout=0.1)
    assert isinstance(error, declaim.LMTimeoutError) and "0.1 s" in str(error)


@pytest.mark.parametrize(
    "reply",
    [
        StubResponse(b" " * 2**21),
        StubResponse(b" " * 2**21, status=500),
        StubResponse(chunks=[b" " * 2**19] * 4, fault="hang"),
        StubResponse(gzip.compress(b" " * 2**21), headers={"Content-Encoding": "gzip"}),
    ],
)
def test_oversized_response_is_rejected_without_retry(reply, stub, monkeypatch):
    monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 2**20)
    assert "limit of 1 MiB" in str(capture_error(CHAT, stub, reply, num_retries=2)) and len(stub.requests) == 1


@pytest.mark.parametrize(("module", "limit"), [(transport, "MAX_STREAM_BYTES"), (event_streams, "MAX_EVENT_BYTES")])
def test_oversized_stream_is_rejected(module, limit, stub, monkeypatch):
    monkeypatch.setattr(module, limit, 2**20)
    stub.replies = [make_sse_response([{"padding": "x" * 2**21}], fault="hang")]
    with pytest.raises(declaim.LMError, match="limit of 1 MiB"):
        send_request(CHAT.create_lm(stub), streamed=True)


def test_large_request_and_response_within_limits_succeed(stub):
    text = "é" * 2**21
    stub.replies = [lambda request: request.json["messages"][0]["content"]]
    assert CHAT.create_lm(stub)(text) == [text]


def test_tools_capability_tracks_server_responses(stub):
    stub.replies = [make_error_reply(400, "This model does not support tools"), "Hi."]
    lm, tools = CHAT.create_lm(stub, "openai/restarted"), [{"name": "look", "description": "", "parameters": {}}]
    with pytest.raises(declaim.LMUnsupportedFeatureError):
        send_request(lm, tools=tools)
    assert not lm.capabilities.tools
    assert send_request(lm, tools=tools).text == "Hi." and lm.capabilities.tools


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("stream_options", "Unrecognized request argument supplied: stream_options"),
        ("max_tokens", "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."),
    ],
)
def test_rejected_automatic_field_is_sent_only_once(field, message, stub):
    stub.replies = [lambda request: make_error_reply(400, message) if field in request.json else '{"a": "x"}']
    predict = declaim.Predict("q -> a", lm=CHAT.create_lm(stub, "openai/m", max_tokens=9))
    assert [list(predict.stream(q="?"))[-1].a for _ in range(2)] == ["x", "x"]
    assert [field in request.json for request in stub.requests] == [True, False, False]
    assert 9 in stub.requests[-1].json.values()


def test_rejected_seed_is_dropped_only_if_automatic(stub):
    stub.replies = [lambda request: make_error_reply(400, 'Unknown name "seed"') if "seed" in request.json else "Hi."]
    lm = CHAT.create_lm(stub, "openai/m")
    assert lm("Hello.", n=3) == ["Hi."] * 3
    assert ["seed" in request.json for request in stub.requests] == [False, True, False, False]
    with pytest.raises(declaim.LMInvalidRequestError, match="seed"):
        lm.copy(seed=1)("Hello.", rollout_id=1)
