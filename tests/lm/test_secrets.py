import copy
import json
import logging
import pickle
import traceback

import pytest
from support.http_stub import HttpStub
from support.loopback_lm import make_failure_reply, serve_lm
from support.providers import Scripted

import declaim
from declaim import LM, Predict
from declaim.lm.provider_binding import externalize_credentials

SECRET = "s3cr3t-0123456789"


@pytest.fixture(params=["key", "header", "password", "query"])
def lm_with_credential(request):
    """Yield an LM with a credential in one of four arguments, and a server that echoes each request."""
    with HttpStub(lambda received: make_failure_reply(500, f"bad: {received.path} {received.headers}")) as stub:
        arguments = {
            "key": {"api_key": SECRET},
            "header": {"extra_headers": {"X-Token": SECRET}},
            "password": {"api_base": stub.url.replace("//", f"//me:{SECRET}@")},
            "query": {"api_base": f"{stub.url}/v1?key={SECRET}"},
        }[request.param]
        yield LM("openai/m", **{"api_base": stub.url, "num_retries": 1, **arguments}), stub


def test_echoed_credential_is_in_no_error_or_log(lm_with_credential, caplog):
    lm, stub = lm_with_credential
    with caplog.at_level(logging.DEBUG), pytest.raises(declaim.LMServerError) as raised:
        lm("hi")
    shown = "".join(traceback.format_exception(raised.value)) + repr(vars(raised.value)) + caplog.text
    assert "Retrying" in caplog.text
    assert SECRET not in shown
    assert stub.requests[0].headers.get("authorization", SECRET).split()[-1] not in shown
    assert SECRET.encode() not in pickle.dumps(raised.value)


def test_credential_is_in_no_repr_history_state_pickle_or_cache(lm_with_credential, tmp_path, monkeypatch):
    monkeypatch.setenv("DECLAIM_CACHE_DIR", str(tmp_path))
    lm, stub = lm_with_credential
    stub.replies = ['{"answer": "ok"}']
    lm = lm.copy(cache=True, fallbacks=[lm])
    program = Predict("question -> answer", lm=lm)
    result = program(question="?")
    program.save(tmp_path / "state.json")
    assert SECRET not in repr([lm, vars(lm), lm.history, lm.dump_state(), program, result.metadata])
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert SECRET.encode() not in pickle.dumps([lm, program, result]) + stored


def test_copies_retain_credentials_and_pickles_restore_only_externalized_ones(lm_with_credential):
    lm, stub = lm_with_credential
    stub.replies = ["ok"]
    credentials = {}
    with externalize_credentials(credentials):
        pickled = pickle.dumps(lm)
    with externalize_credentials(json.loads(json.dumps(credentials))):
        trusted = pickle.loads(pickled)
    for variant in (lm, copy.deepcopy(lm), lm.copy(timeout=99), trusted, pickle.loads(pickled)):
        variant("hi")
    first, *others = [(received.path, received.headers) for received in stub.requests]
    assert [other == first for other in others] == [True, True, True, False]
    assert SECRET.encode() not in pickled


def test_copy_for_another_host_drops_credentials():
    with serve_lm(api_key=SECRET, extra_headers={"X-Token": SECRET}) as (lm, _), HttpStub() as other:
        lm.copy(api_base=other.url)("hi")
    assert SECRET not in repr(other.requests)


def test_custom_provider_error_is_redacted():
    error = declaim.LMAuthError(f"{SECRET} is wrong")
    error.__cause__ = ValueError(SECRET)
    with pytest.raises(declaim.LMAuthError) as raised:
        LM("m", provider=Scripted(error), api_key=SECRET)("hi")
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("name", ["api_key", "headers", "base_url"])
def test_credential_is_rejected_as_request_option(name):
    provider = Scripted()
    with pytest.raises(declaim.ConfigurationError) as raised:
        LM("m", provider=provider)("hi", **{name: SECRET})
    assert SECRET not in str(raised.value)
    assert not provider.requests
