"""Context overflow, and agents against a real server and a real model."""

import json

import pytest
from support.agents import AGENT_FACTORIES, TASK, add, configure_script, make_call
from support.http_stub import HttpStub, make_chat_reply, make_error_reply

import declaim
from declaim import ContextWindowExceededError, Reply, Usage

FOUR_STEPS = [make_call("add", a=n * 1000, b=1) for n in range(1, 5)]


def make_overflow_error():
    return ContextWindowExceededError("too long")


def test_context_overflow_drops_oldest_steps_and_adds_note(make_agent, call_format):
    script = configure_script(
        call_format, *FOUR_STEPS, make_overflow_error(), make_call("add", a=0, b=0), {"answer": 1}
    )
    prediction = make_agent([add])(question="Why?")
    retried, following = script.requests[-2:]
    text = json.dumps(retried.messages)
    assert "Why?" in text and "first 2 step(s)" in text
    assert [str(n * 1000 + 1) in text for n in range(1, 5)] == [False, False, True, True]
    assert [turn["role"] == "assistant" for turn in retried.messages] == [False, True, False, True, False]
    assert following.chat[:-2] == retried.chat
    assert prediction.trajectory["observation_0"] == 1001


def test_context_overflow_is_retried_three_times(make_agent):
    script = configure_script("native", *FOUR_STEPS * 3, *[make_overflow_error() for _ in range(5)])
    with pytest.raises(ContextWindowExceededError):
        make_agent([add], 20)(question="?")
    assert len(script.requests) == 12 + 4


def test_context_overflow_without_steps_raises_immediately(make_agent):
    script = configure_script("native", make_overflow_error())
    with pytest.raises(ContextWindowExceededError):
        make_agent([add])(question="?")
    assert len(script.requests) == 1


def test_native_turns_are_sent_as_text_after_truncation():
    def make_signed_reply(n):
        calls = [{"id": f"c{n}", "name": "add", "arguments": json.dumps({"a": n * 1000, "b": 1})}]
        return Reply("", Usage(), "tool_calls", tool_calls=calls, native={"origin": "here", "turn": "signature"})

    script = configure_script(
        "native", make_signed_reply(1), make_signed_reply(2), make_overflow_error(), {"answer": 1}
    )
    AGENT_FACTORIES["RespAct"]([add])(question="?")
    assert script.requests[1].messages[1]["native"]["turn"] == "signature"
    [request] = script.requests[-1].messages
    assert "2001" in request["content"] and "1001" not in request["content"]


def test_extract_call_drops_steps_on_overflow():
    script = configure_script("typed", *FOUR_STEPS, make_overflow_error(), {"reasoning": "r", "answer": 1})
    assert AGENT_FACTORIES["ReAct"]([add], 4)(question="?").answer == 1
    text = script.requests[-1].messages[-1]["content"]
    assert "left out" in text and "4001" in text and "1001" not in text


def make_tool_call_reply(*numbers):
    functions = [{"name": "add", "arguments": json.dumps({"a": n, "b": 1})} for n in numbers]
    calls = [
        {"id": f"c{n}", "type": "function", "function": function}
        for n, function in zip(numbers, functions, strict=True)
    ]
    return make_chat_reply(None, finish_reason="tool_calls", tool_calls=calls)


def test_http_request_body_extends_previous_body(make_agent):
    with HttpStub(make_tool_call_reply(1, 2), make_tool_call_reply(3), '{"answer": 4}') as stub:
        assert make_agent([add], lm=declaim.LM("openai/m", api_base=stub.url))(question="?").answer == 4
    for earlier, later in zip(stub.requests, stub.requests[1:], strict=False):
        turns, _, rest = earlier.body.partition(b'],"model"')
        assert later.body.startswith(turns) and later.body.endswith(rest) and rest
    tool_turns = [(turn["tool_call_id"], turn["content"]) for turn in later.json["messages"] if turn["role"] == "tool"]
    assert tool_turns == [("c1", "2"), ("c2", "3"), ("c3", "4")]


def test_server_without_tool_support_falls_back_to_prompted_steps(make_agent):
    def handle_request(request):
        if "tools" in request.json:
            return make_error_reply(400, "this model does not support tools")
        if "observation" in request.json["messages"][-1]["content"]:
            return '{"answer": 3}'
        return json.dumps({"next_thought": "", "next_tool_name": "add", "next_tool_args": {"a": 1, "b": 2}})

    with HttpStub(handle_request) as stub:
        agent = make_agent([add], lm=declaim.LM("openai/m", api_base=stub.url))
        assert [agent(question="?").trajectory["observation_0"] for _ in range(2)] == [3, 3]
    assert sum("tools" in request.json for request in stub.requests) == 1


def test_embedded_model_calls_tool():
    requested_cities = []

    def get_temperature(city: str) -> int:
        """The current temperature in a city."""
        requested_cities.append(city)
        return 73

    lm = declaim.LM("local/HuggingFaceTB/SmolLM2-135M-Instruct", max_tokens=96)
    prediction = declaim.ReAct(TASK, [get_temperature], max_iters=2, lm=lm)(question="What is the temperature in Lima?")
    assert "lima" in requested_cities[0].lower()
    assert prediction.answer == 73 and prediction.metadata.constrained
    assert "If a step remains, call its tool." in lm.history[1]["messages"][-1]["content"]
