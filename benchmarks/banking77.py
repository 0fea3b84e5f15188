"""All 77 Banking77 intents, cached embeddings and a simulated model, for classifier.py and distill.py."""

import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import platformdirs
from public_data import DATA, Row, read_messages

import declaim

EMBEDDING_MODEL = "local/sentence-transformers/all-MiniLM-L6-v2"
REAL_MODEL = "local/HuggingFaceTB/SmolLM2-360M-Instruct"
CACHE_PATH = platformdirs.user_cache_path("declaim-benchmarks") / "minilm-vectors.npz"


def load_split(name: str, data: Path = DATA) -> list[Row]:
    return read_messages(data / "banking77" / f"{name}.csv")


def list_intents(rows: Iterable[Row]) -> list[str]:
    return sorted({row["intent"] for row in rows})


def build_program(intents: Sequence[str], **options: Any) -> declaim.Predict:
    fields = {"message": (str, declaim.InputField()), "intent": (Literal[tuple(intents)], declaim.OutputField())}
    return declaim.Predict(declaim.Signature(fields, "Classify the intent of a bank customer's message."), **options)


def build_cached_embedder(texts: Iterable[str]) -> declaim.Embedder:
    """Return an embedder that looks up MiniLM's vectors of `texts`, which are computed once and stored on disk."""
    vectors = {}
    if CACHE_PATH.exists():
        with np.load(CACHE_PATH) as cache:
            vectors = dict(zip(cache["texts"].tolist(), cache["vectors"], strict=True))
    if missing_texts := sorted({text.strip() for text in texts} - vectors.keys()):
        vectors |= zip(missing_texts, declaim.Embedder(EMBEDDING_MODEL)(missing_texts), strict=True)
        CACHE_PATH.parent.mkdir(parents=True, exist_ok=True)
        np.savez(CACHE_PATH, texts=list(vectors), vectors=list(vectors.values()))
    return declaim.Embedder(lambda batch: [vectors[text] for text in batch])


def add_label_noise(rows: Sequence[Row], error_rate: float, seed: int) -> dict[str, str]:
    """Return the intent of each message, replaced by another one at random with probability `error_rate`."""
    rng = random.Random(seed)
    intents = list_intents(rows)
    labels = {}
    for row in rows:
        intent = row["intent"]
        if rng.random() < error_rate:
            intent = rng.choice([other for other in intents if other != intent])
        labels[row["message"].strip()] = intent
    return labels


def build_simulated_lm(labels: Mapping[str, str]) -> declaim.DummyLM:
    """Return a model that answers from `labels`, whatever its prompt. An unknown message gets the first label."""
    default_label = next(iter(labels.values()))

    def answer_request(messages: list[dict[str, Any]]) -> dict[str, str]:
        if "proposed_instruction" in messages[0]["content"]:
            return {"proposed_instruction": "Classify the message."}
        return {"intent": labels.get(messages[-1]["content"].strip(), default_label)}

    return declaim.DummyLM(answer_request)
