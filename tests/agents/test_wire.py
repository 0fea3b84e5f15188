"""Complete episodes with native tool calls, through each codec and a real socket."""

import json

import pytest
from support.agents import TASK, add
from support.apis import parametrize_apis
from support.http_stub import HttpStub, make_error_reply

import declaim
from declaim import ReAct, Suspended, Tool

pytestmark = parametrize_apis

ADD = ("add", '{"a": 19, "b": 23}')


def get_turns(request):
    """Return the messages of a request without `cache_control`, whose position changes between requests."""
    body = json.loads(request.body, object_hook=lambda node: {k: v for k, v in node.items() if k != "cache_control"})
    return body.get("messages") or body.get("input") or body["contents"]


def test_parallel_results_keep_order_and_requests_are_append_only(api, make_agent):
    calls = [ADD, ("absent", "{}"), ("add", '{"a": "many"}')]
    replies = [api.make_reply(thinking="Hm.", calls=calls), api.make_reply(calls=[("add", '{"a": 1, "b": 1}')])]
    with HttpStub(*replies, api.make_reply('{"answer": 42}')) as stub:
        prediction = make_agent([add], lm=api.create_lm(stub))(question="19+23?")
    assert prediction.answer == 42
    assert [result.error for result in prediction.metadata.tool_results] == [None, "tool_not_found", "tool_error", None]
    _, second, third = map(get_turns, stub.requests)
    assert third[: len(second)] == second
    sent = json.dumps(second)
    assert sent.index("42") < sent.index("tool_not_found") < sent.index("InvalidArguments")
    assert api.name == "chat" or "SEALED" in sent


def test_resumed_episode_sends_same_request_as_uninterrupted(api, make_agent):
    with HttpStub(*[api.make_reply(thinking="Hm.", calls=[ADD]), api.make_reply('{"answer": 42}')] * 2) as stub:
        agent = make_agent([Tool(add, needs_approval=True)], lm=api.create_lm(stub))
        with declaim.approving(lambda call: True):
            agent(question="?")
        with pytest.raises(Suspended) as error_info:
            agent(question="?")
        prediction = agent.resume(
            json.dumps(error_info.value.suspension), approvals={error_info.value.pending[0]["id"]: True}
        )
    assert prediction.answer == 42 and stub.requests[3].json == stub.requests[1].json


def test_finish_arguments_are_streamed(api):
    with HttpStub(
        api.make_reply("Adding.", calls=[ADD]), api.make_reply(calls=[("finish", '{"answer": "It is 42."}')])
    ) as stub:
        *events, prediction = list(ReAct("question -> answer", [add], lm=api.create_lm(stub)).stream(question="?"))
    texts = [(event.predictor, event.field, event.text) for event in events if isinstance(event, declaim.FieldText)]
    assert texts == [("react", "answer", prediction.answer)] and prediction.answer == "It is 42."


def test_provider_error_has_trajectory(api, make_agent):
    with (
        HttpStub(api.make_reply(calls=[ADD]), make_error_reply(500)) as stub,
        pytest.raises(declaim.LMError) as error_info,
    ):
        make_agent([add], lm=api.create_lm(stub))(question="?")
    assert error_info.value.trajectory["observation_0"] == 42


def test_demo_is_sent_as_call_and_result(api):
    trajectory = {"tool_name_0": "add", "tool_args_0": {"a": 1, "b": 2}, "observation_0": "three"}
    with HttpStub(api.make_reply('{"answer": 42}')) as stub:
        ReAct(TASK, [add], lm=api.create_lm(stub), demos=[{"question": "1+2?", "trajectory": trajectory, "answer": 3}])(
            question="?"
        )
    [call_turn, result_turn] = [
        json.dumps(turn) for turn in get_turns(stub.requests[0]) if "example_1" in json.dumps(turn)
    ]
    assert '"add"' in call_turn and "three" in result_turn
