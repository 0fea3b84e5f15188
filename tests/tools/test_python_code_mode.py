"""Code mode in Python, on real worker processes."""

import json
import multiprocessing

import pytest
from support.agents import add, configure_script, get_tool_results, make_call

import declaim
from declaim import Tool, ToolSet


def run_python(code, tools=(add,), **limits):
    [result] = get_tool_results(
        ToolSet.code_mode(tools, language="python", **limits), make_call("run_python", code=code)
    )
    return result


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("sum(add(index, b=1) for index in range(4))", 10),
        ("function = add\nfunction(1, 2)", 3),
        ("await add(1, 2)", 3),
        ("```python\nadd(1, 2)\n```", 3),
        ("add(2**70, 1)", 2**70 + 1),
        ("try:\n    add('x', 1)\nexcept RuntimeError:\n    result = 'caught'\nresult", "caught"),
        ("import re, json, math, collections, itertools, functools, statistics, datetime, csv\n{2, 1}", [1, 2]),
    ],
)
def test_script_returns_its_last_expression(code, expected):
    result = run_python(code)
    assert (result.error, result.value) == (None, expected)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("while True: pass", "TimeoutError"),
        ("while True: print('x' * 1000)", "TimeoutError"),
        ("while True:\n    try: undefined\n    except BaseException: pass", "TimeoutError"),
        ("'x' * 10**10", "MemoryError"),
        ("def recurse(): recurse()\nrecurse()", "RecursionError"),
        ("value = ['x' * 1000]\nfor _ in range(40): value = [value, value]\nvalue", "too large"),
        ("value = []\nfor _ in range(1000): value = [value]\nadd(value, 1)", "too deeply nested"),
        ("10**5000", "4300 digits"),
        ("while True:\n    try: add(1, 2)\n    except Exception: pass", "limit of 3 tool calls"),
        ("add(1, 2, 3)", "add takes (a, b)"),
        ("def (", "SyntaxError"),
        ("import socket", "ModuleNotFoundError"),
        ("import subprocess", "ModuleNotFoundError"),
    ],
)
def test_failure_or_limit_is_a_tool_error(code, expected):
    result = run_python(code, timeout=0.2 if expected == "TimeoutError" else 30, max_calls=3)
    assert result.error == "tool_error" and expected in result.text


def test_files_and_environment_are_unavailable(tmp_path, monkeypatch):
    path = tmp_path / "notes.txt"
    path.write_text("CONTENT")
    monkeypatch.setenv("EXAMPLE_VARIABLE", "CONTENT")
    quoted_path = repr(str(path))
    for code in [
        f"open({quoted_path}).read()",
        f"open({quoted_path}, 'w')",
        "import os\nos.getenv('EXAMPLE_VARIABLE')",
    ]:
        result = run_python(code)
        assert result.error == "tool_error" and "CONTENT" not in result.text
    assert path.read_text() == "CONTENT"


def test_resume_repeats_no_call_even_with_random_values_and_dates():
    calls = []

    def record(text: str) -> None:
        calls.append(text)

    tools = ToolSet.code_mode([record, Tool(record, "pay", needs_approval=True)], language="python")
    code = "import random, time\ntext = f'{random.random()} {time.time()}'\nrecord(text)\npay(text)"
    configure_script("native", make_call("run_python", code=code), {"answer": 1})
    agent = declaim.RespAct("question -> answer: int", tools)
    with pytest.raises(declaim.Suspended) as caught:
        agent(question="?")
    [pending] = caught.value.pending
    agent.resume(json.dumps(caught.value.suspension), approvals={pending["id"]: True})
    assert calls == [pending["arguments"]["text"]] * 2


def test_tool_named_like_a_builtin_gets_a_suffix():
    assert run_python("sum_(1, 2) + sum([4])", [Tool(add, "sum")]).value == 7


def test_image_returned_by_a_script_is_attached():
    image = declaim.Image(b"\x89PNG\r\n\x1a\n")
    assert run_python("plot()", [Tool(lambda: image, "plot")]).media == (image.as_part(),)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_gets_an_error_instead_of_blocking():
    assert run_python("1").value == 1
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(declaim.ConfigurationError, match="forked"):
        pool.apply_async(run_python, ["1"]).get(30)


def test_unknown_language_is_rejected():
    with pytest.raises(declaim.ConfigurationError, match="got 'ruby'"):
        ToolSet.code_mode([add], language="ruby")
