"""Compare converted models with transformers.

To compare real weights too, list model names in DECLAIM_TEST_CONVERSIONS, separated by spaces, and run with `-s`.
"""

import json
import os
import urllib.request

import pytest
from support.tiny_models import SMOLLM2, SMOLLM3, import_transformers, save_tiny_model

from declaim.lm.local.download import resolve_gguf_path, resolve_safetensors_directory
from declaim.lm.local.server import build_server_params, start_server

TEXTS = [
    "The capital of France is",
    "I'LL pay $1234567.89 on 2027-01-08,   12 days late.\n\n\tIt's   fine!!\r\n",
    'Ünïcödé 日本語 🙂 {"a": [1, null]}',
    "<|im_start|>user\nName a color.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n",
    " việc Việt nghiệm jednotlivých",  # in SmolLM3's vocabulary, but not produced by its merges
]
API_KEY = "test"


def post_json(server, path, body):
    request = urllib.request.Request(server.listening_address + path, json.dumps(body).encode())
    request.add_header("Authorization", f"Bearer {API_KEY}")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def measure_logprob_error(name):
    """Assert equal tokens, and return the mean absolute error of the 10 highest log probabilities after each text."""
    transformers = import_transformers()
    import torch

    model_directory = resolve_safetensors_directory(name)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(model_directory / "tokenizer.json"))
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    params = build_server_params(resolve_gguf_path(name), API_KEY)
    params.n_ctx = 512
    server = start_server(params)
    errors = []
    for text in TEXTS:
        token_ids = tokenizer.encode(text, add_special_tokens=False)
        assert post_json(server, "/tokenize", {"content": text, "add_special": True})["tokens"] == token_ids
        with torch.no_grad():
            expected = model(torch.tensor([token_ids]), logits_to_keep=1).logits[0, -1].log_softmax(-1)
        body = {"prompt": token_ids, "n_predict": 1, "n_probs": 10, "grammar": 'root ::= "a"'}
        alternatives = post_json(server, "/completion", body)["completion_probabilities"][0]["top_logprobs"]
        errors += [abs(token["logprob"] - expected[token["id"]].item()) for token in alternatives]
    return sum(errors) / len(errors)


@pytest.mark.parametrize("repo", [SMOLLM2, SMOLLM3])
def test_sharded_model_saved_by_transformers_has_the_same_tokens_and_logits(repo, tmp_path, monkeypatch):
    model_directory = save_tiny_model(repo, tmp_path / "model", max_shard_size="1MB")
    assert len(list(model_directory.glob("*.safetensors"))) > 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert measure_logprob_error(str(model_directory)) < 0.05
    assert 0.05 < measure_logprob_error(f"{model_directory}:Q4_0") < 0.5


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", os.environ.get("DECLAIM_TEST_CONVERSIONS", "").split() or [SMOLLM2])
def test_real_model_has_the_same_tokens_and_logits(name):
    error = measure_logprob_error(name)
    print(f"{name}: mean absolute error of log probabilities {error:.3f}")
    assert error < (0.7 if name.endswith("Q4_0") else 0.2)
