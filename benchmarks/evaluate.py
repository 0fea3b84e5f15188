"""The CPU time of `Evaluate` on an instant model, beside DSPy's. Each measurement runs in a new process."""

import json
import statistics
import sys
from collections.abc import Callable
from typing import Any

from harness import get_peer_python, measure_cpu_seconds, print_table, run_json
from libraries import build_declaim_program, build_dspy_call, build_predictor
from workloads import WORKLOADS

WORKLOAD = WORKLOADS["small"]
THREAD_COUNT = 8
ROUND_COUNT = 3
RUNS = [("DSPy", 5_000), ("DSPy tuned", 5_000), ("declaim", 5_000), ("declaim", 50_000)]


def build_examples(library: Any, count: int) -> list[Any]:
    """Every fifth label is wrong, so a run that skipped its metric could not score 80."""
    rows = [{"question": f"tag-{n} {WORKLOAD.text}", "answer": f"tag-{n}" if n % 5 else "no"} for n in range(count)]
    return [library.Example(**row).with_inputs("question") for row in rows]


def build_evaluator(library: Any, count: int) -> Callable[..., Any]:
    def match_answer(example: Any, pred: Any, trace: Any = None) -> bool:
        return example.answer == pred.answer

    return library.Evaluate(
        devset=build_examples(library, count), metric=match_answer, num_threads=THREAD_COUNT, display_progress=False
    )


def measure_evaluation_seconds(name: str, row_count: int) -> float:
    library = __import__("declaim" if name == "declaim" else "dspy")
    if name == "declaim":
        program = build_declaim_program(WORKLOAD, "")
    else:
        build_dspy_call(WORKLOAD, "", "sync")  # configures its instant model
        program = build_predictor(library, WORKLOAD)
    if name == "DSPy tuned":
        library.configure(disable_history=True, warn_on_type_mismatch=False, max_trace_size=0)
    build_evaluator(library, 50)(program)
    evaluate = build_evaluator(library, row_count)
    results = []
    seconds = measure_cpu_seconds(lambda: results.append(evaluate(program)))
    assert results[0].score == 80, results[0].score
    return seconds


def run_measurement(name: str, row_count: int) -> float:
    python = sys.executable if name == "declaim" else get_peer_python("dspy")
    return run_json(python, __file__, name, row_count)


def main() -> None:
    rounds = [[run_measurement(*run) for run in RUNS] for _ in range(ROUND_COUNT)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    print_table(
        f"Evaluate on an instant model, {THREAD_COUNT} threads, median of {ROUND_COUNT} alternating rounds",
        ["Library", "Rows", "CPU, s", "CPU a row, µs"],
        [
            [name, f"{count:,}", seconds, seconds / count * 1e6]
            for (name, count), seconds in zip(RUNS, medians, strict=True)
        ],
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure_evaluation_seconds(sys.argv[1], int(sys.argv[2]))))
    else:
        main()
