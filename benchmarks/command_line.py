"""The `declaim` command in a new process: its start-up, and large tables. The model is a stub on loopback."""

import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import OFFLINE_ENVIRONMENT, print_table
from stub import serve_stub

DECLAIM = [sys.executable, "-m", "declaim"]


def measure_process(command: list[str], *, exit_code: int = 0) -> tuple[float, float, float]:
    """Return a process's seconds, CPU seconds and peak memory in MB."""
    started = time.perf_counter()
    process = subprocess.Popen(
        command, env=os.environ | OFFLINE_ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != exit_code:
        raise RuntimeError(f"{' '.join(command)} ended with {process.returncode}")
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak


def measure_startup() -> None:
    rows = []
    for name, command in [("python -c pass", [sys.executable, "-c", "pass"]), ("declaim --help", [*DECLAIM, "--help"])]:
        seconds, cpu, _ = map(statistics.median, zip(*(measure_process(command) for _ in range(9)), strict=True))
        rows.append([name, 1000 * seconds, 1000 * cpu])
    print_table("Start-up", ["command", "ms", "CPU ms"], rows)


def measure_tables(directory: Path) -> None:
    rows = []
    with serve_stub() as url:
        for count, is_resumed in [(10_000, False), (100_000, False), (10_000, True)]:
            data_path = directory / "in.csv"
            output_path = directory / f"out-{count}-{is_resumed}.csv"
            with data_path.open("w") as file:
                file.write("id,question\n")
                file.writelines(f"{n},tag-{n} Where is the parcel that I ordered last week?\n" for n in range(count))
            command = [*DECLAIM, "run", "question -> answer", "--data", str(data_path), "--out", str(output_path)]
            command += ["--lm", "openai/stub", "--api-base", url]
            if is_resumed:
                measure_process([*command, "--max-calls", str(count - 1)], exit_code=4)
            seconds, cpu, peak = measure_process(command)
            with output_path.open(newline="") as file:
                if sum(f"tag-{n}" in row["answer"] for n, row in enumerate(csv.DictReader(file))) != count:
                    raise RuntimeError(f"{output_path} does not hold each row's own answer")
            rows.append([f"{count:,}{', resumed at the end' * is_resumed}", seconds, 1e6 * cpu / count, peak])
    print_table("declaim run --data --out", ["rows", "seconds", "CPU µs a row", "peak MB"], rows)


if __name__ == "__main__":
    measure_startup()
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_tables(Path(temporary_directory))
