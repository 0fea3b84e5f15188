"""Searches that are killed or interrupted, each in a subprocess."""

import os
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from support import quiz

import declaim

THREADS = 4
SCRIPT = """
import os, sys, time, zlib
import declaim
from support import quiz

name, directory, stop_at, signal_number = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
log = os.open(f"{directory}/calls", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def record_request(messages):
    os.write(log, b".")
    if len(model.requests) >= stop_at > 0:
        if model.requests[stop_at - 1] is messages:
            os.kill(os.getpid(), signal_number)
        time.sleep(60)

def answers_correctly(messages):
    return zlib.crc32(str(messages).encode()) % 8 < 6 * quiz.has_instruction_or_demo(messages)

model = quiz.configure_model(answers_correctly, before_request=record_request)
budget = declaim.Budget(lm_calls=200)
options = {"run_dir": f"{directory}/run", "budget": budget, "num_threads": 4}
quiz.run_optimizer(name, trainset=quiz.build_rows(100), **options).save(f"{directory}/out")
"""


def run_search_process(name, directory, stop_at=0, signal_number=0):
    directory.mkdir(exist_ok=True)
    command = [sys.executable, "-c", SCRIPT, name, directory, str(stop_at), str(int(signal_number))]
    environment = os.environ | {"PYTHONPATH": str(Path(quiz.__file__).parents[1])}
    # A shell's background jobs ignore SIGINT, and their children inherit that.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    return subprocess.run(command, env=environment, capture_output=True, text=True, preexec_fn=restore)


def count_requests(directory):
    return (directory / "calls").stat().st_size


@pytest.mark.parametrize("name", ["optimize", "BootstrapFewShotWithRandomSearch", "GEPA"])
def test_sigkill_loses_only_in_flight_requests(name, tmp_path):
    uninterrupted, interrupted = tmp_path / "whole", tmp_path / "cut"
    assert run_search_process(name, uninterrupted).returncode == 0
    assert (
        run_search_process(name, interrupted, count_requests(uninterrupted) * 2 // 3, signal.SIGKILL).returncode
        == -signal.SIGKILL
    )
    assert run_search_process(name, interrupted).returncode == 0
    assert (
        (interrupted / "out").read_text()
        == (uninterrupted / "out").read_text()
        == (interrupted / "run" / "best.json").read_text()
    )
    assert count_requests(uninterrupted) < count_requests(interrupted) <= count_requests(uninterrupted) + THREADS


def test_sigint_leaves_best_state_on_disk(tmp_path):
    process = run_search_process("BootstrapFewShotWithRandomSearch", tmp_path, 100, signal.SIGINT)
    assert process.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in process.stderr and "best.json" in process.stderr
    assert quiz.build_student().load(tmp_path / "run" / "best.json").demos


@pytest.mark.parametrize("name", quiz.OPTIMIZERS)
def test_completed_search_reruns_without_requests(name, tmp_path):
    def run_search():
        model = quiz.configure_model(lambda messages: zlib.crc32(str(messages).encode()) % 3 == 0)
        optimized = quiz.run_optimizer(name, quiz.TwoSteps(), run_dir=tmp_path, budget=declaim.Budget(lm_calls=150))
        return len(model.requests), optimized.dump_state(), declaim.report_of(optimized)

    (request_count, state, first), (second_request_count, same_state, second) = run_search(), run_search()
    assert (second_request_count, same_state, second.resumed_calls, second.spent[:2]) == (
        0,
        state,
        request_count,
        first.spent[:2],
    )


def test_search_error_exposes_best_so_far():
    def exhaust_credit(_messages):
        if len(model.requests) > 70:
            raise declaim.LMBillingError("No credit is left.")

    model = quiz.configure_model(before_request=exhaust_credit)
    with pytest.raises(declaim.LMBillingError) as caught:
        quiz.run_optimizer("BootstrapFewShotWithRandomSearch", trainset=quiz.build_rows(100))
    assert caught.value.best_so_far.demos
