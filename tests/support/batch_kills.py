"""Run a two-step program with `declaim run --batch`, and kill it with SIGKILL at each stage of each round."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from typing import NamedTuple

import psutil
from support.batch_server import MOCK_APIS
from support.command_line import read_table, write_table
from support.http_stub import StubResponse

PROGRAM = """
import os
import signal

import declaim
from declaim.lm.batch import jobs

jobs.LISTING_DELAY_SECONDS = 0  # the loopback server lists a job as soon as it exists


class TwoSteps(declaim.Module):
    def __init__(self):
        self.first = declaim.Predict("text -> answer")
        self.second = declaim.Predict("draft -> answer")

    def forward(self, text: str):
        draft = self.first(text=text).answer
        check_kill_point(draft)
        result = self.second(draft=draft)
        check_kill_point(result.answer)
        return result


def check_kill_point(answer):
    if answer == os.environ["KILL_AT_ANSWER"]:
        os.kill(os.getpid(), signal.SIGKILL)


program = TwoSteps()
"""
STAGES = ("upload", "before_create", "create", "poll", "download", "rows")


class KillReport(NamedTuple):
    kill_count: int
    correct_row_count: int
    peak_bytes: int
    cpu_seconds: float


def append_step(prompt):
    """Answer the value `v7` with `v7+`."""
    return json.dumps({"answer": re.search(r"\bv\d+\+*", prompt)[0] + "+"})


def run_with_kills(directory, server, api, row_count, kill_points):
    """Repeat one command until it succeeds. `kill_points` are (stage, round) pairs, in chronological order."""
    (directory / "steps.py").write_text(PROGRAM)
    write_table(directory / "rows.csv", ["text"], *([f"v{index}"] for index in range(row_count)))
    api_base = f"{server.url}/v1" if api == "chat" else server.url
    command = [sys.executable, "-m", "declaim", "run", "steps.py:program", "--data", "rows.csv", "--out", "out.csv"]
    command += ["--batch", "--lm", MOCK_APIS[api].model, "--api-base", api_base, "--api-key-env", "BATCH_KEY"]
    peak_bytes = 0
    initial_times = os.times()
    for stage, round_number in [*kill_points, (None, 0)]:
        kill_answer = f"v{row_count // 2}" + "+" * round_number if stage == "rows" else ""
        environment = {**os.environ, "BATCH_KEY": "dummy-key", "KILL_AT_ANSWER": kill_answer}
        with subprocess.Popen([*command, "--quiet"], cwd=directory, env=environment) as process:

            def kill_at_stage(event, stage=stage, process=process):
                if event != stage:
                    return None
                os.kill(process.pid, 9)
                time.sleep(0.05)
                return StubResponse(fault="reset")

            server.on_event = kill_at_stage
            peak_bytes = max(peak_bytes, measure_peak_memory(process))
        assert process.returncode == (-9 if stage else 0), (stage, round_number, process.returncode)
    _, *rows = read_table(directory / "out.csv")
    correct_row_count = sum(row[:2] == [f"v{index}", f"v{index}++"] for index, row in enumerate(rows))
    cpu_seconds = sum(os.times()[2:4]) - sum(initial_times[2:4])  # of the child processes
    return KillReport(len(kill_points), correct_row_count, peak_bytes, cpu_seconds)


def measure_peak_memory(process):
    """Sample the resident size until `process` exits. Its `ru_maxrss` would start at this process's size."""
    peak_bytes = 0
    while process.poll() is None:
        time.sleep(0.02)
        with suppress(psutil.Error):
            peak_bytes = max(peak_bytes, psutil.Process(process.pid).memory_info().rss)
    return peak_bytes


def list_kill_points(api):
    """Return every stage of both rounds. Anthropic has no upload."""
    stages = [stage for stage in STAGES if stage != "upload" or api != "anthropic"]
    return [(stage, round_number) for round_number in (1, 2) for stage in stages]
