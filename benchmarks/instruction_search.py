"""GEPA with one embedded model as both the task model and the reflection model, scored on unseen test rows.

    routing      Banking77 messages of four intents go to queues with opaque names.
    extraction   Three fields of a generated order note follow conventions that the instruction does not state.
    two-steps    One step extracts a city from a generated note, and another maps it to a warehouse with an opaque name.

Name the tasks to run. `--side dspy` runs DSPy's GEPA with the same rows, metric, budget and runtime.
Requests and tokens are those of the search alone. The task model decodes greedily, and proposals use temperature 1.
"""

import argparse
import csv
import json
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from harness import get_peer_python, print_table, run_json, serve_real_model
from public_data import DATA

DEFAULT_MODEL = "local/HuggingFaceTB/SmolLM3-3B:Q4_0"
TASK_MAX_TOKENS = 200
REFLECTION_MAX_TOKENS = 1000
PEER_TIMEOUT_SECONDS = 4 * 3600

QUEUES = {"card_arrival": "Q1", "exchange_rate": "Q2", "passcode_forgotten": "Q3", "request_refund": "Q4"}

FIRST_NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana", "Ivo", "Julia"]
SURNAMES = ["Novak", "Okafor", "Silva", "Tanaka", "Weber", "Larsen", "Moreau", "Khan", "Rossi", "Byrne"]
ITEMS = ["lamp", "chair", "desk", "kettle", "mirror", "pillow", "blanket", "basket", "clock", "towel"]
COLORS = ["red", "blue", "green", "white", "black"]
ORDER_TEMPLATES = [
    "{name} wants {count} {color} {item}s, order #{number}.",
    "Order #{number}: {count} {color} {item}s for {name}.",
    "Send {count} {color} {item}s to {name} (order #{number}).",
]

WAREHOUSE_CITIES = {
    "W1": ["Paris", "Madrid", "Berlin", "Rome", "Vienna", "Lisbon", "Oslo", "Prague", "Dublin", "Warsaw"],
    "W2": ["Tokyo", "Seoul", "Bangkok", "Hanoi", "Mumbai", "Beijing", "Manila", "Osaka", "Delhi", "Taipei"],
    "W3": ["Cairo", "Lagos", "Nairobi", "Accra", "Dakar", "Tunis", "Kampala", "Luanda", "Durban", "Kigali"],
}
PARCEL_TEMPLATES = [
    "A parcel from {origin} is going to {destination}.",
    "Deliver to {destination}; it was posted in {origin}.",
    "The sender is in {origin} and the recipient in {destination}.",
]


@dataclass(frozen=True)
class SearchTask:
    """A program, its (training, validation, test) rows, and the length of the search."""

    build_program: Callable
    load_splits: Callable
    input_name: str
    max_metric_calls: int


def build_router(library):
    class Route(library.Signature):
        """Route the customer message to a queue."""

        message: str = library.InputField()
        queue: Literal["Q1", "Q2", "Q3", "Q4"] = library.OutputField()

    return library.Predict(Route)


def load_routing_splits():
    """Return 5 training, 3 validation and 12 test rows of each queue."""
    with (DATA / "banking77" / "train.csv").open(encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    rng = random.Random(0)
    splits = [[], [], []]
    for intent, queue in QUEUES.items():
        texts = rng.sample([record["text"] for record in records if record["category"] == intent], 20)
        for split, part in zip(splits, (texts[:5], texts[5:8], texts[8:]), strict=True):
            split.extend({"message": text, "queue": queue} for text in part)
    for split in splits:
        rng.shuffle(split)
    return splits


def build_extractor(library):
    return library.Predict(library.Signature("note -> customer, item, order", "Extract the order from the note."))


def generate_extraction_splits():
    """Return 12, 6 and 10 rows. The labels are the surname, the singular noun and the number after "ORD-"."""
    rng = random.Random(0)
    rows = []
    for number in rng.sample(range(100, 1000), 28):
        surname = rng.choice(SURNAMES)
        item = rng.choice(ITEMS)
        name = f"{rng.choice(FIRST_NAMES)} {surname}"
        template = rng.choice(ORDER_TEMPLATES)
        note = template.format(name=name, count=rng.randint(2, 9), color=rng.choice(COLORS), item=item, number=number)
        rows.append({"note": note, "customer": surname, "item": item, "order": f"ORD-{number}"})
    return rows[:12], rows[12:18], rows[18:]


def build_dispatcher(library):
    class Assign(library.Signature):
        """Choose the warehouse that serves the city."""

        city: str = library.InputField()
        warehouse: Literal["W1", "W2", "W3"] = library.OutputField()

    class Dispatch(library.Module):
        def __init__(self):
            super().__init__()
            self.locate = library.Predict(library.Signature("note -> city", "Extract the city from the note."))
            self.assign = library.Predict(Assign)

        def forward(self, note):
            city = self.locate(note=note).city
            return library.Prediction(city=city, warehouse=self.assign(city=city).warehouse)

    return Dispatch()


def generate_dispatch_splits():
    """Return 12, 6 and 12 rows, with no destination in two rows. The warehouse is that of its continent."""
    rng = random.Random(0)
    splits = [[], [], []]
    for warehouse, cities in WAREHOUSE_CITIES.items():
        origins = [city for others in WAREHOUSE_CITIES.values() if others is not cities for city in others]
        for split, destinations in zip(splits, (cities[:4], cities[4:6], cities[6:]), strict=True):
            for destination in destinations:
                note = rng.choice(PARCEL_TEMPLATES).format(origin=rng.choice(origins), destination=destination)
                split.append({"note": note, "city": destination, "warehouse": warehouse})
    for split in splits:
        rng.shuffle(split)
    return splits


TASKS = {
    "routing": SearchTask(build_router, load_routing_splits, "message", 90),
    "extraction": SearchTask(build_extractor, generate_extraction_splits, "note", 32),
    "two-steps": SearchTask(build_dispatcher, generate_dispatch_splits, "note", 48),
}


def create_metric(library):
    """Return a metric that scores the fraction of labels matched exactly, with feedback on each mismatch."""

    def match_labels(gold, pred, trace=None, pred_name=None, pred_trace=None):
        labels = dict(gold.labels().items())
        mismatches = [
            f"{name}: expected {label!r}, got {pred[name]!r}." for name, label in labels.items() if pred[name] != label
        ]
        return library.Prediction(score=1 - len(mismatches) / len(labels), feedback=" ".join(mismatches) or "Correct.")

    return match_labels


def run_search(library, task_name, seed, task_lm, reflection_lm):
    """Search, then score the original and the result on the test rows. A row that raises scores 0."""
    task = TASKS[task_name]
    trainset, valset, testset = (
        [library.Example(**row).with_inputs(task.input_name) for row in rows] for rows in task.load_splits()
    )
    library.configure(lm=task_lm)
    metric = create_metric(library)
    original = task.build_program(library)
    optimizer = library.GEPA(
        metric=metric, max_metric_calls=task.max_metric_calls, reflection_lm=reflection_lm, num_threads=1, seed=seed
    )
    optimized = optimizer.compile(original, trainset=trainset, valset=valset)
    history = [*task_lm.history, *reflection_lm.history]
    result = {
        "requests": len(history),
        "tokens": sum(dict(entry["usage"]).get("total_tokens", 0) for entry in history),
        "instructions": {path: predictor.signature.instructions for path, predictor in optimized.named_predictors()},
        "test_rows": len(testset),
    }
    print(json.dumps(result), file=sys.stderr, flush=True)
    evaluate = library.Evaluate(devset=testset, metric=metric, num_threads=1, max_errors=len(testset) + 1)
    for name, program in {"after": optimized, "before": original}.items():
        result[name] = 100 * fmean(float(score) for _, _, score in evaluate(program).results)
        print(f"{task_name}, {name}: {result[name]:.1f}", file=sys.stderr, flush=True)
    return result


def measure_declaim(task_name, options):
    import declaim

    task_lm = declaim.LM(options.model, temperature=0, max_tokens=TASK_MAX_TOKENS)
    reflection_lm = declaim.LM(options.model, temperature=1, max_tokens=REFLECTION_MAX_TOKENS)
    return run_search(declaim, task_name, options.seed, task_lm, reflection_lm)


def measure_dspy(task_name, options):
    with serve_real_model(options.model.removeprefix("local/")) as (url, key):
        arguments = [task_name, "--seed", options.seed, "--server", url, key]
        return run_json(get_peer_python("dspy-optimizers"), __file__, *arguments, timeout=PEER_TIMEOUT_SECONDS)


def run_dspy_worker(task_name, seed, url, key):
    import dspy

    options = {
        "api_base": url,
        "api_key": key,
        "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
        "model_type": "chat",
        "cache": False,
        "timeout": PEER_TIMEOUT_SECONDS,
    }
    task_lm = dspy.LM("openai/local", temperature=0, max_tokens=TASK_MAX_TOKENS, **options)
    reflection_lm = dspy.LM("openai/local", temperature=1, max_tokens=REFLECTION_MAX_TOKENS, **options)
    print(json.dumps(run_search(dspy, task_name, seed, task_lm, reflection_lm)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", choices=TASKS)
    parser.add_argument("--side", choices=["declaim", "dspy"], default="declaim")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--server", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.server:
        run_dspy_worker(options.tasks[0], options.seed, *options.server)
        return
    measure_task = measure_declaim if options.side == "declaim" else measure_dspy
    results = {task_name: measure_task(task_name, options) for task_name in options.tasks or TASKS}
    columns = ["test_rows", "before", "after", "requests", "tokens"]
    table = [[task_name, *(result[column] for column in columns)] for task_name, result in results.items()]
    print_table(f"GEPA of {options.side} on {options.model}, seed {options.seed}", ["task", *columns], table)
    for task_name, result in results.items():
        for path, instruction in result["instructions"].items():
            print(f"\n{task_name}, {path}:\n{instruction}")


if __name__ == "__main__":
    main()
