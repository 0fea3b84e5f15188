"""The base URL and API key of each provider prefix."""

import pickle
import traceback

import pytest
from support.apis import (
    ANTHROPIC,
    CHAT,
    GEMINI,
    RESPONSES,
    WEATHER_TOOL,
    make_ollama_reply,
    override_base_url,
    parametrize_apis,
    send_request,
)
from support.http_stub import StubResponse, make_chat_reply, make_error_reply

import declaim
from declaim import LM, Predict

KEY_VARIABLES = {
    "openai": "OPENAI_API_KEY",
    "anthropic": "ANTHROPIC_API_KEY",
    "gemini": "GEMINI_API_KEY",
    "openrouter": "OPENROUTER_API_KEY",
    "azure": "AZURE_OPENAI_API_KEY",
}
API_KEY = "sk-a-key-made-for-tests"


@pytest.fixture
def all_keys(monkeypatch):
    for prefix, variable in KEY_VARIABLES.items():
        monkeypatch.setenv(variable, f"secret-of-{prefix}")


def get_secret_headers(request):
    assert "secret" not in request.path and b"secret" not in request.body
    return {name: value for name, value in request.headers.items() if "secret" in value}


@pytest.mark.parametrize(
    ("prefix", "api", "path", "header"),
    [
        ("openai", RESPONSES, "/responses", {"authorization": "Bearer secret-of-openai"}),
        ("anthropic", ANTHROPIC, "/messages", {"x-api-key": "secret-of-anthropic"}),
        ("gemini", GEMINI, "/models/m:generateContent", {"x-goog-api-key": "secret-of-gemini"}),
        ("openrouter", CHAT, "/chat/completions", {"authorization": "Bearer secret-of-openrouter"}),
    ],
)
def test_provider_receives_only_its_own_api_key(prefix, api, path, header, stub, monkeypatch, all_keys):
    base_url, stub.replies = override_base_url(monkeypatch, prefix, stub), [api.make_reply("Hi.")]
    assert LM(f"{prefix}/m")("Hello.") == ["Hi."]
    assert stub.url + stub.requests[0].path == base_url + path and get_secret_headers(stub.requests[0]) == header


@pytest.mark.parametrize("prefix", [*KEY_VARIABLES, "vllm"])
def test_api_base_receives_only_explicit_api_key(prefix, stub, all_keys):
    stub.replies = [{"anthropic": ANTHROPIC, "gemini": GEMINI}.get(prefix, CHAT).make_reply("Hi.")]
    LM(f"{prefix}/m", api_base=stub.url)("Hello.")
    LM(f"{prefix}/m", api_base=stub.url, api_key="my-secret")("Hello.")
    implicit_headers, explicit_headers = map(get_secret_headers, stub.requests)
    assert not implicit_headers and [value.removeprefix("Bearer ") for value in explicit_headers.values()] == [
        "my-secret"
    ]


def test_missing_api_key_error_names_variable_and_key_is_reread(stub, monkeypatch):
    override_base_url(monkeypatch, "openrouter", stub)
    lm = LM("openrouter/m")
    with pytest.raises(declaim.LMAuthError, match="OPENROUTER_API_KEY"):
        lm("Hello.")
    monkeypatch.setenv("OPENROUTER_API_KEY", f" {API_KEY}\n")
    lm("Hello.")
    assert [request.headers["authorization"] for request in stub.requests] == [f"Bearer {API_KEY}"]


def test_base_url_variable_raises_before_any_request(stub, other_stub, monkeypatch, all_keys):
    override_base_url(monkeypatch, "openai", stub)
    monkeypatch.setenv("OPENAI_BASE_URL", other_stub.url)
    with pytest.raises(declaim.ConfigurationError, match="OPENAI_BASE_URL"):
        LM("openai/m")("Hello.")
    assert not stub.connections and not other_stub.connections


@pytest.mark.parametrize(
    ("model", "base", "options", "path"),
    [
        ("openai/m", "/v1/", {}, "/v1/chat/completions"),
        ("openai/m", "/v1/chat/completions", {}, "/v1/chat/completions"),
        ("openai/m", "/v1?tenant=a", {}, "/v1/chat/completions?tenant=a"),
        ("openai/m", "/v1", {"model_type": "responses"}, "/v1/responses"),
        ("ollama/m", "", {"model_type": "responses"}, "/v1/responses"),
        ("vllm/org/m", "", {}, "/v1/chat/completions"),
        ("hosted_vllm/m", "/v1", {}, "/v1/chat/completions"),
        ("openrouter/org/m", "", {}, "/api/v1/chat/completions"),
        ("azure/mine", "/", {}, "/openai/v1/chat/completions"),
        ("azure/mine", "/openai/v1/", {"model_type": "responses"}, "/openai/v1/responses"),
        ("azure/mine", "", {"api_version": "2024-10"}, "/openai/deployments/mine/chat/completions?api-version=2024-10"),
        (
            "azure/mine",
            "/openai/deployments/mine/chat/completions?api-version=2024-10",
            {},
            "/openai/deployments/mine/chat/completions?api-version=2024-10",
        ),
        ("anthropic/m", "", {}, "/v1/messages"),
        ("anthropic/m", "/gateway/v1", {}, "/gateway/v1/messages"),
        ("gemini/m", "", {}, "/v1beta/models/m:generateContent"),
        ("gemini/models/m", "/v1", {}, "/v1/models/m:generateContent"),
    ],
)
def test_request_path_is_derived_from_api_base(model, base, options, path, stub):
    api_by_suffix = {"responses": RESPONSES, "messages": ANTHROPIC, "generateContent": GEMINI}
    stub.replies = [
        next((api for suffix, api in api_by_suffix.items() if path.endswith(suffix)), CHAT).make_reply("Hi.")
    ]
    assert LM(model, api_base=stub.url + base, **options)("Hello.") == ["Hi."]
    (request,) = stub.requests
    assert request.path == path and "api_version" not in request.json
    assert request.json.get("model") == (None if model.startswith("gemini") else model.partition("/")[2])


def test_local_servers_have_default_base_urls():
    assert LM("ollama/m").provider.base_url == "http://localhost:11434"
    assert LM("vllm/m").provider.base_url == "http://localhost:8000/v1"


def test_azure_reads_base_url_and_api_key_from_environment(stub, other_stub, monkeypatch, all_keys, tmp_path):
    with pytest.raises(declaim.ConfigurationError, match="AZURE_OPENAI_ENDPOINT"):
        LM("azure/mine")
    monkeypatch.setenv("DECLAIM_CACHE_DIR", str(tmp_path))
    for server in stub, other_stub:  # two resources share no cached reply
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url)
        LM("azure/mine", cache=True)("Hello.")
        assert get_secret_headers(server.requests[0]) == {"api-key": "secret-of-azure"}


@pytest.mark.parametrize("base", ["", "/v1", "/v1/chat/completions", "/api", "/api/chat"])
@pytest.mark.parametrize("prefix", ["ollama", "ollama_chat"])
def test_ollama_uses_native_path_and_only_explicit_api_key(prefix, base, stub, all_keys):
    stub.replies = [make_ollama_reply("Hi.")]
    assert LM(f"{prefix}/qwen3:0.6b", api_base=stub.url + base)("Hello.") == ["Hi."]
    LM(f"{prefix}/m", api_base=stub.url + base, api_key="my-secret", model_type="chat")("Hello.")
    assert [request.path for request in stub.requests] == ["/api/chat", "/api/chat"]
    assert stub.requests[0].json["model"] == "qwen3:0.6b"
    assert list(map(get_secret_headers, stub.requests)) == [{}, {"authorization": "Bearer my-secret"}]


@pytest.mark.parametrize(("prefix", "kind"), [("ollama", "audio"), ("vllm", "file")])
def test_unsupported_media_is_rejected(prefix, kind, stub):
    content = [{"type": kind, "mime_type": "audio/wav", "data": "AAAA"}]
    with pytest.raises(declaim.LMUnsupportedFeatureError, match=kind):
        LM(f"{prefix}/m", api_base=stub.url)(messages=[{"role": "user", "content": content}])


def test_openrouter_requires_schema_support_and_receives_reasoning_details(stub):
    details = [{"type": "reasoning.encrypted", "data": "SEALED"}]
    body = make_chat_reply('{"a": "x"}', reasoning="Hmm.", reasoning_details=details)
    body["usage"]["cost"] = 0.25
    stub.replies = [body]
    predict = Predict("q -> a", lm=LM("openrouter/anthropic/claude-sonnet-5.5", api_base=stub.url))
    result, chat = predict.call_and_parse(predict.build_chat(q="Which?"))
    predict.call_and_parse([*chat, {"role": "user", "content": "Sure?"}])
    first, second = (request.json for request in stub.requests)
    assert first["provider"] == {"require_parameters": True} and "cache_control" in first["messages"][0]["content"][0]
    assert second["messages"][-2]["reasoning_details"] == details
    assert (result.metadata.thinking, result.metadata.usage.cost) == ("Hmm.", 0.25)


def test_disabled_tool_calls_raise_unsupported_feature_error(stub):
    stub.replies = [make_error_reply(400, '"auto" tool choice requires --enable-auto-tool-choice to be set')]
    lm = CHAT.create_lm(stub, "vllm/m")
    with pytest.raises(declaim.LMUnsupportedFeatureError, match="does not support native tool calls"):
        send_request(lm, tools=[WEATHER_TOOL])
    assert not lm.provider.capabilities().tools


@parametrize_apis
@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_cross_origin_redirect_is_not_followed(api, status, stub, other_stub):
    stub.replies = [StubResponse(status=status, headers={"Location": f"{other_stub.url}/v1"})]
    with pytest.raises(declaim.LMInvalidRequestError, match="redirect"):
        api.create_lm(stub, api_key=API_KEY, num_retries=2)("Hello.")
    assert not other_stub.connections and len(stub.requests) == 1


def test_same_origin_redirects_are_followed_up_to_limit(stub):
    redirect = StubResponse(status=307, headers={"Location": "/moved"})
    stub.replies = [redirect, "Hi.", redirect]
    lm = CHAT.create_lm(stub, api_key=API_KEY)
    assert lm("Hello.") == ["Hi."]
    assert stub.requests[1].path == "/moved" and stub.requests[1].body == stub.requests[0].body
    with pytest.raises(declaim.LMInvalidRequestError, match="loop"):
        lm("Hello.")


@parametrize_apis
@pytest.mark.parametrize(
    "reply",
    [make_error_reply(401, f"Bad key: {API_KEY}"), StubResponse(f"<p>{API_KEY}</p>"), StubResponse(fault="reset")],
)
def test_environment_api_key_is_redacted(api, reply, stub, monkeypatch):
    prefix, stub.replies = api.model.partition("/")[0], [reply]
    override_base_url(monkeypatch, prefix, stub)
    monkeypatch.setenv(KEY_VARIABLES[prefix], API_KEY)
    lm = api.create_lm(stub, api_base=None)
    with pytest.raises(declaim.LMError) as caught:
        lm("Hello.")
    outputs = [*traceback.format_exception(caught.value), vars(caught.value), lm, list(lm.history), pickle.dumps(lm)]
    assert API_KEY in str(stub.requests[0].headers) and API_KEY not in repr(outputs)
