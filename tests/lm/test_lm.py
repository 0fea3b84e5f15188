import asyncio
import pickle
import subprocess
import sys
import threading

import pytest
from support.loopback_lm import serve_lm
from support.providers import Scripted

import declaim
from declaim import LM, Capabilities, DummyLM, Predict, Reply, Usage


class SyncProvider:
    """The minimal provider implementation."""

    def capabilities(self):
        return Capabilities()

    def chat(self, request):
        assert request.prefix.schema is None
        return Reply("[[ ## count ## ]]\n3", Usage(10, 5))


class AsyncProvider(SyncProvider):
    async def chat(self, request):
        await asyncio.sleep(0)
        return super().chat(request)


@pytest.mark.parametrize("provider", [SyncProvider, AsyncProvider])
def test_minimal_provider_supports_typed_output_usage_and_streaming(provider):
    predictor = Predict("question -> count: int", lm=LM("mine", provider=provider()))
    for result in (
        predictor(question="?"),
        asyncio.run(predictor.acall(question="?")),
        list(predictor.stream(question="?"))[-1],
    ):
        assert (result.count, result.metadata.constrained) == (3, False)
        assert result.metadata.usage == Usage(10, 5, requests=1)


def test_prefix_can_be_registered():
    endpoints = []
    declaim.register_provider("acme", lambda endpoint: endpoints.append(endpoint) or Scripted())
    assert LM("acme/big/v2", api_key="dummy-key")("hi") == ["ok"]
    assert [(endpoint.model, endpoint.api_key) for endpoint in endpoints] == [("big/v2", "dummy-key")]


@pytest.mark.parametrize("failure", [declaim.LMServerError("busy", retry_after=0), ConnectionResetError()])
def test_providers_temporary_failure_is_retried(failure):
    assert LM("m", provider=Scripted(failure, "ok"))("hi") == ["ok"]


def test_unexpected_provider_exception_propagates_unchanged():
    with pytest.raises(KeyError):
        LM("m", provider=Scripted(KeyError("oops"), "ok"))("hi")


def test_timeout_applies_to_blocking_provider():
    release_event = threading.Event()

    class BlockingProvider(SyncProvider):
        def chat(self, request):
            release_event.wait()

    with pytest.raises(declaim.LMTimeoutError):
        LM("m", provider=BlockingProvider(), timeout=0.05)("hi")
    release_event.set()


def test_invalid_provider_return_type_raises_configuration_error():
    with pytest.raises(declaim.ConfigurationError, match="must return Reply"):
        LM("m", provider=Scripted({"text": "hi"}))("hi")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"model": "llama-3"}, "provider/name"),
        ({"model": "nobody/m"}, "register_provider"),
        ({"provider": SyncProvider}, "two methods"),
        ({"api_base": "localhost:8000"}, "absolute URL"),
        ({"num_retries": -1}, "num_retries"),
        ({"timeout": 0}, "timeout"),
        ({"requests_per_minute": "60"}, "requests_per_minute"),
        ({"rpm": 60}, "requests_per_minute"),
        ({"fallbacks": "openai/m"}, "list"),
        ({"price": 3}, "Price"),
        ({"cache": "directory"}, "DECLAIM_CACHE_DIR"),
        ({"n": 0}, "n must"),
        ({"stream": True}, "module.stream"),
        ({"callbacks": []}, "configure"),
        ({"drop_params": True}, "Remove it"),
        ({"aws_secret_access_key": "dummy"}, "AWS_PROFILE"),
        ({"max_tokens": "100"}, "max_tokens must"),
        ({"temperature": float("nan")}, "temperature must"),
        ({"extra_body": "{}"}, "extra_body must"),
    ],
)
def test_invalid_argument_raises_at_construction(arguments, expected_message):
    with pytest.raises(declaim.ConfigurationError, match=expected_message):
        LM(**{"model": "openai/m", **arguments})


def test_unset_options_are_omitted_and_call_options_take_precedence():
    with serve_lm(temperature=0.2) as (lm, stub):
        lm("hi")
        lm("hi", temperature=0.9, top_p=0.5)
        lm.copy(temperature=None)("hi")
    sent = [
        {name: request.json[name] for name in request.json.keys() - {"model", "messages"}} for request in stub.requests
    ]
    assert sent == [{"temperature": 0.2}, {"temperature": 0.9, "top_p": 0.5}, {}]


def test_history_entry_is_unaffected_by_later_mutation():
    lm = DummyLM(["a", "b"], temperature=0.1)
    messages = [{"role": "user", "content": "hi"}]
    lm(messages=messages)
    messages[0]["content"], lm.kwargs["temperature"] = "changed", 0.9
    (entry,) = lm.history
    assert (entry["messages"], entry["outputs"]) == ([{"role": "user", "content": "hi"}], ["a"])
    assert (entry["model"], entry["kwargs"], entry["cost"]) == ("dummy", {"temperature": 0.1}, None)
    assert lm.copy().history == pickle.loads(pickle.dumps(lm)).history == []
    lm.history = []
    lm("again")
    assert [entry["outputs"] for entry in lm.history[-5:]] == [["b"]]


@pytest.mark.parametrize(("calls", "size", "max_entries"), [(1500, 1, 1000), (60, 1_000_000, 16)])
def test_history_is_bounded_in_count_and_size(calls, size, max_entries):
    lm = LM("m", provider=Scripted())
    for n in range(calls):
        lm("x" * size + str(n))
    assert max_entries // 3 < len(lm.history) <= max_entries
    assert lm.history[-1]["messages"][0]["content"].endswith(str(calls - 1))


def test_inspect_history_prints_latest_calls_of_any_lm_without_control_codes(capsys):
    for word in ("first", "second", "third\x1b[2J"):
        DummyLM([f"re: {word}"])(word)
    declaim.inspect_history(n=2)
    printed = capsys.readouterr().out
    assert [word in printed for word in ("first", "re: second", "re: third", "\x1b")] == [False, True, True, False]


def test_first_call_imports_no_unused_dependency():
    code = """
import sys, declaim
declaim.Predict("q -> a", lm=declaim.DummyLM([{"a": "x"}]))(q="?")
assert not sys.modules.keys() & {"aiohttp", "sqlite3", "genai_prices", "platformdirs", "tqdm", "numpy"}
"""
    subprocess.run([sys.executable, "-c", code], check=True)
