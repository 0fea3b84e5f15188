import asyncio
import json
import random
import time

import pytest
from support.apis import ANTHROPIC, APIS, CHAT, RESPONSES, join_deltas, parametrize_apis, send_request
from support.http_stub import StubResponse, make_chat_reply, make_chat_stream, make_sse_response, wait_until

import declaim
from declaim import FieldText, Predict, Request
from declaim.core.messages import Prefix
from declaim.lm.http.sse import SseParser

TEXT = "Grüße\u2028🌍\r\ndata: [DONE]\n\n"
CALLS = [("weather", '{"city":"Tromsø"}'), ("weather", "{}")]
STREAM_HEADERS = {"Content-Type": "text/event-stream"}


def split_randomly(data, rng, count):
    offsets = sorted(rng.choices(range(len(data) + 1), k=count))
    return [data[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_sse_events_are_independent_of_chunking(newline):
    text = "\ufeffdata: é\u2028\n\n: comment\n\nevent: x\nid: 1\ndata:two\ndata: lines\n\n\n\ndata: last"
    data, rng = text.replace("\n", newline).encode(), random.Random(1)
    for count in [*range(40), *[len(data) * 3] * 10]:
        parser = SseParser()
        events = [
            event for chunk in split_randomly(data, rng, count) for event in parser.feed_chunk(chunk)
        ] + parser.feed_eof()
        assert events == ["é\u2028".encode(), b"two\nlines", b"last"]


@parametrize_apis
def test_streamed_reply_equals_non_streamed_reply_for_any_chunking(api, stub):
    lm, rng = api.create_lm(stub), random.Random(2)
    stub.replies = [api.make_reply(TEXT, thinking="Hmm, so.", calls=CALLS)]
    expected = send_request(lm)
    events = [{"type": "something.new"}, *api.build_events(TEXT, thinking="Hmm, so.", calls=CALLS)]
    data = "".join(f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events).encode()
    for count in 0, 5, 100:
        stub.replies, deltas = (
            [StubResponse(chunks=split_randomly(data, rng, count), headers=STREAM_HEADERS, chunk_interval=0.0002)],
            [],
        )
        assert send_request(lm, deltas=deltas) == expected
        assert (join_deltas(deltas, "text"), join_deltas(deltas, "thinking")) == (TEXT, "Hmm, so.")


@parametrize_apis
@pytest.mark.parametrize("fault", [None, "half"])
def test_incomplete_stream_raises_transport_error(api, fault, stub):
    lm, events = api.create_lm(stub), api.build_events('{"a": 12}')
    for count in range(len(events)):
        stub.replies = [make_sse_response(events[:count], fault=fault)]
        with pytest.raises(declaim.LMTransportError):
            send_request(lm, streamed=True)


@pytest.mark.parametrize("api", [CHAT, RESPONSES, ANTHROPIC], ids=lambda api: api.name)
@pytest.mark.parametrize("fault", ["hang", "half"])
def test_connection_fault_after_final_event_is_ignored(api, fault, stub):
    stub.replies = [make_sse_response([*api.build_events("Whole."), *["[DONE]"] * (api is CHAT)], fault=fault)]
    assert send_request(api.create_lm(stub), streamed=True).text == "Whole."
    wait_until(lambda: not stub.open_connections)


def test_done_marker_without_finish_reason_raises(stub):
    stub.replies = [make_sse_response([*CHAT.build_events("Half")[:-1], "[DONE]"])]
    with pytest.raises(declaim.LMTransportError, match="ended before"):
        send_request(CHAT.create_lm(stub), streamed=True)


ERRORS = [
    ({"error": {"message": "Slow down.", "code": 429}}, declaim.LMRateLimitError),
    ({"type": "error", "code": "context_length_exceeded", "message": "Long."}, declaim.ContextWindowExceededError),
    ({"type": "error", "error": {"type": "overloaded_error", "message": "Busy."}}, declaim.LMServerError),
    ({"error": {"code": 503, "message": "Busy.", "status": "UNAVAILABLE"}}, declaim.LMServerError),
]


@pytest.mark.parametrize(("api", "error"), list(zip(APIS, ERRORS, strict=True)))
def test_error_event_is_mapped_to_error_class(api, error, stub):
    event, error_class = error
    stub.replies = [make_sse_response([*api.build_events("Half an answer")[:-1], event], fault="hang")]
    with pytest.raises(error_class):
        send_request(api.create_lm(stub), streamed=True)
    wait_until(lambda: not stub.open_connections)


@parametrize_apis
def test_streamed_prediction_equals_called_prediction(api, stub):
    stub.replies = [api.make_reply(json.dumps({"a": TEXT.strip(), "n": 12}))]
    predict = Predict("q -> a, n: int", lm=api.create_lm(stub))
    *events, last = predict.stream(q="Which?")
    assert last == predict(q="Which?") and last.metadata.usage.total_tokens == 130
    assert "".join(e.text for e in events if isinstance(e, FieldText) and e.field == "a") == last.a


@parametrize_apis
def test_abandoned_stream_closes_connection(api, stub):
    stub.replies = [make_sse_response(api.build_events('{"a": "a long answer"}')[:-3], fault="hang")]
    for event in Predict("q -> a", lm=api.create_lm(stub)).stream(q="Which?"):
        if isinstance(event, FieldText):
            assert stub.open_connections == 1
            break
    wait_until(lambda: not stub.open_connections)


@parametrize_apis
async def test_cancellation_closes_connection(api, stub):
    stub.replies, started = [make_sse_response(api.build_events("Half an answer")[:-2], fault="hang")], asyncio.Event()
    request = Request(Prefix(), [{"role": "user", "content": "Hello."}], {}, lambda _: started.set())
    task = asyncio.create_task(api.create_lm(stub).send(request))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await asyncio.to_thread(wait_until, lambda: not stub.open_connections)


def test_stall_timeout_resets_on_each_chunk(stub):
    stub.replies = [make_chat_stream(["a"] * 24, chunk_interval=0.05)]
    assert send_request(CHAT.create_lm(stub, stall_timeout=1), streamed=True).text == "a" * 24


def test_slow_consumer_does_not_trigger_stall_timeout(stub):
    stub.replies = [make_chat_stream(['{"a": "one', ' two"}'], chunk_interval=0.05)]
    stream = Predict("q -> a", lm=CHAT.create_lm(stub, stall_timeout=0.8)).stream(q="Which?")
    next(stream)
    time.sleep(1)
    assert list(stream)[-1].a == "one two"


def test_non_streamed_response_is_emitted_as_delta(stub):
    stub.replies, deltas = [make_chat_reply("Whole.")], []
    assert send_request(CHAT.create_lm(stub), deltas=deltas).text == join_deltas(deltas, "text") == "Whole."


def test_streamed_tool_calls_with_same_index_are_not_merged(stub):
    call_deltas = [
        {"index": 0, "id": f"c{index}", "function": {"name": n, "arguments": a}} for index, (n, a) in enumerate(CALLS)
    ]
    events = [{"choices": [{"delta": {"tool_calls": [call_delta]}}]} for call_delta in call_deltas]
    stub.replies = [make_sse_response([*events, {"choices": [{"finish_reason": "stop"}]}])]
    assert [
        (call["name"], call["arguments"]) for call in send_request(CHAT.create_lm(stub), streamed=True).tool_calls
    ] == CALLS
