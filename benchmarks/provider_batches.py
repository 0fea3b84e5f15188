"""`declaim run --batch` on a two-step program, killed at every stage of both rounds, against a loopback batch API."""

import argparse
import sys
import tempfile
from pathlib import Path

from harness import print_table

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.batch_kills import STAGES, append_step, list_kill_points, run_with_kills
from support.batch_server import BatchServer


def measure_run(api: str, row_count: int, stages: list[str]) -> list[object]:
    kill_points = [point for point in list_kill_points(api) if point[0] in stages]
    with tempfile.TemporaryDirectory() as directory, BatchServer(append_step) as server:
        report = run_with_kills(Path(directory), server, api, row_count, kill_points)
    return [
        api,
        report.kill_count,
        report.correct_row_count,
        " + ".join(map(str, server.job_sizes)),
        server.billed.total() - len(server.billed),
        report.peak_bytes / 1e6,
        report.cpu_seconds,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--api", nargs="+", default=["chat", "anthropic", "gemini"])
    parser.add_argument("--stages", nargs="*", choices=STAGES, default=STAGES, help="when to kill, in each round")
    options = parser.parse_args()
    header = ["API", "Kills", "Correct rows", "Job sizes", "Requests billed twice", "Peak MB", "CPU seconds"]
    rows = [measure_run(api, options.rows, options.stages) for api in options.api]
    print_table(f"{options.rows:,} rows of a two-step program", header, rows)


if __name__ == "__main__":
    main()
