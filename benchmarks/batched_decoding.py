"""Rows a second of an extraction batch on the embedded model, beside DSPy on a llama.cpp server with the same weights.

The task is SNIPS GetWeather with demos, and every side decodes greedily under the output schema. Each side runs in a
new process. The time is wall time after the model has loaded, so the machine must be otherwise idle.
"""

import argparse
import json
import os
import sys
import time
from statistics import fmean

import public_data
from harness import REAL_MODEL, get_peer_python, print_table, run_json, serve_real_model

MAX_TOKENS = 200
TIMEOUT_SECONDS = 3600
SIDES = {"batch": "declaim", "sequential": "declaim, one at a time", "dspy": "DSPy"}


def configure_declaim(options):
    import declaim

    lm = declaim.LM(f"local/{options.model}", max_tokens=MAX_TOKENS)
    lm("Hi", stop=["!", "."])  # loads the model
    declaim.configure(lm=lm)
    return declaim


def configure_dspy(options):
    import dspy

    class ConstrainedLM(dspy.LM):
        """DSPy sends no schema to a model that it does not know."""

        supports_response_schema = True
        supported_params = {"response_format", "temperature", "max_tokens"}

    url, api_key = options.server
    request_options = {"temperature": 0, "max_tokens": MAX_TOKENS, "timeout": TIMEOUT_SECONDS, "cache": False}
    lm = ConstrainedLM("openai/local", api_base=url, api_key=api_key, model_type="chat", **request_options)
    dspy.configure(lm=lm, adapter=dspy.JSONAdapter())
    return dspy


def run_batch(options):
    library = configure_dspy(options) if options.server else configure_declaim(options)
    task = public_data.load_snips()
    program = library.Predict(task.build_signature(library))
    program.demos = task.build_examples(library, task.demos[: options.demos])
    examples = task.build_examples(library, task.test[: options.rows])
    library.settings.lm.history.clear()
    started_at = time.perf_counter()
    if options.server:
        predictions = program.batch(examples, max_errors=len(examples) + 1)
    else:
        predictions = library.forward_all(program, examples)
    seconds = time.perf_counter() - started_at
    scores = [
        task.metric(example, prediction) if isinstance(prediction, library.Prediction) else 0.0
        for example, prediction in zip(examples, predictions, strict=True)
    ]
    history = library.settings.lm.history
    reply_tokens = sum(dict(entry["usage"])["completion_tokens"] for entry in history)
    print(json.dumps([len(examples) / seconds, 100 * fmean(scores), len(history), reply_tokens]))


def measure_side(side, options):
    arguments = ["--worker", "--rows", options.rows, "--demos", options.demos, "--model", options.model]
    if side == "dspy":
        with serve_real_model(options.model) as server:
            return run_json(get_peer_python("dspy"), __file__, *arguments, "--server", *server, timeout=TIMEOUT_SECONDS)
    os.environ["DECLAIM_LOCAL_BATCH_SIZE"] = "1" if side == "sequential" else ""
    return run_json(sys.executable, __file__, *arguments, timeout=TIMEOUT_SECONDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sides", nargs="*", choices=SIDES)
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--demos", type=int, default=4)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--server", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        run_batch(options)
        return
    rows = [[SIDES[side], *measure_side(side, options)] for side in options.sides or SIDES]
    title = f"{options.rows} SNIPS GetWeather rows with {options.demos} demos on {options.model}"
    print_table(title, ["Library", "Rows a second", "Slot F1", "Requests", "Reply tokens"], rows)


if __name__ == "__main__":
    main()
