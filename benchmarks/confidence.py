"""Confidence on the embedded 360M model and ten Banking77 intents: `python benchmarks/confidence.py [SEED]`.

Each test row runs with and without `confidence=True`, in alternating order. A call with another message precedes each
timed call, so that neither finds its own prompt in llama.cpp's cache. Times are process CPU times. With SEED, ten
other intents are drawn.
"""

import sys
import time

import public_data
from harness import REAL_MODEL

import declaim
from declaim.core.calibration import Calibration

TIMED_ROW_COUNT = 10


def measure_time_ratio(measured: declaim.Predict, messages: list[str]) -> float:
    """Return the CPU time of `measured` divided by that of the same predictor without confidence."""
    plain = measured.deepcopy()
    plain.confidence = False
    seconds = {measured: 0.0, plain: 0.0}
    for index, message in enumerate(messages):
        for predictor in (measured, plain) if index % 2 else (plain, measured):
            plain(message="Hi")
            started_at = time.process_time()
            predictor(message=message)
            seconds[predictor] += time.process_time() - started_at
    return seconds[measured] / seconds[plain]


def format_calibration(calibration: Calibration) -> str:
    half = next(point for point in calibration.curve if point.coverage >= 0.5)
    return (
        f"AUROC {calibration.auroc:.3f}, calibration error {calibration.expected_error:.3f}, "
        f"accuracy {half.accuracy:.1%} at {half.coverage:.0%} coverage"
    )


def main() -> None:
    task = public_data.load_banking77(seed=int(sys.argv[1]) if sys.argv[1:] else None)
    declaim.configure(lm=declaim.LM(f"local/{REAL_MODEL}"))
    evaluate = declaim.Evaluate(devset=task.build_examples(declaim, task.test), metric=task.metric)
    for demos in ([], task.demos):
        predictor = declaim.Predict(task.build_signature(declaim), demos=demos, confidence=True)
        result = evaluate(predictor)
        print(f"{task.name}, {len(demos)} demos, {len(task.test)} rows, {result.usage.requests} requests")
        print(f"  accuracy {result.score:.1f}%, {format_calibration(result.calibration)}", flush=True)
        ratio = measure_time_ratio(predictor, [row["message"] for row in task.test[:TIMED_ROW_COUNT]])
        print(f"  CPU time with confidence / without: {ratio:.2f} ({TIMED_ROW_COUNT} rows)", flush=True)


if __name__ == "__main__":
    main()
