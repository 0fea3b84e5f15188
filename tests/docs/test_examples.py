"""Every example runs as a user would run it, from a copy of the directory and with no key.

Short ones use the 135M model, whose answers are valid but seldom right. Long ones use a loopback server that answers
from each request's schema.
"""

import csv
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest
from support.http_stub import HttpStub, make_chat_reply

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
SMALL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
SERVED = "azure/stub"  # the one prefix whose address a variable can set
MESSAGES = [json.loads(line) for line in (EXAMPLES / "data" / "support-messages.jsonl").read_text().splitlines()]


@pytest.fixture
def run_python(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples", ignore=shutil.ignore_patterns("recordings"))

    def run_python(*arguments, server=None, stdin="", status=0):
        environment = {name: value for name, value in os.environ.items() if not re.search("_API_KEY$|^CI$", name)}
        if server:
            environment |= {"AZURE_OPENAI_ENDPOINT": server.url, "AZURE_OPENAI_API_KEY": "dummy"}
        command = [sys.executable, *arguments]
        process = subprocess.run(command, cwd=tmp_path, env=environment, input=stdin, capture_output=True, text=True)
        assert process.returncode == status, process.stdout + process.stderr
        return process.stdout

    return run_python


def build_value(schema, root):
    """Return the simplest value that satisfies a schema."""
    if "$ref" in schema:
        return build_value(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "enum" in schema:
        return schema["enum"][0]
    if schema["type"] == "object":
        return {name: build_value(field, root) for name, field in schema["properties"].items()}
    return {"string": "text", "integer": schema.get("minimum", 1), "boolean": False}[schema["type"]]


def answer_from_schema(seen):
    """Answers from the schema. Once the prompt has demos it knows the labels too: a gain for optimizers to find."""
    schema = seen.json["response_format"]["json_schema"]["schema"]
    answer, chat = build_value(schema, schema), seen.json["messages"]
    for row in MESSAGES:
        if len(chat) > 2 and row["message"] == chat[-1]["content"]:
            answer = {name: row.get(name, default) for name, default in answer.items()}
    return json.dumps(answer)


def test_every_example_is_listed_and_has_a_test():
    for example in [*EXAMPLES.glob("*.py"), *EXAMPLES.glob("*.yaml")]:
        assert f"]({example.name})" in (EXAMPLES / "README.md").read_text()
        assert f'"examples/{example.name}"' in Path(__file__).read_text()


def test_citations_on_real_model_are_valid_or_rejected(run_python):
    handbook = runpy.run_path(str(EXAMPLES / "citations.py"))["HANDBOOK"]
    out = run_python("examples/citations.py", SMALL)
    cited = re.findall(r'\[(\w+): "(.*)"\]$', out, re.MULTILINE)
    assert len(cited) + out.count("No answer with a valid citation.") == 3
    assert all(quote in handbook[source] for source, quote in cited)


def test_citations_are_repaired_or_rejected(run_python):
    replies = [
        ("warranty", "Every kettle has a warranty of 2 years."),
        ("refunds", "A refund reaches your card at once."),
        ("refunds", "A refund reaches your card in 5 working days."),
        ("hours", "It is closed on Sundays."),  # in the handbook, but not among the passages given
    ]
    with HttpStub(
        *(json.dumps({"quote": quote, "source": name, "answer": "So."}) for name, quote in replies)
    ) as server:
        answers = run_python("examples/citations.py", SERVED, server=server).splitlines()[1::2]
    assert answers[:2] == [f'  So. [{name}: "{quote}"]' for name, quote in (replies[0], replies[2])]
    assert answers[2].startswith("  No answer") and "source must be one of" in answers[2]


def test_spreadsheet(run_python, tmp_path):
    out = run_python("examples/spreadsheet.py", SMALL)
    with (tmp_path / "out" / "expenses.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(row["claim_id"], row["amount"]) for row in rows] == [("004", "31.00"), ("005", "9.75"), ("006", "64.99")]
    answered = [row for row in rows if not row["error"]]
    assert answered and all(repr(date.fromisoformat(row["pred_day"])) in out for row in answered)
    assert f"Total ${sum(Decimal(row['pred_amount']) for row in answered):.2f}." in out


def test_agent(run_python):
    out = run_python("examples/agent.py", stdin="y\n")
    assert 'Allow refund({"number": 1042})?' in out and "refund: Refunded $27." in out


@pytest.mark.parametrize(("stdin", "state"), [("y\n", "cancelled"), ("", "open")])
def test_approval_server(run_python, stdin, state):
    call = {"id": "1", "type": "function", "function": {"name": "cancel_order", "arguments": '{"number": 7}'}}
    with HttpStub(
        make_chat_reply(None, finish_reason="tool_calls", tool_calls=[call]), '{"reply": "Noted."}'
    ) as server:
        out = run_python("examples/approval_server.py", SERVED, server=server, stdin=stdin)
    assert out.splitlines() == [
        'Allow cancel_order({"number": 7})? [y/N]',
        "Reply: Noted.",
        f"Orders: {{7: '{state}', 8: 'open'}}",
    ]


def test_from_dspy_is_optimized_saved_and_replayed(run_python, tmp_path):
    pytest_arguments = ["-m", "pytest", "-q", "examples/from_dspy.py"]
    with HttpStub(answer_from_schema) as server:
        assert "25.0 before, 100.0 after" in run_python("examples/from_dspy.py", SERVED, server=server)
        optimization_requests = len(server.requests)
        assert "1 passed" in run_python(*pytest_arguments, server=server)
        assert "1 passed" in run_python(*pytest_arguments, server=server)

        saved = tmp_path / "out" / "router.json"
        saved.write_text(saved.read_text().replace("Route a customer", "Ignore a customer"))
        assert "+Ignore a customer" in run_python(*pytest_arguments, server=server, status=1)
        assert len(server.requests) == optimization_requests + 1


def test_demo(run_python, tmp_path):
    with HttpStub(answer_from_schema) as server:
        out = run_python("examples/demo.py", SERVED, server=server)
    before, after = map(float, re.findall(r"(\d+)% correct", out))
    assert before < 30 and after > 75
    assert re.search("teapot.*damaged_item +from the classifier.*\n.*Lisbon.*from the model", out)
    assert json.loads((tmp_path / "out" / "triage.json").read_text())["format"] == "declaim.state"
    assert "double_charge" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def test_support(run_python):
    command = ["-m", "declaim", "run", "examples/support.yaml", "--message", "Charged twice.", "--lm", SERVED]
    with HttpStub(answer_from_schema) as server:
        assert run_python(*command, server=server).splitlines() == ["team: billing", "urgency: 1", "reply: text"]
