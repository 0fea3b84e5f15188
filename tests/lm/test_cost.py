import asyncio
import dataclasses
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import genai_prices
import pytest
from support.http_stub import StubResponse, make_chat_reply
from support.loopback_lm import make_failure_reply, serve_lm
from support.providers import Scripted

import declaim
from declaim import LM, Budget, BudgetExceeded, DummyLM, Predict, Price, Reply, Usage

ANSWER = '{"answer": "ok"}'


def make_reply_with_usage(prompt, cached, completion):
    details = {"prompt_tokens_details": {"cached_tokens": cached}, "completion_tokens_details": {"reasoning_tokens": 7}}
    return {**make_chat_reply(ANSWER), "usage": {"prompt_tokens": prompt, "completion_tokens": completion, **details}}


def predict_and_get_usage(lm):
    return Predict("question -> answer", lm=lm)(question="?").metadata.usage


@pytest.mark.parametrize("prompt", [1000, 300_000])
@pytest.mark.parametrize(
    ("provider_id", "model"), [("openai", "gpt-5.4"), ("anthropic", "claude-sonnet-4-5"), ("google", "gemini-2.5-pro")]
)
def test_list_prices_agree_with_genai_prices(provider_id, model, prompt):
    with serve_lm(make_reply_with_usage(prompt, 400, 50), model=f"openai/{model}") as (lm, _):
        usage = predict_and_get_usage(lm)
    reference_usage = genai_prices.Usage(input_tokens=prompt, cache_read_tokens=400, output_tokens=50)
    expected = float(genai_prices.calc_price(reference_usage, model, provider_id=provider_id).total_price)
    assert dataclasses.astuple(pickle.loads(pickle.dumps(usage))) == (prompt, 50, 400, 0, 7, 1, pytest.approx(expected))
    assert lm.history[0]["cost"] == usage.cost > 0


def test_price_table_loads_lazily_without_network_access():
    code = """
import sys, declaim
lm = declaim.LM("openai/gpt-5.4", api_base=sys.argv[1])
lm("hi")
assert "genai_prices" not in sys.modules
network_events = []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and network_events.append(event))
assert lm.history[0]["cost"] > 0 and not network_events
"""
    with serve_lm() as (_, stub):
        subprocess.run([sys.executable, "-c", code, stub.url], check=True)


def test_explicit_price_overrides_list_price():
    price = Price(input=2, output=10, cached_input=0.5)
    with serve_lm(make_reply_with_usage(1000, 400, 50), model="openai/gpt-5.4", price=price) as (lm, _):
        assert predict_and_get_usage(lm).cost == pytest.approx((600 * 2 + 400 * 0.5 + 50 * 10) / 1e6)


@pytest.mark.parametrize("model", ["openai/mystery", "openai/gpt-unlisted", "openai/gpt-oss-20b", "vllm/gpt-5.4"])
def test_unknown_price_gives_none_cost_and_rejects_usd_budget(model):
    with serve_lm(ANSWER, model=model) as (lm, stub):
        with Budget(lm_calls=5) as budget:
            assert predict_and_get_usage(lm).cost is None
        assert budget.spent.usd is None
        with Budget(usd=1), pytest.raises(declaim.ConfigurationError, match="price"):
            lm("hi")
    assert len(stub.requests) == 1


def test_usage_sum_propagates_unknown_cost_except_from_empty_usage():
    known = Usage(1, 1, requests=1, cost=0.5)
    assert [(known + other).cost for other in (known, Usage(), Usage(1, 1, requests=1))] == [1, 0.5, None]


def test_lm_calls_counts_retries_and_repairs():
    with serve_lm(make_failure_reply(500), "nonsense", '{"count": 1}') as (lm, stub), Budget(lm_calls=3) as budget:
        assert Predict("q -> count: int", lm=lm)(q="?").count == 1
        with pytest.raises(BudgetExceeded, match="lm_calls"):
            lm("hi")
    assert (len(stub.requests), budget.spent.lm_calls, budget.exhausted) == (3, 3, True)


def test_budget_ends_retries():
    with serve_lm(make_failure_reply(500)) as (lm, stub), Budget(lm_calls=2), pytest.raises(BudgetExceeded):
        lm("hi")
    assert len(stub.requests) == 2


async def test_lm_calls_is_exact_among_tasks():
    with serve_lm() as (lm, stub), Budget(lm_calls=37):
        results = await asyncio.gather(*(lm.acall("hi") for _ in range(100)), return_exceptions=True)
    assert len(stub.requests) == results.count(["ok"]) == 37
    assert sum(isinstance(result, BudgetExceeded) for result in results) == 63


def test_lm_calls_is_exact_among_threads():
    provider, budget = Scripted(), Budget(lm_calls=5000)
    lm = LM("m", provider=provider)

    def exhaust_budget(_):
        with budget, pytest.raises(BudgetExceeded):
            while True:
                lm("hi")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(exhaust_budget, range(8)))
    assert (len(provider.requests), budget.spent.tokens) == (5000, 75_000)


def test_nested_budgets_do_not_count_rejected_request():
    lm = LM("m", provider=Scripted())
    with Budget(lm_calls=3) as outer:
        with Budget(lm_calls=1) as tight, pytest.raises(BudgetExceeded):
            lm("hi", n=2)
        with Budget(lm_calls=9) as loose, pytest.raises(BudgetExceeded):
            lm("hi", n=3)
    assert [budget.spent.lm_calls for budget in (outer, tight, loose)] == [3, 1, 2]
    assert lm("hi") == ["ok"]


async def test_budget_does_not_leak_into_another_task():
    lm = LM("m", provider=Scripted())
    other = asyncio.create_task(lm.acall("hi"))
    with Budget(lm_calls=0):
        assert await other == ["ok"]


@pytest.mark.parametrize(("limits", "allowed"), [({"tokens": 40}, 3), ({"usd": 1}, 10)])
def test_token_and_usd_budgets_block_next_request(limits, allowed):
    provider = Scripted()
    lm = LM("m", provider=provider, price=Price(10_000, 0))
    with Budget(**limits), pytest.raises(BudgetExceeded, match=next(iter(limits))):
        for _ in range(99):
            lm("hi")
    assert len(provider.requests) == allowed


def test_budget_estimates_usage_when_provider_reports_none():
    lm = LM("m", provider=Scripted(Reply("word " * 100, Usage())))
    with Budget(tokens=100), pytest.raises(BudgetExceeded):
        lm("hi", n=2)


def test_model_refusal_is_charged_to_budget():
    lm = LM("m", provider=Scripted(declaim.LMRefusalError("no", usage=Usage(10, 2))), price=Price(1e6, 0))
    with Budget(usd=50) as budget, pytest.raises(declaim.LMRefusalError):
        lm("hi")
    assert budget.spent[:3] == (1, 12, 10)


@pytest.mark.parametrize(
    "reply", [StubResponse(fault="stall"), StubResponse(status=503, headers={"retry-after": "100"})]
)
def test_seconds_budget_aborts_active_call_without_fallback(reply):
    with serve_lm(reply, fallbacks=[DummyLM(["spare"])]) as (lm, _), Budget(seconds=0.3):
        with pytest.raises(BudgetExceeded, match="seconds"):
            lm("hi")
        with pytest.raises(BudgetExceeded):
            DummyLM(["ok"])("hi")


@pytest.mark.parametrize("limits", [{"lm_calls": -1}, {"tokens": 1.5}, {"usd": "1"}, {"seconds": float("nan")}])
def test_invalid_budget_limit_is_rejected(limits):
    with pytest.raises(declaim.ConfigurationError, match=next(iter(limits))):
        Budget(**limits)
