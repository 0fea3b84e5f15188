import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.http_stub import make_chat_reply, make_error_reply, wait_until
from support.loopback_lm import make_failure_reply, serve_lm
from support.providers import Scripted

import declaim
from declaim import LM, Predict
from declaim.lm import rate_limiter, retry
from declaim.runtime.thread_context import use_context_value


def measure_seconds(work):
    """Return the duration of `work`. Tests assert only lower bounds, which hold under any load."""
    started = time.monotonic()
    work()
    return time.monotonic() - started


def test_requests_per_minute_applies_across_threads_and_lms():
    with serve_lm(requests_per_minute=1200) as (lm, stub), ThreadPoolExecutor(4) as pool:
        assert measure_seconds(lambda: list(pool.map(lambda _: lm.copy()("hi"), range(11)))) >= 0.47
        assert len(stub.requests) == 11


def test_tokens_per_minute_counts_actual_usage():
    with serve_lm(make_chat_reply("ok", prompt_tokens=100, completion_tokens=100), tokens_per_minute=60_000) as (lm, _):
        assert measure_seconds(lambda: [lm("hi") for _ in range(4)]) >= 0.57


def test_rate_limit_fraction_scales_limits():
    lm = LM("m", provider=Scripted(), requests_per_minute=6000)
    with use_context_value(rate_limiter.rate_limit_fraction, 0.1):
        assert measure_seconds(lambda: [lm("hi") for _ in range(4)]) >= 0.27


def test_timeout_includes_rate_limiter_queue_time():
    provider = Scripted()
    lm = LM("m", provider=provider, requests_per_minute=1, timeout=0.1)
    lm("first")
    with pytest.raises(declaim.LMTimeoutError) as raised:
        lm("second")
    assert "queued" in raised.value.__notes__[0]
    assert len(provider.requests) == 1


def test_default_deadline_excludes_rate_limiter_queue_time(monkeypatch):
    with serve_lm(requests_per_minute=40) as (lm, _):
        lm("first")
        monkeypatch.setattr(retry, "DEFAULT_TIMEOUT", 1.0)
        assert lm("second") == ["ok"]


async def test_first_429_delays_all_callers_of_endpoint():
    times = []

    def reject_second_request(_):
        times.append(time.monotonic())
        return make_error_reply(429, headers={"retry-after": "1"}) if len(times) == 2 else "ok"

    with serve_lm(reject_second_request, num_retries=0) as (lm, stub):
        await lm.acall("warm")
        with pytest.raises(declaim.LMRateLimitError):
            await lm.acall("rejected")
        other = LM(lm.model, api_base=stub.url + "/v1")
        await asyncio.gather(*(other.acall("hi") for _ in range(5)))
    assert min(times[2:]) - times[1] >= 1


@pytest.mark.parametrize("headers", [{}, {"retry-after": "0"}])
def test_rate_limited_batch_completes_with_bounded_retries(headers):
    free_at = 0.0

    def respond_with_rate_limit(request):
        nonlocal free_at
        now = time.monotonic()
        if free_at > now + 0.05:
            return make_error_reply(429, headers=headers)
        free_at = max(free_at, now) + 1 / 200
        return f'{{"answer": "{"yes" if "row-7." in request.body.decode() else "no"}"}}'

    with serve_lm(respond_with_rate_limit) as (lm, stub):
        rows = [{"question": f"row-{n}."} for n in range(250)]
        results = declaim.forward_all(Predict("question -> answer", lm=lm), rows, progress=False)
    assert [result.answer for result in results] == ["yes" if n == 7 else "no" for n in range(250)]
    assert len(stub.requests) < 500


def test_batch_exhausts_retries_when_endpoint_always_returns_429():
    with serve_lm(make_failure_reply(429)) as (lm, stub):
        results = declaim.forward_all(Predict("q -> a", lm=lm), [{"q": "?"}] * 10, progress=False)
    assert {type(result) for result in results} == {declaim.LMRateLimitError}
    assert len(stub.requests) == 40


async def test_cancelled_caller_is_removed_from_queue():
    with serve_lm(requests_per_minute=120) as (lm, stub):
        await lm.acall("first")
        waiting = [asyncio.create_task(lm.acall("dropped")) for _ in range(1000)]
        await asyncio.sleep(0)
        for task in waiting:
            task.cancel()
        await asyncio.wait(waiting)
        assert await lm.acall("last") == ["ok"]
        wait_until(lambda: b"last" in stub.requests[-1].body)
