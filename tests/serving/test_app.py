import asyncio
import datetime
import json
import re
import signal
import subprocess
import sys
import threading
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import AfterValidator, BaseModel
from starlette.applications import Starlette
from starlette.routing import Mount
from support.http_stub import HttpStub, StubResponse, make_error_reply, wait_until
from support.served import Client, read_response, run_server

import declaim
from declaim import LM, DummyLM, InputField, OutputField, Predict, Signature, create_app


class Order(BaseModel):
    quantity: int
    order_date: datetime.date


class Triage(Signature):
    """A private instruction."""

    message: Annotated[str, AfterValidator(lambda text: f"<{text}>")] = InputField(alias="text")
    order: Order | None = InputField(default=None)
    team: Literal["billing", "tech"] = OutputField(alias="desk")
    due: datetime.date = OutputField()


ANSWER = {"team": "tech", "due": "2030-05-01"}
BODY = {"message": "hi"}


def create_triage(lm=None):
    return Predict(Triage, lm=lm or DummyLM(lambda _: {"desk": "tech", "due": "2030-05-01"}))


def create_stub_triage(stub, **options):
    return create_triage(LM("openai/m", api_base=stub.url, num_retries=0, **options))


def test_run_is_typed_by_signature_and_described_by_openapi():
    program = create_triage()
    body = {"message": "hi", "order": {"quantity": 2, "order_date": "2030-01-01"}}
    with run_server(Starlette(routes=[Mount("/triage", create_app(program))])) as client:
        assert client("/triage/run", body).json == ANSWER
        assert client("/triage/healthz").status == 200
        document = client("/triage/openapi.json").json
    assert "<hi>" in str(program.lm.history[0]["messages"]) and "<<hi>>" not in str(program.lm.history[0]["messages"])
    assert document["servers"] == [{"url": "/triage"}] and "private" not in json.dumps(document)
    inputs, outputs = ({**document, "$ref": f"#/components/schemas/{name}"} for name in ("Inputs", "Outputs"))
    jsonschema.validate(body, inputs)
    jsonschema.validate(ANSWER, outputs)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**body, "order": {"quantity": "many"}}, inputs)


def test_any_module_can_be_served():
    class Days(declaim.Module):
        def forward(self, order: Order, extra: int = 1):
            return order.order_date.day + extra

    @declaim.predict(lm=DummyLM([{"headline": "Hi"}]))
    def headline(message: str) -> str: ...

    for program, body, result in [
        (Days(), {"order": {"quantity": 1, "order_date": "2030-01-09"}}, {"result": 10}),
        (create_triage().map(lambda out: out.due.year), BODY, {"result": 2030}),
        (headline, BODY, {"headline": "Hi"}),
    ]:
        with run_server(create_app(program)) as client:
            assert client("/run", body).json == result


def test_invalid_input_names_field_and_sends_no_request():
    program = create_triage()
    with run_server(create_app(program)) as client:
        for body, path in [
            ({}, "message"),
            ({"message": 1}, "message"),
            ({**BODY, "config": {"api_base": "x"}}, "config"),
            ({**BODY, "order": {"quantity": "many", "order_date": "2030-01-01"}}, "order.quantity"),
        ]:
            response = client("/run", body)
            assert (response.status, [failure["path"] for failure in response.json["error"]["fields"]]) == (422, [path])
        for text in ["", "[1]", '{"message": NaN}', "[" * 100_000, b"\xff"]:
            assert client("/run", text).status == 422
    assert not program.lm.history


def test_cross_site_requests_are_rejected():
    app = create_app(create_triage(), allowed_hosts=["triage.example"], allowed_origins=["https://app.example"])
    with run_server(app) as client:
        for headers, status in [
            ({"host": "other.example"}, 400),
            ({"host": "localhost.other.example"}, 400),
            ({"origin": "https://other.example"}, 403),
            ({"origin": "null"}, 403),
            ({"origin": "http://127.0.0.1:1"}, 403),
            ({"sec_fetch_site": "cross-site"}, 403),
            ({"content_type": "text/plain"}, 415),
            ({"host": "Triage.example:443"}, 200),
            ({"host": "[::1]:80"}, 200),
            ({"origin": f"http://127.0.0.1:{client.port}"}, 200),
            ({"origin": "https://app.example", "sec_fetch_site": "cross-site"}, 200),
        ]:
            assert client("/run", BODY, **headers).status == status, headers
        assert client("/openapi.json", host="other.example").status == 400


def test_token_is_required_except_for_health_check():
    with run_server(create_app(create_triage(), token="s3cret")) as client:
        for headers in [{}, {"authorization": "Bearer wrong"}, {"authorization": "Bearer é"}]:
            assert client("/run", BODY, **headers).status == client("/openapi.json", **headers).status == 401
        assert client("/run", BODY, authorization="Bearer s3cret").status == client("/healthz").status == 200
    with pytest.raises(declaim.ConfigurationError, match="empty"):
        create_app(create_triage(), token="")
    with pytest.raises(declaim.ConfigurationError, match="token"):
        declaim.serve(create_triage(), host="0.0.0.0")


@pytest.mark.parametrize(("token", "status"), [(None, 403), (False, 200)])
def test_non_loopback_binding_requires_token_or_opt_out(token, status):
    app = create_app(create_triage(), token=token)

    async def simulate_public_address(scope, receive, send):
        await app({**scope, "server": ("192.0.2.1", 80)}, receive, send)

    with run_server(simulate_public_address) as client:
        assert client("/run", BODY).status == status


def test_size_and_concurrency_are_limited_and_disconnect_cancels_call():
    with (
        HttpStub(StubResponse(fault="stall")) as stub,
        run_server(create_app(create_stub_triage(stub), max_body_bytes=99, max_concurrency=2)) as client,
    ):
        assert client("/run", {"message": "x" * 100}).status == 413
        assert client("/run", iter([b" " * 200])).status == 413
        waiting = [client.start_request("/run", BODY), client.start_request("/stream", BODY)]
        wait_until(lambda: len(stub.requests) == 2)
        busy = client("/run", BODY)
        assert (busy.status, busy.headers["retry-after"], client("/healthz").status) == (429, "1", 200)
        for connection in waiting:
            connection.close()
        wait_until(lambda: stub.open_connections == 0)
        wait_until(lambda: client("/run", {}).status == 422)


@pytest.mark.parametrize(
    ("reply", "status"),
    [(make_error_reply(401, "A private instruction. sk-private"), 502), ("A private instruction.", 502)],
)
def test_errors_leak_no_prompt_or_key(reply, status, caplog):
    with HttpStub(reply) as stub, run_server(create_app(create_stub_triage(stub, api_key="sk-private"))) as client:
        plain, streamed = client("/run", BODY), client("/stream", BODY)
    assert (plain.status, streamed.events[-1][0]) == (status, "error")
    assert "private" not in plain.text + streamed.text
    assert plain.json["error"]["reference"] in caplog.text


def test_stream_ends_with_result_and_includes_only_streamed_predictors():
    draft, polish = Predict("q -> a"), Predict("q -> a")
    program = declaim.module(lambda q: polish(q=draft(q=q).a))
    declaim.configure(lm=DummyLM({"ask": {"a": "rough"}, "rough": {"a": "line\n\nevent: result"}}))
    with run_server(create_app(program, streamed=["polish"])) as client:
        response = client("/stream", {"q": "ask"})
        assert client("/run", {"q": "ask"}, accept="text/event-stream").events == response.events
    assert response.events[-1] == ("result", {"a": "line\n\nevent: result"})
    assert "".join(data["text"] for name, data in response.events if name == "text") == "line\n\nevent: result"
    assert "rough" not in response.text


@pytest.mark.parametrize("route", ["/run", "/stream"])
@pytest.mark.parametrize("approved", [True, False])
def test_tool_approval_accepts_one_decision(route, approved):
    refunds = []

    def refund(amount: int):
        refunds.append(amount)
        return "a private receipt"

    def build_step(tool, **arguments):
        return {"next_thought": "", "next_tool_name": tool, "next_tool_args": arguments}

    def get_final_body(response):
        return response.events[-1][1] if route == "/stream" else response.json

    lm = DummyLM([build_step("refund", amount=5), build_step("finish", reply="Done")])
    agent = declaim.ReAct("message -> reply", [declaim.Tool(refund, needs_approval=True)], lm=lm)
    with run_server(create_app(declaim.module(lambda message: agent(message=message)))) as client:
        approval = get_final_body(client(route, BODY))["approval"]
        assert (approval["tool"], approval["arguments"], refunds) == ("refund", {"amount": 5}, [])
        assert client("/resume", {"id": approval["id"], "approved": "no"}).status == 422
        response = client("/resume", {"id": approval["id"], "approved": approved})
        assert get_final_body(response)["reply"] == "Done" and "private" not in response.text
        assert client("/resume", {"id": approval["id"], "approved": True}).status == 404
    assert refunds == [5] * approved


def test_sigterm_finishes_runs_in_progress():
    release = threading.Event()

    async def reply_after_release(_):
        await asyncio.to_thread(release.wait, 60)
        return '{"a": "late"}'

    def is_port_closed():
        try:
            client("/healthz")
        except ConnectionError:
            return True
        return False

    with HttpStub(reply_after_release) as stub:
        program = f"declaim.Predict('q -> a', lm=declaim.LM('openai/m', api_base='{stub.url}'))"
        command = [sys.executable, "-c", f"import declaim; declaim.serve({program}, port=0)"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                client = Client(int(re.search(r":(\d+)$", server.stderr.readline())[1]))
                connection = client.start_request("/run", {"q": "x"})
                wait_until(lambda: stub.requests, 60)
                server.send_signal(signal.SIGTERM)
                wait_until(is_port_closed)
                release.set()
                assert read_response(connection).json == {"a": "late"}
                assert (server.wait(30), server.stderr.read()) == (0, "")
            finally:
                server.kill()
