"""Code mode, on the real engine in its worker process."""

import asyncio
import json
import threading

import pytest
from support.agents import AGENT_FACTORIES, add, configure_script, get_tool_results, make_call

import declaim
from declaim import Tool, ToolSet


def run_script(code, tools=(add,), **limits):
    [result] = get_tool_results(ToolSet.code_mode(tools, **limits), make_call("run_js", code=code))
    return result


def test_script_makes_many_calls_in_one_request():
    code = "let sum = 0; for (let n = 1; n <= 20; n++) sum = await add({a: sum, b: n}); console.log('ok'); return sum"
    script = configure_script("native", make_call("run_js", code=code), {"answer": 210})
    [result] = AGENT_FACTORIES["ReAct"](ToolSet.code_mode([add]))(question="?").metadata.tool_results
    assert (result.value, result.text, len(script.requests)) == (210, "ok\n210", 2)
    assert "add: Add two integers." in script.requests[0].prefix.tools[0]["description"]


def test_promise_all_runs_calls_concurrently():
    barrier = threading.Barrier(2, timeout=30)
    assert sorted(run_script("Promise.all([meet(), meet()])", [Tool(lambda: barrier.wait(), "meet")]).value) == [0, 1]


def test_failed_call_throws_and_error_lists_succeeded_calls():
    assert "a: " in run_script("try { await add({a: 'x', b: 1}) } catch (error) { return error.message }").value
    result = run_script("await add(1, 2); missing()")
    assert result.error == "tool_error" and "ReferenceError" in result.text and 'add({"a":1,"b":2})' in result.text
    assert "Put await" in run_script("return add(1, 2) + 1").text
    assert "SyntaxError" in run_script("return (").text


@pytest.mark.parametrize(
    ("code", "limits", "expected_text"),
    [
        ("while (true) {}", {"timeout": 0.3}, "time limit"),
        ("while (true) await null", {"timeout": 0.3}, "time limit"),
        ("for (;;) try { for (;;) {} } catch {}", {"timeout": 0.3}, "time limit"),
        ("/(a+)+$/.test('a'.repeat(60) + '!')", {"timeout": 0.3}, "time limit"),
        ("while (true) await add(1, 2)", {"max_calls": 5}, "5 tool calls"),
        ("Promise.all(Array.from({length: 1000}, () => add(1, 2)))", {}, "200 tool calls"),
        ("await new Promise(() => {})", {}, "nothing will settle"),
        ("new ArrayBuffer(1e9)", {}, "out of memory"),
        ("const all = []; for (;;) all.push(new Array(1e5).fill(0))", {"memory_mb": 8}, "out of memory"),
        ("'x'.repeat(9e6)", {}, "output is over"),
        ("function f() { return f() + 1 } return f()", {}, "stack"),
        ("JSON.parse('['.repeat(1e6))", {}, "stack"),
    ],
)
def test_script_limits_are_enforced_and_next_script_runs(code, limits, expected_text):
    result = run_script(code, **limits)
    assert result.error == "tool_error" and expected_text in result.text
    assert run_script("add(1, 2)").value == 3


def test_tool_time_is_excluded_from_script_timeout():
    async def sleep_tool():
        await asyncio.sleep(1.2)
        return "rested"

    run_script("1")  # Start a worker in advance.
    assert run_script("sleep_tool()", [sleep_tool], timeout=1).value == "rested"


def test_script_has_no_host_access_or_shared_state():
    names = ["require", "process", "fetch", "std", "os", "XMLHttpRequest", "scriptArgs", "left"]
    assert run_script("globalThis.left = 1").value == 1
    assert run_script(f"{json.dumps(names)}.filter(name => name in globalThis)").value == []
    assert run_script("await import('os')").error == "tool_error"


def test_tool_names_become_unique_identifiers():
    assert (
        run_script("await get_sum(1, 2) + await delete_(3, 4)", [Tool(add, "get-sum"), Tool(add, "delete")]).value == 10
    )
    with pytest.raises(declaim.SignatureError, match="both get_sum in JavaScript"):
        ToolSet.code_mode([Tool(add, "get-sum"), Tool(add, "get_sum")])


def test_approval_inside_script_runs_no_call_twice():
    invocations = []
    tools = [
        Tool(lambda: invocations.append("read") or 5, "read"),
        Tool(lambda n: invocations.append(n), "pay", needs_approval=True),
    ]
    code = "const n = await read(); await pay(n); try { await pay(n + 1) } catch (error) { return error.message }"
    configure_script("native", make_call("run_js", code=code), {"answer": 1})
    agent = AGENT_FACTORIES["RespAct"](ToolSet.code_mode(tools))
    with pytest.raises(declaim.Suspended) as first:
        agent(question="?")
    assert invocations == ["read"] and first.value.pending[0]["arguments"] == {"n": 5}
    with pytest.raises(declaim.Suspended) as second:
        agent.resume(json.dumps(first.value.suspension), approvals={first.value.pending[0]["id"]: True})
    prediction = agent.resume(json.dumps(second.value.suspension), approvals={second.value.pending[0]["id"]: False})
    assert invocations == ["read", 5] and "declined" in prediction.trajectory["observation_0"]


def test_large_integers_are_not_rounded():
    deleted = []

    def remove(number: int):
        deleted.append(number)

    run_js = declaim.ToolSet.code_mode([remove, declaim.Tool(lambda: [1234567890123456789], "ids")])["run_js"]
    assert run_js("const [id] = await ids(); await remove({number: id}); return id") == "1234567890123456789"
    with pytest.raises(Exception, match="lost digits"):
        run_js("await remove({number: 1234567890123456789})")
    assert deleted == [1234567890123456789]
