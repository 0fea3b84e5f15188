"""Token and cost limits under concurrency."""

import asyncio

import pytest

import declaim
from declaim.runtime import reservations

PROMPT = "word " * 800


class SlowProvider:
    def __init__(self, completion_tokens=1000):
        self.completion_tokens = completion_tokens
        self.active_count = 0
        self.max_active_count = 0

    def capabilities(self):
        return declaim.Capabilities()

    async def chat(self, request):
        self.active_count += 1
        self.max_active_count = max(self.max_active_count, self.active_count)
        await asyncio.sleep(0.02)
        self.active_count -= 1
        return declaim.Reply("a", declaim.Usage(prompt_tokens=1000, completion_tokens=self.completion_tokens))


def create_lm(provider, **options):
    return declaim.LM("slow", provider=provider, price=declaim.Price(input=100, output=400), **options)


def send_requests(lm, count):
    async def gather_replies():
        return await asyncio.gather(*(lm.acall(PROMPT) for _ in range(count)), return_exceptions=True)

    return asyncio.run(gather_replies())


@pytest.mark.parametrize("limit", [{"usd": 2}, {"tokens": 8000}])
@pytest.mark.parametrize("options", [{}, {"max_tokens": 1000}])
def test_concurrent_requests_spend_as_much_as_sequential_ones(limit, options):
    with declaim.Budget(**limit) as budget:
        replies = send_requests(create_lm(SlowProvider(), **options), 40)
    assert budget.spent[:3] == (4, 8000, 2)
    assert sum(isinstance(reply, declaim.BudgetExceeded) for reply in replies) == 36


def test_overestimate_delays_requests_without_rejecting_them():
    provider = SlowProvider(completion_tokens=0)
    with declaim.Budget(tokens=25_000):
        assert send_requests(create_lm(provider, max_tokens=9000), 20) == [["a"]] * 20
    assert provider.max_active_count == 2


def test_cancelled_request_releases_its_reservation():
    lm = create_lm(SlowProvider())

    async def cancel_then_call():
        task = asyncio.create_task(lm.acall(PROMPT))
        await asyncio.sleep(0)
        task.cancel()
        return await asyncio.wait_for(lm.acall(PROMPT), 30)

    with declaim.Budget(tokens=100):
        assert asyncio.run(cancel_then_call()) == ["a"]


def test_sync_call_does_not_wait_for_the_loop_that_it_blocks(monkeypatch):
    monkeypatch.setattr(reservations, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(reservations, "STALLED_LOOP_SECONDS", 0.02)
    lm = create_lm(SlowProvider(), timeout=30)

    async def call_both():
        task = asyncio.create_task(lm.acall(PROMPT))
        await asyncio.sleep(0)
        return lm(PROMPT), await task

    with declaim.Budget(tokens=5000):
        assert asyncio.run(call_both()) == (["a"], ["a"])


def test_request_made_by_a_provider_does_not_wait_for_its_caller():
    inner_lm = create_lm(SlowProvider(), timeout=30)

    class Router(SlowProvider):
        async def chat(self, request):
            return declaim.Reply((await inner_lm.acall(PROMPT))[0], declaim.Usage(1, 1))

    with declaim.Budget(tokens=5000):
        assert create_lm(Router())(PROMPT) == ["a"]
