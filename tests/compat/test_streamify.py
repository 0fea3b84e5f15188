import asyncio
import json

import pytest
from support.http_stub import make_chat_reply
from support.loopback_lm import serve_lm

import declaim
from declaim import DummyLM, Predict, Prediction, Restart, StatusMessage, StreamListener, StreamResponse, streamify


def collect_items(program, *listeners, **options):
    return list(streamify(program, stream_listeners=listeners, async_streaming=False, **options)(question="Why?"))


def join_chunks(items, name):
    return "".join(item.chunk for item in items if getattr(item, "signature_field_name", None) == name)


def test_without_listeners_every_field_streams_and_ends_once():
    with serve_lm('{"reasoning": "Light scatters.", "answer": "It is blue."}') as (lm, _):
        *chunks, result = collect_items(declaim.ChainOfThought("question -> answer", lm=lm))
    assert join_chunks(chunks, "reasoning") == "Light scatters."
    assert join_chunks(chunks, "answer") == result.answer == "It is blue."
    assert [chunk.signature_field_name for chunk in chunks if chunk.is_last_chunk] == ["reasoning", "answer"]


def test_restart_precedes_the_chunks_of_a_repaired_reply():
    predictor = Predict("question -> count: int", lm=DummyLM([{"count": "many"}, {"count": 7}]))
    items = collect_items(predictor, StreamListener("count"), include_final_prediction_in_output_stream=False)
    assert join_chunks(items[items.index(Restart("self")) :], "count") == "7"
    assert not any(isinstance(item, Prediction) for item in items)


@pytest.mark.parametrize(("allow_reuse", "expected"), [(False, "a"), (True, "ab")])
def test_allow_reuse_streams_later_calls(allow_reuse, expected):
    predictor = Predict("question -> answer", lm=DummyLM([{"answer": "a"}, {"answer": "b"}] * 2))
    listener = StreamListener("answer", allow_reuse=allow_reuse)

    def ask_twice(question):
        predictor(question=question)
        return predictor(question=question)

    assert [join_chunks(collect_items(ask_twice, listener), "answer") for _ in range(2)] == [expected] * 2


def test_agent_streams_thoughts_statuses_and_the_argument_of_finish():
    def make_tool_reply(thought, name, arguments):
        call = {"index": 0, "id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
        return make_chat_reply(thought, finish_reason="tool_calls", tool_calls=[call])

    replies = [make_tool_reply("Check. ", "clock", "{}"), make_tool_reply("Done.", "finish", '{"answer": "noon"}')]
    with serve_lm(*replies) as (lm, _), declaim.context(lm=lm):
        agent = declaim.ReAct("question -> answer", [declaim.Tool(lambda: "12:00", name="clock")])
        items = collect_items(agent, StreamListener("next_thought", allow_reuse=True), StreamListener("answer"))
    assert join_chunks(items, "next_thought") == "Check.Done."
    assert join_chunks(items, "answer") == "noon"
    assert StatusMessage("Running clock.") in items


def test_listener_for_an_unknown_field_raises():
    with pytest.raises(declaim.ConfigurationError, match="'anser' matches no predictor"):
        streamify(Predict("question -> answer"), stream_listeners=[StreamListener("anser")])


def test_streaming_response_encodes_each_item_as_one_event():
    async def generate_items():
        yield StreamResponse("self", "answer", "a\n\nb", True)
        yield Prediction(answer="a\n\nb")

    async def collect_events():
        return [event async for event in declaim.streaming_response(generate_items())]

    chunk, prediction, end = asyncio.run(collect_events())
    assert json.loads(chunk.removeprefix("data: "))["chunk"]["chunk"] == "a\n\nb"
    assert [prediction, end] == ['data: {"prediction": {"answer": "a\\n\\nb"}}\n\n', "data: [DONE]\n\n"]
