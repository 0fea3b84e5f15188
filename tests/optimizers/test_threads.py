"""Programs that start their own threads."""

import asyncio
import contextvars
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import quiz
from support.quiz import build_rows, configure_model, run_optimizer

import declaim
from declaim import Budget, report_of

for_each_optimizer = pytest.mark.parametrize("name", [*quiz.OPTIMIZERS, "BootstrapFewShot"])


def is_correct_by_hash(messages):
    return zlib.crc32(str(messages).encode()) % 3 == 0


class ThreadedProgram(quiz.TwoSteps):
    """`TwoSteps`, with the second step on another thread."""

    def forward(self, question):
        note = self.think(question=question).note
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.answer_question, question, note).result()

    def answer_question(self, question, note):
        return self.decide(question=question, note=note)


class ErrorSuppressingProgram(quiz.TwoSteps):
    def forward(self, question):
        note = self.think(question=question).note
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(self.decide, question=question, note=note)
            return declaim.Prediction() if future.exception() else future.result()


class ExecutorProgram(ThreadedProgram):
    async def aforward(self, question):
        note = (await self.think.acall(question=question)).note
        return await asyncio.get_running_loop().run_in_executor(None, self.answer_question, question, note)


def run_search(name, program, **options):
    model = configure_model(is_correct_by_hash)
    optimized = run_optimizer(name, program, trainset=build_rows(24), **options)
    return (
        optimized.dump_state(),
        report_of(optimized).candidates,
        report_of(optimized).spent.lm_calls,
        len(model.requests),
    )


@for_each_optimizer
@pytest.mark.parametrize("max_calls", [None, 45])
def test_threaded_program_gives_same_search_and_cost(name, max_calls):
    threaded, plain = (
        run_search(name, program_class(), budget=max_calls and Budget(lm_calls=max_calls))
        for program_class in (ThreadedProgram, quiz.TwoSteps)
    )
    assert threaded == plain


@pytest.mark.parametrize("program", [ErrorSuppressingProgram, ExecutorProgram])
def test_search_supports_suppressed_errors_and_executors(program):
    assert run_search("MIPROv2", program()) == run_search("MIPROv2", quiz.TwoSteps())


def test_thread_replies_are_stored_in_run_directory(tmp_path):
    first, second = (run_search("optimize", ThreadedProgram(), run_dir=tmp_path) for _ in range(2))
    assert second == (*first[:3], 0)


def test_thread_scopes_nest_inside_rollout_scopes():
    default, other, thread_budget, search_budget = (
        configure_model(),
        quiz.ScriptedModel(is_correct_by_hash),
        Budget(),
        Budget(),
    )

    class ScopedProgram(ThreadedProgram):
        def answer_question(self, question, note):
            with declaim.context(lm=other.lm), thread_budget:
                return super().answer_question(question, note)

    run_optimizer("BootstrapFewShotWithRandomSearch", ScopedProgram(), budget=search_budget)
    assert thread_budget.spent.lm_calls == len(other.requests) == search_budget.spent.lm_calls - len(default.requests)
    assert any(map(quiz.get_demo_numbers, other.requests))


def test_function_module_thread_receives_the_candidate():
    configure_model()
    step = quiz.build_student()

    @declaim.module
    def run_program(question):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(step, question=question).result()

    assert quiz.evaluate_program(run_optimizer("optimize", run_program)) == 100


def test_function_module_thread_works_with_copy_context():
    configure_model()
    step = quiz.build_student()

    @declaim.module
    def run_program(question):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, step, question=question).result()

    assert quiz.evaluate_program(run_optimizer("optimize", run_program)) == 100


@pytest.mark.parametrize("function_style", [False, True])
def test_student_serves_other_threads_during_search(function_style):
    configure_model()
    step, answers = quiz.build_student(), []
    student = declaim.module(lambda question: step(question=question)) if function_style else step

    def score_prediction(example, prediction):
        other = threading.Thread(target=lambda: answers.append(student(question="item 1").answer))
        other.start()
        other.join()
        return quiz.match_answer(example, prediction)

    assert quiz.evaluate_program(run_optimizer("optimize", student, metric=score_prediction)) == 100
    assert set(answers) == {"even"}
