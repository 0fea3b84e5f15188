"""Calls over real sockets from every execution environment: notebooks, forks, threads and cancelled tasks."""

import asyncio
import json
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from jupyter_client.manager import start_new_kernel
from support.http_stub import HttpStub, StubResponse, wait_until

import declaim

SETUP = """
import asyncio, declaim
declaim.configure(lm=declaim.LM("openai/m", api_base="{url}"))

class Sync(declaim.Module):
    def __init__(self):
        self.step = declaim.Predict("q -> a")

    def forward(self, q):
        return self.step(q=q).a

class Async(Sync):
    async def aforward(self, q):
        return (await self.step.acall(q=q)).a
"""


@pytest.fixture
def echo():
    with HttpStub(lambda seen: json.dumps({"a": seen.json["messages"][-1]["content"].split()[-1]})) as stub:
        yield stub


def test_every_call_style_works_in_jupyter_kernel(echo, tmp_path):
    manager, client = start_new_kernel(startup_timeout=120, cwd=tmp_path)

    def run_cell(code):
        messages = []
        reply = client.execute_interactive(code, timeout=120, output_hook=messages.append)["content"]
        assert reply["status"] == "ok", reply
        return "".join(message["content"]["text"] for message in messages if message["content"].get("name") == "stdout")

    try:
        run_cell(SETUP.format(url=echo.url))
        assert (
            run_cell("print(Sync()('a'), Async()('b'), await Sync().acall('c'), await Async().acall('d'))")
            == "a b c d\n"
        )
        assert (
            run_cell("print(Sync().batch([{'q': 'e'}, {'q': 'f'}]), list(Sync().stream('g'))[-1])") == "['e', 'f'] g\n"
        )
        scoped = "with declaim.context(lm=declaim.DummyLM([{'a': 'scoped'}])):\n    print(Async()('x'))"
        assert run_cell(scoped) == "scoped\n"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_parent_and_children_use_separate_connections_after_fork(echo):
    script = SETUP.format(url=echo.url) + textwrap.dedent("""
        import multiprocessing

        def call_all_variants(word):
            answers = [Sync()(word), Async()(word), asyncio.run(Sync().acall(word)), list(Sync().stream(word))[-1]]
            return set(answers + Sync().batch([{"q": word}] * 5))

        assert call_all_variants("before") == {"before"}
        with multiprocessing.get_context("fork").Pool(2) as pool:
            children = pool.map_async(call_all_variants, "abcd")
            assert call_all_variants("during") == {"during"}
            assert children.get(60) == [{word} for word in "abcd"]
        assert call_all_variants("after") == {"after"}
    """)
    done = subprocess.run([sys.executable, "-W", "ignore::DeprecationWarning", "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert len(echo.requests) == 7 * 9


def test_threads_get_separate_results_and_close_their_sockets(echo):
    ask = declaim.Predict("q -> a", lm=declaim.LM("openai/m", api_base=echo.url))
    words = [f"w{number}" for number in range(60)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda word: ask(q=word).a, words)) == words
    assert echo.connections <= 8
    wait_until(lambda: echo.open_connections == 0)


async def test_cancellation_reaches_calls_of_sync_forward():
    ended = []

    class SuppressesErrors(declaim.Module):
        def forward(self):
            try:
                for _ in range(5):
                    try:
                        ask(q="x")
                    except Exception:  # noqa: BLE001
                        continue
            finally:
                ended.append(True)

    with HttpStub(StubResponse(fault="stall")) as stub:
        ask = declaim.Predict("q -> a", lm=declaim.LM("openai/m", api_base=stub.url))
        task = asyncio.create_task(SuppressesErrors().acall())
        await asyncio.to_thread(wait_until, lambda: stub.requests)
        task.cancel()
        await asyncio.to_thread(wait_until, lambda: ended and stub.open_connections == 0)
        assert task.cancelled() and len(stub.requests) == 1
