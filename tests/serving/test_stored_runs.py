"""Runs that wait for an approval, resumed by another app that shares only the store."""

import asyncio
import datetime
import json
import re
import sqlite3
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support.http_stub import wait_until
from support.served import run_server

import declaim
from declaim import DummyLM, History, Predict, RespAct, Tool, create_app

BODY = {"message": "Refund order-7"}


def answer_request(messages):
    """Refund the order that the last message names, and then reply with the tool's result."""
    text = messages[-1]["content"]
    if re.search(r"receipt|Error \(", text):
        return {"reply": text}
    order = int(re.findall(r"order-(\d+)", text)[-1])
    return {"next_thought": "", "next_tool_name": "refund", "next_tool_args": {"order": order}}


def create_agent(refunds, signature="message -> reply", answer=answer_request):
    def refund(order: int) -> str:
        refunds.append(order)
        return f"receipt {order}"

    return RespAct(signature, [Tool(refund, needs_approval=True)], lm=DummyLM(answer))


@contextmanager
def run_two_servers(create_program, **options):
    with (
        run_server(create_app(create_program(), **options)) as first,
        run_server(create_app(create_program(), **options)) as second,
    ):
        yield first, second


def send_decision(client, response, **members):
    return client("/resume", {"id": response.json["approval"]["id"], "approved": True, **members})


def read_entries(store):
    connect = pytest.importorskip("psycopg").connect if "://" in store else sqlite3.connect
    with closing(connect(store)) as connection:
        return connection.execute("SELECT * FROM declaim_entries").fetchall()


def test_run_survives_restart_and_is_deleted_when_finished(store):
    refunds = []
    with run_server(create_app(create_agent(refunds), store=store)) as client:
        waiting = client("/run", BODY)
    assert waiting.json["approval"]["id"].partition(".")[0] not in str(read_entries(store))
    agent = create_agent(refunds)
    with run_server(create_app(agent, store=store)) as client:
        response = send_decision(client, waiting)
        assert "receipt 7" in response.json["reply"] and response.headers["declaim-lm-requests"] == "1"
        assert send_decision(client, waiting).status == 404
    assert (refunds, read_entries(store)) == ([7], [])


def test_forward_resumes_on_alternating_servers_without_repeating_calls(store):
    refunds, lookups, titles = [], [], []

    @Tool
    def get_order_date(order: int) -> datetime.date:
        lookups.append(order)
        return datetime.date(2030, 1, order)

    class Desk(declaim.Module):
        def __init__(self):
            self.agent = create_agent(refunds)
            self.title = Predict("message -> title", lm=DummyLM(lambda _: titles.append(1) or {"title": "Refunds"}))

        def forward(self, orders: list[int]):
            title = self.title(message=str(orders)).title
            days = []
            while orders:
                order = orders.pop()
                days.append(get_order_date(order).day)
                self.agent(message=f"order-{order}")
            return [title, *days]

    with run_two_servers(Desk, store=store) as (first, second):
        responses = [first("/run", {"orders": [3, 2, 1]})]
        responses.append(send_decision(second, responses[0]))
        assert send_decision(first, responses[0]).status == 404
        responses.append(send_decision(first, responses[1]))
        assert send_decision(second, responses[2]).json == {"result": ["Refunds", 1, 2, 3]}
    assert (refunds, lookups, titles) == ([1, 2, 3], [1, 2, 3], [1])


def test_concurrent_agents_resume_on_another_server(store):
    refunds = []

    def create_program():
        agent = create_agent(refunds)

        async def refund_all(orders: list[int]):
            results = await asyncio.gather(*(agent.acall(message=f"order-{order}") for order in orders))
            return [re.search(r"receipt \d", result.reply)[0] for result in results]

        return declaim.module(refund_all)

    with run_two_servers(create_program, store=store) as clients:
        response = clients[0]("/run", {"orders": [1, 2, 3]})
        for index in (1, 0, 1):
            response = send_decision(clients[index], response)
    assert (response.json, sorted(refunds)) == ({"result": ["receipt 1", "receipt 2", "receipt 3"]}, [1, 2, 3])


@pytest.mark.parametrize("wrapper", ["tool", "script", "approved tool"])
def test_approval_inside_tool_resumes_on_another_server(wrapper):
    refunds, delegations = [], []

    def create_program():
        agent = create_agent(refunds)

        def delegate() -> str:
            delegations.append(1)
            return agent(**BODY).reply

        def answer_outer_request(messages):
            if "receipt 7" in messages[-1]["content"]:
                return {"reply": "Done."}
            return {"next_thought": "", "next_tool_name": name, "next_tool_args": arguments}

        name, arguments, tools = "delegate", {}, [Tool(delegate, needs_approval=wrapper == "approved tool")]
        if wrapper == "script":
            name, arguments = "run_js", {"code": "return await refund({order: 7})"}
            tools = declaim.ToolSet.code_mode([agent.tools["refund"]])
        return RespAct("message -> reply", tools, lm=DummyLM(answer_outer_request))

    with run_two_servers(create_program) as (first, second):
        waiting = first("/run", BODY)
        if wrapper == "approved tool":
            response = send_decision(second, send_decision(first, waiting))
            assert (response.json["error"]["type"], refunds, delegations) == ("RunDiverged", [], [1])
        else:
            assert (send_decision(second, waiting).json, refunds) == ({"reply": "Done."}, [7])


def test_replay_never_passes_forward_a_value_of_another_type():
    @Tool
    def get_order() -> dict:
        return {"date": datetime.date(2030, 1, 1)}

    def create_program():
        agent = create_agent([])
        return declaim.module(lambda: [isinstance(get_order()["date"], str), agent(**BODY).reply])

    with run_two_servers(create_program) as (first, second):
        assert "get_order" in send_decision(second, first("/run", {})).json["error"]["message"]


def test_simultaneous_decisions_run_tool_once(store):
    refunds = []
    with run_two_servers(lambda: create_agent(refunds), store=store) as clients, ThreadPoolExecutor(8) as executor:
        waiting = clients[0]("/run", BODY)
        statuses = executor.map(lambda client: send_decision(client, waiting).status, clients * 4)
        assert sorted(statuses) == [200] + [404] * 7
    assert refunds == [7]


@pytest.mark.parametrize("server_index", [0, 1], ids=["same server", "other server"])
def test_decision_carries_reason_or_validated_arguments(server_index):
    refunds = []
    with run_two_servers(lambda: create_agent(refunds)) as clients:
        client = clients[server_index]
        denial = send_decision(client, clients[0]("/run", BODY), approved=False, reason="Too late")
        assert "Too late" in denial.json["reply"]
        waiting = clients[0]("/run", BODY)
        for members in [{"arguments": {"order": "x"}}, {"arguments": []}, {"reason": 1}, {"other": 1}]:
            assert send_decision(client, waiting, **members).status == 422
        assert "receipt 8" in send_decision(client, waiting, arguments={"order": 8}).json["reply"]
    assert refunds == [8]


def test_changed_program_rejects_run_and_keeps_it():
    refunds = []
    with run_server(create_app(create_agent(refunds))) as client:
        waiting = client("/run", BODY)
    with run_server(create_app(create_agent(refunds, declaim.Signature("message -> reply", "Be brief.")))) as client:
        response = send_decision(client, waiting)
        assert (response.status, response.json["error"]["type"], refunds) == (409, "ProgramChanged", [])
    with run_server(create_app(create_agent(refunds))) as client:
        assert send_decision(client, waiting).status == 200


def test_nondeterministic_forward_continues_in_memory_and_is_rejected_in_replay(monkeypatch):
    monkeypatch.setattr("declaim.serving.journal.DIVERGENCE_TIMEOUT_SECONDS", 0.05)
    refunds = []
    orders = iter(range(100))

    def create_program():
        agent = create_agent(refunds)
        return declaim.module(lambda: agent(message=f"order-{next(orders)}"))

    with run_two_servers(create_program) as (first, second):
        assert send_decision(first, first("/run", {})).status == 200
        response = send_decision(second, first("/run", {}))
    assert (response.status, response.json["error"]["type"], refunds) == (409, "RunDiverged", [0])


def test_resume_can_be_repeated_after_temporary_failure(store):
    refunds = []
    failures = [declaim.LMServerError("down")]

    def fail_once_after_refund(messages):
        if refunds and failures:
            raise failures.pop()
        return answer_request(messages)

    agent = create_agent(refunds, answer=fail_once_after_refund)
    agent.set_lm(DummyLM(fail_once_after_refund, num_retries=0))
    with run_server(create_app(agent, store=store)) as client:
        waiting = client("/run", BODY)
        assert send_decision(client, waiting).json["error"]["retryable"] is True
        assert send_decision(client, waiting, approved=False).status == 404
        assert "receipt 7" in send_decision(client, waiting).json["reply"]
    assert refunds == [7]


def test_interrupted_tool_is_reported_and_not_run_again():
    refunds = []
    started = threading.Event()

    async def refund(order: int):
        refunds.append(order)
        started.set()
        await asyncio.sleep(60)

    agent = RespAct("message -> reply", [Tool(refund, needs_approval=True)], lm=DummyLM(answer_request))
    with run_server(create_app(agent)) as client:
        waiting = client("/run", BODY)
        with closing(client.start_request("/resume", {"id": waiting.json["approval"]["id"], "approved": True})):
            assert started.wait(30)
        assert "outcome is unknown" in send_decision(client, waiting).json["reply"]
    assert refunds == [7]


def test_replayed_stream_has_only_new_events():
    def create_program():
        draft = Predict("message -> text", lm=DummyLM(lambda _: {"text": "order-7"}))
        agent = create_agent([])
        return declaim.module(lambda message: agent(message=draft(message=message).text))

    paths = [path for path, _ in create_program().named_predictors()]
    with run_two_servers(create_program, streamed=paths) as (first, second):
        events = first("/stream", BODY).events
        assert "text" in [data.get("field") for _, data in events]
        events = second("/resume", {"id": events[-1][1]["approval"]["id"], "approved": True}).events
        assert {data["field"] for name, data in events if name == "text"} == {"reply"}
        assert (events[0][0], events[-1][0]) == ("tool", "result")
        decision = {"id": first("/run", BODY).json["approval"]["id"], "approved": True}
        assert first("/resume", decision, accept="text/event-stream").events[-1][0] == "result"


def test_expired_run_is_deleted_and_its_tool_never_runs(store, monkeypatch):
    monkeypatch.setattr("declaim.serving.store.PURGE_INTERVAL_SECONDS", 0.05)
    refunds = []
    with run_server(create_app(create_agent(refunds), store=store, approval_timeout=0.1)) as client:
        waiting = client("/run", BODY)
        wait_until(lambda: not read_entries(store))
        assert (send_decision(client, waiting).status, refunds) == (404, [])


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_STATE_HOME applies on Linux")
def test_default_store_is_private_and_retains_no_finished_run(tmp_path, monkeypatch):
    monkeypatch.delenv("DECLAIM_STORE")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    path = tmp_path / "declaim" / "server.sqlite3"
    with run_server(create_app(create_agent([]))) as client:
        assert not path.parent.exists()
        waiting = client("/run", BODY)
        assert b"order-7" in path.read_bytes()
        send_decision(client, waiting)
    assert [stat.S_IMODE(item.stat().st_mode) for item in (path.parent, *path.parent.iterdir())] == [0o700, 0o600]
    assert b"order-7" not in path.read_bytes()


def test_unusable_store_is_reported(tmp_path, caplog):
    path = tmp_path / "notes.txt"
    path.write_text("This is not a database.")
    with run_server(create_app(create_agent([]), store=path)) as client:
        assert (client("/run", BODY).status, client("/resume", {"id": "x", "approved": True}).status) == (503, 503)
    assert "notes.txt" in caplog.text and path.read_text() == "This is not a database."
    with pytest.raises(declaim.ConfigurationError, match=r"notes\.txt"):
        declaim.serve(create_agent([]), port=0, store=path)
    for url in ["redis://user:secret@localhost", "postgresql://user:secret%@localhost"]:
        with pytest.raises(declaim.ConfigurationError) as raised:
            create_app(create_agent([]), store=url)
        assert "secret" not in str(raised.value)


@pytest.mark.parametrize("store", ["postgresql"], indirect=True)
def test_postgresql_store_reconnects(store):
    with run_server(create_app(create_agent([]), store=store)) as client:
        waiting = client("/run", BODY)
        with pytest.importorskip("psycopg").connect(store) as connection:
            terminated = connection.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
                "WHERE application_name = current_setting('application_name') AND pid <> pg_backend_pid()"
            )
            assert terminated.rowcount
        assert send_decision(client, waiting).status == 200


def test_conversation_keeps_turns_and_tool_results_across_servers(store):
    agents = []

    def create_program():
        agents.append(create_agent([], "message, history: History -> reply", answer_without_receipt))
        return agents[-1]

    def answer_without_receipt(messages):
        return {"reply": "Done."} if "receipt" in messages[-1]["content"] else answer_request(messages)

    with run_two_servers(create_program, store=store, conversations=True) as (first, second):
        conversation_id = send_decision(second, first("/run", {**BODY, "_conversation": True})).json["_conversation"]
        body = {"message": "Now order-8", "_conversation": conversation_id}
        assert send_decision(first, first("/run", body)).json == {"reply": "Done.", "_conversation": conversation_id}
        second("/run", {**body, "message": "And order-9"})
        assert re.findall(r"receipt \d", str(agents[1].lm.history[-1]["messages"])) == ["receipt 7", "receipt 8"]
        first("/run", {**BODY, "_conversation": True})
        assert "receipt" not in str(agents[0].lm.history[-1]["messages"])
        assert "_conversation" in first("/openapi.json").json["components"]["schemas"]["Inputs"]["properties"]
        assert first("/run", {**body, "history": {"messages": []}}).status == 422
        assert first("/run", {**body, "_conversation": 1}).status == 422
        assert [first.send_delete(f"/conversations/{conversation_id}").status for _ in range(2)] == [204, 404]
        assert second("/run", body).status == 404


def test_conversation_keeps_turns_when_forward_renames_fields():
    chat = Predict("message, history: History -> reply", lm=DummyLM([{"reply": "First reply"}, {"reply": "Second"}]))

    def answer_question(question: str, turns: History):
        return chat(message=question, history=turns).reply

    with run_server(create_app(declaim.module(answer_question), conversations=True)) as client:
        response = client("/run", {"question": "First question", "_conversation": True})
        client("/run", {"question": "Again", "_conversation": response.json["_conversation"]})
    assert re.findall(r"First \w+", str(chat.lm.history[-1]["messages"])) == ["First question", "First reply"]


def test_conversations_require_opt_in_and_history_input():
    class Chat(declaim.Signature):
        message: str = declaim.InputField()
        history: History | None = declaim.InputField(default=None)
        reply: str = declaim.OutputField()

    chat = Predict(Chat, lm=DummyLM(lambda _: {"reply": "Hello."}))
    with run_server(create_app(chat)) as client:
        assert client("/run", {**BODY, "_conversation": True}).status == 422
    with run_server(create_app(chat, conversations=True)) as client:
        assert client("/run", BODY).json == {"reply": "Hello."}
        conversation_id = client("/run", {**BODY, "_conversation": True}).json["_conversation"]
        client("/run", {"message": "Again", "_conversation": conversation_id})
        assert "order-7" in str(chat.lm.history[-1]["messages"])
    with pytest.raises(declaim.ConfigurationError, match="History"):
        create_app(Predict("q -> a"), conversations=True)


def test_killed_servers_lose_no_run_and_repeat_no_tool(store):
    script = Path(__file__).parents[2] / "benchmarks" / "server_crashes.py"
    command = [sys.executable, script, "--approvals", "64", "--lease-seconds", "1", "--store", store, "--json"]
    counts = json.loads(subprocess.check_output(command))
    assert counts["Approvals"] == 64 and counts["Kills"] > 0
    assert counts["Runs lost"] == counts["Tools that ran twice"] == 0
    assert counts["Tools reported as done that did not run"] == 0
