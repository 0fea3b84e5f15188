"""Vertex AI, the compatible hosts and `api_key` functions, on loopback."""

import json
from dataclasses import replace
from itertools import count

import google.auth
import pytest
from google.oauth2.credentials import Credentials
from support.apis import ANTHROPIC, GEMINI, WEATHER_TOOL, override_base_url, parametrize_streaming, send_request
from support.http_stub import StubResponse, make_error_reply
from support.sdk_types import validate_request_body

import declaim
from declaim import LM, Predict, forward_all
from declaim.lm.wire.hosts import HOSTS


@pytest.fixture
def token_server(monkeypatch, stub, other_stub):
    """Replace the lookup of default credentials with a dummy user, whose tokens come from a loopback server."""
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    other_stub.replies = [{"access_token": "refreshed-token", "expires_in": 3600}]
    credentials = Credentials(
        None, "dummy", token_uri=other_stub.url, client_id="dummy", client_secret="dummy", quota_project_id="billing"
    )
    monkeypatch.setattr(google.auth, "default", lambda scopes: (credentials, "default-project"))
    monkeypatch.setitem(HOSTS, "vertex_ai", replace(HOSTS["vertex_ai"], base_url=stub.url + "/{subdomain}"))
    return other_stub


@parametrize_streaming
def test_gemini_on_vertex_uses_the_default_project_and_the_global_location(stub, token_server, streamed):
    stub.replies = [GEMINI.make_reply("hi")]
    assert send_request(LM("vertex_ai/gemini-3-flash"), streamed=streamed).text == "hi"
    [request] = stub.requests
    method = "streamGenerateContent?alt=sse" if streamed else "generateContent"
    model_path = "projects/default-project/locations/global/publishers/google/models/gemini-3-flash"
    assert request.path == f"/aiplatform/v1beta1/{model_path}:{method}"
    assert request.headers["authorization"] == "Bearer refreshed-token"
    assert request.headers["x-goog-user-project"] == "billing"


@parametrize_streaming
@pytest.mark.parametrize(("location", "subdomain"), [("us-east5", "us-east5-aiplatform"), ("eu", "aiplatform.eu.rep")])
def test_claude_on_vertex_has_its_model_in_the_path(stub, token_server, streamed, location, subdomain):
    stub.replies = [ANTHROPIC.make_reply("hi")]
    lm = LM("vertex_ai/claude-sonnet-4-5@20250929", vertex_project="acme", vertex_location=location)
    reply = send_request(lm, streamed=streamed)
    assert reply.text == "hi"
    assert reply.usage.cost > 0
    [request] = stub.requests
    method = "streamRawPredict" if streamed else "rawPredict"
    model_path = f"projects/acme/locations/{location}/publishers/anthropic/models/claude-sonnet-4-5@20250929"
    assert request.path == f"/{subdomain}/v1/{model_path}:{method}"
    assert request.json.keys() - {"stream"} == {"messages", "max_tokens", "anthropic_version"}


def test_claude_on_vertex_marks_the_last_block_for_caching(stub, token_server):
    stub.replies = [ANTHROPIC.make_reply("hi")]
    send_request(LM("vertex_ai/claude-sonnet-5-5"), tools=[WEATHER_TOOL])
    body = stub.requests[0].json
    assert "cache_control" not in body
    assert body["messages"][-1]["content"][-1]["cache_control"] == {"type": "ephemeral"}
    validate_request_body(
        "anthropic", {"model": "claude", **{k: v for k, v in body.items() if k != "anthropic_version"}}
    )


def test_a_recorded_vertex_reply_is_decoded(shared, stub, token_server):
    recording = json.loads((shared / "recorded-cloud" / "vertex" / "logprobs.json").read_text())
    stub.replies = [recording["body"]]
    assert LM("vertex_ai/gemini-2.5-flash", vertex_project="example")("What is 2+2?") == ["2 + 2 = 4"]
    assert stub.requests[0].path.removeprefix("/aiplatform") == recording["request"]["url"].partition(".com")[2]


def test_concurrent_requests_share_one_token_refresh(stub, token_server):
    stub.replies = [GEMINI.make_reply('{"answer": "a"}')]
    predictor = Predict("question -> answer", lm=LM("vertex_ai/gemini-3-flash"))
    forward_all(predictor, [{"question": str(index)} for index in range(10)])
    assert (len(stub.requests), len(token_server.requests)) == (10, 1)


def test_a_rejected_refresh_is_an_authentication_error(stub, token_server):
    token_server.replies = [StubResponse({"error": "invalid_grant"}, 400)]
    with pytest.raises(declaim.LMAuthError, match="invalid_grant"):
        LM("vertex_ai/gemini-3-flash")("hi")
    assert not stub.requests


def test_default_credentials_are_not_sent_to_api_base(stub, token_server):
    stub.replies = [GEMINI.make_reply("hi")]
    LM("vertex_ai/gemini-3-flash", api_base=stub.url, vertex_project="acme")("hi")
    assert "authorization" not in stub.requests[0].headers
    assert not token_server.requests


@pytest.mark.parametrize("option", ["vertex_project", "vertex_location"])
def test_an_invalid_project_or_location_is_rejected(stub, token_server, option):
    with pytest.raises(declaim.ConfigurationError, match=f"{option} .* is not a valid ID"):
        LM("vertex_ai/gemini-3-flash", **{option: "a.b/c"})("hi")


@pytest.mark.parametrize("prefix", ["groq", "deepseek", "mistral", "together_ai", "fireworks_ai", "xai"])
def test_a_compatible_host_reads_only_its_own_key(stub, monkeypatch, prefix):
    variable = f"{prefix.removesuffix('_ai').upper()}_API_KEY"
    for name in HOSTS[prefix].key_variables:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "other-key")
    override_base_url(monkeypatch, prefix, stub)
    with pytest.raises(declaim.LMAuthError, match=variable):
        LM(f"{prefix}/model")("hi")
    monkeypatch.setenv(variable, "own-key")
    assert LM(f"{prefix}/model")("hi") == ["ok"]
    assert stub.requests[0].path.endswith("/v1/chat/completions")
    assert stub.requests[0].headers["authorization"] == "Bearer own-key"


def test_databricks_reads_its_workspace_from_the_environment(stub, monkeypatch):
    monkeypatch.setenv("DATABRICKS_HOST", stub.url)
    monkeypatch.setenv("DATABRICKS_TOKEN", "workspace-token")
    LM("databricks/model")("hi")
    assert stub.requests[0].path == "/serving-endpoints/chat/completions"
    assert stub.requests[0].headers["authorization"] == "Bearer workspace-token"


@pytest.mark.parametrize("prefix", ["openai", "azure"])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_api_key_function_is_called_before_each_request(stub, prefix, is_async):
    counter = count()

    def get_token():
        return f"token-{next(counter)}"

    async def fetch_token():
        return get_token()

    lm = LM(f"{prefix}/model", api_base=stub.url, api_key=fetch_token if is_async else get_token)
    lm("hi")
    lm.copy(temperature=0)("hi")
    assert [request.headers["authorization"] for request in stub.requests] == ["Bearer token-0", "Bearer token-1"]


def test_the_result_of_an_api_key_function_is_validated_and_redacted(stub):
    for invalid_key in (None, "", "two\nlines"):
        with pytest.raises(declaim.LMAuthError, match="api_key function must return"):
            LM("openai/model", api_base=stub.url, api_key=lambda key=invalid_key: key)("hi")
    stub.replies = [make_error_reply(401, "short-lived-token has expired")]
    with pytest.raises(declaim.LMAuthError, match=r"\[hidden\] has expired"):
        LM("anthropic/model", api_base=stub.url, api_key=lambda: "short-lived-token")("hi")
    assert stub.requests[0].headers["x-api-key"] == "short-lived-token"
