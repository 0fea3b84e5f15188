import asyncio
import itertools
import json

import pytest
from support.http_stub import HttpStub, make_error_reply
from support.traced import Pipeline, Pitch, make_counting_lm, make_failing_lm, make_function_lm, using_tools

import declaim
from declaim import LM, Budget, DummyLM, History, Module, Predict, ReplayError, Tool, capture, context, replay


@pytest.fixture(params=["memory", "file"])
def record(request, tmp_path):
    """Return a function that runs `work` under capture, and returns its result and the trace or its path."""

    def record_work(work, lm=None):
        with context(lm=lm or make_counting_lm()), capture(tmp_path / "t.jsonl") as trace:
            result = work()
        return result, trace if request.param == "memory" else tmp_path / "t.jsonl"

    declaim.configure(lm=make_failing_lm())
    return record_work


def test_strict_replay_sends_no_request_and_has_no_usage(record):
    program = Pipeline()
    recorded, trace = record(lambda: program("why?"))
    for _ in range(2):
        with Budget(lm_calls=1), replay(trace) as replayed:
            again = program("why?")
        assert (again, replayed.served, replayed.live) == (recorded, 2, 0)
        assert again.metadata.cached and again.metadata.usage == declaim.Usage()


def test_strict_needs_no_key_and_replays_providers_error(record):
    def send_requests():
        with pytest.raises(declaim.LMAuthError, match="revoked") as raised:
            Predict("question -> answer")(question="second")
        return raised.value.status, Predict("question -> answer")(question="first").answer

    with HttpStub(make_error_reply(401, "revoked"), '{"answer": "yes"}') as stub:
        recorded, trace = record(send_requests, LM("openai/m", api_base=stub.url, api_key="dummy"))
        with context(lm=LM("openai/m", api_base=stub.url)), replay(trace):
            assert send_requests() == recorded == (401, "yes")
        assert len(stub.requests) == 2


def test_repair_is_replayed_too(record):
    count = Predict("question -> count: int")
    _, trace = record(lambda: count(question="?"), DummyLM([{"count": "few"}, {"count": 3}]))
    with replay(trace):
        result = count(question="?")
    assert (result.count, len(result.metadata.repairs)) == (3, 1)


def test_replayed_call_streams_its_text(record):
    step = Predict("question -> answer")
    recorded, trace = record(lambda: step(question="?"))
    with replay(trace):
        *events, result = step.stream(question="?")
    assert "".join(e.text for e in events if isinstance(e, declaim.FieldText)) == result.answer == recorded.answer


def get_changed_lines(error):
    return [line for line in str(error).splitlines()[3:] if line.startswith(("-", "+"))]


def test_diff_is_against_nearest_request(record):
    program = Pipeline()
    questions = ["Where do penguins live?", "Why is the sky blue?", "How far is the moon?"]
    _, trace = record(lambda: [program(question) for question in questions])
    with replay(trace) as replayed, pytest.raises(ReplayError) as raised:
        program("Why is the sky \x1b[31mred?")
    old, new = get_changed_lines(raised.value)
    assert old.startswith("-") and "sky blue" in old and "red?" in new and "\x1b" not in new
    assert replayed.errors == [raised.value]


def test_diff_shows_changed_option_model_or_word_in_long_line(record):
    step = Predict("text -> answer")
    text = " ".join(f"This is sentence {n}." for n in range(2000))
    _, trace = record(lambda: step(text=text))
    for arguments, expected in [
        ({"config": {"temperature": 0.5}}, "+[option] temperature = 0.5"),
        ({"lm": DummyLM([], model="other")}, "+[model] other"),
        ({"text": text.replace("sentence 1500.", "a changed one.")}, "a changed one"),
    ]:
        with replay(trace), pytest.raises(ReplayError) as raised:
            step(**{"text": text, **arguments})
        assert expected in get_changed_lines(raised.value)[-1]
        assert len(str(raised.value)) < 1500


def test_repeated_requests_replay_in_order_until_exhausted(record):
    step = Predict("question -> answer")
    recorded, trace = record(lambda: [step(question="?").answer for _ in range(3)])
    with replay(trace):
        assert [step(question="?").answer for _ in range(3)] == recorded == ["reply 1", "reply 2", "reply 3"]
        with pytest.raises(ReplayError, match="more often"):
            step(question="?")


def test_multi_turn_conversation_replays(record):
    chat = Predict(declaim.Signature("question, history: History -> answer"))

    def run_conversation():
        turns = []
        for question in ("hi", "and?", "and?"):
            answer = chat(question=question, history=History(messages=turns)).answer
            turns.append({"question": question, "answer": answer})
        return turns

    recorded, trace = record(run_conversation)
    with replay(trace):
        assert run_conversation() == recorded


def test_reordered_rows_with_equal_requests_get_their_own_replies(record):
    rows = [{"buyer": name} for name in "abc"]
    recorded, trace = record(lambda: declaim.forward_all(Pitch({"a": 0, "b": 0.02, "c": 0.04}), rows))
    with replay(trace):
        assert declaim.forward_all(Pitch({"a": 0.04, "b": 0.02, "c": 0}), rows) == recorded


def test_identical_rows_each_match_one_recorded_run(record):
    class Twice(Module):
        def __init__(self, delays):
            self.delays = iter(delays)
            self.predictor = Predict("question -> answer")

        async def aforward(self):
            first = (await self.predictor.acall(question="first")).answer
            await asyncio.sleep(next(self.delays))
            return first, (await self.predictor.acall(question="second")).answer

    recorded, trace = record(lambda: declaim.forward_all(Twice([0.01, 0.04]), [{}, {}]))
    with replay(trace):
        assert declaim.forward_all(Twice([0.04, 0.01]), [{}, {}]) == recorded


def test_cancelled_request_is_not_replayed(record):
    def raise_interrupt(request):
        raise KeyboardInterrupt

    def send_requests():
        with pytest.raises(KeyboardInterrupt):
            lm("hi")

    lm = make_function_lm(raise_interrupt)
    _, trace = record(send_requests)
    with replay(trace), pytest.raises(ReplayError, match="contains no requests"):
        lm("hi")


class Cart:
    def __init__(self):
        self.items = []
        self.tools = [Tool(self.add, repeatable=True), Tool(self.size, repeatable=True)]

    def add(self, item: str) -> str:
        """Put an item in the cart."""
        if item == "poison":
            raise ValueError("not sold here")
        self.items.append(item)
        return "added"

    def size(self) -> int:
        """How many items are in the cart."""
        return len(self.items)

    def run_agent(self, question, *calls):
        return Predict("question -> answer", tools=self.tools, lm=using_tools(*calls))(question=question).answer


SIZE = ("size", {})


def make_add_call(item):
    return "add", {"item": item}


def test_tools_are_served_without_running(record):
    calls = [SIZE, make_add_call("tea"), make_add_call("poison"), SIZE]
    recorded, trace = record(lambda: Cart().run_agent("?", *calls))
    assert recorded.startswith("0 added") and recorded.endswith("not sold here 1")
    cart = Cart()
    with replay(trace) as replayed:
        assert cart.run_agent("?", *calls) == recorded
    assert (cart.items, replayed.served) == ([], 9)
    with replay(trace, run_tools=True) as replayed:
        assert cart.run_agent("?", *calls) == recorded
    assert (cart.items, replayed.served, replayed.live) == (["tea"], 5, 4)


def test_react_replays_without_its_tools(record):
    ticks = itertools.count(100)

    def clock() -> int:
        """The time."""
        return next(ticks)

    script = [
        {"next_thought": "Look.", "next_tool_name": "clock", "next_tool_args": {}},
        {"next_thought": "Done.", "next_tool_name": "finish", "next_tool_args": {"answer": "100"}},
    ]
    agent = declaim.ReAct("question -> answer", [clock])
    recorded, trace = record(lambda: agent(question="time?"), DummyLM(script))
    with replay(trace):
        assert agent(question="time?") == recorded
    assert (recorded.answer, next(ticks)) == ("100", 101)


def test_until_divergence_goes_live_from_first_change(record):
    step = Predict("question -> answer")
    _, trace = record(lambda: [step(question=question) for question in "abc"])
    with context(lm=make_counting_lm("live")), replay(trace, mode="until_divergence") as replayed:
        answers = [step(question=question).answer for question in "aXc"]
    assert (answers, replayed.served, replayed.live) == (["reply 1", "live 1", "live 2"], 1, 2)


def test_until_divergence_serves_first_step_of_program_whose_second_changed(record):
    program = Pipeline()
    rows = [{"question": str(n)} for n in range(30)]
    _, trace = record(lambda: program.batch(rows, 4))
    program.polish.instruction = "Be brief."
    with context(lm=make_counting_lm("live")), replay(trace, mode="until_divergence") as replayed:
        results = program.batch(rows, 4)
    assert (replayed.served, replayed.live) == (30, 30)
    assert all(result.answer.startswith("live") for result in results)


def test_changed_row_of_evaluation_leaves_others_served(record):
    def evaluate_questions(questions):
        rows = [{"question": question} for question in questions]
        return declaim.Evaluate(devset=rows, metric=lambda example, pred: pred.answer.startswith("reply"))(Pipeline())

    _, trace = record(lambda: evaluate_questions("abcd"))
    with context(lm=make_counting_lm("live")), replay(trace, mode="until_divergence") as replayed:
        assert evaluate_questions("Xbcd").score == 75
    assert (replayed.served, replayed.live) == (6, 2)


def test_no_stale_tool_result_is_served_once_tool_has_run(record):
    def run_two_sessions(cart, question, *calls):
        async def run_in_separate_threads():
            await asyncio.to_thread(cart.run_agent, question, *calls)
            return await asyncio.to_thread(cart.run_agent, "how many?", SIZE)

        return asyncio.run(run_in_separate_threads())

    recorded, trace = record(lambda: run_two_sessions(Cart(), "buy one", make_add_call("tea")))
    with replay(trace, mode="until_divergence"):
        assert (recorded, run_two_sessions(Cart(), "buy two", make_add_call("tea"), make_add_call("jam"))) == ("1", "2")


def test_recorded_error_type_cannot_execute_code(tmp_path):
    def raise_server_error(request):
        raise declaim.LMServerError("print('ran')")

    lm, path = make_function_lm(raise_server_error), tmp_path / "t.jsonl"
    with capture(path), pytest.raises(declaim.LMServerError):
        lm("hi")
    path.write_text(path.read_text().replace(json.dumps("LMServerError"), json.dumps("exec")))
    with replay(path), pytest.raises(declaim.LMError, match="exec: "):
        lm("hi")


def test_unknown_replay_mode_is_rejected():
    with pytest.raises(declaim.ConfigurationError, match="until_divergence"):
        replay(declaim.Trace(), mode="loose")
