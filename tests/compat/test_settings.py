import asyncio
import threading
import time

import pytest

import declaim
from declaim import LM, ConfigurationError, DummyLM, Predict, settings


def test_user_keys_follow_scopes():
    declaim.configure(tenant="a")
    with declaim.context(tenant="b", region="eu"):
        assert (settings.tenant, settings["region"], settings.copy()["tenant"]) == ("b", "eu", "b")
    assert (settings.get("tenant"), settings.get("region", "none")) == ("a", "none")


@pytest.mark.parametrize("name", ["llm", "LM", "adaptor", "callback", "num_thread", "max_error", "temperature", "get"])
def test_near_miss_of_a_setting_raises(name):
    with pytest.raises(ConfigurationError, match=name):
        declaim.configure(**{name: 1})


@pytest.mark.parametrize("run", ["batch", "evaluate", "asyncify"])
def test_concurrency_settings_limit_calls(run):
    lock = threading.Lock()

    @declaim.module
    def check_exclusive(question):
        is_exclusive = lock.acquire(blocking=False)
        if is_exclusive:
            time.sleep(0.01)
            lock.release()
        return is_exclusive

    async def call_concurrently():
        call = declaim.asyncify(check_exclusive)
        return await asyncio.gather(*(call(**row) for row in rows))

    rows = [{"question": "?"}] * 4
    declaim.configure(num_threads=1, async_max_workers=1)
    if run == "batch":
        assert check_exclusive.batch(rows) == [True] * 4
    elif run == "evaluate":
        assert declaim.Evaluate(devset=rows, metric=lambda example, pred: pred)(check_exclusive).score == 100
    else:
        assert asyncio.run(call_concurrently()) == [True] * 4


def test_disable_history():
    lm = DummyLM(["a", "b"])
    with declaim.context(disable_history=True):
        lm("first")
    lm("second")
    assert [entry["outputs"] for entry in lm.history] == [["b"]]


@pytest.mark.parametrize(("disk", "memory"), [(True, True), (True, False), (False, True), (False, False)])
def test_configure_cache_selects_the_stores(disk, memory, tmp_path):
    declaim.configure_cache(enable_disk_cache=disk, enable_memory_cache=memory, disk_cache_dir=tmp_path)
    predictor = Predict("question -> answer", lm=DummyLM([{"answer": "a"}, {"answer": "b"}], cache=None))
    assert [predictor(question="?").answer for _ in range(2)] == ["a", "a" if disk or memory else "b"]
    assert any(tmp_path.iterdir()) == disk


@pytest.mark.parametrize(
    ("name", "prefix"), [("gpt-5", "openai"), ("o3-mini", "openai"), ("claude-x", "anthropic"), ("gemini-3", "gemini")]
)
def test_bare_model_name_finds_its_provider(name, prefix):
    assert LM(name).model == f"{prefix}/{name}"


def test_copy_to_a_bare_name_keeps_the_key_only_for_the_same_provider():
    lm = LM("gpt-5", api_key="dummy")
    assert lm.copy(model="gpt-5-mini").binding.endpoint.api_key == "dummy"
    assert lm.copy(model="claude-x").binding.endpoint.api_key is None


def test_assigning_a_setting_configures_it():
    lm = declaim.DummyLM([])
    declaim.settings.lm = lm
    declaim.settings["experimental"] = True
    assert (declaim.settings.lm, declaim.settings.experimental) == (lm, True)
    with pytest.raises(declaim.ConfigurationError, match="lm must be an LM"):
        declaim.settings.lm = "openai/stub"
