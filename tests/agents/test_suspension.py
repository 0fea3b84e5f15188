"""Suspension for approvals and for results that the caller supplies."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support.agents import AGENT_FACTORIES, ScriptedProvider, add, configure_script, get_last_message, make_call

import declaim
from declaim import DataError, InputError, Reply, Suspended, Tool, ToolSet, Usage

PAY = make_call("pay", to="alice", amount=5)


@pytest.fixture
def payments():
    return []


@pytest.fixture
def tools(payments):
    def pay(to: str, amount: float) -> str:
        payments.append((to, amount))
        return "sent"

    return [add, Tool(pay, needs_approval=True), Tool(pay, "wire", needs_approval=True)]


def run_until_suspended(function, **inputs):
    with pytest.raises(Suspended) as error_info:
        function(**(inputs or {"question": "?"}))
    return error_info.value


def make_approvals(suspended, answer=True):
    return {call["id"]: answer for call in suspended.pending}


@pytest.mark.parametrize("answer", [True, False])
def test_call_waits_for_approval(make_agent, call_format, tools, payments, answer):
    script = configure_script(call_format, make_call("add", a=1, b=2), PAY, {"answer": 1})
    suspended = run_until_suspended(make_agent(tools))
    [pending] = suspended.pending
    assert (pending["name"], pending["arguments"], pending["needs"]) == ("pay", PAY.arguments, "approval")
    assert not payments
    prediction = make_agent(tools).resume(json.dumps(suspended.suspension), approvals=make_approvals(suspended, answer))
    assert payments == [("alice", 5)] * answer and ("sent" if answer else "declined") in get_last_message(script)
    assert prediction.answer == 1 and prediction.trajectory["observation_0"] == 3
    assert script.requests[2].chat[:-2] == script.requests[1].chat


async def test_caller_supplies_results_for_definitions(make_agent):
    script = configure_script("native", [make_call("add", a=1, b="2"), make_call("add", a=3, b=4)], {"answer": 3})
    agent = make_agent(ToolSet([add]).definitions())
    suspended = run_until_suspended(agent)
    first, second = suspended.pending
    assert (first["needs"], first["arguments"]) == ("result", {"a": 1, "b": 2})
    prediction = await agent.aresume(suspended.suspension, results={first["id"]: 3, second["id"]: OSError("down")})
    assert prediction.trajectory["observation_0"] == 3 and "OSError: down" in get_last_message(script)


def test_suspension_resumes_in_new_process(tmp_path, tools):
    configure_script("native", PAY)
    (tmp_path / "waiting.json").write_text(
        json.dumps(run_until_suspended(AGENT_FACTORIES["RespAct"](tools)).suspension)
    )
    program = """
import json, sys, declaim
from support.agents import AGENT_FACTORIES, configure_script
def pay(to: str, amount: float):
    print("paid", to, amount)
configure_script("native", {"answer": 7})
saved = json.load(open(sys.argv[1]))
agent = AGENT_FACTORIES["RespAct"]([declaim.Tool(pay, needs_approval=True)])
out = agent.resume(saved, approvals={saved["pending"][0]["id"]: True})
print(out.answer, out.steps)
"""
    command = [sys.executable, "-c", program, tmp_path / "waiting.json"]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True) == "paid alice 5.0\n7 2\n"


def test_version_1_suspension_resumes(tools, payments):
    text = (Path(__file__).parents[1] / "fixtures" / "suspension-v1.json").read_text()
    configure_script("native", {"answer": 7})
    prediction = AGENT_FACTORIES["RespAct"](tools).resume(text, approvals={json.loads(text)["pending"][0]["id"]: True})
    assert (prediction.answer, prediction.steps, prediction.trajectory["observation_0"], payments) == (
        7,
        3,
        3,
        [("alice", 5)],
    )


@pytest.mark.parametrize(("old", "new"), [("alice", "mallory"), ('"pay"', '"wire"'), ('"approval"', '"result"')])
@pytest.mark.parametrize("code", [False, True])
def test_edited_suspension_cannot_transfer_approval(tools, payments, old, new, code):
    configure_script("native", make_call("run_js", code="pay({to: 'alice', amount: 5})") if code else PAY)
    agent = AGENT_FACTORIES["RespAct"](ToolSet.code_mode(tools) if code else tools)
    suspended = run_until_suspended(agent)
    parts = json.dumps(suspended.suspension).split(old)
    for mask in range(1, 2 ** (len(parts) - 1)):  # Every nonempty subset of the occurrences.
        text = parts[0] + "".join((new if mask >> n & 1 else old) + part for n, part in enumerate(parts[1:]))
        configure_script("native", {"answer": 1})
        with suppress(DataError, InputError, Suspended):
            prediction = agent.resume(
                text.replace(suspended.suspension["id"], str(mask)), approvals=make_approvals(suspended)
            )
            assert "wire" not in [result.name for result in prediction.metadata.tool_results]
    assert set(payments) <= {("alice", 5)}


def test_approval_does_not_apply_to_other_suspension(tools, payments):
    configure_script("typed", PAY, make_call("pay", to="mallory", amount=500))
    agent = AGENT_FACTORIES["ReAct"](tools)
    first, second = run_until_suspended(agent), run_until_suspended(agent)
    with pytest.raises(InputError, match="pending calls are"):
        agent.resume(second.suspension, approvals=make_approvals(first))
    assert not payments


def test_number_normalization_keeps_suspension_valid(tools, payments):
    configure_script("native", PAY, {"answer": 1})
    suspended = run_until_suspended(AGENT_FACTORIES["Predict"](tools))
    stored = json.dumps(suspended.suspension, sort_keys=True).replace('"amount": 5.0', '"amount": 5')
    AGENT_FACTORIES["Predict"](tools).resume(stored, approvals=make_approvals(suspended))
    assert payments == [("alice", 5)]


def test_approved_call_runs_once(tools, payments):
    configure_script("native", PAY, declaim.LMAuthError("no key"), PAY, {"answer": 1})
    agent = AGENT_FACTORIES["ReAct"](tools)
    suspended = run_until_suspended(agent)
    with pytest.raises(declaim.LMAuthError):
        agent.resume(suspended.suspension, approvals=make_approvals(suspended))
    second_suspended = run_until_suspended(
        agent.resume, suspension=suspended.suspension, approvals=make_approvals(suspended)
    )
    assert len(payments) == 1
    agent.resume(second_suspended.suspension, approvals=make_approvals(second_suspended))
    assert len(payments) == 2


def test_parallel_calls_with_same_id_are_approved_separately(tools, payments):
    scripted_calls = [PAY, make_call("add", a=1, b=2), make_call("pay", to="bob", amount=1)]
    calls = [{"id": "same", "name": name, "arguments": json.dumps(arguments)} for name, arguments in scripted_calls]
    configure_script("native", Reply("", Usage(), tool_calls=calls), {"answer": 1})
    agent = AGENT_FACTORIES["Predict"](tools)
    suspended = run_until_suspended(agent)
    alice, bob = (call["id"] for call in suspended.pending)
    prediction = agent.resume(suspended.suspension, approvals={alice: False, bob: True})
    assert [result.error for result in prediction.metadata.tool_results] == [
        "tool_denied",
        None,
        None,
    ] and payments == [("bob", 1)]


def test_invalid_answers_and_malformed_suspensions_run_nothing(tools, payments):
    configure_script("native", PAY)
    agent = AGENT_FACTORIES["RespAct"](tools)
    suspended = run_until_suspended(agent)
    for approvals in ({}, make_approvals(suspended, "no"), {"other": True}, list(make_approvals(suspended))):
        with pytest.raises(InputError):
            agent.resume(suspended.suspension, approvals=approvals)
    for malformed in ("{", "[]", {**suspended.suspension, "version": 2}, {**suspended.suspension, "state": {}}):
        with pytest.raises(DataError):
            agent.resume(malformed, approvals=make_approvals(suspended))
    with pytest.raises(DataError, match="but the agent has 'a -> b'"):
        AGENT_FACTORIES["RespAct"](tools, signature="a -> b").resume(
            suspended.suspension, approvals=make_approvals(suspended)
        )
    assert not payments


def test_denial_applies_after_needs_approval_is_removed(tools, payments):
    configure_script("native", PAY, {"answer": 1})
    suspended = run_until_suspended(AGENT_FACTORIES["Predict"](tools))
    AGENT_FACTORIES["Predict"]([tools[1].copy(needs_approval=False)]).resume(
        suspended.suspension, approvals=make_approvals(suspended, False)
    )
    assert not payments


def test_typed_inputs_and_step_limit_are_restored(tools):
    class Task(declaim.Signature):
        photo: declaim.Image = declaim.InputField()
        past: declaim.History = declaim.InputField()
        answer: int = declaim.OutputField()

    script = configure_script("typed", PAY, {"reasoning": "r", "answer": 1})
    agent = declaim.ReAct(Task, tools)
    photo, past = declaim.Image("data:image/png;base64,iVBORw0KGgo="), declaim.History(messages=[{"answer": 77}])
    suspended = run_until_suspended(agent, photo=photo, past=past, max_iters=1)
    assert agent.resume(suspended.suspension, approvals=make_approvals(suspended)).metadata.exhausted
    assert all(part in json.dumps(script.requests[-1].messages) for part in ("iVBORw0KGgo=", "77"))


def test_approver_decides_without_suspending(make_agent, tools, payments):
    configure_script("native", PAY, make_call("pay", to="bob", amount=500), {"answer": 1}, PAY)
    with declaim.approving(lambda pending: pending["arguments"]["amount"] < 10):
        make_agent(tools)(question="?")
    with declaim.approving(lambda pending: "no"), pytest.raises(declaim.ConfigurationError, match="True or False"):
        make_agent(tools)(question="?")
    assert payments == [("alice", 5)]


def test_suspension_propagates_through_strategies_batches_and_agents(tools, payments):
    script = configure_script("native", PAY, PAY, make_call("inner", question="?"), PAY)
    agent = AGENT_FACTORIES["RespAct"](tools)
    run_until_suspended(declaim.BestOfN(agent, 3, lambda inputs, prediction: 1))
    [row] = declaim.forward_all(agent, [{"question": "?"}])
    assert isinstance(row, Suspended) and len(script.requests) == 2
    with pytest.raises(declaim.ConfigurationError, match="approving"):
        AGENT_FACTORIES["ReAct"]([Tool(agent, "inner")])(question="?")
    assert not payments


@pytest.mark.parametrize(
    ("stdin_text", "expected_output"), [("y\n", "($27 refunded, 3 steps)"), ("", "($0 refunded, 3 steps)")]
)
def test_example_requests_approval_before_refund(stdin_text, expected_output):
    example = Path(__file__).parents[2] / "examples" / "agent.py"
    assert expected_output in subprocess.check_output([sys.executable, example], input=stdin_text, text=True)


def test_suspension_names_enclosing_module(make_agent):
    class Desk(declaim.Module):
        def __init__(self):
            self.agent = make_agent([declaim.Tool(lambda: "sent", "pay", needs_approval=True)])

        def forward(self, question):
            return self.agent(question=question).answer + 1

    configure_script("typed", make_call("pay"), make_call("pay"))
    with pytest.raises(declaim.Suspended, match="never runs the rest of Desk") as inside:
        Desk()(question="?")
    with pytest.raises(declaim.Suspended) as standalone:
        Desk().agent(question="?")
    assert (inside.value.inside, standalone.value.inside) == ("Desk", None)


def test_resume_requires_the_lm_of_the_call(make_agent, tools, payments):
    configured_script = configure_script("native")
    lm = declaim.LM("other", provider=ScriptedProvider("native", [PAY, PAY, {"answer": 1}]))
    agent = make_agent([tools[1].copy(repeatable=True)])
    suspended = run_until_suspended(agent, question="?", lm=lm)
    for payment_count in range(2):
        answers = {"suspension": json.dumps(suspended.suspension), "approvals": make_approvals(suspended)}
        with pytest.raises(InputError, match=r"had lm=LM\('other'\).*pass lm= to resume"):
            agent.resume(**answers)
        assert len(payments) == payment_count
        if payment_count == 0:
            suspended = run_until_suspended(agent.resume, **answers, lm=lm)
    lm.provider.items.append({"reasoning": "", "answer": 1})  # for ReAct's extraction
    assert agent.resume(**answers, lm=lm).answer == 1
    assert configured_script.requests == []


def test_resume_restores_config_and_demos(tools):
    script = configure_script("native", PAY, {"answer": 1})
    agent = AGENT_FACTORIES["Predict"](tools)
    demos = [{"question": "2 + 2?", "answer": 4}]
    suspended = run_until_suspended(agent, question="?", lm=declaim.settings.lm, config={"max_tokens": 7}, demos=demos)
    with pytest.raises(InputError, match="no argument 'question'"):
        agent.resume(suspended.suspension, approvals=make_approvals(suspended), question="Another?")
    agent.resume(json.dumps(suspended.suspension), approvals=make_approvals(suspended))
    first_request, resumed_request = script.requests
    assert resumed_request.options == {"max_tokens": 7}
    assert resumed_request.prefix.messages == first_request.prefix.messages


def test_resume_requires_a_config_without_json_form(tools):
    script = configure_script("native", PAY, {"answer": 1})
    agent = AGENT_FACTORIES["Predict"](tools)
    config = {"sampler": object()}
    suspended = run_until_suspended(agent, question="?", config=config)
    with pytest.raises(InputError, match="Pass config= to resume"):
        agent.resume(suspended.suspension, approvals=make_approvals(suspended))
    agent.resume(suspended.suspension, approvals=make_approvals(suspended), config=config)
    assert script.requests[-1].options == config
