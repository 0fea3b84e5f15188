"""Behaviour that all searching optimizers share."""

import asyncio
import io
import itertools
import random
import sys
import threading
import time
import zlib

import pytest
from support import quiz
from support.quiz import build_rows, configure_model, run_optimizer

import declaim
from declaim import Budget, report_of

for_each_optimizer = pytest.mark.parametrize("name", quiz.OPTIMIZERS)
for_each_optimizer_and_bootstrap = pytest.mark.parametrize("name", [*quiz.OPTIMIZERS, "BootstrapFewShot"])


def is_correct_by_hash(messages):
    return zlib.crc32(str(messages).encode()) % 3 == 0


def build_hashed_proposal(messages):
    return quiz.build_proposal(messages, f"Rule {zlib.crc32(str(messages).encode())}.")


@for_each_optimizer_and_bootstrap
def test_result_improves_and_student_is_unmodified(name, tmp_path):
    configure_model()
    student, trainset = quiz.build_student(), build_rows()
    original_state = student.dump_state()
    optimized = run_optimizer(name, student, trainset=trainset)
    assert (student.dump_state(), student.frozen, student.history, trainset) == (
        original_state,
        False,
        [],
        build_rows(),
    )
    optimized.save(tmp_path / "state.json")
    assert (
        quiz.evaluate_program(student),
        quiz.evaluate_program(quiz.build_student().load(tmp_path / "state.json")),
    ) == (50, 100)


@for_each_optimizer_and_bootstrap
def test_two_step_program_improves_and_frozen_step_is_skipped(name):
    configure_model()
    student = quiz.TwoSteps()
    student.think.freeze()
    optimized = run_optimizer(name, student)
    assert optimized.think.dump_state() == student.think.dump_state()
    assert quiz.evaluate_program(optimized) == 100


@for_each_optimizer_and_bootstrap
def test_function_module_improves(name):
    configure_model()
    step = quiz.build_student()

    @declaim.module
    def run_program(question):
        return step(question=question)

    assert (quiz.evaluate_program(run_optimizer(name, run_program)), quiz.evaluate_program(run_program)) == (100, 50)


@for_each_optimizer
def test_identical_requests_for_row_are_deduplicated(name):
    model = configure_model(is_correct_by_hash, build_hashed_proposal)
    run_optimizer(name, quiz.TwoSteps(), **({"num_candidates": 1} if name == "SIMBA" else {}))
    sent = [str(messages) for messages in model.rollouts]
    assert len(sent) == len(set(sent)) > 20


def test_repeated_request_within_rollout_gets_new_sample():
    counter = itertools.count()
    declaim.configure(lm=declaim.DummyLM(lambda messages: {"answer": str(next(counter))}))
    ask, pairs = quiz.build_student(), []

    @declaim.module
    def call_twice(question):
        pairs.append((ask(question=question).answer, ask(question=question).answer))
        return declaim.Prediction(answer="even")

    run_optimizer("BootstrapFewShotWithRandomSearch", call_twice, trainset=build_rows(4))
    assert pairs and all(first != second for first, second in pairs)


@for_each_optimizer_and_bootstrap
@pytest.mark.parametrize("program", [quiz.build_student, quiz.TwoSteps])
def test_demos_exclude_scored_row(name, program):
    model = configure_model(is_correct_by_hash, build_hashed_proposal)
    student = program()
    student.predictors()[-1].demos = build_rows(2)
    run_optimizer(name, student, trainset=build_rows(8) + build_rows(4), valset=build_rows(8))
    assert any(map(quiz.get_demo_numbers, model.rollouts))
    assert not any(quiz.get_item_number(messages[-1]) in quiz.get_demo_numbers(messages) for messages in model.rollouts)


@for_each_optimizer_and_bootstrap
@pytest.mark.parametrize("max_calls", [0, 1, 7, 45])
def test_budget_limits_rollouts_proposals_and_judge_calls(name, max_calls):
    model = configure_model(is_correct_by_hash, build_hashed_proposal)
    judge, budget = quiz.build_student(), Budget(lm_calls=max_calls)

    def score_with_judge(example, prediction):
        judge(question=f"{example.question} gave {prediction.answer}")
        return quiz.match_answer(example, prediction)

    report = report_of(run_optimizer(name, metric=score_with_judge, budget=budget))
    assert len(model.requests) == budget.spent.lm_calls == report.spent.lm_calls <= max_calls
    assert report.out_of_budget or name == "BootstrapFewShot"


@for_each_optimizer
def test_small_budget_still_improves_score(name):
    model = configure_model()
    with Budget(lm_calls=70):
        optimized = run_optimizer(name, trainset=build_rows(300))
    assert len(model.requests) <= 70
    assert quiz.evaluate_program(optimized) == 100


@for_each_optimizer
def test_token_budget_overshoots_only_by_in_flight_request(name):
    configure_model(is_correct_by_hash, build_hashed_proposal)
    report = report_of(run_optimizer(name, budget=Budget(tokens=1500), num_threads=1))
    assert report.out_of_budget and 0 < report.spent.tokens < 1500 + 600


def test_rollout_that_suppresses_budget_error_is_not_scored():
    configure_model()
    step = quiz.build_student()

    @declaim.module
    def suppress_budget_error(question):
        try:
            return step(question=question)
        except declaim.BudgetExceeded:
            return declaim.Prediction(answer=quiz.get_parity(int(question.split()[1])))

    assert report_of(run_optimizer("GEPA", suppress_budget_error, budget=Budget(lm_calls=0))).candidates == []


@for_each_optimizer_and_bootstrap
@pytest.mark.parametrize("max_calls", [None, 60])
def test_seeded_search_is_independent_of_completion_order(name, max_calls):
    def run_search(**options):
        configure_model(
            is_correct_by_hash, build_hashed_proposal, before_request=lambda _: time.sleep(random.random() / 2000)
        )
        optimized = run_optimizer(
            name, quiz.TwoSteps(), trainset=build_rows(24), budget=max_calls and Budget(lm_calls=max_calls), **options
        )
        return optimized.dump_state(), report_of(optimized).candidates

    assert run_search(seed=3, num_threads=1) == run_search(seed=3, num_threads=16)


def test_different_seed_changes_result():
    configure_model()
    first, second = (run_optimizer("BootstrapFewShotWithRandomSearch", seed=seed).dump_state() for seed in (0, 1))
    assert first != second


def test_candidates_run_concurrently():
    barrier, numbers = threading.Barrier(6, timeout=60), itertools.count()
    configure_model(
        propose=lambda messages: quiz.build_proposal(messages, f"Rule {next(numbers)}."),
        before_request=lambda messages: messages[0]["content"].startswith("Rule") and barrier.wait(),
    )
    assert (
        len(report_of(run_optimizer("COPRO", trainset=build_rows(2), breadth=4, depth=1, num_threads=6)).candidates)
        == 4
    )


def test_race_eliminates_candidates_and_groups_rollouts_by_candidate():
    texts = iter([*(f"Rule {number}." for number in range(8)), quiz.EFFECTIVE_INSTRUCTION])
    model = configure_model(propose=lambda messages: quiz.build_proposal(messages, next(texts)))
    optimized = run_optimizer("COPRO", trainset=build_rows(200), breadth=10, depth=1, num_threads=1)
    prefixes = [messages[0]["content"] for messages in model.rollouts]
    assert optimized.instruction == quiz.EFFECTIVE_INSTRUCTION
    assert len(prefixes) < 0.25 * 10 * 200
    assert len(list(itertools.groupby(prefixes))) < len(prefixes) / 5


@for_each_optimizer_and_bootstrap
def test_search_continues_after_row_failure(name):
    def reject_first_row(messages):
        if not quiz.is_proposal(messages) and quiz.get_item_number(messages[-1]) == 0:
            raise declaim.LMInvalidRequestError("not this one")

    configure_model(before_request=reject_first_row)
    optimized = run_optimizer(name, trainset=build_rows(8))
    assert report_of(optimized).failed_rows > 0
    assert quiz.evaluate_program(optimized) == 100


@pytest.mark.parametrize("name", ["COPRO", "MIPROv2", "GEPA", "SIMBA", "optimize"])
@pytest.mark.parametrize(
    "invalid_reply", ["no JSON here, and {no} fields", {"proposed_instruction": " ", "summary": ""}]
)
def test_failed_proposal_is_skipped_and_counted(name, invalid_reply, caplog):
    configure_model(lambda _: False, lambda _: invalid_reply)
    if name in ("COPRO", "GEPA"):  # They have no other source of candidates.
        with pytest.raises(declaim.EvaluationError, match="proposals failed"):
            run_optimizer(name)
        return
    report = report_of(run_optimizer(name, **({"max_demos": 0} if name == "SIMBA" else {})))
    assert report.failed_proposals > 0 or isinstance(invalid_reply, str)
    assert report.candidates and ("proposal" in report.summary()) == bool(report.failed_proposals)
    assert caplog.text.count("A proposal failed") == bool(report.failed_proposals)


def create_failing_hook(error):
    def before_request(_messages):
        raise error

    return before_request


@for_each_optimizer_and_bootstrap
def test_auth_error_aborts_search_immediately(name):
    model = configure_model(before_request=create_failing_hook(declaim.LMAuthError("The key was rejected.")))
    with pytest.raises(declaim.LMAuthError, match="rejected"):
        run_optimizer(name, num_threads=1)
    assert len(model.requests) == 1


def test_proposer_auth_error_aborts_search():
    configure_model()
    with pytest.raises(declaim.LMAuthError):
        run_optimizer(
            "GEPA", reflection_lm=quiz.ScriptedModel(before_request=create_failing_hook(declaim.LMAuthError("no"))).lm
        )


@for_each_optimizer_and_bootstrap
@pytest.mark.parametrize("metric", [lambda example, prediction: example.missing, lambda example, prediction: "good"])
def test_metric_error_aborts_search_immediately(name, metric):
    model = configure_model()
    with pytest.raises(declaim.MetricError, match=r"missing|good"):
        run_optimizer(name, metric=metric, num_threads=1)
    assert len(model.rollouts) == 1


@for_each_optimizer_and_bootstrap
def test_server_outage_aborts_search(name):
    model = configure_model(before_request=create_failing_hook(declaim.LMServerError("down")), num_retries=0)
    with pytest.raises(declaim.EvaluationError, match="down"):
        run_optimizer(name, num_threads=1)
    assert len(model.rollouts) <= 10


def test_parse_errors_fixed_by_demos_do_not_abort_search():
    def answer_request(messages):
        readable = "item" in messages[-1]["content"] and len(messages) > 2
        return {"answer": quiz.get_parity(quiz.get_item_number(messages[-1]))} if readable else ""

    declaim.configure(lm=declaim.DummyLM(answer_request))
    assert quiz.evaluate_program(run_optimizer("optimize", trainset=build_rows(500))) == 100


def test_max_errors_aborts_search():
    declaim.configure(lm=declaim.DummyLM(lambda _: ""))
    with pytest.raises(declaim.EvaluationError, match="max_errors=2"):
        run_optimizer("BootstrapFewShot", max_errors=2)


def test_missing_extra_raises_before_any_request(monkeypatch):
    model = configure_model()
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(declaim.MissingExtraError, match=r"declaim\[mipro\]"):
        run_optimizer("MIPROv2")
    assert not model.requests


@for_each_optimizer_and_bootstrap
def test_program_without_tunable_predictors_is_rejected(name):
    frozen = quiz.TwoSteps()
    frozen.think.freeze(), frozen.decide.freeze()
    with pytest.raises(declaim.ConfigurationError, match=r"nothing to tune.*frozen"):
        run_optimizer(name, frozen)
    with pytest.raises(declaim.ConfigurationError, match=r"nothing to tune.*no predictor"):
        run_optimizer(name, declaim.module(lambda question: question))


@for_each_optimizer_and_bootstrap
def test_plan_is_printed_before_first_request(name, capsys):
    outputs = []
    model = configure_model(
        is_correct_by_hash, build_hashed_proposal, before_request=lambda _: outputs.append(capsys.readouterr().err)
    )
    report = report_of(run_optimizer(name, display_progress=True, num_threads=1))
    assert outputs[0] == report.plan + "\n"
    expected = int(report.plan.split("about ")[1].split()[0].replace(",", ""))
    assert expected / 4 < len(model.requests) < expected * 3


@for_each_optimizer_and_bootstrap
@pytest.mark.parametrize(
    "trainset",
    [
        build_rows(1, start=1),
        build_rows(2),
        build_rows(1, start=1) * 30,
        [{"question": f"item {n} \x00 é 漢", "answer": quiz.get_parity(n), "extra": {"n": [n]}} for n in range(12)],
        [row.copy(handle=threading.Lock()) for row in build_rows(12)],
    ],
    ids=["one", "two", "all alike", "dicts", "an uncopyable field"],
)
def test_small_and_irregular_trainsets_are_supported(name, trainset):
    configure_model()
    assert quiz.evaluate_program(run_optimizer(name, trainset=trainset)) >= 50


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run_optimizer("GEPA", trainset=[]), "trainset has no rows"),
        (lambda: run_optimizer("optimize", valset=[]), "valset has no rows"),
        (lambda: run_optimizer("optimize", budget=400), r"Budget\(lm_calls=400\)"),
        (lambda: run_optimizer("optimize", sead=1), "no option 'sead'"),
        (lambda: run_optimizer("optimize", lambda question: 1), "declaim.module"),
        (lambda: run_optimizer("optimize", quiz.TwoSteps), "Call the class"),
        (lambda: run_optimizer("COPRO", metric=None), "needs metric="),
        (lambda: run_optimizer("COPRO", breadth=1), "breadth must be"),
        (lambda: run_optimizer("COPRO", prompt_model="openai/x"), "must be an LM"),
        (lambda: run_optimizer("MIPROv2", auto="huge"), "auto must be one of 'light'"),
        (lambda: run_optimizer("GEPA", auto="light"), "only one of"),
        (lambda: run_optimizer("GEPA", component_selector="some"), "component_selector must be"),
        (lambda: report_of(quiz.build_student()), "no report"),
    ],
)
def test_invalid_argument_raises_before_any_request(call, message):
    model = configure_model()
    with pytest.raises(declaim.DeclaimError, match=message):
        call()
    assert not model.requests


async def test_optimize_supports_async_metric_in_running_loop():
    configure_model()

    async def score_prediction(example, prediction):
        await asyncio.sleep(0)
        return example.answer == prediction.answer

    assert quiz.evaluate_program(run_optimizer("optimize", quiz.TwoSteps(), metric=score_prediction)) == 100


def test_progress_bar_extends_past_estimate(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    model, step = configure_model(), quiz.build_student()
    repeating_program = declaim.module(lambda question: [step(question=question) for _ in range(20)].pop())
    run_optimizer("COPRO", repeating_program, trainset=build_rows(10), display_progress=True)
    calls, last = len(model.requests), sys.stderr.getvalue().split("\r")[-1]
    assert f"{calls}/{calls}" in last and "best 100.0 on" in last and f"{calls} calls" in last
