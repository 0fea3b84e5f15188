import asyncio
import time
from email.utils import formatdate

import pytest
from support.http_stub import HttpStub, StubResponse, make_chat_reply, make_chat_stream, make_error_reply, wait_until
from support.loopback_lm import make_failure_reply, serve_lm
from support.providers import Scripted

import declaim
from declaim import LM, DummyLM, Predict

STALL = StubResponse(fault="stall")


@pytest.mark.parametrize("status", [408, 409, 429, 500, 502, 503, 529])
def test_temporary_status_is_retried(status):
    with serve_lm(make_failure_reply(status), make_failure_reply(status), "ok") as (lm, stub):
        assert lm("hi") == ["ok"]
        assert len(stub.requests) == 3


@pytest.mark.parametrize("fault", ["reset", "half", "stall", "hang"])
def test_connection_failure_is_retried(fault):
    with serve_lm(StubResponse(make_chat_reply("lost"), fault=fault), "ok", stall_timeout=0.5) as (lm, _):
        assert lm("hi") == ["ok"]


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (make_failure_reply(401), declaim.LMAuthError),
        (make_failure_reply(403), declaim.LMAuthError),
        (make_failure_reply(429, code="insufficient_quota"), declaim.LMBillingError),
        (make_error_reply(402), declaim.LMBillingError),
        (make_failure_reply(400), declaim.LMInvalidRequestError),
        (make_failure_reply(400, code="context_length_exceeded"), declaim.ContextWindowExceededError),
        (make_failure_reply(404, code="model_not_found"), declaim.LMUnsupportedModelError),
        (make_error_reply(500, headers={"x-should-retry": "false"}), declaim.LMServerError),
        (make_error_reply(429, headers={"retry-after": "3600"}), declaim.LMRateLimitError),
    ],
)
def test_non_retryable_error_is_not_retried(reply, error):
    with serve_lm(reply, "ok") as (lm, stub), pytest.raises(error):
        lm("hi")
    assert len(stub.requests) == 1


@pytest.mark.parametrize("retries", [0, 1, 3])
@pytest.mark.parametrize(("status", "error"), [(500, declaim.LMServerError), (429, declaim.LMRateLimitError)])
def test_num_retries_counts_further_attempts(retries, status, error):
    with serve_lm(make_failure_reply(status), num_retries=retries) as (lm, stub), pytest.raises(error) as raised:
        lm("hi")
    assert len(stub.requests) == retries + 1
    assert (raised.value.status, raised.value.model) == (status, lm.model)


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"retry-after": "0.7"},
        lambda: {"retry-after-ms": "700", "retry-after": "0"},
        lambda: {"retry-after": formatdate(time.time() + 1.8, usegmt=True)},
    ],
)
def test_retry_headers_are_honoured(headers):
    with serve_lm(lambda _: make_error_reply(503, headers=headers()), "ok") as (lm, _):
        started = time.monotonic()
        assert lm("hi") == ["ok"]
        assert time.monotonic() - started >= 0.7


def test_adapted_request_is_resent_without_consuming_retry():
    rejection = make_error_reply(400, "response_format is not supported")
    with serve_lm(rejection, '{"answer": "ok"}', num_retries=0) as (lm, stub):
        assert Predict("question -> answer", lm=lm)(question="?").answer == "ok"
    assert ["response_format" in request.json for request in stub.requests] == [True, False]


@pytest.mark.parametrize(
    "reply",
    [STALL, make_error_reply(500), StubResponse(chunks=[" "] * 10_000, chunk_interval=0.02)],
    ids=["silence", "endless retries", "slow chunks"],
)
def test_timeout_bounds_whole_call(reply):
    with serve_lm(reply, timeout=0.4, num_retries=1000) as (lm, stub):
        with pytest.raises((declaim.LMTimeoutError, declaim.LMServerError)):
            lm("hi")
        assert len(stub.requests) <= 2
        if reply.status == 200:
            wait_until(lambda: not stub.open_connections)


def test_stall_timeout_resets_on_each_chunk():
    slow = make_chat_stream(['{"answer": "', *"o" * 25, '"}'], chunk_interval=0.05)
    with serve_lm(slow, stall_timeout=1, num_retries=0) as (lm, _):
        assert list(Predict("question -> answer", lm=lm).stream(question="?"))[-1].answer == "o" * 25


def test_truncated_stream_raises_even_if_text_parses():
    truncated_stream = make_chat_stream(['{"answer": "4"}'], finish_reason=None)
    with serve_lm(truncated_stream, num_retries=0) as (lm, _), pytest.raises(declaim.LMTransportError):
        list(Predict("question -> answer", lm=lm).stream(question="?"))


def test_retried_stream_emits_restart_event():
    with serve_lm(make_chat_stream(['{"answer": "wro'], finish_reason=None), '{"answer": "right"}') as (lm, _):
        *events, last = Predict("question -> answer", lm=lm).stream(question="?")
    restart = [type(event) for event in events].index(declaim.Restart)
    assert "".join(e.text for e in events[restart:] if isinstance(e, declaim.FieldText)) == last.answer == "right"


async def test_cancelling_call_closes_its_connection_and_leaves_no_task():
    with serve_lm(STALL) as (lm, stub):
        call = asyncio.create_task(lm.acall("hi"))
        await asyncio.to_thread(wait_until, lambda: stub.requests)
        call.cancel()
        await asyncio.wait([call])
        await asyncio.to_thread(wait_until, lambda: not stub.open_connections)
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize(
    "reply",
    [
        make_failure_reply(500),
        make_failure_reply(429, code="insufficient_quota"),
        make_failure_reply(400, code="context_length_exceeded"),
    ],
)
def test_fallback_handles_model_specific_errors(reply):
    backup = DummyLM([{"answer": "spare"}], model="backup")
    with serve_lm(reply, fallbacks=[backup], num_retries=1) as (lm, _):
        result = Predict("question -> answer", lm=lm)(question="?")
    assert (result.answer, result.metadata.model, list(result.get_lm_usage())) == ("spare", "backup", ["backup"])


@pytest.mark.parametrize(("status", "error"), [(401, declaim.LMAuthError), (400, declaim.LMInvalidRequestError)])
def test_fallback_is_skipped_for_auth_and_invalid_request_errors(status, error):
    backup = Scripted()
    with (
        serve_lm(make_failure_reply(status), fallbacks=[LM("backup", provider=backup)]) as (lm, _),
        pytest.raises(error),
    ):
        lm("hi")
    assert not backup.requests


def test_stalled_model_leaves_timeout_share_for_fallback():
    with serve_lm(STALL, timeout=1.5, fallbacks=[DummyLM(["spare"])]) as (lm, _):
        assert lm("hi") == ["spare"]


def test_timeout_covers_fallbacks_and_error_names_every_model():
    with (
        serve_lm(STALL) as (backup, _),
        serve_lm(STALL, timeout=0.4, fallbacks=[backup]) as (lm, _),
        pytest.raises(declaim.LMTimeoutError) as raised,
    ):
        lm("hi")
    assert raised.value.model == backup.model
    assert lm.model in raised.value.__notes__[-1]


def test_fallback_uses_its_own_key_and_options():
    with HttpStub("spare") as second:
        backup = LM("openai/b", api_base=second.url, api_key="second-key", max_tokens=7)
        with serve_lm(
            make_failure_reply(500), api_key="first-key", temperature=0.3, num_retries=0, fallbacks=[backup]
        ) as (lm, _):
            assert lm("hi") == ["spare"]
    (request,) = second.requests
    assert request.headers["authorization"] == "Bearer second-key"
    assert (request.json["model"], request.json["max_tokens"], request.json.get("temperature")) == ("b", 7, None)
