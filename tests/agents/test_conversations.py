"""Tool calls in earlier turns, and media in tool results."""

import json

import pytest
from support.agents import configure_script, make_call

import declaim
from declaim import ContextWindowExceededError, History, Tool

TASK = "question, history: History -> answer: int"
IMAGE = declaim.Image("data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAAB")
PLOT = Tool(lambda: {"chart": IMAGE}, "plot")


def find_order(order_id: int) -> str:
    return f"ZX-{order_id}"


def make_history(*observations, tool_name="find_order"):
    trajectories = [{"tool_name_0": tool_name, "observation_0": observation} for observation in observations]
    rows = [{"question": f"q{index}", "answer": index, "trajectory": steps} for index, steps in enumerate(trajectories)]
    return History(messages=rows)


def get_images(request):
    parts = [part for turn in request.messages if isinstance(turn["content"], list) for part in turn["content"]]
    return [part for part in parts if part["type"] == "image"]


def test_earlier_turn_keeps_its_calls_and_results(make_agent, call_format):
    script = configure_script(call_format, make_call("find_order", order_id=7), {"answer": 1}, {"answer": 2})
    agent = make_agent([find_order], signature=TASK)
    first = agent(question="first", history=History())
    agent(question="second", history=History(messages=[{"question": "first", **first}]))
    messages = script.requests[-1].messages
    result_role = "tool" if call_format == "native" else "user"
    assert [turn["role"] for turn in messages] == ["user", "assistant", result_role, "assistant", "user"]
    assert "order_id" in str(messages[1]) and "ZX-7" in messages[2]["content"]
    if call_format == "native":
        assert messages[2]["tool_call_id"] == messages[1]["tool_calls"][0]["id"] != ""


def test_result_of_another_agents_tool_is_kept(make_agent, call_format):
    script = configure_script(call_format, {"answer": 2})
    make_agent([find_order], signature=TASK)(question="?", history=make_history("RESULT", tool_name="other"))
    assert "RESULT" in str(script.requests[0].messages)


def test_overflow_omits_the_oldest_results_and_keeps_every_turn(make_agent, call_format):
    script = configure_script(call_format, *[ContextWindowExceededError("too long")] * 2, {"answer": 2})
    history = make_history(*(f"ZX-{index}" for index in range(4)))
    make_agent([find_order], signature=TASK)(question="?", history=history)
    sent = str(script.requests[-1].messages)
    assert [f"ZX-{index}" in sent for index in range(4)] == [False, False, False, True]
    assert sent.count("left out") == 3 and all(f"q{index}" in sent for index in range(4))
    assert history.messages[0]["trajectory"]["observation_0"] == "ZX-0"


def test_overflow_without_results_left_raises(make_agent):
    configure_script("native", *[ContextWindowExceededError("too long")] * 2)
    with pytest.raises(ContextWindowExceededError):
        make_agent([find_order], signature=TASK)(question="?", history=make_history("ZX-0"))


def test_extraction_truncates_and_omits_earlier_results():
    overflow = ContextWindowExceededError("too long")
    script = configure_script("native", make_call("finish"), overflow, {"reasoning": "", "answer": 1})
    declaim.ReAct(TASK, [find_order])(question="?", history=make_history(object(), "x" * 100_000))
    sent = str(script.requests[-1].messages)
    assert "left out" in sent and "Cut off" in sent and len(sent) < 25_000


def test_history_with_an_arbitrary_result_can_be_suspended():
    configure_script("native", make_call("find_order", order_id=1), {"answer": 1})
    agent = declaim.RespAct(TASK, [Tool(find_order, needs_approval=True)])
    with pytest.raises(declaim.Suspended) as caught:
        agent(question="?", history=make_history(object()))
    assert agent.resume(caught.value.suspension, approvals={caught.value.pending[0]["id"]: True}).answer == 1


def test_image_reaches_the_model_and_replays(make_agent, call_format, tmp_path):
    script = configure_script(call_format, make_call("plot"), {"answer": 1})
    agent = make_agent([PLOT])
    with declaim.capture() as trace:
        agent(question="?")
    assert get_images(script.requests[-1]) == [IMAGE.as_part()] and script.requests[-1].messages[-1]["role"] == "user"
    trace.save(tmp_path / "trace.jsonl")
    with declaim.replay(declaim.Trace.load(tmp_path / "trace.jsonl")):
        assert agent(question="?").answer == 1


@pytest.mark.parametrize("observation", [IMAGE, json.loads(IMAGE.model_dump_json())])
def test_image_of_an_earlier_turn_reaches_the_model(call_format, observation):
    script = configure_script(call_format, {"answer": 1})
    declaim.RespAct(TASK, [PLOT])(question="?", history=make_history(observation, tool_name="plot"))
    assert get_images(script.requests[-1]) == [IMAGE.as_part()]


def test_image_reaches_the_extraction():
    script = configure_script("native", make_call("plot"), {"reasoning": "", "answer": 1})
    declaim.ReAct("question -> answer: int", [PLOT], max_iters=1)(question="?")
    assert get_images(script.requests[-1]) == [IMAGE.as_part()]


def test_unsupported_media_type_becomes_a_notice(make_agent, call_format):
    script = configure_script(call_format, make_call("read"), {"answer": 1})
    make_agent([Tool(lambda: declaim.File(b"%PDF-1.7"), "read")])(question="?")
    assert "cannot be shown" in script.requests[-1].messages[-1]["content"]


def test_image_that_the_server_rejects_becomes_a_notice(make_agent, call_format):
    rejection = declaim.LMInvalidRequestError("image input is not supported")
    script = configure_script(call_format, make_call("plot"), rejection, {"answer": 1})
    make_agent([PLOT], signature=TASK)(question="?", history=make_history(IMAGE, tool_name="plot"))
    assert get_images(script.requests[-1]) == [] and str(script.requests[-1].messages).count("cannot be shown") == 2
