"""Behavior shared by Predict(tools=), ReAct and RespAct, in every tool call format."""

import asyncio
import time

import pytest
from pydantic import BaseModel
from support.agents import AGENT_FACTORIES, ScriptedCall, add, configure_script, get_last_message, make_call

import declaim
from declaim import Budget, BudgetExceeded, Reply, Tool, Usage


class Point(BaseModel):
    x: int
    y: int


def test_tool_result_is_sent_to_model_and_recorded(make_agent, call_format):
    script = configure_script(call_format, make_call("add", a=2, b="1,200"), {"answer": 1202})
    prediction = make_agent([add])(question="2+1200?")
    assert prediction.answer == 1202
    assert "1202" in get_last_message(script)
    assert prediction.trajectory == {
        "thought_0": "Thinking.",
        "tool_name_0": "add",
        "tool_args_0": {"a": 2, "b": 1200},
        "observation_0": 1202,
    }
    assert [call["name"] for call in prediction.metadata.tool_calls] == ["add"]
    assert [(result.value, result.error) for result in prediction.metadata.tool_results] == [(1202, None)]
    assert prediction.metadata.usage.prompt_tokens == 20
    assert bool(script.requests[0].prefix.tools) == (call_format == "native")


async def test_async_tool_receives_and_returns_pydantic_models(make_agent, call_format):
    async def mirror(point: Point) -> Point:
        return Point(x=point.y, y=point.x)

    configure_script(call_format, make_call("mirror", point={"x": "1", "y": 2}), {"answer": 0})
    assert (await make_agent([mirror]).acall(question="?")).trajectory["observation_0"] == Point(x=2, y=1)


@pytest.mark.parametrize(
    ("scripted_call", "code", "expected_text"),
    [
        (make_call("subtract", a=1), "tool_not_found", "The tools are: add, fail"),
        (make_call("add_all", a=1, b=2), "tool_not_found", "Did you mean add?"),
        (make_call("add", a=1), "tool_error", "b: "),
        (make_call("add", a=3.7, b=1), "tool_error", "InvalidArguments: a: "),
        (make_call("add", a=1, b=2, c=3), "tool_error", "add takes: a, b"),
        (ScriptedCall("add", "one and two"), "tool_error", "InvalidArguments"),
        (ScriptedCall("add", [1, 2]), "tool_error", "InvalidArguments"),
        (make_call("fail"), "tool_error", "KeyError: 'gone'"),
    ],
)
def test_tool_failure_becomes_observation(make_agent, call_format, scripted_call, code, expected_text):
    def fail():
        raise KeyError("gone")

    script = configure_script(call_format, scripted_call, {"answer": 0})
    [result] = make_agent([add, fail])(question="?").metadata.tool_results
    assert result.error == code
    assert expected_text in get_last_message(script) and code in get_last_message(script)
    assert "Traceback" not in get_last_message(script) and __file__ not in get_last_message(script)


def test_request_extends_previous_request(make_agent, call_format):
    script = configure_script(
        call_format, make_call("add", a=1, b=2), make_call("nope"), make_call("add", a=1, b=2), {"answer": 3}
    )
    make_agent([add])(question="?")
    for earlier, later in zip(script.requests, script.requests[1:], strict=False):
        assert later.prefix is earlier.prefix
        assert later.chat[: len(earlier.chat)] == earlier.chat and len(later.chat) == len(earlier.chat) + 2


@pytest.mark.parametrize(
    ("name", "repeatable", "expected_run_count", "expects_notice"),
    [("Predict", False, 2, True), ("ReAct", False, 2, True), ("RespAct", False, 1, True), ("RespAct", True, 2, False)],
)
def test_repeated_call_policy(call_format, name, repeatable, expected_run_count, expects_notice):
    invocations = []
    tool = Tool(lambda a, b: invocations.append(a) or len(invocations), "tick", repeatable=repeatable)
    script = configure_script(call_format, make_call("tick", a=1, b=2), make_call("tick", b=2, a=1), {"answer": 0})
    assert (
        AGENT_FACTORIES[name]([tool])(question="?").trajectory["observation_1"]
        == len(invocations)
        == expected_run_count
    )
    assert ("same call before" in get_last_message(script)) == expects_notice


@pytest.mark.parametrize("name", ["Predict", "RespAct"])
def test_step_limit_error_has_trajectory(call_format, name):
    script = configure_script(call_format, make_call("add", a=1, b=1), make_call("nope"))
    with pytest.raises(declaim.StepLimitError, match="2 step") as error_info:
        AGENT_FACTORIES[name]([add], 2)(question="?")
    assert error_info.value.trajectory["observation_0"] == 2 and error_info.value.trajectory["tool_name_1"] == "nope"
    assert len(script.requests) == 2


def test_predict_defaults_to_eight_turns():
    script = configure_script("native", *[make_call("add", a=n, b=1) for n in range(9)])
    with pytest.raises(declaim.StepLimitError, match="max_turns"):
        declaim.Predict("question -> answer", tools=[add])(question="?")
    assert len(script.requests) == 8


@pytest.mark.parametrize("name", ["Predict", "RespAct"])
@pytest.mark.parametrize("malformed_reply", [{"answer": "many"}, make_call("finish", answer="many")])
def test_malformed_answer_triggers_repair_step(call_format, name, malformed_reply):
    script = configure_script(call_format, malformed_reply, {"answer": 3})
    prediction = AGENT_FACTORIES[name]([add])(question="?")
    assert prediction.answer == 3 and len(prediction.metadata.repairs) == 1
    assert "answer: " in get_last_message(script)


def test_stop_tool_arguments_become_outputs(make_agent, call_format):
    def submit(answer: int):
        raise AssertionError("a stop tool never runs")

    script = configure_script(call_format, make_call("submit", answer="x"), make_call("submit", answer="7"))
    assert make_agent([add, Tool(submit, stop=True)])(question="?").answer == 7
    assert "Call submit again" in get_last_message(script)
    with pytest.raises(declaim.SignatureError, match="needs an argument for each of: answer"):
        make_agent([Tool(add, stop=True)])


@pytest.mark.parametrize(
    ("call_format", "reply"),
    [
        (
            "native",
            Reply('{"answer": 0}', Usage(), tool_calls=[{"id": "a", "name": "add", "arguments": '{"a":1,"b":2}'}]),
        ),
        ("native", [make_call("finish", answer=0), make_call("add", a=1, b=2)]),
        ("typed", {"answer": 0, "next_tool_name": "add", "next_tool_args": {"a": 1, "b": 2}}),
    ],
)
def test_tool_call_takes_precedence_over_answer(make_agent, call_format, reply):
    configure_script(call_format, reply, {"answer": 3})
    prediction = make_agent([add])(question="?")
    assert prediction.answer == 3 and prediction.metadata.tool_results[-1].value == 3


def test_empty_finish_call_accepts_sibling_outputs(make_agent):
    configure_script("typed", {"next_thought": "Done.", "next_tool_name": "finish", "next_tool_args": {}, "answer": 3})
    assert make_agent([add])(question="?").answer == 3


def test_truncated_tool_call_is_not_run(make_agent):
    truncated = Reply("", Usage(), "length", tool_calls=[{"id": "a", "name": "add", "arguments": '{"a":1,"b":2}'}])
    script = configure_script("native", truncated, {"answer": 3})
    assert not make_agent([add])(question="?").metadata.tool_results
    assert "cut off" in get_last_message(script)


def test_budget_counts_each_step(make_agent, call_format):
    script = configure_script(call_format, *[make_call("add", a=n, b=1) for n in range(5)])
    with Budget(lm_calls=2), pytest.raises(BudgetExceeded):
        make_agent([add])(question="?")
    assert len(script.requests) == 2


def test_time_budget_interrupts_tool():
    async def wait():
        await asyncio.sleep(100)

    configure_script("native", make_call("wait"))
    agent, started = AGENT_FACTORIES["ReAct"]([Tool(wait, timeout=None)]), time.monotonic()
    with Budget(seconds=0.3), pytest.raises(BudgetExceeded):
        agent(question="?")
    assert time.monotonic() - started < 50


def test_budget_error_inside_tool_propagates():
    inner = declaim.Predict("question -> answer", lm=declaim.DummyLM([{"answer": "a"}]))
    configure_script("native", make_call("ask", question="?"))
    with Budget(lm_calls=1), pytest.raises(BudgetExceeded):
        AGENT_FACTORIES["RespAct"]([Tool(inner, "ask")], 1)(question="?")


def test_invalid_inputs_and_limits_raise_before_any_request(make_agent):
    script = configure_script("native")
    with pytest.raises(declaim.InputError):
        make_agent([add])(query="?")
    with pytest.raises(declaim.ConfigurationError, match="must be an integer >= 1, got 0"):
        make_agent([add], 0)
    with pytest.raises(declaim.ConfigurationError, match="BestOfN"):
        make_agent([add], n=2)(question="?")
    with pytest.raises(declaim.InputError, match="Callbacks are set with"):
        make_agent([add], callbacks=[])
    assert not script.requests


def test_signature_fields_may_shadow_agent_fields(make_agent, call_format):
    configure_script(call_format, make_call("add", a=1, b=2), {"steps": 9})
    prediction = make_agent([add], signature="trajectory, max_steps: int -> steps: int")(trajectory="arc", max_steps=1)
    assert prediction.steps == 9 and prediction.trajectory_["observation_0"] == 3


def test_stream_yields_tool_events_then_prediction(make_agent, call_format):
    configure_script(call_format, make_call("add", a=1, b=2), {"answer": 3})
    *events, prediction = make_agent([add]).stream(question="?")
    started, finished = [event for event in events if isinstance(event, declaim.ToolStarted | declaim.ToolFinished)]
    assert (started.name, started.arguments, finished.result.value) == ("add", {"a": 1, "b": 2}, 3)
    assert "".join(event.text for event in events if isinstance(event, declaim.FieldText)) == "3"
    assert prediction.answer == 3


def test_replay_calls_neither_model_nor_tools(make_agent, call_format):
    invocations = []
    agent = make_agent([Tool(lambda: invocations.append(1) or "rain", "weather")])
    configure_script(call_format, make_call("weather"), {"answer": 3})
    with declaim.capture() as trace:
        first = agent(question="?")
    with declaim.replay(trace):
        assert agent(question="?") == first
    assert invocations == [1]


def test_chat_runs_tool_loop_and_can_be_continued(call_format):
    script = configure_script(call_format, make_call("add", a=1, b=2), {"answer": 3}, {"answer": 4})
    predict = AGENT_FACTORIES["Predict"]([add])
    chat = predict.build_chat(question="?")
    prediction, extended_chat = predict.call_and_parse(chat)
    assert prediction.answer == 3 and script.requests[0].chat == chat and extended_chat[:-1] == script.requests[1].chat
    extended_chat.append({"role": "user", "content": "And one more?"})
    assert predict.call_and_parse(extended_chat)[0].answer == 4
    assert script.requests[2].chat == extended_chat


def test_respact_counts_steps_and_emits_events(call_format):
    events = []
    configure_script(
        call_format,
        make_call("add", a=1, b=2),
        make_call("add", a=1, b=2),
        make_call("nope"),
        {"answer": "x"},
        {"answer": 3},
    )
    assert declaim.RespAct("question -> answer: int", [add], on_event=events.append)(question="?").steps == 5
    assert [(event.step, event.type) for event in events if event.type not in ("thought", "tool_call")] == [
        (1, "tool_result"),
        (2, "repeated_tool_call"),
        (3, "tool_error"),
        (4, "parse_failed"),
    ]
    assert [(event.type, event.tool) for event in events[:2]] == [("thought", None), ("tool_call", "add")]
