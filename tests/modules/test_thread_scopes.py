"""Scopes in the threads and pools that users start."""

import asyncio
import contextvars
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest

import declaim


def create_lm(answer):
    return declaim.DummyLM(lambda messages: {"answer": answer})


def get_answer(question="q"):
    return declaim.Predict("question -> answer")(question=question).answer


@pytest.fixture(autouse=True)
def configure_default_lm():
    declaim.configure(lm=create_lm("default"))


def run_thread(daemon):
    answers = []
    thread = threading.Thread(target=lambda: answers.append(get_answer()), daemon=daemon)
    thread.start()
    thread.join()
    return answers[0]


async def run_in_executor():
    return await asyncio.get_running_loop().run_in_executor(None, get_answer)


def test_scope_follows_threads_and_executors():
    with declaim.context(lm=create_lm("private")):
        assert [run_thread(False), run_thread(True), asyncio.run(run_in_executor())] == ["private"] * 3


@pytest.mark.parametrize("pool_class", [ThreadPoolExecutor, ThreadPool])
def test_reused_pool_thread_has_only_the_scope_of_its_task(pool_class):
    with declaim.context(lm=create_lm("first")):
        pool = pool_class(1)
        assert list(pool.map(get_answer, "a")) == ["first"]
    with pool:
        assert list(pool.map(get_answer, "a")) == ["default"]
        with declaim.context(lm=create_lm("second")):
            assert list(pool.map(get_answer, "a")) == ["second"]


def test_finite_work_keeps_a_scope_that_has_ended():
    has_ended, answers = threading.Event(), []

    def answer_later():
        has_ended.wait()
        answers.extend([get_answer(), run_thread(True)])

    with ThreadPoolExecutor(1) as pool:
        with declaim.context(lm=create_lm("private")):
            thread = threading.Thread(target=answer_later)
            thread.start()
            pool.submit(answer_later)
        has_ended.set()
    thread.join()
    assert answers == ["private"] * 4


@pytest.mark.parametrize(("daemon", "queue_class"), [(True, queue.Queue), (False, queue.Queue)])
def test_worker_thread_leaves_each_scope_when_it_ends(daemon, queue_class):
    jobs, answers = queue_class(), queue.SimpleQueue()

    def process_jobs():
        while jobs.get():
            with declaim.context(cache=False):
                answers.put(get_answer())

    def submit_job():
        jobs.put(True)
        return answers.get(timeout=30)

    try:
        with declaim.context(lm=create_lm("outer")):
            with declaim.context(lm=create_lm("inner")), declaim.Budget(lm_calls=1) as budget:
                threading.Thread(target=process_jobs, daemon=daemon).start()
                assert submit_job() == "inner"
            assert submit_job() == "outer"
        assert (submit_job(), budget.spent.lm_calls) == ("default", 1)
    finally:
        jobs.put(False)


def test_unrelated_threads_and_variables_are_unaffected():
    is_in_scope, answers = threading.Event(), []
    variable = contextvars.ContextVar("variable", default="unset")
    thread = threading.Thread(target=lambda: is_in_scope.wait() and answers.append(get_answer()))
    thread.start()
    with ThreadPoolExecutor(1) as pool, declaim.context(lm=create_lm("private")):
        pool.submit(int).result()
        variable.set("set")
        is_in_scope.set()
        thread.join()
        assert (answers, pool.submit(variable.get).result()) == (["default"], "unset")
        assert contextvars.Context().run(run_thread, False) == "default"


class Fanout(declaim.Module):
    def __init__(self):
        self.ask = declaim.Predict("question -> answer")

    def forward(self, question):
        with ThreadPoolExecutor(4) as pool:
            predictions = list(pool.map(lambda index: self.ask(question=f"{question}{index}"), range(5)))
        return predictions[0]


def test_usage_budget_and_replay_include_pool_tasks():
    program = Fanout()
    assert program(question="q").metadata.usage.requests == 5
    with pytest.raises(declaim.BudgetExceeded), declaim.Budget(lm_calls=2) as budget:
        program(question="q")
    assert budget.spent.lm_calls == 2
    with declaim.capture() as trace:
        program(question="q")
    with declaim.replay(trace) as replay, declaim.Budget(lm_calls=0):
        program(question="q")
    assert (replay.served, replay.live) == (5, 0)


def test_worker_thread_leaves_the_call_that_started_it():
    jobs, answers = queue.Queue(), queue.Queue()

    class Starter(declaim.Module):
        def forward(self):
            threading.Thread(target=lambda: answers.put(get_answer(jobs.get()))).start()

    starter = Starter()
    starter()
    jobs.put("another caller's question")
    assert (answers.get(timeout=30), len(starter.history)) == ("default", 0)


def test_standard_library_is_patched_by_the_first_scope():
    script = """
import threading, declaim
start = threading.Thread.start
declaim.Predict("q -> a", lm=declaim.DummyLM([{"a": "x"}]))(q="q")
assert threading.Thread.start is start
with declaim.context():
    assert threading.Thread.start is not start
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("daemon", [False, True])
def test_thread_keeps_scope_after_block_ends(daemon):
    declaim.configure(lm=declaim.DummyLM([{"answer": "configured"}]))
    block_ended = threading.Event()
    answers = []

    def call_after_block():
        block_ended.wait()
        answers.append(declaim.Predict("question -> answer")(question="Why?").answer)

    with declaim.context(lm=declaim.DummyLM([{"answer": "scoped"}])):
        thread = threading.Thread(target=call_after_block, daemon=daemon)
        thread.start()
    block_ended.set()
    thread.join()
    assert answers == ["scoped"]
