"""The content and the expiry of stored conversations."""

import sqlite3
from contextlib import closing

import pytest
from starlette.testclient import TestClient

import declaim


@pytest.mark.parametrize("input_name", ["message", "question"])
def test_next_turn_contains_redacted_message(input_name, tmp_path):
    class Chat(declaim.Module):
        def __init__(self):
            self.respond = declaim.Predict(f"{input_name}, history: History -> answer")

        def forward(self, message: str, history: declaim.History):
            return self.respond(history=history, **{input_name: message.replace("4111-1111", "[card]")})

    lm = declaim.DummyLM({"": {"answer": "Noted."}})
    program = Chat()
    program.set_lm(lm)
    app = declaim.create_app(program, conversations=True, store=tmp_path / "runs.sqlite3")
    with TestClient(app, base_url="http://localhost", client=("127.0.0.1", 1)) as client:
        first = client.post("/run", json={"message": "Ada pays with 4111-1111", "_conversation": True}).json()
        client.post("/run", json={"message": "Who pays?", "_conversation": first["_conversation"]}).raise_for_status()
    prompt = str(lm.history[-1]["messages"])
    assert "Ada pays with [card]" in prompt and "4111" not in prompt


def test_starting_a_turn_renews_the_conversation(tmp_path):
    store = tmp_path / "runs.sqlite3"

    def advance_clock(seconds):
        with closing(sqlite3.connect(store, autocommit=True)) as connection:
            connection.execute("UPDATE declaim_entries SET expires_at = expires_at - ?", [seconds])

    def answer_slowly(messages):
        advance_clock(600)
        return {"answer": "Noted."}

    lm = declaim.DummyLM(answer_slowly)
    program = declaim.Predict("message, history: History -> answer", lm=lm)
    app = declaim.create_app(program, conversations=True, conversation_timeout=1000, store=store)
    with TestClient(app, base_url="http://localhost", client=("127.0.0.1", 1)) as client:
        response = client.post("/run", json={"message": "First", "_conversation": "unknown"})  # creates the table
        assert response.status_code == 404
        conversation_id = client.post("/run", json={"message": "First", "_conversation": True}).json()["_conversation"]
        # Each turn starts 400 seconds before the expiry, and takes 600.
        for message in ("Second", "Third"):
            advance_clock(600)
            client.post("/run", json={"message": message, "_conversation": conversation_id}).raise_for_status()
        assert "Second" in str(lm.history[-1]["messages"])
        advance_clock(1001)
        assert client.post("/run", json={"message": "Late", "_conversation": conversation_id}).status_code == 404
