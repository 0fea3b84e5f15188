"""Decoding several requests together, on real SmolLM2-135M weights."""

import asyncio
import json
import shutil
from itertools import groupby

import pytest

import declaim
from declaim.core.messages import Prefix
from declaim.lm.local.download import resolve_gguf_path
from declaim.lm.local.worker import inference_worker

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INSTRUCTION = "You copy lists of numbers. " * 8


@pytest.fixture
def model_path(tmp_path):
    """Return a copy of the model, which loads as a new engine with the test's environment variables."""
    return shutil.copy(resolve_gguf_path(MODEL), tmp_path / "model.gguf")


@pytest.fixture
def lm(model_path, monkeypatch):
    monkeypatch.setenv("DECLAIM_LOCAL_CONTEXT", "1024")
    monkeypatch.setattr("declaim.lm.local.engine.MIN_SLOT_TOKENS", 256)
    return declaim.LM(f"local/{model_path}")


def make_request(text, *, on_delta=None, **options):
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 4, "maxItems": 4}
    prefix = Prefix([{"role": "system", "content": INSTRUCTION}], schema)
    return declaim.Request(prefix, [{"role": "user", "content": text}], {"max_tokens": 30, **options}, on_delta)


async def copy_lists(lm, count):
    """Send `count` requests at once, check each reply, and return them with the number of switches between streams."""
    delta_owners = []
    lists = [[index, 7, index, 3] for index in range(count)]
    requests = [
        make_request(f"Repeat exactly: {numbers}", on_delta=lambda _, owner=numbers[0]: delta_owners.append(owner))
        for numbers in lists
    ]
    replies = await asyncio.gather(*map(lm.send, requests))
    assert [json.loads(reply.text) for reply in replies] == lists
    return replies, len(list(groupby(delta_owners))) - 1


async def test_batch_is_decoded_together_and_its_prefix_is_processed_once(lm, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    replies, switch_count = await copy_lists(lm, 10)
    assert switch_count > 30
    assert sum(reply.usage.cached_tokens < 40 for reply in replies) <= 1
    assert list((tmp_path / "declaim").iterdir()) == []


async def test_batch_size_of_one_decodes_one_request_at_a_time(lm, monkeypatch):
    monkeypatch.setenv("DECLAIM_LOCAL_BATCH_SIZE", "1")
    _, switch_count = await copy_lists(lm, 4)
    assert switch_count == 3


async def test_batch_is_decoded_together_without_a_writable_cache_directory(lm, model_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(model_path))
    _, switch_count = await copy_lists(lm, 4)
    assert switch_count > 6


async def test_rejected_prompt_reports_the_full_context_and_keeps_the_slots(lm, model_path):
    await copy_lists(lm, 4)
    with pytest.raises(declaim.ContextWindowExceededError, match="the context size is 1024"):
        await lm.send(make_request("hi " * 1100))
    assert inference_worker._engines[str(model_path.resolve())].slot_count == 8


async def test_changed_file_is_never_reloaded(lm, model_path):
    await copy_lists(lm, 4)
    shutil.copy(model_path, model_path.with_suffix(".new")).replace(model_path)
    with pytest.raises(declaim.ConfigurationError, match="was changed or removed"):
        await lm.send(make_request("Hi", max_tokens=500))
    await copy_lists(lm, 2)


async def test_reply_is_not_truncated_at_the_end_of_a_small_slot(lm):
    await copy_lists(lm, 4)
    long_request = declaim.Request(
        Prefix((), {"const": [7] * 20}), [{"role": "user", "content": "go " * 200}], {"max_tokens": 100}
    )
    assert json.loads((await lm.send(long_request)).text) == [7] * 20


async def test_invalid_request_fails_alone(lm):
    requests = [make_request("Repeat exactly: [1, 2, 3, 4]", top_k=top_k) for top_k in [1, "all", 1, "all", 1]]
    results = await asyncio.gather(*map(lm.send, requests), return_exceptions=True)
    assert [json.loads(reply.text) for reply in results[::2]] == [[1, 2, 3, 4]] * 3
    assert [type(error) for error in results[1::2]] == [declaim.LMInvalidRequestError] * 2


async def test_loaded_model_serves_a_batch_after_its_file_is_removed(lm, model_path):
    await lm.send(make_request("Hi", max_tokens=1))
    model_path.unlink()
    _, switch_count = await copy_lists(lm, 4)
    assert switch_count == 3
