"""`BootstrapFinetune` on SNIPS slot filling: 300 training rows, and slot F1 on 100 test rows through `Predict`.

Usage: finetune.py [GetWeather | BookRestaurant] [OUTPUT_DIRECTORY]. It needs the `finetune` extra. The default output
directory is temporary, so each run trains from the start.
"""

import sys
import tempfile
import time

import public_data

import declaim

BASE_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"


def measure_finetuning(intent: str, output_directory: str) -> None:
    task = public_data.load_snips(intent=intent)
    student = declaim.Predict(task.build_signature(declaim), lm=declaim.LM(BASE_MODEL))
    optimizer = declaim.BootstrapFinetune(task.metric, output_directory=output_directory)
    cpu_start = time.process_time()
    wall_start = time.perf_counter()
    tuned = optimizer.compile(student, trainset=task.build_examples(declaim, task.train))
    cpu_seconds = time.process_time() - cpu_start
    wall_seconds = time.perf_counter() - wall_start
    print(f"{task.name}: compile took {cpu_seconds:.0f} s of CPU and {wall_seconds:.0f} s of wall time", flush=True)
    with declaim.track_usage() as tracker:
        result = declaim.Evaluate(devset=task.build_examples(declaim, task.test), metric=task.metric)(tuned)
    print(f"Slot F1 on {len(task.test)} test rows: {result.score:.1f}", flush=True)
    prompt_tokens = sum(usage["prompt_tokens"] for usage in tracker.get_total_tokens().values())
    print(f"Prompt tokens per row: {prompt_tokens / len(task.test):.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        intent = sys.argv[1] if len(sys.argv) > 1 else "GetWeather"
        measure_finetuning(intent, sys.argv[2] if len(sys.argv) > 2 else temporary_directory)
