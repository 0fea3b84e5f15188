"""Behavior specific to ReAct, and the learned and saved state of agents."""

import json

import cloudpickle
import jsonschema
import pytest
from pydantic import create_model
from support.agents import TASK, add, configure_script, get_last_message, make_call

import declaim
from declaim import DummyLM, ReAct, Tool, ToolSet


def make_step(name, **arguments):
    return {"next_thought": "Hm.", "next_tool_name": name, "next_tool_args": arguments}


def test_empty_finish_triggers_extract_call():
    lm = DummyLM([make_step("add", a=1, b=2), make_step("finish"), {"reasoning": "The result is 3.", "answer": 3}])
    agent = ReAct(TASK, tools=[add], instruction="Act well.", extract_instruction="Read well.", lm=lm)
    prediction = agent(question="1+2?")
    assert (prediction.answer, prediction.reasoning, prediction.metadata.exhausted) == (3, "The result is 3.", False)
    assert (prediction.trajectory["tool_name_1"], prediction.trajectory["observation_1"]) == ("finish", "Completed.")
    assert [name for name, _ in agent.named_predictors()] == ["react", "extract.predict"]
    assert [entry["messages"][0]["content"][:9] for entry in lm.history] == ["Act well.", "Act well.", "Read well"]
    assert prediction.metadata.usage.requests == 3 and prediction.metadata.tool_results[0].value == 3


@pytest.mark.parametrize("name", ["finish", "final", "done", "Finish"])
def test_finish_with_outputs_skips_extract_call(call_format, name):
    script = configure_script(call_format, make_call(name, answer="3"))
    prediction = ReAct(TASK, [add])(question="?")
    assert (prediction.answer, prediction.reasoning, len(script.requests)) == (3, "Thinking.", 1)


def test_finish_with_invalid_outputs_triggers_extract_call(call_format):
    configure_script(call_format, make_call("finish", answer="a few"), {"reasoning": "r", "answer": 3})
    assert ReAct(TASK, [add])(question="?").answer == 3


def test_marker_reply_inside_finish_argument_is_parsed():
    configure_script("native", make_call("finish", answer="[[ ## answer ## ]]\nLima\n\n[[ ## completed ## ]]"))
    agent = ReAct("question -> answer", [add], adapter=declaim.ChatAdapter())
    assert agent(question="Capital of Peru?").answer == "Lima"


def test_user_tool_named_finish_runs(call_format):
    configure_script(call_format, make_call("finish", a=1, b=2), make_call("final", answer=3))
    assert ReAct(TASK, [Tool(add, "finish")])(question="?").trajectory["observation_0"] == 3


def test_step_limit_extracts_from_truncated_observations(call_format):
    script = configure_script(call_format, make_call("long"), {"reasoning": "r", "answer": 3})
    prediction = ReAct(TASK, [Tool(lambda: "x" * 5000, "long", max_result_chars=10)])(question="?", max_iters=1)
    assert (
        prediction.answer == 3 and prediction.metadata.exhausted and len(prediction.trajectory["observation_0"]) == 5000
    )
    assert "Cut off" in get_last_message(script) and len(get_last_message(script)) < 500


def test_malformed_step_gets_one_repair():
    script = configure_script("typed", "Let me think.", make_call("finish", answer=3), "Hm.", "Hm.")
    assert ReAct(TASK, [add])(question="?").answer == 3
    with pytest.raises(declaim.AdapterParseError, match="next_tool_name"):
        ReAct(TASK, [add])(question="?")
    assert len(script.requests) == 4


def test_step_schema_constrains_arguments_by_tool_name():
    def make_tool(name, value_type):
        model = create_model("Item", value=(value_type, ...))
        return Tool(lambda items: None, name, arg_types={"items": list[model]})

    script = configure_script("typed", {"answer": 1})
    ReAct(TASK, [make_tool("numbers", int), make_tool("words", str)])(question="?")
    is_valid = jsonschema.Draft202012Validator(script.requests[0].prefix.schema).is_valid
    assert is_valid(make_step("numbers", items=[{"value": 1}])) and is_valid(make_step("words", items=[{"value": "a"}]))
    assert is_valid(make_step("finish", answer=1))
    assert not is_valid(make_step("words", items=[{"value": 1}])) and not is_valid(make_step("other"))


def test_saved_episode_demo_renders_in_every_format(make_agent, call_format, tmp_path):
    configure_script("native", make_call("add", a=20, b=22), {"answer": 42})
    agent = make_agent([add])
    agent.predictors()[0].demos = [{"question": "20+22?", **agent(question="20+22?")}]
    agent.save(tmp_path / "agent.json")
    [saved] = next(iter(json.loads((tmp_path / "agent.json").read_text())["predictors"].values()))["demos"]
    assert saved["trajectory"]["tool_args_0"] == {"a": 20, "b": 22}

    script = configure_script(call_format, {"answer": 1}, {"answer": 1})
    agent(question="?")
    make_agent([add]).load(tmp_path / "agent.json")(question="?")
    assert script.requests[0].chat == script.requests[1].chat
    _, input_turn, call_turn, result_turn, answer_turn, _ = script.requests[1].chat
    assert "20+22?" in input_turn["content"] and "42" in result_turn["content"] and "42" in answer_turn["content"]
    if call_format == "native":
        assert call_turn["tool_calls"][0]["id"] == result_turn["tool_call_id"] != ""
    else:
        assert ("[[ ## next_tool_name ## ]]" in call_turn["content"]) == (call_format == "markers")


def test_dspy_saved_state_loads(shared):
    state = json.loads((shared / "dspy-files" / "dspy_state_react.json").read_text())
    saved = state["react"]["signature"]
    saved["instructions"] = "Do sums.\n\n" + saved["instructions"].partition("\n\n")[2]
    script = configure_script("typed", make_call("finish"), {"reasoning": "r", "answer": 5})
    agent = ReAct(TASK, [add]).load_state(state)
    assert agent.react.instruction == "Do sums." and agent(question="?").answer == 5
    action_prompt, extract_prompt = (json.dumps(request.chat) for request in script.requests)
    assert (
        "Add them." in action_prompt
        and "The tool said 5." in extract_prompt
        and "[[ ##" not in action_prompt + extract_prompt
    )
    with pytest.raises(declaim.DataError, match="changed"):
        ReAct("query -> answer: int", [add]).load_state(state)


def test_tool_descriptions_can_be_overlaid_edited_and_saved(call_format):
    script = configure_script(call_format, *[{"answer": 1}] * 5)

    def render_prompt(agent):
        agent(question="?")
        return json.dumps([script.requests[-1].chat, script.requests[-1].prefix.tools])

    agent = ReAct(TASK, [add])
    with declaim.with_params(agent, {"react": {"tool_descriptions": {"add": "Overlaid."}}}):
        assert "Overlaid." in render_prompt(agent)
    assert "Add two integers." in render_prompt(agent)
    agent.react.tool_descriptions = {"add": "Learned."}
    assert "Learned." in render_prompt(ReAct(TASK, [add]).load_state(agent.dump_state()))
    agent.react.tool_descriptions["add"] = "Edited."
    assert "Edited." in render_prompt(agent)
    agent.react.tool_descriptions = {"sum": "?"}
    with pytest.raises(declaim.ConfigurationError, match="'sum'"):
        agent(question="?")


def test_copies_share_tools_and_pickles_run(make_agent):
    agent = make_agent([add])
    configure_script("typed", *[make_call("add", a=1, b=2), {"answer": 3}] * 2)
    agent(question="?")
    assert agent.deepcopy().tools is agent.tools
    assert cloudpickle.loads(cloudpickle.dumps(agent))(question="?").trajectory["observation_0"] == 3


def test_tools_of_returns_nested_tools():
    class Program(declaim.Module):
        def __init__(self):
            self.steps = [ReAct(TASK, ToolSet.code_mode([add])), declaim.Predict(TASK, tools=[Tool(add, "plus")])]
            self.plain = declaim.Predict(TASK, tools=[])

    assert list(declaim.tools_of(Program())) == ["run_js", "add", "plus"]


def test_repeated_malformed_steps_trigger_extract_call():
    configure_script("typed", make_call("add", a=1, b=2), "Hm.", "Hm.", {"reasoning": "r", "answer": 3})
    prediction = ReAct(TASK, [add])(question="?")
    assert (prediction.answer, prediction.metadata.exhausted, len(prediction.metadata.repairs)) == (3, True, 2)


def test_failed_extract_call_has_trajectory():
    configure_script("typed", make_call("add", a=1, b=2), make_call("finish"), "Hm.", "Hm.")
    with pytest.raises(declaim.AdapterParseError) as error_info:
        ReAct(TASK, [add])(question="?")
    assert error_info.value.trajectory["observation_0"] == 3


@pytest.mark.parametrize("call_format", ["typed", "markers"])
def test_direct_answer_keeps_reasoning(call_format):
    configure_script(call_format, {"reasoning": "Plain to see.", "answer": 3})
    assert ReAct(TASK, [add])(question="?").reasoning == "Plain to see."


def test_finish_arguments_are_streamed(call_format):
    configure_script(call_format, make_call("finish", answer="Three."))
    events = list(ReAct("question -> answer", [add]).stream(question="?"))
    assert [event.text for event in events if isinstance(event, declaim.FieldText)] == ["Three."]


def test_lambda_matches_python_name_and_tools_are_replaceable():
    agent = ReAct(TASK, [add], lm=DummyLM([make_step("<lambda>", x=1), make_step("finish", answer=2)]))
    agent.tools = [lambda x: x + 1]
    assert agent(question="?").trajectory["observation_0"] == 2


@pytest.mark.parametrize(
    ("agent", "keyword"),
    [(ReAct, "max_steps"), (ReAct, "max_turns"), (ReAct, "on_event"), (declaim.RespAct, "max_iters")],
)
def test_keyword_of_other_agent_is_rejected(agent, keyword):
    with pytest.raises(declaim.InputError, match=keyword):
        agent(TASK, [add], **{keyword: 3})


def test_input_named_reasoning_is_rejected():
    with pytest.raises(declaim.SignatureError, match="use RespAct"):
        ReAct("reasoning -> verdict", [add])


def test_demo_without_outputs_warns():
    with pytest.warns(UserWarning, match="omits 1 of its 2.*question, anwser"):
        declaim.Predict(TASK, demos=[{"question": "?", "answer": 1}, {"question": "?", "anwser": 1}])
