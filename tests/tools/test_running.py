"""Tool call execution: names, concurrency, timeouts and sizes."""

import asyncio
import sys
import threading

import pytest
from support.agents import AGENT_FACTORIES, add, configure_script, get_tool_results, make_call
from support.http_stub import wait_until

from declaim import Tool


@pytest.mark.parametrize("call_format", ["native", "typed"])
@pytest.mark.parametrize("requested_name", ["ADD", "'add'", '"add"', "`add`", " add ", "functions.add", "math__Add"])
def test_name_matching_ignores_case_quotes_and_namespace(call_format, requested_name):
    [result] = get_tool_results([add], make_call(requested_name, a=1, b=2), call_format=call_format)
    assert (result.name, result.value) == ("add", 3)


@pytest.mark.parametrize(
    "requested_name", ["delete_all", "undelete", "delet", "do not delete", "delete.all", "", "x" * 100_000]
)
def test_unknown_name_runs_nothing(requested_name):
    [result] = get_tool_results([Tool(lambda: "gone", "delete")], make_call(requested_name))
    assert result.error == "tool_not_found" and "delete" in result.text and len(result.text) < 300


def test_ambiguous_case_matches_no_tool():
    [result] = get_tool_results([Tool(add, "Sum"), Tool(add, "SUM")], make_call("sum", a=1, b=2))
    assert result.error == "tool_not_found"


def test_parallel_calls_overlap_and_keep_order():
    barrier, last_done = threading.Barrier(3, timeout=30), threading.Event()

    def meet(n: int):
        barrier.wait()
        last_done.set() if n == 2 else last_done.wait(30)
        return n

    assert [result.value for result in get_tool_results([meet], [make_call("meet", n=n) for n in range(3)])] == [
        0,
        1,
        2,
    ]


def test_respact_deduplicates_calls_in_one_reply():
    invocations = []
    results = get_tool_results(
        [Tool(lambda: invocations.append(1), "send")], [make_call("send"), make_call("send")], agent_name="RespAct"
    )
    assert invocations == [1] and len({result.id for result in results}) == 2


@pytest.mark.parametrize("timeout", [60, None])
async def test_sync_tool_does_not_block_event_loop(timeout):
    loop = asyncio.get_running_loop()

    def use_event_loop():
        return asyncio.run_coroutine_threadsafe(asyncio.sleep(0, "free"), loop).result(30)

    configure_script("native", make_call("use_event_loop"), {"answer": 1})
    prediction = await AGENT_FACTORIES["ReAct"]([Tool(use_event_loop, timeout=timeout)]).acall(question="?")
    assert prediction.trajectory["observation_0"] == "free"


@pytest.mark.parametrize("agent_name", AGENT_FACTORIES)
@pytest.mark.parametrize("is_async", [False, True])
def test_timed_out_call_is_not_run_again(agent_name, is_async):
    started, release = [], threading.Event()

    def slow(n: int):
        started.append(n)
        release.wait(60)

    async def slow_async(n: int):
        started.append(n)
        await asyncio.sleep(60)

    tool = Tool(slow_async if is_async else slow, "slow", timeout=0.1, repeatable=True)
    results = get_tool_results([tool], make_call("slow", n=1), make_call("slow", n="1"), agent_name=agent_name)
    release.set()
    assert [result.error for result in results] == ["tool_timeout"] * 2
    assert all("outcome is unknown" in result.text for result in results)
    wait_until(lambda: started)
    assert started == [1]


async def test_cancelling_agent_cancels_tools():
    running, ended = asyncio.Event(), []

    async def wait(n: int):
        try:
            running.set()
            await asyncio.sleep(60)
        finally:
            ended.append(n)

    configure_script("native", [make_call("wait", n=1), make_call("wait", n=2)])
    task = asyncio.create_task(AGENT_FACTORIES["ReAct"]([wait]).acall(question="?"))
    await running.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert sorted(ended) == [1, 2]


def test_default_limits_truncate_with_notice():
    def fail():
        raise ValueError("e" * 1_000_000)

    long, failed = get_tool_results(
        [Tool(lambda: "x" * 1_000_000, "long"), fail], [make_call("long"), make_call("fail")]
    )
    assert len(long.value) == 1_000_000 and "first 20,000 of 1,000,000 characters" in long.text
    assert max(len(long.text), len(failed.text)) < 20_100 and Tool(add).timeout == 60


async def raise_cancelled_error():
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("func", "name"),
    [
        (lambda: sys.exit(2), "SystemExit"),
        (lambda: next(iter(())), "StopIteration"),
        (raise_cancelled_error, "CancelledError"),
    ],
)
def test_special_exceptions_become_observations(func, name):
    [result] = get_tool_results([Tool(func, "odd")], make_call("odd"))
    assert result.error == "tool_error" and name in result.text


def test_any_result_is_encodable_as_text():
    cycle = []
    cycle.append(cycle)
    values = [None, b"\xff", "\udc80", ["\udc80"], cycle, object(), {1: {2.5}}]
    results = get_tool_results([Tool(lambda n: values[n], "get")], [make_call("get", n=n) for n in range(len(values))])
    assert all(result.value is value and result.text.encode() for result, value in zip(results, values, strict=True))
