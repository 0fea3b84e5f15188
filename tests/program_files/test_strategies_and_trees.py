import pytest
from pydantic import BaseModel
from support.program_files import build_one_step_file

import declaim
from declaim import BestOfN, ChainOfThought, DataError, DummyLM, InputField, OutputField, Predict, Program, Refine


def score_brevity(inputs, result):
    return 1 / len(result.answer)


def test_best_of_step_returns_highest_reward_attempt():
    text = build_one_step_file(step="best_of: {n: 4, reward: score_brevity, threshold: 1}")
    lm = DummyLM([{"answer": "long"}, {"answer": "a"}, {"answer": "b"}])
    program = Program.from_text(text, functions=[score_brevity], lm=lm)
    assert (program(question="q").answer, len(lm.history), program.needs["functions"]) == ("a", 2, ["score_brevity"])


def test_refine_step_receives_feedback():
    lm = DummyLM([{"answer": "long"}, {"discussion": "", "advice": {"self": "One letter."}}, {"answer": "a"}])
    program = Program.from_text(
        build_one_step_file(step="refine: {n: 2, reward: score_brevity}"), functions=[score_brevity], lm=lm
    )
    assert program(question="q").answer == "a"
    assert "One letter." in str(lm.history[-1]["messages"])


@pytest.mark.parametrize(
    ("step", "expected_message"),
    [
        ("best_of: {n: 2, reward: other}", "line 11: steps.ask.best_of.reward: the file uses the function 'other'"),
        ("best_of: {n: 2, reward: len}", "line 11: .* cannot accept the two arguments"),
        ("best_of: {n: 0, reward: score_brevity}", "line 11: steps.ask.best_of.n"),
        ("best_of: {n: 2, reward: score_brevity}\n    refine: {n: 2, reward: score_brevity}", "line 12: .* not both"),
    ],
)
def test_invalid_strategy_error_reports_line(step, expected_message):
    with pytest.raises(DataError, match=expected_message):
        Program.from_text(build_one_step_file(step=step), functions=[score_brevity, len])


@pytest.mark.parametrize("strategy", [BestOfN, Refine])
def test_strategy_exports_with_learned_state(strategy):
    program = Program.from_module(strategy(ChainOfThought("question -> answer"), 3, score_brevity, 0.5, fail_count=1))
    optimized = declaim.LabeledFewShot(k=1).compile(program, trainset=[{"question": "q", "answer": "a"}])
    reloaded = Program.from_text(optimized.to_text(), functions=[score_brevity])
    step = reloaded.steps["main"]
    assert (type(step), step.N, step.threshold, step.fail_count, step.reward_fn) == (strategy, 3, 0.5, 1, score_brevity)
    assert step.module.predict.demos[0].answer == "a"
    assert reloaded.content_hash == optimized.content_hash != program.content_hash


class Node(BaseModel):
    name: str
    children: list[Node] = []
    sibling: Node | None = None


class Outline(declaim.Signature):
    text: str = InputField()
    tree: Node = OutputField()


def test_recursive_record_exports_and_validates_every_level():
    tree = {"name": "a", "children": [{"name": "b", "sibling": {"name": "007"}}]}
    original = Predict(Outline, demos=[{"text": "t", "tree": Node(**tree)}], max_repairs=0)
    text = Program.from_module(original).to_text()
    program = Program.from_text(text)
    lm = DummyLM([{"tree": tree}, {"tree": tree}, {"tree": {"name": "a", "children": [{"children": []}]}}])
    with declaim.context(lm=lm):
        assert (
            program(text="x").tree.children[0].sibling.name == original(text="x").tree.children[0].sibling.name == "007"
        )
        with pytest.raises(declaim.AdapterParseError, match="name"):
            program(text="x")
    assert (program.to_text(), lm.history[0]["messages"]) == (text, lm.history[1]["messages"])


def test_recursive_records_are_isolated_between_files():
    for field in ("first", "second"):
        top = f"types: {{Node: {{fields: {{{field}: int, next: {{type: Node | None, default: null}}}}}}}}"
        lm = DummyLM([{"answer": {field: 1, "next": {field: 2}}}])
        answer = Program.from_text(build_one_step_file("answer: Node", top=top), lm=lm)(question="q").answer
        assert (type(answer.next), getattr(answer.next, field)) == (type(answer), 2)


@pytest.mark.parametrize(
    ("types", "expected_message"),
    [
        ("{A: {fields: {a: A}}}", "recurses infinitely"),
        ("{A: {fields: {b: B}}, B: {fields: {a: A | None}}}", "contains itself"),
        ("{A: {fields: {a: {type: 'list[A]', default: [{a: []}]}}}}", "types.A.fields.a.default"),
    ],
)
def test_unsupported_type_cycles_are_rejected(types, expected_message):
    with pytest.raises(DataError, match=expected_message):
        Program.from_text(build_one_step_file("answer: A", top=f"types: {types}"))
