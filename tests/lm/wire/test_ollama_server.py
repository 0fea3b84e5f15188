"""A real Ollama with a 135M model. Run these as: .ci/ollama.sh pytest tests/lm/wire/test_ollama_server.py"""

import os
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from support.apis import WEATHER_TOOL, join_deltas, parametrize_streaming, send_request

import declaim
from declaim import LM, Example, InputField, OutputField, Predict, Signature, Tool

SERVER = os.environ.get("DECLAIM_TEST_OLLAMA_SERVER")
pytestmark = pytest.mark.skipif(not SERVER, reason="needs an Ollama server: run the tests through .ci/ollama.sh")


def make_lm(model="ollama/smol", **options):
    return LM(model, api_base=SERVER, **{"temperature": 0, "max_tokens": 48, "num_ctx": 256, **options})


class Mood(BaseModel):
    angry: bool
    urgency: int = Field(ge=1, le=5)


class Triage(Signature):
    """Route a support message."""

    message: str = InputField()
    team: Literal["billing", "shipping"] = OutputField()
    mood: Mood = OutputField()


def test_text_usage_and_logprobs_are_decoded_with_and_without_streaming():
    lm = make_lm(logprobs=True, top_logprobs=3, max_tokens=12)
    deltas = []
    question = "What is the capital of France?"
    for reply in send_request(lm, question), send_request(lm, question, deltas=deltas):
        assert "Paris" in reply.text and reply.usage.prompt_tokens > 5 and reply.usage.completion_tokens > 0
        assert "".join(token["token"] for token in reply.logprobs) == reply.text
        assert all(len(token["top_logprobs"]) == 3 and token["logprob"] <= 0 for token in reply.logprobs)
    assert join_deltas(deltas, "text") == reply.text and len(deltas) > 1


def test_schema_constrains_small_model_and_confidence_needs_one_request():
    result = Predict(Triage, lm=make_lm(), max_repairs=0, confidence=True)(message="I was charged twice.")
    assert isinstance(result.mood, Mood) and result.metadata.constrained
    assert result.metadata.usage.requests == 1
    assert sum(result.metadata.fields["team"].probabilities.values()) == pytest.approx(1)


def test_truncated_reply_raises():
    with pytest.raises(declaim.TruncatedReplyError):
        Predict(Triage, lm=make_lm(max_tokens=2), max_repairs=0)(message="I was charged twice.")


@parametrize_streaming
def test_long_question_raises_context_window_error(streamed):
    with pytest.raises(declaim.ContextWindowExceededError, match="num_ctx"):
        send_request(make_lm(), "word " * 300, streamed=streamed)


def test_demos_above_context_size_raise_instead_of_being_dropped():
    demos = [Example(question=f"What is {number} plus one?", answer=str(number + 1)) for number in range(30)]
    with pytest.raises(declaim.ContextWindowExceededError):
        Predict("question -> answer", demos=demos, lm=make_lm())(question="What is 50 plus one?")


def test_conversation_with_tool_calls_is_rendered():
    call = {"id": "call_1", "name": "weather", "arguments": '{"city": "Oslo"}'}
    chat = [
        {"role": "user", "content": "Weather in Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "name": "weather", "content": "Sunny."},
    ]
    lm = make_lm(max_tokens=1)
    without_calls = [chat[0], {"role": "assistant", "content": ""}, chat[2]]
    token_counts = [
        send_request(lm, messages, tools=tools).usage.prompt_tokens
        for messages, tools in [(without_calls, []), (chat, []), (chat, [WEATHER_TOOL])]
    ]
    assert token_counts[0] < token_counts[1] < token_counts[2]


def test_nested_tool_parameters_reach_the_prompt():
    def log_mood(mood: Mood):
        """Record a mood."""

    def log_text(mood: str):
        """Record a mood."""

    lm = make_lm(max_tokens=1)
    nested_count, flat_count = (
        send_request(lm, tools=[Tool(function).spec({})]).usage.prompt_tokens for function in (log_mood, log_text)
    )
    assert nested_count > flat_count + 20


def test_unknown_model_raises():
    with pytest.raises(declaim.LMUnsupportedModelError, match="absent"):
        make_lm("ollama/absent")("Hello.")


def test_num_ctx_sets_context_size_and_generation_stops_at_it():
    reply = send_request(make_lm(num_ctx=32, max_tokens=None), "Write a very long story about a dragon.")
    assert reply.finish_reason == "length" and reply.usage.total_tokens <= 33
