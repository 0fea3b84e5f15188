import asyncio
import itertools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import tracemalloc

import pytest
from support.http_stub import HttpStub, StubResponse, wait_until

import declaim
from declaim import LM, DummyLM, Example, Module, Predict, aforward_all, aforward_iter, forward_all, forward_iter


def make_doubler():
    """Return a predictor that doubles a number, and replies to 3 with a non-numeric value."""

    def build_reply(messages):
        number = int(messages[1]["content"].split()[-1])
        return {"double": "many" if number == 3 else number * 2}

    return Predict("n: int -> double: int", lm=DummyLM(build_reply))


class Slow(Module):
    """Finishes earlier rows later, and records the peak concurrency."""

    def __init__(self):
        self.running = self.max_running = 0

    async def aforward(self, n):
        self.running += 1
        self.max_running = max(self.max_running, self.running)
        await asyncio.sleep((20 - n) / 2000)
        self.running -= 1
        return n


async def collect_results(stream):
    return [result async for result in stream]


BATCH_FUNCTIONS = {
    "forward_all": lambda program, rows, **limit: forward_all(program, rows, **limit),
    "aforward_all": lambda program, rows, **limit: asyncio.run(aforward_all(program, rows, **limit)),
    "forward_iter": lambda program, rows, **limit: list(forward_iter(program, iter(rows), **limit)),
    "aforward_iter": lambda program, rows, **limit: asyncio.run(collect_results(aforward_iter(program, rows, **limit))),
    "batch": lambda program, rows, **limit: program.batch(rows, **limit),
    "defer": lambda program, rows, **limit: forward_all([program.defer(**row) for row in rows], **limit),
}


@pytest.fixture(params=BATCH_FUNCTIONS)
def run_batch(request):
    return BATCH_FUNCTIONS[request.param]


def test_batch_preserves_order_and_reaches_max_concurrency(run_batch):
    program = Slow()
    assert run_batch(program, [{"n": n} for n in range(20)], max_concurrency=5) == list(range(20))
    assert program.max_running == 5


def test_failed_row_returns_its_exception(run_batch, capsys):
    results = run_batch(make_doubler(), [{"n": 1}, {"n": 3}, {"n": "x"}, {}, {"n": 4}])
    assert [results[0].double, results[4].double] == [2, 8]
    assert isinstance(results[1], declaim.AdapterParseError)
    assert all(isinstance(result, declaim.DeclaimError) and "n" in str(result) for result in results[2:4])
    assert capsys.readouterr() == ("", "")


def test_sync_forward_inherits_context(run_batch):
    class Ask(Module):
        def __init__(self):
            self.step = Predict("q -> a")

        def forward(self, q):
            return self.step(q=q).a

    program = Ask()
    lm = DummyLM(lambda messages: {"a": messages[0]["content"][:5]})
    with declaim.context(lm=lm), declaim.with_params(program, {"step": {"instruction": "Tuned"}}):
        assert run_batch(program, [{"q": "x"}] * 3) == ["Tuned"] * 3


def test_empty_batch_returns_no_results_and_invalid_concurrency_is_rejected(run_batch):
    assert run_batch(Slow(), []) == []
    with pytest.raises(declaim.ConfigurationError, match="must be an integer >= 1"):
        run_batch(Slow(), [{"n": 1}], max_concurrency=0)


def test_sync_forwards_run_concurrently():
    barrier = threading.Barrier(40, timeout=60)

    class WaitAtBarrier(Module):
        def forward(self, n):
            barrier.wait()
            return n

    assert forward_all(WaitAtBarrier(), [{"n": n} for n in range(40)], max_concurrency=40) == list(range(40))


def test_batch_passes_example_inputs_without_labels():
    program = make_doubler()
    rows = [Example(n=1, double=99).with_inputs("n"), Example(n=2, double=99), {"n": 4, "double": 99}]
    assert [result.double for result in program.batch(rows, num_threads=2)] == [2, 4, 8]
    assert "99" not in str([entry["messages"] for entry in program.lm.history])


def test_single_row_instead_of_list_is_rejected():
    with pytest.raises(declaim.InputError, match="list of rows"):
        forward_all(make_doubler(), {"n": 1})


def test_forward_iter_reads_lazily_in_constant_memory():
    results = forward_iter(make_doubler(), ({"n": n} for n in itertools.count(4)), max_concurrency=4)

    def measure_memory(rows):
        assert all(result.double for result in itertools.islice(results, rows))
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        baseline = measure_memory(2500)
        assert measure_memory(4000) - baseline < 300_000
    finally:
        tracemalloc.stop()
        results.close()


def test_forward_iter_yields_rows_before_source_error():
    def iter_rows():
        yield {"n": 1}
        raise OSError("unreadable")

    results = forward_iter(make_doubler(), iter_rows())
    assert next(results).double == 2
    with pytest.raises(OSError, match="unreadable"):
        next(results)


def make_stalling_handler(seen):
    return '{"a": "done"}' if seen.json["messages"][-1]["content"][-1] in "01" else StubResponse(fault="stall")


async def test_cancelled_batch_closes_requests_and_keeps_finished_rows():
    with HttpStub(make_stalling_handler) as stub:
        ask = Predict("q -> a", lm=LM("openai/m", api_base=stub.url))
        batch = asyncio.create_task(aforward_all(ask, [{"q": str(n)} for n in range(9)], max_concurrency=3))
        await asyncio.to_thread(wait_until, lambda: len(stub.requests) == 5)
        batch.cancel()
        with pytest.raises(asyncio.CancelledError) as caught:
            await batch
        assert [result.a for result in caught.value.results[:2]] == ["done", "done"]
        await asyncio.to_thread(wait_until, lambda: stub.open_connections == 0)


@pytest.mark.parametrize("program", ["ask", "declaim.module(lambda q: ask(q=q))"])
def test_keyboard_interrupt_stops_batch_and_keeps_finished_rows(program):
    with HttpStub(make_stalling_handler) as stub:
        script = f"""
            import signal, declaim
            signal.signal(signal.SIGINT, signal.default_int_handler)
            ask = declaim.Predict("q -> a", lm=declaim.LM("openai/m", api_base="{stub.url}"))
            try:
                declaim.forward_all({program}, [{{"q": str(n)}} for n in range(9)], max_concurrency=3)
            except KeyboardInterrupt as stop:
                print([getattr(result, "a", type(result).__name__) for result in stop.results])
        """
        command = [sys.executable, "-c", textwrap.dedent(script)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
            wait_until(lambda: len(stub.requests) == 5, 60)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30) == (f"{['done'] * 2 + ['RowInterruptedError'] * 3}\n", "")


def test_progress_bar_is_written_to_terminal_stderr():
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    script = "import declaim; declaim.forward_all(declaim.module(lambda n: n), [{'n': 1}] * 7)"
    done = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=terminal, check=True)
    assert done.stdout == b"" and b"/7" in os.read(screen, 10_000)
    os.close(screen)
    os.close(terminal)
