"""Failures, label leakage and the scale of the metric must not affect which candidate wins."""

import contextlib

import pytest
from support import quiz
from support.quiz import build_rows, configure_model, run_optimizer

import declaim
from declaim import Budget, report_of

for_each_optimizer = pytest.mark.parametrize("name", quiz.OPTIMIZERS)


@for_each_optimizer
def test_failing_candidate_loses_under_negative_metric(name):
    def fail_modified_prompts(messages):
        if not quiz.is_proposal(messages) and quiz.has_instruction_or_demo(messages):
            raise declaim.LMRefusalError("no")

    configure_model(before_request=fail_modified_prompts)
    optimized = run_optimizer(name, metric=lambda example, prediction: quiz.match_answer(example, prediction) - 1.5)
    assert report_of(optimized).failed_rows > 0
    assert quiz.evaluate_program(optimized) == 50


@for_each_optimizer
def test_score_of_one_is_not_perfect_on_five_point_scale(name):
    configure_model()
    optimized = run_optimizer(
        name, metric=lambda example, prediction: 5 if quiz.match_answer(example, prediction) else 1
    )
    assert quiz.evaluate_program(optimized) == 100


def test_nearest_demos_exclude_source_row_when_inputs_are_rewritten():
    model = configure_model(lambda messages: quiz.get_item_number(messages[-1]) in quiz.get_demo_numbers(messages))
    step = quiz.build_student()
    report = report_of(run_optimizer("optimize", declaim.module(lambda question: step(question=f"{question}?"))))
    assert any(candidate.label.startswith("the nearest") for candidate in report.candidates)
    assert not any(map(model.answers_correctly, model.rollouts))


@pytest.mark.parametrize("name", [*quiz.OPTIMIZERS, "BootstrapFewShot"])
def test_server_outage_aborts_search_despite_program_fallback(name):
    def raise_server_error(_messages):
        raise declaim.LMServerError("down")

    model, step = configure_model(before_request=raise_server_error, num_retries=0), quiz.build_student()

    @declaim.module
    def run_program(question):
        with contextlib.suppress(declaim.LMError):
            return step(question=question)
        return declaim.Prediction(answer="even")

    with pytest.raises(declaim.EvaluationError, match="LMServerError: down"):
        run_optimizer(name, run_program, num_threads=1)
    assert len(model.rollouts) <= 10


@for_each_optimizer
def test_program_can_enforce_its_own_budget(name):
    configure_model()
    step = quiz.build_student()

    @declaim.module
    def run_program(question):
        answer = step(question=question)
        with contextlib.suppress(declaim.BudgetExceeded), Budget(lm_calls=0):
            step(question=f"{question}, again")
        return answer

    optimized = run_optimizer(name, run_program, trainset=build_rows(), budget=Budget(lm_calls=10_000))
    assert (quiz.evaluate_program(optimized), report_of(optimized).out_of_budget) == (100, False)


@for_each_optimizer
@pytest.mark.parametrize("max_calls", [0, 20])
def test_budget_exhaustion_suppressed_by_program_ends_search_cleanly(name, max_calls):
    model, step = configure_model(), quiz.build_student()

    @declaim.module
    def run_program(question):
        with contextlib.suppress(Exception):
            first = step(question=question)
            return step(question=f"{question}, given {first.answer}")
        return None

    report = report_of(run_optimizer(name, run_program, trainset=build_rows(200), budget=Budget(lm_calls=max_calls)))
    assert (report.out_of_budget, report.failed_rows) == (True, 0)
    assert len(model.requests) <= max_calls


def test_rows_with_equal_repr_remain_distinct():
    class Page:
        def __init__(self, text):
            self.text = text

        def __repr__(self):
            return "<Page>"

    configure_model()
    step = quiz.build_student()
    trainset = [{"page": Page(row.question), "answer": row.answer} for row in build_rows()]
    optimized = run_optimizer("optimize", declaim.module(lambda page: step(question=page.text)), trainset=trainset)
    assert (report_of(optimized).rows, optimized(Page("item 101")).answer) == (8, "odd")
