import re

import pytest
from support import quiz
from support.quiz import run_optimizer

import declaim

for_each_optimizer = pytest.mark.parametrize("name", [*quiz.OPTIMIZERS, "BootstrapFewShot"])


def get_parity(number: int) -> str:
    """Does something."""
    return quiz.get_parity(number)


def configure_agent_model(uses_tool, tool="get_parity", propose=quiz.build_proposal):
    def build_step(name, **arguments):
        return {"next_thought": "", "next_tool_name": name, "next_tool_args": arguments}

    def answer_request(messages):
        if quiz.is_proposal(messages):
            return propose(messages)
        last = messages[-1]["content"]
        if not (match := re.search(r"item (\d+)", last)):
            return build_step("finish", answer="odd" if "odd" in last else "even")
        return (
            build_step(tool, number=int(match[1]))
            if uses_tool(messages, int(match[1]))
            else build_step("finish", answer="even")
        )

    declaim.configure(lm=declaim.DummyLM(answer_request))


@for_each_optimizer
@pytest.mark.parametrize("agent", [declaim.ReAct, declaim.RespAct])
def test_optimized_agent_uses_its_tool(name, agent, tmp_path):
    def uses_tool(messages, number):
        return (
            number % 4 < 2 or quiz.EFFECTIVE_INSTRUCTION in messages[0]["content"] or "get_parity" in str(messages[1:])
        )

    configure_agent_model(uses_tool)
    student = agent("question -> answer", [get_parity])
    run_optimizer(name, student).save(tmp_path / "agent.json")
    assert (
        quiz.evaluate_program(student),
        quiz.evaluate_program(student.deepcopy().load(tmp_path / "agent.json")),
    ) == (75, 100)


def test_gepa_rewrites_tool_descriptions():
    def propose_instruction(messages):
        return quiz.build_proposal(
            messages, quiz.EFFECTIVE_INSTRUCTION if "Does something." in messages[-1]["content"] else "Try."
        )

    configure_agent_model(
        lambda messages, _: quiz.EFFECTIVE_INSTRUCTION in messages[0]["content"], propose=propose_instruction
    )
    student = declaim.RespAct("question -> answer", [get_parity])
    optimized = run_optimizer("GEPA", student)
    assert (
        optimized.act.tool_descriptions == {"get_parity": quiz.EFFECTIVE_INSTRUCTION}
        and quiz.evaluate_program(optimized) == 100
    )
    assert student.tools["get_parity"].desc == "Does something."
    assert f"+Tool get_parity: {quiz.EFFECTIVE_INSTRUCTION}" in declaim.report_of(optimized).diff


def build_guarded_agent(erased):
    def erase(number: int) -> str:
        erased.append(number)
        return "done"

    configure_agent_model(lambda *_: True, tool="erase")
    return declaim.RespAct("question -> answer", [get_parity, declaim.Tool(erase, needs_approval=True)])


@for_each_optimizer
def test_approval_tools_are_declined_without_approver(name):
    erased = []
    report = declaim.report_of(run_optimizer(name, build_guarded_agent(erased), trainset=quiz.build_rows(8)))
    assert not erased and report.spent.lm_calls and not report.failed_rows
    assert "run these tools for real: get_parity. Calls that need approval will be declined: erase." in report.plan


def test_enclosing_approver_decides_tool_calls():
    erased = []
    with declaim.approving(lambda call: call["arguments"]["number"] == 2):
        optimized = run_optimizer("BootstrapFewShot", build_guarded_agent(erased))
    assert erased == [2] and "go to your approving() function: erase" in declaim.report_of(optimized).plan
