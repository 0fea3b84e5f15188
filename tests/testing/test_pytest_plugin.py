import os
import subprocess
import sys

import pytest

TESTS = """
import contextvars
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import declaim

def model(messages):
    with open("requests", "a") as log:
        log.write(".")
    return {"answer": os.environ.get("ANSWER", "yes")}

ask = declaim.Predict("question -> answer", lm=declaim.DummyLM(model))
QUESTION = os.environ.get("QUESTION", "Is it so?")

@pytest.mark.parametrize("case", ["a/b", "A/B"])
def test_plain(lm_recording, case):
    assert ask(question=QUESTION + case).answer == "yes"
    assert len(lm_recording.spans) == 1

@pytest.mark.asyncio
async def test_async(lm_recording):
    assert (await ask.acall(question=QUESTION)).answer == "yes"

def test_judged(lm_recording):
    judge = lambda example, pred: ask(question="Right?").answer == "yes"
    assert declaim.Evaluate(devset=[{"question": QUESTION}], metric=judge)(ask).score == 100

def test_swallowed_error(lm_recording):
    with suppress(Exception):
        ask(question=QUESTION)

def test_threaded(lm_recording):
    with ThreadPoolExecutor() as pool:
        pool.submit(contextvars.Context().run, ask, question=QUESTION).result()
"""


@pytest.fixture
def run_pytest(tmp_path):
    """Return a function that runs pytest on a sample project, and returns the exit code, stdout and request count."""
    (tmp_path / "test_app.py").write_text(TESTS)

    def run_pytest(select, *arguments, **variables):
        (tmp_path / "requests").write_text("")
        environment = {**os.environ, "CI": "", "PYTEST_ADDOPTS": "", **variables}
        command = [sys.executable, "-m", "pytest", "-qk", select, "-p", "no:hypothesispytest", *arguments]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return process.returncode, process.stdout, len((tmp_path / "requests").read_text())

    return run_pytest


def read_recordings(directory):
    return {path.name.lower(): path.read_bytes() for path in directory.glob("recordings/test_app/*")}


def test_fixture_records_once_then_replays_until_lm_record(run_pytest, tmp_path):
    assert run_pytest("not threaded")[::2] == (0, 6)
    first = read_recordings(tmp_path)
    assert len(first) == 5 and "test_async.jsonl" in first
    assert run_pytest("not threaded", CI="true", ANSWER="no")[::2] == (0, 0)

    code, output, requests = run_pytest("async or swallowed_error", QUESTION="Is it still so?")
    assert (code, requests) == (1, 0)
    assert "Is it still so?" in output and "--lm-record" in output and "ReplayError was caught" in output

    assert run_pytest("async", "--lm-record", ANSWER="no")[::2] == (1, 1)
    assert read_recordings(tmp_path) == first
    assert run_pytest("async", "--lm-record", QUESTION="Is it still so?")[::2] == (0, 1)
    assert b"still" in read_recordings(tmp_path)["test_async.jsonl"]


def test_failed_test_is_not_recorded_and_unscoped_thread_sends_no_request(run_pytest, tmp_path):
    code, output, requests = run_pytest("async or threaded", ANSWER="no")
    assert (code, requests, read_recordings(tmp_path)) == (1, 1, {})
    assert "2 failed" in output and "copy_context" in output


def test_missing_recording_in_ci_fails_without_requests(run_pytest):
    code, output, requests = run_pytest("async", CI="true")
    assert (code, requests) == (1, 0)
    assert "There is no recording" in output


def test_plugin_import_does_not_import_pydantic():
    script = "import sys, declaim.testing.pytest_plugin; sys.exit(any('pydantic' in name for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
