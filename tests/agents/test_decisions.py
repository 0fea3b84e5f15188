"""Denials with a reason, approvals that change arguments, and streaming resume."""

import json

import pytest
from support.agents import configure_script, get_last_message, make_call

import declaim
from declaim import Decision, InputError, Suspended, Tool, ToolSet


@pytest.fixture
def payments():
    return []


@pytest.fixture
def pay_tool(payments):
    def pay(dollars: int) -> str:
        payments.append(dollars)
        return "sent"

    return Tool(pay, needs_approval=True)


def suspend_agent(agent):
    with pytest.raises(Suspended) as caught:
        agent(question="?")
    return json.dumps(caught.value.suspension), caught.value.pending[0]["id"]


def test_denial_reason_reaches_the_model(make_agent, call_format, pay_tool, payments):
    script = configure_script(call_format, make_call("pay", dollars=500), {"answer": 0})
    agent = make_agent([pay_tool])
    suspension, pending_id = suspend_agent(agent)
    result = agent.resume(suspension, approvals={pending_id: Decision(False, reason="Over the limit.")})
    assert payments == [] and result.metadata.tool_results[0].error == "tool_denied"
    assert "Reason: Over the limit." in get_last_message(script)


def test_edited_arguments_run_once_and_are_reported(make_agent, call_format, pay_tool, payments):
    script = configure_script(call_format, make_call("pay", dollars=500), {"answer": 0}, {"answer": 0})
    agent = make_agent([pay_tool])
    suspension, pending_id = suspend_agent(agent)
    for _ in range(2):
        result = agent.resume(suspension, approvals={pending_id: Decision(True, arguments={"dollars": 50})})
        assert payments == [50] and result.trajectory["tool_args_0"] == {"dollars": 50}
        assert 'changed the arguments of pay to {"dollars":50}' in get_last_message(script)


@pytest.mark.parametrize("arguments", [{"dollars": "many"}, {}, {"dollars": 1, "currency": "EUR"}])
def test_invalid_edit_runs_nothing_and_keeps_the_suspension_usable(pay_tool, payments, arguments):
    configure_script("native", make_call("pay", dollars=500), {"answer": 0})
    agent = declaim.RespAct("question -> answer: int", [pay_tool])
    suspension, pending_id = suspend_agent(agent)
    with pytest.raises(InputError, match=r"dollars|currency"):
        agent.resume(suspension, approvals={pending_id: Decision(True, arguments=arguments)})
    agent.resume(suspension, approvals={pending_id: True})
    assert payments == [500]


def test_edit_inside_a_script_is_reported(pay_tool, payments):
    script = configure_script("native", make_call("run_js", code="return await pay({dollars: 500})"), {"answer": 0})
    agent = declaim.RespAct("question -> answer: int", ToolSet.code_mode([pay_tool]))
    suspension, pending_id = suspend_agent(agent)
    agent.resume(suspension, approvals={pending_id: Decision(True, arguments={"dollars": 50})})
    assert payments == [50] and '{"dollars":50}' in get_last_message(script)


def test_direct_call_applies_the_decision(pay_tool, payments):
    with declaim.approving(lambda call: Decision(True, arguments={"dollars": 1})):
        pay_tool(dollars=500)
    with (
        declaim.approving(lambda call: Decision(False, reason="closed")),
        pytest.raises(declaim.ConfigurationError, match="denied: closed"),
    ):
        pay_tool(dollars=500)
    assert payments == [1]


@pytest.mark.parametrize(
    "fields", [{"approved": "no"}, {"approved": False, "arguments": {}}, {"approved": True, "arguments": [1]}]
)
def test_invalid_decision_is_rejected(fields):
    with pytest.raises(InputError):
        Decision(**fields)


def test_stream_resume_yields_events_then_the_result(make_agent, pay_tool, payments):
    configure_script("native", make_call("pay", dollars=5), {"answer": 7})
    agent = make_agent([pay_tool])
    suspension, pending_id = suspend_agent(agent)
    *events, result = agent.stream_resume(suspension, approvals={pending_id: True})
    assert [type(event) for event in events[:2]] == [declaim.ToolStarted, declaim.ToolFinished]
    assert "".join(event.text for event in events if isinstance(event, declaim.FieldText)) == "7"
    assert result.answer == 7 and payments == [5]


async def test_astream_resume_raises_a_second_suspension(pay_tool, payments):
    configure_script("native", make_call("pay", dollars=5), make_call("pay", dollars=6))
    agent = declaim.RespAct("question -> answer: int", [pay_tool])
    suspension, pending_id = suspend_agent(agent)
    with pytest.raises(Suspended) as caught:
        async for _ in agent.astream_resume(suspension, approvals={pending_id: True}):
            pass
    assert payments == [5] and caught.value.pending[0]["arguments"] == {"dollars": 6}
