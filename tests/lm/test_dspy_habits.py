"""LM usage patterns from DSPy programs. Each either works or raises an error that names the replacement."""

import pickle

import pytest
from support.http_stub import make_chat_reply
from support.loopback_lm import serve_lm

import declaim
from declaim import LM, DummyLM, Predict

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.mark.parametrize("method", ["forward", "aforward", "__call__", "acall"])
def test_subclass_overriding_bypassed_method_is_rejected(method):
    with pytest.raises(declaim.ConfigurationError, match=f"never call Mine.{method}"):
        type("Mine", (LM,), {method: lambda *_, **__: ["mine"]})


def test_send_override_receives_every_request():
    sent = []

    class RecordingLM(DummyLM):
        async def send(self, request):
            sent.append(request.messages[-1]["content"])
            return await super().send(request)

    lm = RecordingLM([{"a": "x"}, "y"]).copy()
    Predict("q -> a", lm=lm)(q="first")
    lm("second")
    assert sent == ["first", "second"]


def test_kwargs_can_be_read_and_edited():
    with serve_lm(top_p=0.5) as (lm, stub):
        assert lm.kwargs["temperature"] is lm.kwargs["max_tokens"] is None
        lm.kwargs.update(max_tokens=7, top_p=None)
        lm("hi")
    assert stub.requests[0].json.keys() == {"model", "messages", "max_tokens"}
    assert pickle.loads(pickle.dumps(lm)).kwargs == {"max_tokens": 7}


def test_kwargs_reject_api_key():
    lm = LM("openai/m")
    with pytest.raises(declaim.ConfigurationError, match=r"lm\.copy"):
        lm.kwargs["api_key"] = "dummy-key"
    with pytest.raises(declaim.ConfigurationError, match=r"lm\.copy"):
        lm.kwargs = {"api_key": "dummy-key"}
    assert "dummy-key" not in repr(lm)


def test_model_assignment_is_rejected():
    with pytest.raises(declaim.ConfigurationError, match=r"lm\.copy"):
        LM("openai/small").model = "openai/large"


def test_base_url_aliases_api_base_and_changing_it_drops_api_key():
    with serve_lm() as (_, first), serve_lm() as (_, second):
        lm = LM("openai/m", base_url=first.url, api_key="dummy-key")
        lm("hi")
        lm.copy(base_url=second.url)("hi")
    assert ["authorization" in stub.requests[0].headers for stub in (first, second)] == [True, False]


def test_api_version_is_rejected_outside_azure():
    with serve_lm(api_version="2024-10-21") as (lm, stub), pytest.raises(declaim.LMError, match="azure/"):
        lm("hi")
    assert not stub.requests


def test_openai_format_messages_are_sent_unchanged():
    image_part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "What is it?"}, image_part]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "A cat."},
    ]
    with serve_lm() as (lm, stub):
        lm(messages=[{"role": "developer", "content": "Be brief."}, *messages])
    assert stub.requests[0].json["messages"] == [{"role": "system", "content": "Be brief."}, *messages]


def test_direct_call_reports_tool_call_and_truncation(caplog):
    with serve_lm(make_chat_reply(None, tool_calls=[CALL]), make_chat_reply("Once upon", finish_reason="length")) as (
        lm,
        _,
    ):
        with pytest.raises(declaim.LMUnsupportedFeatureError, match="tool call"):
            lm("hi")
        assert lm("hi") == ["Once upon"] and "truncated" in caplog.text


def test_dummy_lm_rejects_follow_examples():
    with pytest.raises(declaim.ConfigurationError, match="follow_examples"):
        DummyLM([], follow_examples=True)
