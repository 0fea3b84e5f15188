"""Hosted embedders, against a loopback server that embeds a text as its length and its count of "a"."""

import asyncio
import json
import pickle
import struct
from base64 import b64encode

import pytest
from support.http_stub import HttpStub, make_error_reply

import declaim
from declaim import Embedder

ROWS = [declaim.Example(text=text, label=text.upper()).with_inputs("text") for text in ("aaaa", "bbbb", "aabb")]


def compute_vector(text):
    return [len(text), text.count("a")]


def serve_embeddings(request):
    body = request.json
    if request.path.endswith(":countTokens"):
        return {"totalTokens": len(body["contents"][0]["parts"][0]["text"].split())}
    if request.path.endswith(":batchEmbedContents"):
        texts = [item["content"]["parts"][0]["text"] for item in body["requests"]]
        return {"embeddings": [{"values": compute_vector(text)} for text in texts]}
    if request.path == "/api/embed":
        return {"embeddings": [compute_vector(text) for text in body["input"]], "prompt_eval_count": 7}
    items = [
        {"index": index, "embedding": b64encode(struct.pack("<2f", *compute_vector(text))).decode()}
        for index, text in enumerate(body["input"])
    ]
    return {"data": items[::-1], "usage": {"prompt_tokens": 7}}


@pytest.fixture
def stub():
    with HttpStub(serve_embeddings) as server:
        yield server


def create_embedder(stub, model="openai/m", **options):
    return Embedder(model, api_base=stub.url, api_key="sk-secret-key", **options)


def compile_knn(embedder):
    return declaim.KNNFewShot(k=1, vectorizer=embedder).compile(declaim.Predict("text -> label"), trainset=ROWS)


@pytest.mark.parametrize(
    ("model", "path", "request_count"),
    [
        ("openai/m", "/embeddings", 2),
        ("azure/m", "/openai/v1/embeddings", 2),
        ("ollama/m", "/api/embed", 2),
        ("gemini/m", "/v1beta/models/m:batchEmbedContents", 3),
    ],
)
def test_batches_preserve_order(stub, model, path, request_count):
    texts = ["a" * (index % 7) + "b" * index + "c" for index in range(300)]
    assert create_embedder(stub, model)(texts).tolist() == [compute_vector(text) for text in texts]
    assert [request.path for request in stub.requests] == [path] * request_count
    assert any("sk-secret-key" in value for value in stub.requests[0].headers.values())


def test_batches_respect_the_token_limit(stub):
    create_embedder(stub)([f"{index:03}" + "é" * 4000 for index in range(100)])
    assert sorted(len(request.json["input"]) for request in stub.requests) == [26, 37, 37]


def test_long_texts_are_never_truncated(stub):
    create_embedder(stub, "ollama/m")("text")
    assert stub.requests[0].json["truncate"] is False
    gemini = create_embedder(stub, "gemini/gemini-embedding-001")
    assert gemini("a " * 2048).tolist() == [4096, 2048]
    with pytest.raises(declaim.ContextWindowExceededError, match="2049 tokens"):
        gemini("a " * 2049)


def test_retries_count_against_the_budget():
    with HttpStub(make_error_reply(503, headers={"Retry-After": "0"}), serve_embeddings) as stub:
        embedder = create_embedder(stub)
        with declaim.Budget(lm_calls=2):
            assert embedder("ab").tolist() == [2, 1]
            with pytest.raises(declaim.BudgetExceeded):
                embedder("abc")
        assert len(stub.requests) == 2


def test_usage_and_replay_cover_a_module(stub):
    embedder = create_embedder(stub)

    class Measure(declaim.Module):
        def forward(self, text):
            return declaim.Prediction(vector=embedder(text).tolist())

    with declaim.capture() as trace:
        assert Measure()(text="aab").get_lm_usage()["openai/m"]["prompt_tokens"] == 7
    with declaim.replay(trace):
        assert Measure()(text="aab").vector == [3, 2]
    assert len(stub.requests) == 1


def test_cache_is_keyed_by_options(stub, tmp_path, monkeypatch):
    monkeypatch.setenv("DECLAIM_CACHE_DIR", str(tmp_path))
    for options in ({}, {}, {"dimensions": 2}):
        assert create_embedder(stub, cache=True, **options)("ab").tolist() == [2, 1]
    assert [request.json.get("dimensions") for request in stub.requests] == [None, 2]


@pytest.mark.parametrize(
    "vectors", [[[1.0]], [[1.0], [1.0, 2.0]], [[], []], [[1.0], [None]], [[1.0], [1e99]], [[1.0], "AADAfw=="]]
)
def test_invalid_vectors_are_rejected(vectors):
    body = {"data": [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]}
    with HttpStub(body) as stub, pytest.raises(declaim.LMServerError, match="embedding response is invalid"):
        create_embedder(stub, num_retries=0)(["a", "b"])


def test_ignored_dimensions_are_rejected(stub):
    with pytest.raises(declaim.LMServerError, match="2 dimensions, expected 64"):
        create_embedder(stub, dimensions=64, num_retries=0)("a")


def test_api_key_is_not_disclosed():
    with HttpStub(make_error_reply(401, "bad key sk-secret-key")) as stub:
        embedder = create_embedder(stub)
        with pytest.raises(declaim.LMAuthError) as raised:
            embedder("a")
    assert "sk-secret-key" not in f"{raised.value} {embedder} {embedder.dump_reference()} {pickle.dumps(embedder)}"


@pytest.mark.parametrize("options", [{"model": "anthropic/m"}, {"model": "m"}, {"fallbacks": ["openai/n"]}])
def test_unsupported_arguments_are_rejected(stub, options):
    with pytest.raises(declaim.ConfigurationError, match="embedding model"):
        create_embedder(stub, **options)


def test_saved_state_does_not_choose_a_host(stub, tmp_path):
    path = tmp_path / "state.json"
    compile_knn(create_embedder(stub)).save(path)
    student = declaim.Predict("text -> label")
    with pytest.raises(declaim.DataError, match="host that the file chooses"):
        student.deepcopy().load(path)
    stub.requests.clear()
    with HttpStub(serve_embeddings) as other_stub:
        loaded = declaim.KNNFewShot(vectorizer=create_embedder(other_stub)).load(student, path)
        assert "AAAA" in json.dumps(loaded.build_chat(text="aaa"))
    assert not stub.requests
    assert "AAAA" in json.dumps(student.deepcopy().load(path, load_lm=True).build_chat(text="aaa"))
    assert stub.requests and "authorization" not in stub.requests[0].headers


def test_pickled_program_keeps_its_embedder(stub, tmp_path):
    compile_knn(create_embedder(stub)).save(tmp_path / "program", save_program=True)
    assert "BBBB" in json.dumps(declaim.load(tmp_path / "program", allow_pickle=True).build_chat(text="bbb"))


async def test_concurrent_calls_embed_concurrently(stub):
    program = compile_knn(create_embedder(stub, num_retries=0, timeout=20))
    barrier = asyncio.Barrier(3)

    async def serve_after_barrier(request):
        await barrier.wait()
        return serve_embeddings(request)

    stub.replies = [serve_after_barrier]
    with declaim.context(lm=declaim.DummyLM([{"label": "x"}] * 3)):
        predictions = await asyncio.gather(*(program.acall(text=text) for text in "abc"))
    assert [prediction.label for prediction in predictions] == ["x"] * 3


def test_stream_omits_embedding_replies(stub):
    def collect_event_types(embedder):
        with declaim.context(lm=declaim.DummyLM([{"label": "x"}])):
            return [type(event) for event in compile_knn(embedder).stream(text="aaa")]

    assert collect_event_types(create_embedder(stub)) == collect_event_types(None)
