"""all-MiniLM-L6-v2 on the embedded runtime."""

import json
import pickle

import pytest

import declaim
from declaim import Embedder, Embeddings

MODEL = "local/sentence-transformers/all-MiniLM-L6-v2"
ROWS = [
    declaim.Example(text="My parcel has not arrived", team="shipping").with_inputs("text"),
    declaim.Example(text="I was charged twice", team="billing").with_inputs("text"),
]


def test_vector_does_not_depend_on_its_batch():
    embedder = Embedder(MODEL)
    vectors = embedder(["a cat", "a kitten", "tax law", ""])
    assert vectors[0] @ vectors[1] > 0.7 > 0.3 > vectors[0] @ vectors[2]
    assert pickle.loads(pickle.dumps(embedder))("a kitten").tolist() == vectors[1].tolist()


def test_special_characters_remain_text():
    embedder = Embedder(MODEL)
    assert embedder("a [SEP] b").tolist() == embedder("a [ sep ] b").tolist()
    assert embedder("a \0cat").tolist() == embedder("a cat").tolist()


@pytest.mark.parametrize("word_count", [511, 3000, 1_000_000])
def test_long_text_is_rejected(word_count):
    assert Embedder(MODEL)("a " * 510).shape == (384,)
    with pytest.raises(declaim.ContextWindowExceededError, match="too long to embed"):
        Embedder(MODEL)(["short", "a " * word_count])


def test_saved_program_loads_a_local_embedder_by_default(tmp_path):
    student = declaim.Predict("text -> team")
    tuned = declaim.KNNFewShot(k=1, vectorizer=Embedder(MODEL)).compile(student, trainset=ROWS)
    tuned.save(tmp_path / "state.json")
    declaim.Program.from_module(tuned).save(tmp_path / "program.yaml")
    for program in (student.load(tmp_path / "state.json"), declaim.Program.load(tmp_path / "program.yaml")):
        (predictor,) = program.predictors()
        assert "billing" in json.dumps(predictor.build_chat(text="duplicate payment"))


def test_program_file_cannot_name_a_hosted_embedder(tmp_path):
    path = tmp_path / "program.yaml"
    tuned = declaim.KNNFewShot(vectorizer=Embedder(MODEL)).compile(declaim.Predict("text -> team"), trainset=ROWS)
    declaim.Program.from_module(tuned).save(path)
    path.write_text(path.read_text().replace(MODEL, "vllm/model"))
    with pytest.raises(declaim.DeclaimError, match="embedder"):
        declaim.Program.load(path)


def test_saved_index_rejects_another_model(tmp_path):
    Embeddings(["a cat", "tax law"], MODEL, k=1).save(tmp_path)
    assert Embeddings.from_saved(tmp_path)("kitten").passages == ["a cat"]
    with pytest.raises(declaim.DataError, match="was built with"):
        Embeddings.from_saved(tmp_path, "local/other/model")
