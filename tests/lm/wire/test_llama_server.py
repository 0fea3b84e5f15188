"""A real llama-server with a 135M model. Run these as: .ci/llama-server.sh pytest tests/lm/wire/test_llama_server.py"""

import os
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from support.apis import WEATHER_TOOL, join_deltas, send_request

import declaim
from declaim import LM, InputField, OutputField, Predict, Signature

SERVER = os.environ.get("DECLAIM_TEST_LLAMA_SERVER")
pytestmark = pytest.mark.skipif(not SERVER, reason="needs a llama-server: run the tests through .ci/llama-server.sh")
DIALECTS = {
    "chat": {"model": "openai/smol"},
    "responses": {"model": "openai/smol", "model_type": "responses"},
    "anthropic": {"model": "anthropic/smol"},
}
parametrize_dialects = pytest.mark.parametrize("dialect", DIALECTS)


def make_lm(dialect="chat", max_tokens=64):
    return LM(**DIALECTS[dialect], api_base=SERVER, temperature=0, max_tokens=max_tokens)


class Mood(BaseModel):
    angry: bool
    urgency: int = Field(ge=1, le=5)


class Triage(Signature):
    """Route a support message."""

    message: str = InputField()
    team: Literal["billing", "shipping"] = OutputField()
    mood: Mood = OutputField()
    scores: tuple[bool, bool] | None = OutputField()


@parametrize_dialects
def test_text_and_usage_are_decoded_with_and_without_streaming(dialect):
    lm, deltas, question = make_lm(dialect, 16), [], "What is the capital of France?"
    for reply in send_request(lm, question), send_request(lm, question, deltas=deltas):
        assert "Paris" in reply.text and reply.usage.prompt_tokens > 5 and reply.usage.completion_tokens > 0
    assert join_deltas(deltas, "text") == reply.text and len(deltas) > 1
    assert reply.usage.cached_tokens > 0


def test_schema_constrains_small_model():
    triage = Predict(Triage, lm=make_lm(), max_repairs=0)
    *events, streamed = triage.stream(message="I was charged twice.")
    for result in streamed, triage(message="Where is my parcel?"):
        assert isinstance(result.mood, Mood) and result.metadata.constrained
    assert "".join(e.text for e in events if getattr(e, "field", "") == "team") == streamed.team


@parametrize_dialects
def test_truncated_reply_raises(dialect):
    with pytest.raises(declaim.TruncatedReplyError):
        Predict(Triage, lm=make_lm(dialect, 2), max_repairs=0)(message="I was charged twice.")


@parametrize_dialects
def test_long_prompt_raises_context_window_error(dialect):
    with pytest.raises(declaim.ContextWindowExceededError):
        make_lm(dialect)("word " * 20_000)


@parametrize_dialects
def test_conversation_with_tool_calls_is_accepted(dialect):
    call = {"id": "call_1", "name": "weather", "arguments": '{"city": "Oslo"}'}
    chat = [
        {"role": "user", "content": "Weather in Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "name": "weather", "content": "Sunny."},
    ]
    assert send_request(make_lm(dialect, 4), chat, tools=[WEATHER_TOOL]).usage.completion_tokens > 0


def test_image_for_text_model_raises_unsupported_feature_error():
    image = {"type": "image", "mime_type": "image/png", "data": "AAAA"}
    with pytest.raises(declaim.LMUnsupportedFeatureError, match="image"):
        send_request(make_lm(), [{"role": "user", "content": [image]}])
