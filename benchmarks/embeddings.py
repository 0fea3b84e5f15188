"""The CPU time of a retrieval query, or of the local embedder beside transformers on one thread."""

import argparse
import os
from collections.abc import Callable
from statistics import median
from time import process_time

for variable in ("DECLAIM_LOCAL_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ[variable] = "1"

import numpy as np  # noqa: E402
from banking77 import load_split  # noqa: E402

import declaim  # noqa: E402

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXT_COUNT = 256
REFERENCE_BATCH_SIZE = 32
DIMENSIONS = 384


def measure_milliseconds[T](work: Callable[[], T]) -> tuple[T, float]:
    started_at = process_time()
    result = work()
    return result, 1000 * (process_time() - started_at)


def compare_with_transformers() -> None:
    import torch
    from transformers import AutoModel, AutoTokenizer

    all_texts = [row["message"] for row in load_split("test")]
    texts = sorted(all_texts[:: max(len(all_texts) // TEXT_COUNT, 1)], key=len)  # sorting minimizes padding
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL)

    @torch.inference_mode()
    def embed_with_transformers() -> np.ndarray:
        sums = []
        for start in range(0, len(texts), REFERENCE_BATCH_SIZE):
            batch = tokenizer(texts[start : start + REFERENCE_BATCH_SIZE], padding=True, return_tensors="pt")
            sums.append((model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)).sum(1))
        return torch.nn.functional.normalize(torch.cat(sums)).numpy()

    embedder = declaim.Embedder(f"local/{MODEL}")
    embedder("Load the model.")
    vectors, milliseconds = measure_milliseconds(lambda: embedder(texts))
    expected, reference_milliseconds = measure_milliseconds(embed_with_transformers)
    cosines = (vectors * expected).sum(axis=1)
    print(f"Cosine to transformers on {len(texts)} texts: minimum {cosines.min():.4f}, mean {cosines.mean():.4f}")
    print(f"CPU ms a text: {milliseconds / len(texts):.1f}; transformers: {reference_milliseconds / len(texts):.1f}")


def measure_retrieval(passage_count: int) -> None:
    rng = np.random.default_rng(0)
    search = declaim.Embeddings(
        map(str, range(passage_count)), lambda texts: rng.standard_normal((len(texts), DIMENSIONS), np.float32)
    )
    milliseconds = median(measure_milliseconds(lambda: search("query"))[1] for _ in range(30))
    print(f"CPU ms a query on {passage_count:,} random vectors of {DIMENSIONS} dimensions: {milliseconds:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transformers", action="store_true", help="compare the embedder instead; requires torch")
    if parser.parse_args().transformers:
        compare_with_transformers()
    else:
        measure_retrieval(10_000)
        measure_retrieval(100_000)
