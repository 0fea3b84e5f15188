import asyncio
import json
import os
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support.http_stub import HttpStub, StubResponse, make_chat_reply, wait_until
from support.loopback_lm import make_failure_reply, serve_lm
from support.providers import Scripted

import declaim
from declaim import LM, Budget, DummyLM, Predict

# Replies with the prompt repeated, and prints the number of requests that reached the provider.
ECHO = """
import os, sys, declaim
class Echo:
    request_count = 0
    def capabilities(self): return declaim.Capabilities(instant=True)
    def chat(self, request):
        Echo.request_count += 1
        return declaim.Reply(request.messages[-1]["content"] * 300, declaim.Usage(1, 1))
lm = declaim.LM("echo", provider=Echo(), cache=True)
def send_prompts(numbers):
    for n in numbers:
        assert lm(f"<{n}>") == [f"<{n}>" * 300]
    print(Echo.request_count, flush=True)
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DECLAIM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "replies"


def start_process(code):
    return subprocess.Popen([sys.executable, "-c", ECHO + code], stdout=subprocess.PIPE, text=True)


def read_counts(process):
    printed, _ = process.communicate()
    assert process.returncode == 0
    return [int(line) for line in printed.split()]


def make_blocking_handler(release_event, reply="ok"):
    async def respond_when_released(_):
        await asyncio.to_thread(release_event.wait, 60)
        return reply

    return respond_when_released


def test_cache_hit_sends_no_request_and_has_zero_cost():
    with serve_lm('{"answer": "one"}', '{"answer": "two"}', cache=True) as (lm, stub):
        ask = Predict("question -> answer", lm=lm)
        first = ask(question="?")
        with Budget(lm_calls=0):
            second = ask(question="?")
    assert (first.answer, second.answer, len(stub.requests)) == ("one", "one", 1)
    assert (first.metadata.cached, second.metadata.cached) == (False, True)
    assert second.metadata.usage == declaim.Usage(cost=0.0)


def test_cache_is_disabled_by_default(cache_directory):
    lm = LM("m", provider=Scripted(*"abcd"))
    assert lm("hi") + lm("hi") == ["a", "b"]
    assert not cache_directory.parent.exists()
    with declaim.context(cache=True):
        assert lm("hi") + lm("hi") + lm("hi", cache=False) + lm.copy(cache=False)("hi") == ["c", "c", "d", "d"]


def test_key_covers_endpoint_model_options_and_content():
    with serve_lm(cache=True, api_key="first-key") as (lm, stub), HttpStub() as other:
        for _ in range(2):
            lm("hi")
            lm("ho")
            lm("hi", temperature=0.5)
            lm(messages=[{"role": "system", "content": "hi"}])
            lm.copy(model="openai/other")("hi")
            lm.copy(extra_headers={"X-Route": "b"})("hi")
            lm.copy(api_base=other.url)("hi")
            lm.copy(api_key="second-key", timeout=60)("hi")
    assert (len(stub.requests), len(other.requests)) == (6, 1)


def test_cache_key_includes_azure_endpoint_from_environment(monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "dummy-key")
    for text in ("east", "west"):
        with HttpStub(text) as stub:
            monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"{stub.url}/{text}")
            assert LM("azure/m", cache=True)("hi") == [text]


def test_dummy_lms_do_not_share_cache_entries():
    assert DummyLM(["a"], cache=True)("hi") + DummyLM(["b"], cache=True)("hi") == ["a", "b"]


def test_unparsable_reply_is_not_cached():
    with serve_lm("nonsense", '{"count": 3}', cache=True) as (lm, stub):
        ask = Predict("question -> count: int", lm=lm, max_repairs=0)
        with pytest.raises(declaim.AdapterParseError):
            ask(question="?")
        assert (ask(question="?").count, ask(question="?").count, len(stub.requests)) == (3, 3, 2)


def test_errors_and_truncated_replies_are_not_cached():
    with serve_lm(make_failure_reply(400), make_chat_reply("cu", finish_reason="length"), "whole", cache=True) as (
        lm,
        _,
    ):
        with pytest.raises(declaim.LMInvalidRequestError):
            lm("hi")
        assert lm("hi") + lm("hi") == ["cu", "whole"]


def test_deliberate_resampling_is_not_collapsed_but_is_repeatable():
    provider = Scripted(*(json.dumps({"count": n}) for n in range(20)), structured_output=True)
    lm = LM("m", provider=provider, cache=True)
    best = declaim.BestOfN(Predict("q -> count: int", lm=lm), 3, lambda _, out: out.count, threshold=99)
    for _ in range(2):
        assert best(q="?").count == 2
        assert len({*lm("hi", n=3), *lm("hi", rollout_id=1), *lm("hi", rollout_id=2)}) == 5
        assert len(provider.requests) == 8


async def test_identical_calls_in_flight_share_one_request():
    with (
        serve_lm(StubResponse(make_chat_reply("ok"), delay=0.1), cache=True) as (lm, stub),
        Budget(lm_calls=9) as budget,
    ):
        assert await asyncio.gather(*(lm.acall("hi") for _ in range(50))) == [["ok"]] * 50
    assert (len(stub.requests), budget.spent.tokens) == (1, 15)


def test_threads_share_one_request():
    with (
        serve_lm(StubResponse(make_chat_reply("ok"), delay=0.3), cache=True) as (lm, stub),
        ThreadPoolExecutor(8) as pool,
    ):
        assert list(pool.map(lm, ["hi"] * 8)) == [["ok"]] * 8
    assert len(stub.requests) == 1


@pytest.mark.parametrize("cancelled_index", [0, 1], ids=["leader", "follower"])
async def test_cancellation_does_not_affect_other_callers(cancelled_index):
    release_event = threading.Event()
    with serve_lm(make_blocking_handler(release_event), cache=True) as (lm, stub):
        calls = [asyncio.create_task(lm.acall("hi")) for _ in range(4)]
        await asyncio.to_thread(wait_until, lambda: stub.requests)
        calls.pop(cancelled_index).cancel()
        await asyncio.sleep(0.01)
        release_event.set()
        assert await asyncio.gather(*calls) == [["ok"]] * 3
    assert len(stub.requests) == (2 if cancelled_index == 0 else 1)


async def test_followers_share_leader_errors_except_auth_errors():
    def respond_by_api_key(request):
        return (
            make_failure_reply(400)
            if b"bad" in request.body
            else "ok"
            if "good" in str(request.headers)
            else make_failure_reply(401)
        )

    with serve_lm(respond_by_api_key, cache=True) as (lm, stub):
        errors = await asyncio.gather(lm.acall("bad"), lm.acall("bad"), return_exceptions=True)
        assert ([type(error) for error in errors], len(stub.requests)) == ([declaim.LMInvalidRequestError] * 2, 1)
        both = await asyncio.gather(lm.acall("hi"), lm.copy(api_key="good").acall("hi"), return_exceptions=True)
    assert (type(both[0]), both[1]) == (declaim.LMAuthError, ["ok"])


async def test_follower_keeps_its_own_timeout():
    release_event = threading.Event()
    with serve_lm(make_blocking_handler(release_event), cache=True) as (lm, _):
        leader = asyncio.create_task(lm.acall("hi"))
        await asyncio.sleep(0)
        with pytest.raises(declaim.LMTimeoutError):
            await lm.copy(timeout=0.05).acall("hi")
        release_event.set()
        assert await leader == ["ok"]


async def test_sync_call_does_not_wait_for_leader_whose_loop_it_blocks():
    with serve_lm(cache=True) as (lm, _):
        leader = asyncio.create_task(lm.acall("hi"))
        await asyncio.sleep(0)
        assert lm("hi") == await leader == ["ok"]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_files_are_private(cache_directory):
    LM("m", provider=Scripted(), cache=True)("hi")
    assert cache_directory.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in cache_directory.iterdir()} == {0o600}


def test_size_limit_evicts_oldest_entries(cache_directory, monkeypatch):
    monkeypatch.setenv("DECLAIM_CACHE_MB", "1")
    writer = start_process(
        f"send_prompts(range(900)); print(sum(f.stat().st_size for f in os.scandir({str(cache_directory)!r})))"
    )
    assert 500_000 < read_counts(writer)[1] <= 1_000_000
    assert read_counts(start_process("send_prompts(range(850, 900)); send_prompts(range(5))")) == [0, 5]


def test_processes_share_cache_and_survive_kill(cache_directory):
    killed_process, other = (
        start_process("send_prompts(range(100)); send_prompts(range(100, 10**7))"),
        start_process("send_prompts(range(300))"),
    )
    with killed_process:
        killed_process.stdout.readline()
        killed_process.kill()
    read_counts(other)
    assert read_counts(start_process("send_prompts(range(300))")) == [0]
    with closing(sqlite3.connect(next(cache_directory.glob("*.sqlite3")))) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_parent_and_forked_child_share_cache():
    code = "send_prompts([1])\nif not os.fork(): send_prompts([1, 2]); os._exit(0)\nos.wait(); send_prompts([1, 2, 3])"
    assert read_counts(start_process(code)) == [1, 2, 2]


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: b"not a database" * 999, lambda data: data[:5000], lambda d: d.replace(b"<1><1>", b"<9><9>")],
)
def test_corrupt_cache_file_is_treated_as_miss(cache_directory, corrupt):
    code = "send_prompts([1]); declaim.lm.cache.storage.get_reply_store()._database.close_connection()"
    read_counts(start_process(code))
    file = next(cache_directory.glob("*.sqlite3"))
    file.write_bytes(corrupt(file.read_bytes()))
    assert read_counts(start_process(code)) + read_counts(start_process(code)) == [1, 0]


def test_unusable_cache_directory_logs_one_warning(cache_directory, caplog):
    cache_directory.parent.write_text("a file where the directory should be")
    lm = LM("m", provider=Scripted("a", "b"), cache=True)
    assert lm("hi") + lm("hi") + lm("ho") == ["a", "a", "b"]
    assert caplog.text.count("DECLAIM_CACHE_DIR") == 1


def test_clear_cache_empties_memory_and_disk(cache_directory):
    lm = LM("m", provider=Scripted("a private reply", "b"), cache=True)
    lm("hi")
    declaim.clear_cache()
    assert not any(b"private" in path.read_bytes() for path in cache_directory.iterdir())
    assert lm("hi") == ["b"]


def test_version_1_file_is_read(cache_directory):
    cache_directory.mkdir(parents=True)
    with closing(sqlite3.connect(cache_directory / "replies-v1.sqlite3")) as db:
        db.executescript((Path(__file__).parents[2] / "fixtures" / "replies-v1.sql").read_text())
    assert LM("m", provider=Scripted("live"), cache=True)("hi") == ["kept"]


def test_empty_reply_is_not_cached():
    lm = DummyLM(["", "at last"], cache=True)
    assert [lm("hi"), lm("hi")] == [[""], ["at last"]]


def test_request_that_is_not_json_gets_same_error_as_with_no_cache():
    with serve_lm(cache=True) as (lm, _), pytest.raises(declaim.LMInvalidRequestError, match="not JSON-serializable"):
        lm("half an emoji: \ud83d")


def test_version_1_entry_with_extra_headers_is_read(cache_directory):
    cache_directory.mkdir(parents=True)
    row = ("3b4db9f2b30a4b00a75a327ef7a5b3e3", b'["stored","stop","",[],null,false,[]]', 3005008750)
    with closing(sqlite3.connect(cache_directory / "replies-v1.sqlite3")) as db, db:
        db.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, value BLOB NOT NULL, crc INT NOT NULL)")
        db.execute("INSERT INTO replies VALUES (?, ?, ?)", row)
    lm = LM("m", provider=Scripted("live"), extra_headers={"X-Route": "a"}, cache=True)
    assert lm("hi") == ["stored"]
    assert lm.copy(extra_headers={"X-Route": "b"})("hi") == ["live"]
