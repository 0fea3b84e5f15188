"""Bedrock on loopback. botocore's service model validates every request body, and its signer checks signatures."""

import json
from base64 import b64decode
from functools import cache

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.session import Session
from botocore.validate import validate_parameters
from support.apis import WEATHER_TOOL, join_deltas, override_base_url, send_request
from support.converse import EVENT_STREAM, USAGE, encode_delta, encode_frame, make_reply
from support.http_stub import StubResponse

import declaim
from declaim import LM, Example, Predict

CLAUDE = "bedrock/us.anthropic.claude-sonnet-4-5-20250929-v1:0"
CACHE_POINT = {"cachePoint": {"type": "default"}}
TOOL_CONVERSATION = [
    {"role": "user", "content": "Weather?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": f"a/{n}", "name": "weather", "arguments": "{}"} for n in (1, 2)],
    },
    {"role": "tool", "tool_call_id": "a/1", "content": "Sunny"},
    {"role": "tool", "tool_call_id": "a/2", "content": "No such city", "is_error": True},
]


@cache
def get_request_shape():
    return Session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape


@pytest.fixture(autouse=True)
def _use_dummy_account(monkeypatch, stub, tmp_path):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "DUMMYACCESSKEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret-key")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-session-token")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    override_base_url(monkeypatch, "bedrock", stub)
    stub.replies = [make_reply("ok")]
    yield
    for request in stub.requests:
        validate_parameters({"modelId": "model", **request.json}, get_request_shape())


def load_recording(shared, name):
    return json.loads((shared / "recorded-cloud" / "bedrock" / f"{name}.json").read_text())


@pytest.mark.parametrize("model", [CLAUDE, "bedrock/arn:aws:bedrock:eu-west-1:1:application-inference-profile/abc"])
def test_the_signature_covers_the_request_as_received(stub, model):
    assert LM(model, aws_region_name="us-west-2")("hi") == ["ok"]
    [request] = stub.requests
    assert request.path.count("/") == 5
    signed_headers = {name: request.headers[name] for name in ("x-amz-date", "x-amz-security-token")}
    received = AWSRequest("POST", stub.url + request.path, signed_headers, request.body)
    received.context["timestamp"] = request.headers["x-amz-date"]
    signer = SigV4Auth(Credentials("DUMMYACCESSKEY", "dummy-secret-key"), "bedrock", "us-west-2")
    signature = signer.signature(signer.string_to_sign(received, signer.canonical_request(received)), received)
    assert request.headers["authorization"].endswith(f"Signature={signature}")
    assert "additionalModelRequestFields" not in request.json


def test_an_api_key_replaces_the_signature_and_api_base_gets_only_an_explicit_key(stub, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "environment-key")
    LM(CLAUDE)("hi")
    LM(CLAUDE, api_base=stub.url)("hi")
    LM(CLAUDE, api_base=stub.url, api_key=lambda: "explicit-key")("hi")
    keys = [request.headers.get("authorization") for request in stub.requests]
    assert keys == ["Bearer environment-key", None, "Bearer explicit-key"]
    assert not any("x-amz-security-token" in request.headers for request in stub.requests)


def test_the_region_comes_from_the_profile_and_is_validated(stub, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_REGION")
    with pytest.raises(declaim.ConfigurationError, match="aws_region_name is not set"):
        LM(CLAUDE)("hi")
    with pytest.raises(declaim.ConfigurationError, match="not a valid ID"):
        LM(CLAUDE, aws_region_name="us.example/")("hi")
    (tmp_path / "config").write_text("[default]\nregion = ap-south-1\n")
    LM(CLAUDE)("hi")
    assert "/ap-south-1/bedrock/" in stub.requests[0].headers["authorization"]


def test_an_echoed_session_token_is_redacted(stub):
    stub.replies = [StubResponse({"Message": "Bad signature for dummy-session-token"}, 403)]
    with pytest.raises(declaim.LMAuthError, match=r"403: Bad signature for \[hidden\]"):
        LM(CLAUDE)("hi")


def test_a_predictor_sends_its_schema_and_a_cache_point_after_the_demos(stub):
    stub.replies = [make_reply('{"answer": 4}')]
    predictor = Predict("question -> answer: int", lm=LM(CLAUDE), demos=[Example(question="1+1", answer=2)])
    prediction = predictor(question="2+2")
    assert prediction.answer == 4
    assert prediction.metadata.usage.cost > 0
    body = stub.requests[0].json
    schema = json.loads(body["outputConfig"]["textFormat"]["structure"]["jsonSchema"]["schema"])
    assert schema["required"] == ["answer"]
    assert [CACHE_POINT in turn["content"] for turn in body["messages"]] == [False, True, False]


def test_a_model_without_structured_output_is_asked_again_without_the_schema(stub):
    rejection = StubResponse({"message": "This model doesn't support the outputConfig field."}, 400)
    stub.replies = [rejection, make_reply('{"answer": 4}')]
    prediction = Predict("question -> answer: int", lm=LM("bedrock/meta.llama"))(question="2+2")
    assert (prediction.answer, prediction.metadata.constrained) == (4, False)


def test_options_are_translated(stub):
    guardrail = {"guardrailIdentifier": "g", "guardrailVersion": "1"}
    options = {"max_tokens": 5000, "stop": "x", "top_k": 3, "reasoning_effort": "low", "guardrailConfig": guardrail}
    send_request(LM(CLAUDE), tools=[WEATHER_TOOL], tool_choice="required", **options)
    body = stub.requests[0].json
    assert body["inferenceConfig"] == {"maxTokens": 5000, "stopSequences": ["x"]}
    assert body["additionalModelRequestFields"] == {"top_k": 3, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    assert body["guardrailConfig"] == guardrail
    assert body["toolConfig"]["toolChoice"] == {"any": {}}


def test_tool_results_share_one_turn(stub):
    send_request(LM(CLAUDE), TOOL_CONVERSATION, tools=[WEATHER_TOOL])
    first, second, cache_point = stub.requests[0].json["messages"][2]["content"]
    assert first == {"toolResult": {"toolUseId": "a_1", "content": [{"text": "Sunny"}]}}
    assert second["toolResult"]["content"] == [{"text": "The tool call failed."}, {"text": "No such city"}]
    assert cache_point == CACHE_POINT


@pytest.mark.parametrize("options", [{}, {"tools": [WEATHER_TOOL], "tool_choice": "none"}])
def test_tool_turns_become_text_when_no_tool_may_be_called(stub, options):
    send_request(LM(CLAUDE), TOOL_CONVERSATION, **options)
    [request] = stub.requests
    assert [turn["role"] for turn in request.json["messages"]] == ["user", "assistant", "user"]
    assert b"Sunny" in request.body
    assert not any(key in request.body for key in (b"toolUse", b"toolResult", b"toolConfig"))


def test_media_is_sent_by_content_with_unique_document_names(stub):
    document = {"type": "file", "mime_type": "application/pdf", "data": "JVBERg=="}
    image = {"type": "image", "mime_type": "image/png", "data": "iVBORw=="}
    send_request(LM(CLAUDE), [{"role": "user", "content": [document, document, image]}])
    first, second, third = stub.requests[0].json["messages"][0]["content"][:3]
    assert first["document"]["name"] != second["document"]["name"]
    assert third == {"image": {"format": "png", "source": {"bytes": "iVBORw=="}}}
    linked_image = {"type": "image", "mime_type": "image/png", "url": f"{stub.url}/a.png"}
    with pytest.raises(declaim.LMUnsupportedFeatureError, match="by URL"):
        send_request(LM(CLAUDE), [{"role": "user", "content": [linked_image]}])


@pytest.mark.parametrize(
    ("stop_reason", "error_class"),
    [
        ("guardrail_intervened", declaim.LMRefusalError),
        ("content_filtered", declaim.LMRefusalError),
        ("malformed_tool_use", declaim.LMServerError),
        ("a_future_reason", declaim.LMServerError),
    ],
)
def test_an_abnormal_stop_reason_is_an_error(stub, stop_reason, error_class):
    stub.replies = [make_reply("partial", stop_reason)]
    with pytest.raises(error_class, match=stop_reason):
        LM(CLAUDE, num_retries=0)("hi")


def test_a_full_context_window_is_an_error(stub):
    stub.replies = [make_reply("partial", "model_context_window_exceeded")]
    with pytest.raises(declaim.ContextWindowExceededError):
        LM(CLAUDE)("hi")


def test_one_hour_cache_writes_cost_more(stub):
    costs = []
    for ttl in ("5m", "1h"):
        details = {"cacheWriteInputTokens": 1000, "cacheDetails": [{"ttl": ttl, "inputTokens": 1000}]}
        stub.replies = [{**make_reply("ok"), "usage": USAGE | details}]
        costs.append(send_request(LM(CLAUDE)).usage.cost)
    assert costs[1] > 1.5 * costs[0]


def test_streamed_reasoning_is_returned_with_its_signature(stub):
    frames = [encode_delta(0, reasoningContent={"text": text}) for text in ("Hm", "m.")]
    frames += [encode_delta(0, reasoningContent={"signature": "c2ln"}), encode_delta(1, text="Yes")]
    frames += [encode_frame("messageStop", {"stopReason": "end_turn"}), encode_frame("metadata", {"usage": USAGE})]
    stub.replies = [StubResponse(chunks=frames, headers=EVENT_STREAM)]
    deltas = []
    reply = send_request(LM(CLAUDE), deltas=deltas)
    assert (reply.text, reply.thinking, join_deltas(deltas, "thinking")) == ("Yes", "Hmm.", "Hmm.")
    assert reply.native["turn"][0] == {"reasoningContent": {"reasoningText": {"text": "Hmm.", "signature": "c2ln"}}}


@pytest.mark.parametrize(
    ("last_frame", "error_class"),
    [
        (encode_delta(0, text="b")[:-3], declaim.LMTransportError),
        (encode_delta(0, text="b")[:-1] + b"?", declaim.LMTransportError),
        (encode_frame("throttlingException", {"message": "Slow"}, ":exception-type"), declaim.LMRateLimitError),
        (encode_frame("modelStreamErrorException", {"message": "No"}, ":exception-type"), declaim.LMServerError),
    ],
    ids=["truncated", "corrupt", "throttled", "failed"],
)
def test_a_failed_stream_is_an_error(stub, last_frame, error_class):
    stub.replies = [StubResponse(chunks=[encode_delta(0, text="a"), last_frame], headers=EVENT_STREAM)]
    with pytest.raises(error_class):
        send_request(LM(CLAUDE, num_retries=0), streamed=True)


@pytest.mark.parametrize(
    ("name", "text_start", "finish_reason"),
    [
        ("text", "Hello! How can I", "stop"),
        ("max_tokens", "The capital of France is", "length"),
        ("structured_output", '{ "city": "Paris"', "stop"),
        ("cache_usage", "21", "stop"),
        ("thinking_tool_call", "I'll need to check", "tool_calls"),
    ],
)
def test_recorded_replies_are_decoded(shared, stub, name, text_start, finish_reason):
    body = load_recording(shared, name)["body"]
    stub.replies = [body]
    reply = send_request(LM(CLAUDE))
    assert reply.text.startswith(text_start)
    assert (reply.finish_reason, reply.usage.total_tokens) == (finish_reason, body["usage"]["totalTokens"])


@pytest.mark.parametrize(("name", "tool_names"), [("stream_text", []), ("stream_tool_call", ["get_temperature"])])
def test_recorded_streams_are_decoded_from_small_chunks(shared, stub, name, tool_names):
    data = b64decode(load_recording(shared, name)["body_base64"])
    stub.replies = [StubResponse(chunks=[data[n : n + 97] for n in range(0, len(data), 97)], headers=EVENT_STREAM)]
    deltas = []
    reply = send_request(LM(CLAUDE), deltas=deltas)
    assert "capital of France" in reply.text
    assert join_deltas(deltas, "text") == reply.text
    assert [call["name"] for call in reply.tool_calls] == tool_names
    assert all(json.loads(call["arguments"]) == {"city": "Paris"} for call in reply.tool_calls)
    assert stub.requests[0].path.endswith("/converse-stream")


def test_a_recorded_reasoning_turn_is_sent_back_as_bedrock_accepted_it(shared, stub):
    stub.replies = [load_recording(shared, "thinking_tool_call")["body"]]
    lm = LM(CLAUDE)
    reply = send_request(lm, tools=[WEATHER_TOOL])
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "Mexico"}
    send_request(lm, [{"role": "user", "content": "Hello."}, reply.message, result], tools=[WEATHER_TOOL])
    assert (
        stub.requests[1].json["messages"][1]
        == load_recording(shared, "thinking_echoed")["request"]["body"]["messages"][1]
    )


def test_a_recorded_unknown_model_error_is_classified(shared, stub):
    recording = load_recording(shared, "error")
    stub.replies = [StubResponse(recording["body"], recording["status"])]
    with pytest.raises(declaim.LMUnsupportedModelError):
        LM(CLAUDE)("hi")
