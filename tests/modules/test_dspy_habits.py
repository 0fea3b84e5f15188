"""Compatibility with common DSPy idioms."""

import asyncio
import copy
import functools

import pytest

import declaim as dspy
from declaim import DummyLM

ROW = dspy.Example(question="q", answer="label").with_inputs("question")


class QA(dspy.Module):
    def __init__(self):
        self.ask = dspy.ChainOfThought("question -> answer")

    def forward(self, question):
        return self.ask(question=question)


@pytest.fixture(autouse=True)
def model():
    with dspy.context(lm=DummyLM(lambda messages: {"reasoning": "r", "answer": messages[-1]["content"]})):
        yield


class OverridesCall(QA):
    def __call__(self, *args, **kwargs):
        return dspy.Prediction(answer=super().__call__(*args, **kwargs).answer.upper())


class OverridesCallAsync(OverridesCall):
    async def aforward(self, question):
        return await self.ask.acall(question=question)


class OnlyCall(dspy.Module):
    def __call__(self, question):
        return dspy.Prediction(answer=question.upper())


@pytest.mark.parametrize("kind", [OverridesCall, OverridesCallAsync, OnlyCall])
def test_overridden_call_is_never_bypassed(kind):
    program = kind()
    assert program("q").answer == program.batch([{"question": "q", "answer": "label"}])[0].answer == "Q"
    assert list(program.stream("q"))[-1].answer == program.map(lambda out: out.answer)("q") == "Q"
    assert asyncio.run(dspy.asyncify(program)("q")).answer == "Q"


def test_parallel_runs_pairs_in_order():
    qa = QA()
    pairs = [(qa, ROW), (qa, {"question": "b"}), (qa, ("c",)), (lambda question: qa(question), ROW), (qa, {"x": 1})]
    *answers, failure = dspy.Parallel(num_threads=2)(pairs)
    assert [answer.answer for answer in answers] == ["q", "b", "c", "q"] and isinstance(failure, TypeError)
    with pytest.raises(dspy.InputError, match="not a str"):
        dspy.Parallel()([(qa, "q")])


def test_track_usage_totals_only_its_block():
    qa = QA()
    with dspy.track_usage() as tracker:
        one = qa("q").get_lm_usage()["dummy"]
        qa.batch([ROW, ROW])
    qa("q")
    assert tracker.get_total_tokens() == {"dummy": {name: 3 * count for name, count in one.items()}}


def test_sub_module_traversal_and_reset_copy(capsys):
    qa = QA()
    qa.ask.demos, qa.ask.lm = [ROW], dspy.settings.lm
    assert qa.named_parameters() == [("ask.predict", *qa.parameters())]
    assert [name for name, _ in qa.named_sub_modules()] == ["self", "self.ask", "self.ask.predict"]
    fresh = qa.reset_copy()
    assert (fresh.ask.demos, fresh.ask.lm, qa.ask.demos) == ([], None, [ROW])
    qa("my own question")
    QA()("another module's")
    qa.inspect_history()
    assert "my own question" in capsys.readouterr().out


def test_assigning_compiled_freezes_module():
    outer = QA()
    outer.inner = QA()
    outer.inner._compiled = True
    tuned = dspy.LabeledFewShot(k=1).compile(outer, trainset=[ROW])
    assert (len(tuned.ask.demos), len(tuned.inner.ask.demos)) == (1, 0)


@pytest.mark.parametrize("step", [1, -1])
def test_deepcopy_preserves_sharing_between_programs(step):
    qa = QA()
    program_copy, ask = copy.deepcopy([qa, qa.ask][::step])[::step]
    assert program_copy.ask is ask and ask is not qa.ask


@pytest.mark.parametrize("rows", [{"answer": ["3", "2", "2"]}, [{"answer": digit} for digit in "322"]])
def test_prediction_from_completions(rows):
    made = dspy.Prediction.from_completions(rows)
    assert (made.answer, made.completions.answer, dspy.majority(made).answer) == ("3", ["3", "2", "2"], "2")


def test_attribute_may_shadow_module_method():
    qa = QA()
    qa.input_names = qa.parameters = ["mine"]
    with dspy.context(callbacks=[dspy.BaseCallback()]):
        assert qa("q").answer == "q"


def test_copy_keeps_attributes_omitted_by_getstate():
    class Connected(QA):
        def __getstate__(self):
            return {**vars(self), "client": None}

    program = Connected()
    program.client = object()
    assert program.deepcopy().client is program.client


def test_decorator_may_make_forward_async():
    def make_async(function):
        @functools.wraps(function)
        async def call_function(*args):
            return function(*args)

        return call_function

    class Echo(dspy.Module):
        @make_async
        def forward(self, question):
            return question

    assert Echo()("q") == "q"
