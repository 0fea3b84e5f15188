import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import quiz
from support.quiz import build_rows, configure_model, match_answer

import declaim
from declaim import BootstrapFewShot, Example, KNNFewShot, LabeledFewShot, Score

TOPICS = {
    "my card was declined at the shop": "card",
    "the parcel never arrived": "parcel",
    "how do I reset my password": "password",
    "我的密码忘记了": "password",
    "refunds take too long": "refund",
}
TICKETS = [Example(question=question, answer=answer).with_inputs("question") for question, answer in TOPICS.items()]


def get_demo_questions(predictor):
    return [demo["question"] for demo in predictor.demos]


def get_rendered_demos(program, question):
    return [message["content"] for message in program.build_chat(question=question)[1:-1:2]]


def embed_letter_counts(texts):
    return [[text.count(letter) for letter in "pz"] for text in texts]


def test_labeled_few_shot_uses_seeded_sample_or_first_rows():
    draws = [
        get_demo_questions(LabeledFewShot(3, seed=seed).compile(quiz.build_student(), trainset=build_rows()))
        for seed in (0, 0, 1)
    ]
    assert draws[0] == draws[1] != draws[2] and len(set(draws[0])) == 3
    first = LabeledFewShot(k=2).compile(quiz.build_student(), trainset=build_rows(), sample=False)
    assert (
        first.demos == build_rows(2)
        and type(first.demos[0]) is Example
        and first.demos[0].inputs().keys() == ["question"]
    )


def test_labeled_few_shot_skips_rows_with_invalid_types():
    trainset = [Example(question="a", answer="many").with_inputs("question"), {"question": "b", "answer": 2}]
    assert get_demo_questions(
        LabeledFewShot().compile(declaim.Predict("question -> answer: int"), trainset=trainset)
    ) == ["b"]


@pytest.mark.parametrize("optimizer", [LabeledFewShot(), KNNFewShot()])
def test_unlabeled_trainset_raises_data_error(optimizer):
    with pytest.raises(declaim.DataError, match=r"nothing to tune.*question -> answer"):
        optimizer.compile(quiz.build_student(), trainset=[{"question": "a", "label": "b"}])


def test_optimized_submodule_is_skipped():
    program = quiz.TwoSteps()
    program.think = LabeledFewShot(1).compile(quiz.build_student(), trainset=build_rows(1))
    optimized = LabeledFewShot(3).compile(program, trainset=build_rows(5, start=10))
    assert (get_demo_questions(optimized.think), len(optimized.decide.demos)) == (["item 0"], 3)


@pytest.mark.parametrize(
    ("question", "answer"),
    [("Card DECLINED again", "card"), ("no refund yet", "refund"), ("忘记密码", "password"), ("passwrod", "password")],
)
def test_nearest_demo_is_rendered_last(question, answer):
    nearest = get_rendered_demos(KNNFewShot(2, TICKETS).compile(quiz.build_student()), question)
    assert len(nearest) == 2 and TOPICS[nearest[-1]] == answer


def test_nearest_demos_exclude_identical_inputs():
    program = KNNFewShot(k=3).compile(quiz.build_student(), trainset=TICKETS[:1] * 100 + TICKETS)
    nearest = get_rendered_demos(program, TICKETS[0].question)
    assert len(nearest) == 3 and TICKETS[0].question not in nearest


def test_large_pool_matches_rare_word():
    pool = [{"question": f"please help me with order {number}", "answer": "x"} for number in range(8000)]
    program = KNNFewShot(k=1).compile(quiz.build_student(), trainset=pool)
    assert get_rendered_demos(program, "help with 7777 please") == ["please help me with order 7777"]


def test_nearest_demos_survive_saving_and_pickling(tmp_path):
    program = KNNFewShot(k=2).compile(quiz.build_student(), trainset=TICKETS)
    program.save(tmp_path / "knn.json")
    copies = [quiz.build_student().load(tmp_path / "knn.json"), pickle.loads(pickle.dumps(program))]
    assert [get_rendered_demos(copy, "lost parcel") for copy in copies] == [
        get_rendered_demos(program, "lost parcel")
    ] * 2


def test_custom_vectorizer_is_required_to_load(tmp_path):
    optimizer = KNNFewShot(k=1, vectorizer=embed_letter_counts)
    program = optimizer.compile(quiz.build_student(), trainset=[*TICKETS, {"question": "buzz", "answer": "bee"}])
    program.save(tmp_path / "knn.json")
    assert (
        get_rendered_demos(program, "zoo")
        == get_rendered_demos(optimizer.load(quiz.build_student(), tmp_path / "knn.json"), "zoo")
        == ["buzz"]
    )
    with pytest.raises(declaim.DataError, match="Pass embedder= to load"):
        quiz.build_student().load(tmp_path / "knn.json")


@pytest.mark.parametrize("embedder", [lambda texts: [[1.0]], lambda texts: texts, lambda texts: None])
def test_invalid_vectorizer_fails_at_compile(embedder):
    with pytest.raises(declaim.ConfigurationError, match="one vector"):
        KNNFewShot(vectorizer=embedder).compile(quiz.build_student(), trainset=TICKETS)


def test_version_1_pool_loads():
    program = quiz.build_student().load(Path(__file__).parents[1] / "fixtures" / "nearest_v1.json")
    assert get_rendered_demos(program, "lost parcel") == ["the parcel never arrived"]


def test_corrupt_pool_is_rejected():
    state = KNNFewShot().compile(quiz.build_student(), trainset=TICKETS).dump_state()
    state["predictors"]["self"]["nearest"]["k"] = "many"
    with pytest.raises(declaim.DataError, match="corrupt"):
        quiz.build_student().load_state(state)


def test_knn_with_metric_bootstraps_unlabeled_steps():
    configure_model(lambda _: False)
    assert KNNFewShot().compile(quiz.TwoSteps(), trainset=build_rows(6)).think.nearest is None
    optimized = KNNFewShot(metric=match_answer).compile(quiz.TwoSteps(), trainset=build_rows(6))
    assert len(get_rendered_demos(optimized.think, "item 99")) == 3


def test_bootstrap_keeps_accepted_runs_without_extra_requests():
    model = configure_model()
    optimizer = BootstrapFewShot(match_answer, max_bootstrapped_demos=3, max_labeled_demos=0)
    optimized = optimizer.compile(quiz.TwoSteps(), trainset=build_rows())
    assert get_demo_questions(optimized.think) == get_demo_questions(optimized.decide) == ["item 0", "item 2", "item 4"]
    assert optimized.decide.demos[0].note == "even" and len(model.requests) == 2 * 5


def test_bootstrap_pads_demos_with_labeled_rows():
    configure_model()
    optimized = BootstrapFewShot(max_bootstrapped_demos=2, max_labeled_demos=5).compile(
        quiz.build_student(), trainset=build_rows(6)
    )
    assert ["augmented" in demo for demo in optimized.demos] == [True, True, False, False, False]
    assert len(set(get_demo_questions(optimized))) == 5


def test_teacher_lm_is_not_used_by_judge_or_result():
    small, large, judge = configure_model(lambda _: False), quiz.ScriptedModel(lambda _: True), quiz.build_student()

    def score_prediction(example, prediction, trace):
        assert len(trace) == 1
        return judge(question=example.question) and match_answer(example, prediction)

    optimizer = BootstrapFewShot(score_prediction, teacher_settings={"lm": large.lm}, max_labeled_demos=0)
    optimized = optimizer.compile(quiz.build_student(), trainset=build_rows())
    assert (optimized.demos[1].answer, optimized.lm, len(large.requests), len(small.requests)) == ("odd", None, 4, 4)


def test_teacher_must_match_student_predictors():
    configure_model()
    optimizer = BootstrapFewShot(match_answer, max_labeled_demos=0)
    teacher = declaim.Predict("question -> answer", instruction=quiz.EFFECTIVE_INSTRUCTION)
    optimized = optimizer.compile(quiz.build_student(), teacher=teacher, trainset=build_rows())
    assert get_demo_questions(optimized)[1] == "item 1" and optimized.instruction != quiz.EFFECTIVE_INSTRUCTION
    with pytest.raises(declaim.ConfigurationError, match="teacher needs a predictor 'think'"):
        optimizer.compile(quiz.TwoSteps(), teacher=teacher, trainset=build_rows())


@pytest.mark.parametrize("key", ["name", "id"])
def test_step_credit_overrides_row_score(key):
    configure_model()

    def score_prediction(example, prediction, spans):
        (think,) = [span for span in spans if span.name == "think"]
        return Score(match_answer(example, prediction), credit={getattr(think, key): example.answer == "odd"})

    optimizer = BootstrapFewShot(score_prediction, max_bootstrapped_demos=2, max_labeled_demos=0)
    optimized = optimizer.compile(quiz.TwoSteps(), trainset=build_rows())
    assert (get_demo_questions(optimized.think), get_demo_questions(optimized.decide)) == (
        ["item 1", "item 3"],
        ["item 0", "item 2"],
    )


def test_bootstrap_honors_metric_threshold_and_max_rounds():
    declaim.configure(lm=declaim.DummyLM([{"answer": "0.4"}, {"answer": "0.9"}, {"answer": "0.1"}, {"answer": "0.2"}]))
    optimizer = BootstrapFewShot(
        lambda _, prediction: float(prediction.answer), metric_threshold=0.5, max_rounds=2, max_labeled_demos=0
    )
    assert [demo.answer for demo in optimizer.compile(quiz.build_student(), trainset=build_rows(2)).demos] == ["0.9"]


@pytest.mark.parametrize("seed", range(4))
def test_bootstrap_excludes_rejected_best_of_n_attempts(seed):
    declaim.configure(lm=declaim.DummyLM([{"answer": "no"}, {"answer": "even"}, {"answer": "never"}]))
    program = declaim.BestOfN(quiz.build_student(), 3, lambda _, prediction: prediction.answer == "even")
    optimized = BootstrapFewShot(match_answer, seed=seed).compile(program, trainset=build_rows(1))
    assert [demo.answer for demo in optimized.predictors()[0].demos] == ["even"]


def test_dspy_program_runs_with_only_imports_changed(shared):
    source = (shared / "dspy-files" / "06_bootstrap_save_load.py").read_text()
    source = re.sub(r"from dspy\S* import", "from declaim import", source)
    subprocess.run([sys.executable, "-c", source.replace("import dspy", "import declaim as dspy")], check=True)


def test_bootstrap_supports_module_with_only_call_method():
    class Program(declaim.Module):
        def __init__(self):
            self.solve = declaim.ChainOfThought("question -> answer")

        def __call__(self, question):
            return self.solve(question=question)

    quiz.configure_model()
    assert len(quiz.run_optimizer("BootstrapFewShot", Program(), max_labeled_demos=0).solve.demos) == 4


@pytest.mark.filterwarnings("ignore:.*called directly")
def test_optimize_supports_direct_forward_call():
    quiz.configure_model()
    step = quiz.build_student()
    program = declaim.module(lambda question: step.forward(question=question))
    assert (quiz.evaluate_program(quiz.run_optimizer("optimize", program)), quiz.evaluate_program(program)) == (100, 50)
