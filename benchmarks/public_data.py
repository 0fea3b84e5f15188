"""Public data for the quality benchmarks, read in place from a data directory.

    banking77/{train.csv,test.csv,ten-intents.json}   Casanueva et al. 2020, CC BY 4.0
    snips/{train,validate}_INTENT.json                Coucke et al. 2018, CC0

The labels are their authors' work. Rows are plain dictionaries, and nothing here imports declaim, so a peer can
use the same tasks: `task.build_signature` and `task.build_examples` take the library as an argument.
"""

import csv
import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
Row = dict[str, Any]


@dataclass(frozen=True)
class Task:
    name: str
    instructions: str
    input: str
    outputs: dict[str, Any]  # name -> type
    train: list[Row]
    demos: list[Row]  # 16 of the training rows
    test: list[Row]
    metric: Callable[..., float]  # (example, prediction, trace=None) -> 0 to 1

    def build_signature(self, library: Any) -> Any:
        fields = {self.input: (str, library.InputField())}
        fields |= {name: (output_type, library.OutputField()) for name, output_type in self.outputs.items()}
        return library.Signature(fields, self.instructions)

    def build_examples(self, library: Any, rows: Sequence[Row]) -> list[Any]:
        return [library.Example(**row).with_inputs(self.input) for row in rows]


def match_intent(example: Any, prediction: Any, trace: Any = None, *_: Any) -> float:
    return float(example["intent"] == prediction["intent"])


def load_banking77(data: Path = DATA, *, seed: int | None = None) -> Task:
    """Ten intents with 200 training and 60 test rows: those of ten-intents.json or, with `seed`, ten of the others."""
    directory = Path(data) / "banking77"
    subset = json.loads((directory / "ten-intents.json").read_text(encoding="utf-8"))
    train, test = read_messages(directory / "train.csv"), read_messages(directory / "test.csv")
    if seed is None:
        intents = subset["intents"]
        demos = [train[index] for index in subset["demos"]]
        train, test = [train[index] for index in subset["train"]], [test[index] for index in subset["test"]]
    else:
        rng = random.Random(seed)
        intents = sorted(rng.sample(sorted({row["intent"] for row in train} - set(subset["intents"])), 10))
        train, test = sample_balanced(train, intents, 20, rng), sample_balanced(test, intents, 6, rng)
        demos = train[:16]
    name = "Banking77, ten intents" if seed is None else f"Banking77, other intents (seed {seed})"
    instructions = "Classify the intent of a bank customer's message."
    return Task(name, instructions, "message", {"intent": Literal[tuple(intents)]}, train, demos, test, match_intent)


def read_messages(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return [{"message": row["text"], "intent": row["category"]} for row in csv.DictReader(file)]


def sample_balanced(rows: list[Row], intents: list[str], rows_per_intent: int, rng: random.Random) -> list[Row]:
    sample = [
        row for intent in intents for row in rng.sample([r for r in rows if r["intent"] == intent], rows_per_intent)
    ]
    rng.shuffle(sample)
    return sample


def load_snips(data: Path = DATA, intent: str = "GetWeather") -> Task:
    """Slot filling for GetWeather or BookRestaurant: one `str | None` output a slot, 300 training and 100 test rows."""
    train, test = (
        _read_utterances(Path(data) / "snips" / f"{part}_{intent}.json", intent) for part in ("train", "validate")
    )
    slots = sorted({slot for row in train + test for slot in row} - {"utterance"})
    train, test = ([{"utterance": ""} | dict.fromkeys(slots) | row for row in rows] for rows in (train, test))
    instructions = "Copy each slot's words from the utterance. A slot that it does not mention is null."
    outputs = dict.fromkeys(slots, str | None)
    return Task(f"SNIPS {intent}", instructions, "utterance", outputs, train, train[:16], test, score_slot_f1)


def _read_utterances(path: Path, intent: str) -> list[Row]:
    rows = []
    for entry in json.loads(path.read_text(encoding="utf-8"))[intent]:
        # One row in 800 fills a slot twice; its first value stands.
        slots = {chunk["entity"]: chunk["text"].strip() for chunk in reversed(entry["data"]) if "entity" in chunk}
        rows.append({"utterance": "".join(chunk["text"] for chunk in entry["data"]).strip(), **slots})
    return rows


def score_slot_f1(example: Any, prediction: Any, trace: Any = None, *_: Any) -> float:
    """One row's F1 over its filled (slot, value) pairs, ignoring case and outer spaces."""
    slots = [name for name in example if name != "utterance"]
    expected, actual = _get_filled_slots(example, slots), _get_filled_slots(prediction, slots)
    return 2 * len(expected & actual) / (len(expected) + len(actual)) if expected or actual else 1.0


def _get_filled_slots(row: Mapping[str, Any], slots: Sequence[str]) -> set[tuple[str, str]]:
    return {(slot, text) for slot in slots if (text := (row[slot] or "").strip().lower())}
