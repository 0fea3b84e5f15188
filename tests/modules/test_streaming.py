import asyncio
import json
import random

import pytest
from support.http_stub import HttpStub, make_chat_stream, make_error_reply, wait_until

import declaim
from declaim import LM, ChainOfThought, DummyLM, FieldText, Module, PartialOutput, Predict, Restart

ANSWER = {"reasoning": 'Type "é", then\n😀 \\ done.', "words": ["a", "b c"], "count": 12}
MARKER_REPLY = (
    f"[[ ## reasoning ## ]]\n{ANSWER['reasoning']}\n\n[[ ## words ## ]]\n{json.dumps(ANSWER['words'])}\n\n"
    "[[ ## count ## ]]\n12\n\n[[ ## completed ## ]]"
)


def make_word_counter(stub, **options):
    return ChainOfThought("text -> words: list[str], count: int", lm=LM("openai/m", api_base=stub.url), **options)


def get_field_text(events, field):
    return "".join(event.text for event in events if isinstance(event, FieldText) and event.field == field)


def split_randomly(text, seed):
    points = sorted(random.Random(seed).sample(range(1, len(text)), 1 + seed * 8))
    return [text[start:end] for start, end in zip([0, *points], [*points, None], strict=True)]


@pytest.mark.parametrize(
    ("reply", "adapter"), [(json.dumps(ANSWER), declaim.JSONAdapter()), (MARKER_REPLY, declaim.ChatAdapter())]
)
def test_any_chunking_gives_same_text_and_prediction_as_plain_call(reply, adapter):
    with HttpStub(*[make_chat_stream(split_randomly(reply, seed)) for seed in range(10)], reply) as stub:
        program = make_word_counter(stub, adapter=adapter)
        streams = [list(program.stream(text="x")) for _ in range(10)]
        plain = program(text="x")
    for *events, result in streams:
        assert result.toDict() == plain.toDict() == ANSWER
        assert result.metadata.usage == plain.metadata.usage
        assert get_field_text(events, "reasoning") == ANSWER["reasoning"]
        assert {event.predictor for event in events} == {"predict"}
        assert [event for event in events if isinstance(event, PartialOutput)][-1].values["words"] == ANSWER["words"]


async def test_concurrent_streams_report_predictor_paths():
    class Two(Module):
        def __init__(self):
            self.draft, self.polish = Predict("q -> a"), Predict("q -> a")

        def forward(self, q):
            return len(self.polish(q=self.draft(q=q).a).a)

    async def read_stream(word):
        *events, result = [event async for event in program.astream(word)]
        texts = {"draft": "", "polish": ""}
        for event in events:
            if isinstance(event, FieldText):
                texts[event.predictor] += event.text
        return texts, result

    program, words = Two(), ["one", "three", "seventeen"]
    with HttpStub(lambda seen: json.dumps({"a": seen.json["messages"][-1]["content"].split()[-1] + "!"})) as stub:
        program.set_lm(LM("openai/m", api_base=stub.url))
        seen = await asyncio.gather(*map(read_stream, words))
    assert seen == [({"draft": f"{word}!", "polish": f"{word}!!"}, len(word) + 2) for word in words]


def test_text_arrives_before_reply_ends_and_close_cancels_request():
    with HttpStub(make_chat_stream(['{"reasoning": "So ', "far"], finish_reason=None, fault="hang")) as stub:
        for event in make_word_counter(stub).stream(text="x"):
            assert event.text.startswith("So")
            break
        wait_until(lambda: stub.open_connections == 0)


async def test_closing_async_stream_cancels_request():
    with HttpStub(make_chat_stream(['{"reasoning": "So far'], finish_reason=None, fault="hang")) as stub:
        async for _ in make_word_counter(stub).astream(text="x"):
            break
        await asyncio.to_thread(wait_until, lambda: stub.open_connections == 0)


@pytest.mark.parametrize(
    "first",
    [make_chat_stream(['{"reasoning": "wrong'], finish_reason=None), json.dumps({**ANSWER, "count": "many"})],
    ids=["retry", "repair"],
)
def test_discarded_text_is_followed_by_restart(first):
    with HttpStub(first, json.dumps(ANSWER)) as stub:
        *events, result = make_word_counter(stub).stream(text="x")
    after = events[events.index(Restart("predict")) :]
    assert get_field_text(after, "reasoning") == result.reasoning == ANSWER["reasoning"]


def test_call_error_is_raised_from_stream():
    with HttpStub(make_error_reply(401)) as stub, pytest.raises(declaim.LMAuthError):
        list(make_word_counter(stub).stream(text="x"))


def test_non_streaming_model_still_emits_text():
    ask = Predict("q -> a", lm=DummyLM([{"a": "whole"}]))
    assert get_field_text(list(ask.stream(q="x")), "a") == "whole"


def test_stream_context_does_not_leak_to_reader():
    ask = Predict("q -> a")
    with declaim.context(lm=DummyLM([{"a": "inner"}])):
        stream = ask.stream(q="x")
    for last in stream:  # noqa: B007
        assert declaim.settings.lm is None
    assert last.a == "inner"
