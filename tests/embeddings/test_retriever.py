"""Function embedders and the `Embeddings` retriever."""

import numpy as np
import pytest

import declaim
from declaim import Embedder, Embeddings


def count_letters(texts):
    return [[text.count(letter) for letter in "abc"] for text in texts]


async def test_function_receives_unique_texts_in_batches():
    batches = []

    async def embed_texts(texts):
        batches.append(texts)
        return count_letters(texts)

    embedder = Embedder(embed_texts, batch_size=2)
    vectors = await embedder.acall(["a", "bb", "a", "c"])
    assert vectors.dtype == np.float32
    assert vectors.tolist() == [[1, 0, 0], [0, 2, 0], [1, 0, 0], [0, 0, 1]]
    assert batches == [["a", "bb"], ["c"]]
    assert embedder("ab").tolist() == [1, 1, 0]
    assert embedder([]).shape == (0, 0)


@pytest.mark.parametrize("texts", [None, b"a", {"a": 1}, ["a", None]])
def test_non_text_input_is_rejected(texts):
    with pytest.raises(declaim.InputError, match="texts"):
        Embedder(count_letters)(texts)


@pytest.mark.parametrize("normalize", [True, False])
def test_search_matches_a_full_sort(normalize):
    vectors = np.random.default_rng(0).normal(size=(501, 8))
    search = Embeddings(map(str, range(500)), lambda texts: vectors[list(map(int, texts))], k=7, normalize=normalize)
    if normalize:
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    scores = vectors[:500] @ vectors[500]
    result = search("500")
    assert result.indices == np.argsort(-scores)[:7].tolist()
    assert result.passages == list(map(str, result.indices))
    assert result.scores == pytest.approx(scores[result.indices], abs=1e-5)


def test_ties_keep_corpus_order_and_k_is_capped():
    search = Embeddings(["b", "a", "a", "", "a"], count_letters, k=2)
    assert search("a").indices == [1, 2]
    assert search("a", k=9).indices == [1, 2, 4, 0, 3]


def test_saved_index_is_not_embedded_again(tmp_path):
    Embeddings(["a\0\n", "b\ud800", "c"], count_letters, k=1).save(tmp_path)
    texts_seen = []

    def embed_texts(texts):
        texts_seen.extend(texts)
        return count_letters(texts)

    assert Embeddings.from_saved(tmp_path, embed_texts)("bb").passages == ["b\ud800"]
    assert texts_seen == ["bb"]
    assert Embeddings(["c"], count_letters).load(tmp_path)("a").passages == ["a\0\n"]
    with pytest.raises(declaim.DataError, match="count_letters"):
        Embeddings.from_saved(tmp_path)
    with pytest.raises(declaim.ConfigurationError, match="1 dimensions"):
        Embeddings.from_saved(tmp_path, lambda texts: [[1]])("a")


def test_truncated_index_is_rejected(tmp_path):
    Embeddings(["a", "b"], count_letters).save(tmp_path)
    path = tmp_path / "index.npz"
    content = path.read_bytes()
    for size in range(0, len(content), 37):
        path.write_bytes(content[:size])
        with pytest.raises(declaim.DataError, match="not a valid index"):
            Embeddings.from_saved(tmp_path, count_letters)
