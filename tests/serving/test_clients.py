"""Invalid client inputs, and clients that stop reading."""

import re
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from support.http_stub import wait_until
from support.served import Client, run_server

import declaim
from declaim import DummyLM, History, Image, InputField, OutputField, Predict, Prediction, Signature, create_app

PIXELS = "data:image/png;base64,aGk="


class Look(Signature):
    question: str = InputField(max_length=5)
    photo: Image | None = InputField(default=None)
    history: History | None = InputField(default=None)
    answer: str = OutputField()


def create_predictor():
    return Predict(Look, lm=DummyLM(lambda _: {"answer": "a private draft"}))


def get_rejected_fields(response):
    assert response.status == 422, response.text
    return [failure["field"] for failure in response.json["error"]["fields"]]


def test_inner_input_error_is_422_only_for_client_values():
    inner = create_predictor()
    program = declaim.module(lambda question: inner(question=inner(question=question).answer))
    renaming = declaim.module(lambda text: inner(question=text))
    with run_server(create_app(program)) as client:
        assert get_rejected_fields(client("/run", {"question": "too long"})) == ["question"]
        assert client("/run", {"question": "hi"}).status == 500
    with run_server(create_app(renaming)) as client:
        assert get_rejected_fields(client("/run", {"text": 5})) == ["text"]


def test_body_cannot_reference_file_or_url(tmp_path):
    (file := tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    program, linked = create_predictor(), {"url": "https://photos.example/a.png"}
    with run_server(create_app(program)) as client:
        for photo in [str(file), {"url": file.as_uri()}, {"source": str(file)}, linked]:
            assert get_rejected_fields(client("/run", {"question": "hi", "photo": photo})) == ["photo"]
        past = {"messages": [{"question": "hi", "photo": linked, "answer": "a"}]}
        assert get_rejected_fields(client("/run", {"question": "hi", "history": past})) == ["history"]
        assert not program.lm.history
        for photo in [PIXELS, {"url": PIXELS}]:
            assert client("/run", {"question": "hi", "photo": photo}).status == 200
    with run_server(create_app(program, media_urls=True)) as client:
        assert client("/run", {"question": "hi", "photo": linked}).status == 200


def test_nested_trajectory_is_omitted():
    with run_server(create_app(declaim.module(lambda: [Prediction(a=1, trajectory={"tool": "private"})]))) as client:
        assert client("/run", {}).json == {"result": [{"a": 1}]}


@pytest.mark.parametrize("value", ["\ud800", object()], ids=["surrogate", "object"])
def test_unserializable_result_is_internal_error(value):
    with run_server(create_app(declaim.module(lambda: value))) as client:
        assert client("/run", {}).json["error"]["type"] == "InternalError"
        assert client("/stream", {}).events[-1][0] == "error"


def test_stalled_client_releases_concurrency_slot(monkeypatch):
    monkeypatch.setattr("declaim.serving.endpoint.CLIENT_TIMEOUT_SECONDS", 0.5)
    lm = DummyLM(lambda _: {"a": "x" * 10**6})
    ask = Predict("q -> a", lm=lm)

    def call_forever(q: str):
        while True:
            ask(q=q)

    with (
        run_server(create_app(declaim.module(call_forever), max_concurrency=1, streamed=["ask"])) as client,
        closing(client.start_request("/stream", {"q": "x"})),
    ):
        wait_until(lambda: lm.history)
        wait_until(lambda: client("/run", {}).status == 422, 60)


SERVER = """
import declaim

def refund(amount: int):
    print("paid")

step = {"next_thought": "", "next_tool_name": "refund", "next_tool_args": {"amount": 5}}
agent = declaim.ReAct("q -> a", [declaim.Tool(refund, needs_approval=True)], lm=declaim.DummyLM([step]))
declaim.serve(declaim.module(lambda q: "x" * 3 * 10**7 if q == "big" else agent(q=q)), port=0, drain_seconds=1)
"""


def test_pending_approval_and_stalled_client_do_not_block_shutdown():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
        try:
            client = Client(int(re.search(r":(\d+)$", server.stderr.readline())[1]))
            assert client("/run", {"q": "refund"}).status == 202
            with closing(client.start_request("/run", {"q": "big"})) as stalled, stalled.getresponse():
                server.send_signal(signal.SIGTERM)
                printed, logged = server.communicate(timeout=60)
            assert (server.returncode, printed) == (0, "") and "Traceback" not in logged
        finally:
            server.kill()


@pytest.mark.parametrize("message", [{"nonsense": 1}, {"photo": "a.png"}])
def test_invalid_history_is_422(message):
    with run_server(create_app(create_predictor())) as client:
        assert get_rejected_fields(client("/run", {"question": "hi", "history": {"messages": [message]}})) == [
            "history"
        ]
