"""Distillation on Banking77: python benchmarks/distill.py [file] [guarantee] [scaling] [real]

Except in `real`, the teacher is simulated: it returns the data set's label, with a stated rate of random errors.
`file` also runs BARGAIN (Zeighami et al. 2025) on the same scores, if the `bargain` package is installed.
"""

import argparse
import random
import time
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from statistics import fmean

from banking77 import (
    EMBEDDING_MODEL,
    REAL_MODEL,
    add_label_noise,
    build_cached_embedder,
    build_program,
    list_intents,
    load_split,
)
from public_data import Row

import declaim
from declaim.optimizers.distill.distillation import Distiller
from declaim.runtime.sync_bridge import run_sync

MIN_AGREEMENT = 0.95
SCENARIOS = ("clean", "3% noise", "10% noise", "rare classes", "sorted by label")
TRIAL_INTENT_COUNT = 6
REAL_INTENTS = ["card_arrival", "exchange_rate", "pin_blocked", "terminate_account"]


class SimulatedRun:
    """One distillation of `texts`, whose teacher returns `labels`."""

    def __init__(self, texts: Sequence[str], labels: Sequence[str], embedder: object, seed: int) -> None:
        self.labels = labels
        self.requested_rows: set[int] = set()
        self.distiller = Distiller(
            texts=texts,
            teacher=self.label_rows,
            embedder=embedder,
            min_agreement=MIN_AGREEMENT,
            rng=random.Random(seed),
            display_progress=False,
        )

    def label_rows(self, indexes: list[int]) -> list[str]:
        self.requested_rows.update(indexes)
        return [self.labels[index] for index in indexes]

    def measure_file(self) -> tuple[float, float]:
        """Distill as `declaim run --min-agreement` does. Return the model's share of the rows, and the agreement."""
        result = self.distiller.distill_for_fixed_rows()
        answers = {
            row: answer for row, answer in self.distiller.get_answers().items() if row not in self.requested_rows
        }
        error_count = sum(
            result.classifier.classes[answer.class_index] != self.labels[row] for row, answer in answers.items()
        )
        return 1 - len(answers) / len(self.labels), 1 - error_count / len(self.labels)

    def measure_population(self, texts: Sequence[str], labels: Sequence[str]) -> tuple[float, float]:
        """Distill as `Distill` does. Return the model's share and the agreement, over the whole population."""
        classifier = self.distiller.distill_for_future_rows().classifier
        if classifier is None:
            return 1.0, 1.0
        estimates = run_sync(classifier.estimator.estimate_texts(texts))
        pairs = zip(estimates, labels, strict=True)
        matches = [
            classifier.classes[estimate.class_index] == label
            for estimate, label in pairs
            if classifier.accepts_estimate(estimate)
        ]
        return 1 - len(matches) / len(texts), 1 - matches.count(False) / len(texts)


def get_texts(rows: Sequence[Row]) -> list[str]:
    return [row["message"].strip() for row in rows]


def measure_bargain(run: SimulatedRun, seed: int) -> tuple[float, float]:
    """Return the model's share and the agreement when BARGAIN chooses the threshold on the scores of `run`."""
    from BARGAIN import BARGAIN_A, Oracle, Proxy

    result = run.distiller.result
    rows = list(result.estimates)

    class ClassifierProxy(Proxy):
        def proxy_func(self, row: int) -> tuple[str, float]:
            estimate = result.estimates[int(row)]
            return result.classifier.classes[estimate.class_index], estimate.confidence

    class LabelOracle(Oracle):
        def oracle_func(self, row: int, proxy_output: str) -> tuple[bool, str]:
            return run.labels[int(row)] == proxy_output, run.labels[int(row)]

    # The model has answered the other rows, so BARGAIN receives the whole file's allowance of disagreements.
    row_count = len(run.labels)
    target = 1 - (1 - MIN_AGREEMENT) * row_count / len(rows)
    models = ClassifierProxy(verbose=False), LabelOracle(verbose=False)
    outputs, used_oracle = BARGAIN_A(*models, target=target, delta=0.05, seed=seed, verbose=False).process(rows, True)
    error_count = sum(output != run.labels[row] for row, output in zip(rows, outputs, strict=True))
    return 1 - used_oracle.count(False) / row_count, 1 - error_count / row_count


def run_file(options: argparse.Namespace) -> None:
    rows = load_split("train")
    texts = get_texts(rows)
    embedder = build_cached_embedder(texts)
    print(f"{len(rows):,} rows, simulated teacher\n")
    print("| Seed | Model calls | Agreement | BARGAIN: model calls | BARGAIN: agreement | CPU |\n" + "|---" * 6 + "|")
    for seed in range(options.seeds):
        run = SimulatedRun(texts, [row["intent"] for row in rows], embedder, seed)
        start_seconds = time.process_time()
        figures = run.measure_file()
        seconds = time.process_time() - start_seconds
        cells = [f"{figure:.1%}" for figure in figures]
        cells += [f"{figure:.1%}" for figure in measure_bargain(run, seed)] if find_spec("BARGAIN") else ["not run"] * 2
        print(f"| {seed} | {' | '.join(cells)} | {seconds:.0f} s |", flush=True)


def build_population(rows: Sequence[Row], scenario: str, seed: int) -> list[Row]:
    """Return the rows of a few random intents, with the teacher's labels."""
    rng = random.Random(seed)
    intents = rng.sample(list_intents(rows), TRIAL_INTENT_COUNT)
    population = [row for row in rows if row["intent"] in intents]
    if scenario == "rare classes":  # about 10% of the rows, spread over every other intent
        population += rng.sample([row for row in rows if row["intent"] not in intents], len(population) // 9)
    error_rate = {"3% noise": 0.03, "10% noise": 0.1}.get(scenario, 0)
    labels = add_label_noise(population, error_rate, seed)
    return [{"message": text, "intent": labels[text]} for text in get_texts(population)]


def run_guarantee(options: argparse.Namespace) -> None:
    rows = load_split("train")
    embedder = build_cached_embedder(get_texts(rows))
    print(
        "| Guarantee | Scenario | Trials | Below 95% | Mean agreement | Mean share to the model |\n" + "|---" * 6 + "|"
    )
    totals: Counter[str] = Counter()
    for scenario_index, scenario in enumerate(SCENARIOS):
        results: dict[str, list[tuple[float, float]]] = {"one file": [], "future rows": []}
        for seed in range(scenario_index, options.trials, len(SCENARIOS)):
            population = build_population(rows, scenario, seed)
            rng = random.Random(seed)
            samples = {
                "one file": rng.sample(population, len(population)),
                "future rows": rng.choices(population, k=600),
            }
            for guarantee, sample in samples.items():
                if scenario == "sorted by label":
                    sample.sort(key=lambda row: row["intent"])
                run = SimulatedRun(get_texts(sample), [row["intent"] for row in sample], embedder, seed)
                if guarantee == "one file":
                    results[guarantee].append(run.measure_file())
                else:
                    labels = [row["intent"] for row in population]
                    results[guarantee].append(run.measure_population(get_texts(population), labels))
        for guarantee, figures in results.items():
            shares, agreements = zip(*figures, strict=True)
            failure_count = sum(agreement < MIN_AGREEMENT for agreement in agreements)
            totals[guarantee] += failure_count
            cells = [
                guarantee,
                scenario,
                len(figures),
                failure_count,
                f"{fmean(agreements):.1%}",
                f"{fmean(shares):.0%}",
            ]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(f"\nTrials below 95%, of {options.trials} for each guarantee: {dict(totals)}")


def run_scaling(options: argparse.Namespace) -> None:
    """Time files of about 10,000 and 100,000 rows. The larger one repeats each message with ten different suffixes."""
    rows = load_split("train")
    cached_embedder = build_cached_embedder(get_texts(rows))
    embedder = declaim.Embedder(lambda batch: cached_embedder([text.rpartition(" #")[0] for text in batch]))
    print("| Rows | Model calls | Agreement | CPU, without embedding |\n" + "|---" * 4 + "|")
    for copy_count in (1, 10):
        texts = [f"{text} #{copy}" for copy in range(copy_count) for text in get_texts(rows)]
        start_seconds = time.process_time()
        share, agreement = SimulatedRun(texts, [row["intent"] for row in rows] * copy_count, embedder, 0).measure_file()
        print(
            f"| {len(texts):,} | {share:.1%} | {agreement:.1%} | {time.process_time() - start_seconds:.0f} s |",
            flush=True,
        )


def run_real(options: argparse.Namespace) -> None:
    """Let the 360M model label every row once, then replay its answers as the teacher, to measure true agreement."""
    rows = [row for row in load_split("train") if row["intent"] in REAL_INTENTS]
    texts = get_texts(random.Random(0).sample(rows, options.real_rows))
    demos = [next(row for row in load_split("test") if row["intent"] == intent) for intent in REAL_INTENTS]
    program = build_program(REAL_INTENTS, demos=demos, lm=declaim.LM(REAL_MODEL))
    labels = [program(message=text).intent for text in texts]
    share, agreement = SimulatedRun(texts, labels, EMBEDDING_MODEL, 0).measure_file()
    print(
        f"{len(texts)} rows of {len(REAL_INTENTS)} intents: {share:.1%} of the model calls, {agreement:.1%} agreement"
    )
    print(f"The teacher's labels: {dict(Counter(labels))}")


def main() -> None:
    sections = {"file": run_file, "guarantee": run_guarantee, "scaling": run_scaling, "real": run_real}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=sections, help="by default, file and guarantee")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--real-rows", type=int, default=300)
    options = parser.parse_args()
    for name in options.sections or ["file", "guarantee"]:
        sections[name](options)


if __name__ == "__main__":
    main()
