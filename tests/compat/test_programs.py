"""Programs written for DSPy give the same results under both libraries, with only their import lines changed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.http_stub import HttpStub, make_chat_reply
from support.tiny_models import SMOLLM2, save_tiny_model

PROGRAMS_DIRECTORY = Path(__file__).with_name("programs")
BETTER_INSTRUCTION = "Treat every leak as urgent."
ANSWER = "In the west of Norway."
FIELD_VALUES = {
    "answer": ANSWER,
    "response": "Plankton shells.",
    "precision": 1.0,
    "recall": 1.0,
    "query": "fjord",
    "new_notes": ["It is in Norway."],
    "outcome": "Booked.",
    "cities": ["Oslo"],
    "category": "invoice",
    "parties": [{"name": "Customer", "share": 1.0}],
    "amount": 12.5,
    "total": 42,
}
SCRIPT = "SUBMIT(line_count=len(log.splitlines()))"
TOOL_ARGUMENTS = {
    "run_python": {"code": SCRIPT},
    "book_seat": {"seat": {"row": 4, "letter": "B"}},
    "double": {"number": 21},
}
OUTPUT_NAME_BY_TOOL = {"book_seat": "outcome", "double": "total"}
EXPECTED_RESULTS = {
    "rag": {"context": ["Chalk is made of plankton shells."], "response": "Plankton shells.", "score": 100.0},
    "multi_hop": {"notes": ["It is in Norway."] * 2, "score": 100.0, "program_type": "Hop"},
    "customer_service": {"outcome": "Booked.", "bookings": ["4B"]},
    "entity_extraction": {"score": 100.0, "cities": ["Oslo"], "row_score": 1.0},
    "conversation_history": {
        "messages": [
            {"question": "Where is the fjord?", "answer": ANSWER},
            {"question": "How deep is it?", "answer": "1308 m"},
        ]
    },
    "email_extraction": {
        "category": "invoice",
        "parties": FIELD_VALUES["parties"],
        "amount": 12.5,
        "failures": [None, "", "body is empty"],
    },
    "gepa_extraction": {"urgency": "high", "instructions": BETTER_INSTRUCTION, "scores": [0.0, 1.0]},
    "deployment": {
        "body": {"answer": ANSWER},
        "final_event": {"prediction": {"answer": ANSWER}},
        "end_event": "data: [DONE]",
    },
    "streaming": {
        "statuses": ["start count", "end 22"],
        "sources": ["revise.answer"],
        "text": ANSWER,
        "is_incremental": True,
        "ends_with_last_chunk": True,
        "answer": ANSWER,
    },
    "code_writing_agent": {"line_count": 3},
    "async_tools": {"tool_values": [2, 4], "arguments": [2, 21, 1], "total": 42},
    "finetuning": {"answer": ANSWER, "has_new_model": True},
}


def find_requested_fields(body):
    """Return the output names in the request's schema, or in the marker template of its system message."""
    if schema := body.get("response_format", {}).get("json_schema"):
        return list(schema["schema"]["properties"])
    system_text = body["messages"][0]["content"]
    if isinstance(system_text, str) and "Your output fields are:" in system_text:
        section = system_text.partition("Your output fields are:")[2].partition("Output format")[0]
        return re.findall(r"^\d+\. `(\w+)`", section, re.MULTILINE)
    return [name for name in re.findall(r"\[\[ ## (\w+) ## \]\]", str(system_text)) if name != "completed"]


def create_reply(request):
    """Act as a model that follows the format of either library."""
    body = request.json
    prompt = json.dumps(body["messages"])
    values = {**FIELD_VALUES, "urgency": "high" if BETTER_INSTRUCTION in prompt else "low"}
    values["code"] = f"```python\n{SCRIPT}\n```"
    if "How deep" in prompt and "Where is the fjord" in prompt and ANSWER in prompt:
        values["answer"] = "1308 m"
    tool_name = next((name for name in TOOL_ARGUMENTS if name in json.dumps(body)), None)
    has_observation = any(message["role"] == "assistant" for message in body["messages"])
    if tool_name and not has_observation:
        if "tools" in body:
            function = {"name": tool_name, "arguments": json.dumps(TOOL_ARGUMENTS[tool_name])}
            tool_calls = [{"id": "call_1", "type": "function", "function": function}]
            return make_chat_reply("", finish_reason="tool_calls", tool_calls=tool_calls)
        values["tool_calls"] = {"tool_calls": [{"name": tool_name, "args": TOOL_ARGUMENTS[tool_name]}]}
    elif tool_name:
        output_name = OUTPUT_NAME_BY_TOOL[tool_name]
        values["tool_calls"] = {"tool_calls": [{"name": "submit", "args": {output_name: values[output_name]}}]}
    names = find_requested_fields(body)
    if not names:
        return f"```\n{BETTER_INSTRUCTION}\n```"
    fields = {name: values.get(name, BETTER_INSTRUCTION if "instruction" in name else "Some text.") for name in names}
    if "response_format" in body or "Respond with a JSON object" in prompt:
        return json.dumps(fields)
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
    if f"<{names[0]}>" in prompt:
        return "".join(f"<{name}>\n{text}\n</{name}>\n" for name, text in texts.items())
    return "".join(f"[[ ## {name} ## ]]\n{text}\n\n" for name, text in texts.items()) + "[[ ## completed ## ]]"


def rewrite_imports(source):
    source = re.sub(r"^import dspy$", "import declaim as dspy", source, flags=re.MULTILINE)
    return re.sub(r"^from dspy\b", "from declaim", source, flags=re.MULTILINE)


@pytest.mark.parametrize("library", ["declaim", "dspy"])
@pytest.mark.parametrize("name", EXPECTED_RESULTS)
def test_program_gives_the_expected_result(name, library, request, tmp_path):
    source = (PROGRAMS_DIRECTORY / f"{name}.py").read_text()
    if library == "dspy":
        python = request.getfixturevalue("dspy_python")
    else:
        python = sys.executable
        source = rewrite_imports(source)
    (tmp_path / "program.py").write_text(source)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PROGRAMS_DIRECTORY), os.environ.get("PYTHONPATH")])),
        "DSPY_CACHEDIR": str(tmp_path / "cache"),
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    if (name, library) == ("finetuning", "declaim"):
        save_tiny_model(SMOLLM2, tmp_path / "student")
        environment |= dict.fromkeys(["XDG_CACHE_HOME", "XDG_DATA_HOME"], str(tmp_path))
    with HttpStub(create_reply) as stub:
        command = [python, "program.py", f"{stub.url}/v1"]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert json.loads((tmp_path / "result.json").read_text()) == EXPECTED_RESULTS[name]
