"""`optimize` with a classifier, on Banking77: python benchmarks/classifier.py [--real] [--scaling]

By default the model is simulated: it returns the data set's label, with a fixed rate of random errors. `--real` uses
the 360M model and computes every embedding, so that the CPU times are complete.
"""

import argparse
import random
import time
from collections.abc import Sequence
from statistics import fmean

import psutil
from banking77 import (
    EMBEDDING_MODEL,
    REAL_MODEL,
    add_label_noise,
    build_cached_embedder,
    build_program,
    build_simulated_lm,
    list_intents,
    load_split,
)
from public_data import Row, load_snips, match_intent, sample_balanced

import declaim
from declaim.modules.knn.similarity import TfidfIndex

ROWS_PER_INTENT = 20
MAX_CALLS = 200
KNN_TEST_ROWS = 10


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and its children."""
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:2]) for member in [process, *process.children(recursive=True)])


def load_unrelated_messages() -> list[str]:
    return [row["utterance"] for intent in ("GetWeather", "BookRestaurant") for row in load_snips(intent=intent).test]


def optimize_program(program: declaim.Predict, rows: Sequence[Row], embedder: object, seed: int) -> declaim.Predict:
    budget = declaim.Budget(lm_calls=MAX_CALLS)
    options = {"embedder": embedder, "budget": budget, "seed": seed, "display_progress": False}
    return declaim.optimize(program, trainset=rows, metric=match_intent, **options)


def measure_accuracy(program: declaim.Predict, rows: Sequence[Row]) -> tuple[float, float]:
    """Return the percentage of `rows` that are answered correctly, and the percentage that reach the model."""
    evaluate = declaim.Evaluate(devset=rows, metric=match_intent, num_threads=1, display_progress=False)
    result = evaluate(program)
    return result.score, 100 * fmean(row.usage.requests > 0 for row in result.results)


def measure_unrelated_share(program: declaim.Predict, messages: Sequence[str]) -> float:
    """Return the percentage of `messages` that reach the model, for which a simulated one is substituted."""
    program = program.deepcopy()
    program.lm = declaim.DummyLM({"": {"intent": program.signature.output_fields["intent"].annotation.__args__[0]}})
    return 100 * fmean(program(message=message).metadata.model != "classifier" for message in messages)


def measure_nearest_row(train: Sequence[Row], test: Sequence[Row]) -> float:
    index = TfidfIndex([row["message"] for row in train])
    nearest = [(index.find_nearest(row["message"], 1) or [0])[0] for row in test]
    return 100 * fmean(train[position]["intent"] == row["intent"] for position, row in zip(nearest, test, strict=True))


def run_simulated(seed_count: int) -> None:
    train, test, unrelated = load_split("train"), load_split("test"), load_unrelated_messages()
    embedder = build_cached_embedder([*(row["message"] for row in train + test), *unrelated])
    print("| Intents | Embedder | Simulated model | Seed | Nearest row | Result | To the model | Unrelated | Calls |")
    print("|---" * 9 + "|")
    settings = [(77, embedder, 0.3), (77, None, 0.7), (10, None, 0.5), (77, embedder, 0.02), (10, None, 0.0)]
    for intent_count, setting_embedder, error_rate in settings:
        for seed in range(seed_count):
            rng = random.Random(seed)
            intents = sorted(rng.sample(list_intents(train), intent_count))
            train_rows = sample_balanced(train, intents, ROWS_PER_INTENT, rng)
            test_rows = [row for row in test if row["intent"] in intents]
            lm = build_simulated_lm(add_label_noise(train_rows + test_rows, error_rate, seed))
            with declaim.context(lm=lm):
                program = optimize_program(build_program(intents), train_rows, setting_embedder, seed)
                accuracy, model_share = measure_accuracy(program, test_rows)
            print(
                f"| {intent_count} | {'MiniLM' if setting_embedder else 'none'} | {1 - error_rate:.0%} right | {seed} "
                f"| {measure_nearest_row(train_rows, test_rows):.1f} | {accuracy:.1f} | {model_share:.1f}% "
                f"| {measure_unrelated_share(program, unrelated):.0f}% | {declaim.report_of(program).spent.lm_calls} |",
                flush=True,
            )


def run_real() -> None:
    train, test = load_split("train"), load_split("test")
    intents = list_intents(train)
    train_rows = sample_balanced(train, intents, ROWS_PER_INTENT, random.Random(0))
    declaim.configure(lm=declaim.LM(REAL_MODEL))
    program = optimize_program(build_program(intents), train_rows, EMBEDDING_MODEL, seed=0)
    print(declaim.report_of(program).summary(), flush=True)
    print(f"Unrelated inputs to the model: {measure_unrelated_share(program, load_unrelated_messages()):.1f}%")
    nearest_demos = declaim.KNNFewShot(k=4).compile(build_program(intents), trainset=train_rows)
    knn_rows = random.Random(0).sample(test, KNN_TEST_ROWS + 1)
    for name, candidate, rows in (("optimize", program, test), ("KNNFewShot(k=4)", nearest_demos, knn_rows[1:])):
        candidate(message=knn_rows[0]["message"])  # loads the model and caches the prompt's prefix
        start_seconds = get_cpu_seconds()
        accuracy, model_share = measure_accuracy(candidate, rows)
        milliseconds = 1000 * (get_cpu_seconds() - start_seconds) / len(rows)
        print(
            f"{name}: {accuracy:.1f}% of {len(rows):,} test rows, {model_share:.1f}% to the model, "
            f"{milliseconds:.1f} ms of CPU a row",
            flush=True,
        )


def run_scaling() -> None:
    train, test = load_split("train"), load_split("test")
    embedder = build_cached_embedder(row["message"] for row in train + test)
    declaim.configure(lm=build_simulated_lm(add_label_noise(train + test, 0.5, seed=0)))
    test_rows = random.Random(0).sample(test, 1000)
    print("| Embedder | Training rows | CPU of optimize | Accuracy | CPU a row |\n|---|---|---|---|---|")
    for setting_embedder in (None, embedder):
        for row_count in (1_000, 10_000):
            start_seconds = time.process_time()
            rows = random.Random(0).sample(train, row_count)
            program = optimize_program(build_program(list_intents(train)), rows, setting_embedder, seed=0)
            fit_end_seconds = time.process_time()
            accuracy, _ = measure_accuracy(program, test_rows)
            milliseconds = 1000 * (time.process_time() - fit_end_seconds) / len(test_rows)
            print(
                f"| {'MiniLM, cached' if setting_embedder else 'none'} | {row_count:,} "
                f"| {fit_end_seconds - start_seconds:.1f} s | {accuracy:.1f} | {milliseconds:.1f} ms |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", action="store_true", help="use the 360M model")
    parser.add_argument("--scaling", action="store_true", help="time 1,000 and 10,000 training rows")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    if options.real:
        run_real()
    elif options.scaling:
        run_scaling()
    else:
        run_simulated(options.seeds)


if __name__ == "__main__":
    main()
