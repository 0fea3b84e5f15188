"""Behaviour common to all codecs. Each request body is also validated against its provider's SDK types."""

import json

import pytest
from support.apis import (
    ANTHROPIC,
    APIS,
    CHAT,
    GEMINI,
    RESPONSES,
    WEATHER_TOOL,
    override_base_url,
    parametrize_apis,
    parametrize_streaming,
    send_request,
)
from support.http_stub import make_chat_reply, make_error_reply
from support.sdk_types import validate_request_body

import declaim
from declaim import LM, Audio, Example, File, History, Image, Predict

QUESTION = {"role": "user", "content": "Weather in Oslo and Rome?"}
CALLS = [("weather", '{"city":"Oslo"}'), ("weather", '{"city":"Rome"}')]
DEMOS = [Example(q="One?", a="1"), Example(q="Two?", a="2")]
PNG, WAV, PDF = b"\x89PNG\r\n\x1a\n0000", b"RIFF0000WAVEfmt 0000", b"%PDF-1.4 0000"


@pytest.fixture
def make_lm(stub, monkeypatch):
    """Return a factory for LMs whose provider's default base URL is `stub`."""

    def make_lm(api, *replies, model=None, **options):
        stub.replies = list(replies) or [api.make_reply('{"a": "x"}')]
        override_base_url(monkeypatch, api.model.partition("/")[0], stub)
        return api.create_lm(stub, model, api_base=None, api_key="key-for-tests", **options)

    return make_lm


def get_validated_body(api, stub):
    body = stub.requests[-1].json
    validate_request_body(api.name, body)
    return body


def make_tool_results(reply):
    return [
        {"role": "tool", "tool_call_id": call["id"], "name": call["name"], "content": "Sunny."}
        for call in reply.tool_calls
    ]


@parametrize_apis
def test_sdk_validation_rejects_unknown_key(api, make_lm, stub):
    send_request(make_lm(api))
    body = get_validated_body(api, stub)
    with pytest.raises((AssertionError, ValueError)):
        validate_request_body(api.name, json.loads(json.dumps(body).replace('"role"', '"rule"')))


@parametrize_apis
@parametrize_streaming
def test_text_thinking_and_usage_are_decoded(api, streamed, make_lm, stub):
    reply = send_request(make_lm(api, api.make_reply("Grüße 🌍", thinking="Let me see.")), streamed=streamed)
    assert (reply.text, reply.thinking, reply.finish_reason) == ("Grüße 🌍", "Let me see.", "stop")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, usage.reasoning_tokens) == (
        100,
        60,
        30,
        20,
    )
    get_validated_body(api, stub)


@parametrize_apis
def test_only_required_fields_are_sent_by_default(api, make_lm, stub):
    make_lm(api)("Hello.", n=1)
    required = {
        "chat": {"model"},
        "responses": {"model", "store"},
        "anthropic": {"model", "max_tokens"},
        "gemini": set(),
    }
    body = get_validated_body(api, stub)
    assert body.keys() - {"messages", "input", "contents"} == required[api.name]
    assert body.get("store") in (None, False) and body.get("max_tokens", 16_000) >= 16_000


@pytest.mark.parametrize(
    ("api", "expected"),
    [
        (CHAT, {"max_completion_tokens": 50, "reasoning_effort": "low", "tool_choice": "required"}),
        (
            RESPONSES,
            {"max_output_tokens": 50, "reasoning": {"effort": "low", "summary": "auto"}, "tool_choice": "required"},
        ),
        (ANTHROPIC, {"max_tokens": 50, "output_config": {"effort": "low"}, "tool_choice": {"type": "any"}}),
        (
            GEMINI,
            {
                "generationConfig": {
                    "maxOutputTokens": 50,
                    "thinkingConfig": {"thinkingLevel": "LOW", "includeThoughts": True},
                },
                "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
            },
        ),
    ],
)
def test_options_are_translated_for_each_api(api, expected, make_lm, stub):
    send_request(make_lm(api, max_tokens=50, reasoning_effort="low"), tools=[WEATHER_TOOL], tool_choice="required")
    assert get_validated_body(api, stub).items() >= expected.items()


@parametrize_apis
def test_explicit_temperature_is_sent(api, make_lm, stub):
    make_lm(api, temperature=0)("Hello.")
    assert b'"temperature":0' in stub.requests[0].body
    assert stub.requests[0].headers.get("anthropic-version") in (None, "2023-06-01")  # the newer version rejects it


@pytest.mark.parametrize(("api", "option"), [(RESPONSES, "stop"), (ANTHROPIC, "seed"), (GEMINI, "logit_bias")])
def test_unsupported_option_is_rejected(api, option, make_lm, stub):
    with pytest.raises(declaim.LMUnsupportedFeatureError, match=option):
        make_lm(api)("Hello.", **{option: "1"})
    assert not stub.requests


@parametrize_apis
@parametrize_streaming
def test_tool_calls_and_results_round_trip(api, streamed, make_lm, stub):
    lm = make_lm(api, api.make_reply("Checking.", calls=CALLS), api.make_reply("Sunny in both."))
    reply = send_request(lm, [QUESTION], tools=[WEATHER_TOOL], streamed=streamed)
    assert [(call["name"], call["arguments"]) for call in reply.tool_calls] == CALLS
    assert reply.finish_reason == "tool_calls" and WEATHER_TOOL["description"] in json.dumps(
        get_validated_body(api, stub)
    )
    assert (
        send_request(lm, [QUESTION, reply.message, *make_tool_results(reply)], tools=[WEATHER_TOOL]).text
        == "Sunny in both."
    )
    body = json.dumps(get_validated_body(api, stub))
    assert (body.count('"call_0"'), body.count('"call_1"'), body.count("Sunny.")) == (2, 2, 2)
    if api in (ANTHROPIC, GEMINI):  # both results in one turn
        assert body.count('"role": "user"') == 2


@parametrize_apis
@parametrize_streaming
def test_reasoning_is_echoed_only_to_its_origin(api, streamed, make_lm, stub):
    lm = make_lm(api, api.make_reply(thinking="Private.", calls=CALLS))
    reply = send_request(lm, [QUESTION], tools=[WEATHER_TOOL], streamed=streamed)
    chat = [QUESTION, reply.message, *make_tool_results(reply)]
    send_request(lm, chat, tools=[WEATHER_TOOL])
    assert b"Private." in stub.requests[-1].body and (api is CHAT or b"SEALED" in stub.requests[-1].body)
    for other_api in APIS:
        send_request(make_lm(other_api), chat, tools=[WEATHER_TOOL])
        body = json.dumps(get_validated_body(other_api, stub))
        assert "Private." not in body and "SEALED" not in body and "Oslo" in body
        assert ("thoughtSignature" in body) == (other_api is GEMINI)


@parametrize_apis
def test_predictor_with_tools_returns_answer(api, make_lm, stub):
    def weather(city: str, days: int = 1) -> str:
        """The weather in a city."""
        return f"Sunny in {city}."

    thinking = "" if api is CHAT else "Private."  # OpenAI's Chat Completions returns no thinking
    lm = make_lm(api, api.make_reply(thinking=thinking, calls=CALLS), api.make_reply('{"a": "Sunny."}'))
    result = Predict("q -> a", tools=[weather], lm=lm)(q="Weather?")
    assert result.a == "Sunny." and result.metadata.usage.requests == 2
    body = json.dumps(get_validated_body(api, stub))
    assert all(text in body for text in (thinking, "Sunny in Oslo.", "Sunny in Rome."))


def test_stale_thinking_block_is_omitted_on_resend(make_lm, stub):
    stale_thinking_error = make_error_reply(400, "A thinking block is bound to a different conversation.")
    lm = make_lm(
        ANTHROPIC,
        ANTHROPIC.make_reply(thinking="Private.", calls=CALLS),
        stale_thinking_error,
        ANTHROPIC.make_reply("Done."),
    )
    reply = send_request(lm, [QUESTION], tools=[WEATHER_TOOL])
    assert send_request(lm, [QUESTION, reply.message, *make_tool_results(reply)], tools=[WEATHER_TOOL]).text == "Done."
    assert [b"SEALED" in request.body for request in stub.requests] == [False, True, False]


@parametrize_apis
@parametrize_streaming
def test_refusal_raises_error_with_usage(api, streamed, make_lm, stub):
    with pytest.raises(declaim.LMRefusalError) as caught:
        send_request(make_lm(api, api.make_reply("No.", ending="refusal"), num_retries=2), streamed=streamed)
    assert caught.value.usage.total_tokens == 130 and len(stub.requests) == 1


@parametrize_apis
def test_truncated_reply_raises_even_if_parseable(api, make_lm):
    with pytest.raises(declaim.TruncatedReplyError):
        Predict("q -> a", lm=make_lm(api, api.make_reply('{"a": "x"}', ending="length")))(q="Why?")


def test_unreported_truncation_is_detected_on_compatible_server(stub):
    stub.replies = [RESPONSES.make_reply("Thirty tokens of an ans")]
    lm = RESPONSES.create_lm(stub)
    assert [send_request(lm, max_tokens=max_tokens).finish_reason for max_tokens in (30, 31)] == ["length", "stop"]


@parametrize_apis
def test_empty_reply_is_repaired_or_raises(api, make_lm, stub):
    result = Predict("q -> a", lm=make_lm(api, api.make_reply(), api.make_reply('{"a": "x"}')))(q="Why?")
    assert result.a == "x" and len(result.metadata.repairs) == 1
    assert '""' not in json.dumps(get_validated_body(api, stub))  # providers reject an empty turn
    with pytest.raises(declaim.AdapterParseError):
        Predict("q -> a", lm=make_lm(api, api.make_reply(thinking='{"a": "x"}')))(q="Why?")


@parametrize_apis
def test_prefix_is_encoded_once_and_is_byte_stable(api, make_lm, stub, monkeypatch):
    predict = Predict("q -> a", demos=DEMOS, lm=make_lm(api))
    predict(q="FIRST")
    monkeypatch.setattr(type(predict.lm.provider._codec), "encode_prefix", None)
    predict(q="SECOND")
    first, second = (request.body for request in stub.requests)
    assert first.replace(b"FIRST", b"SECOND") == second and first.index(b"Two?") < first.index(b"FIRST")
    get_validated_body(api, stub)


@pytest.mark.parametrize(
    ("api", "model", "mark"),
    [
        (CHAT, None, "prompt_cache_breakpoint"),
        (RESPONSES, None, "prompt_cache_breakpoint"),
        (ANTHROPIC, None, "cache_control"),
        (CHAT, "openai/gpt-5.2", None),
        (GEMINI, None, None),
    ],
)
@pytest.mark.parametrize("demos", [[], DEMOS], ids=["no demos", "demos"])
def test_prefix_ends_with_cache_breakpoint(api, model, mark, demos, make_lm, stub):
    Predict("q -> a", demos=demos, lm=make_lm(api, model=model))(q="Mine?")
    body = get_validated_body(api, stub)
    assert json.dumps(body).count(mark or "cache") == bool(mark)
    input_turn = json.dumps((body.get("messages") or body.get("input") or body["contents"])[-1])
    assert "Mine?" in input_turn and "cache" not in input_turn


def test_anthropic_cache_control_can_be_overridden_or_disabled(make_lm, stub):
    Predict("q -> a", lm=make_lm(ANTHROPIC, cache_control={"type": "ephemeral", "ttl": "1h"}))(q="Mine?")
    assert get_validated_body(ANTHROPIC, stub)["system"][-1]["cache_control"]["ttl"] == "1h"
    Predict("q -> a", lm=make_lm(ANTHROPIC, cache_control=False))(q="Mine?")
    assert b"cache_control" not in stub.requests[-1].body


MEDIA = {
    "image": Image(PNG),
    "image by URL": Image("https://example.com/cat.png"),
    "audio": Audio(WAV),
    "file": File(PDF),
    "file by URL": File("https://example.com/paper.pdf"),
}
UNSUPPORTED_MEDIA = {("responses", "audio"), ("anthropic", "audio"), ("chat", "file by URL")}


@parametrize_apis
@pytest.mark.parametrize("name", MEDIA)
def test_media_is_sent_or_rejected(api, name, make_lm, stub):
    media_value = MEDIA[name]
    signature = declaim.Signature({"q": (type(media_value), declaim.InputField()), "a": (str, declaim.OutputField())})
    predict = Predict(signature, lm=make_lm(api))
    if (api.name, name) in UNSUPPORTED_MEDIA:
        with pytest.raises(declaim.LMUnsupportedFeatureError, match=media_value.kind):
            predict(q=media_value)
        assert not stub.requests
    else:
        assert predict(q=media_value).a == "x"
        assert json.dumps(get_validated_body(api, stub)).count(media_value.data or media_value.url) == 1


@parametrize_apis
def test_string_input_is_never_opened_or_fetched(api, make_lm, stub, other_stub, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(PNG)
    for text in str(path), f"{other_stub.url}/cat.png":
        Predict("q -> a", lm=make_lm(api))(q=text)
        body = json.dumps(get_validated_body(api, stub))
        assert text in body and Image(PNG).data not in body and '"image' not in body
    assert not other_stub.connections


@parametrize_apis
def test_history_is_encoded_as_previous_turns(api, make_lm, stub):
    fields = {"past": (History, declaim.InputField()), "q": (str, declaim.InputField())}
    signature = declaim.Signature({**fields, "a": (str, declaim.OutputField())})
    Predict(signature, lm=make_lm(api))(past=History(messages=[{"q": "Earlier?", "a": "Before."}]), q="Now?")
    body = get_validated_body(api, stub)
    turns = (body.get("messages") or body.get("input") or body["contents"])[-3:]
    assert [turn["role"].replace("model", "assistant") for turn in turns] == ["user", "assistant", "user"]
    assert all(text in json.dumps(turn) for text, turn in zip(["Earlier?", "Before.", "Now?"], turns, strict=True))


def test_multiple_choices_are_returned(make_lm, stub):
    body = make_chat_reply("one")
    body["choices"].append({**make_chat_reply("two")["choices"][0], "index": 1})
    assert make_lm(CHAT, body, model="openai/gpt-4.1")("Hello.", n=2) == ["one", "two"]
    assert get_validated_body(CHAT, stub)["n"] == 2


@pytest.mark.parametrize(
    "message",
    [
        {"role": "tool", "content": "Sunny."},
        {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": {"name": "weather"}}]},
        {"role": "user", "content": [{"type": "image"}]},
    ],
)
def test_malformed_messages_are_rejected(message, stub):
    with pytest.raises(declaim.InputError, match=r"messages\[1\]"):
        LM("anthropic/m", api_base=stub.url)(messages=[QUESTION, message])
