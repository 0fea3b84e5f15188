import json
import os
import re
import resource
import runpy
import subprocess
import sys
import time
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel

import declaim
from declaim import ChainOfThought, DataError, DummyLM, Example, InputField, Module, OutputField, Predict, Signature

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "state-v1.json"


class Line(BaseModel):
    sku: str
    price: Decimal


class Invoice(Signature):
    """Read the invoice."""

    text: str = InputField(desc="as scanned")
    lines: list[Line] = OutputField()
    due: date | None = OutputField()


class InvoiceProgram(Module):
    def __init__(self):
        self.read = ChainOfThought(Invoice)
        self.checks = [Predict("text -> ok: bool")]

    def forward(self, text):
        return self.read(text=text)


DEMO = {"text": "Café, 2 kg", "lines": [Line(sku="007", price=Decimal("1.10"))], "due": date(2031, 3, 9)}


def make_tuned_program():
    program = InvoiceProgram()
    program.read.demos = [Example(DEMO)]
    program.checks[0].instruction = "Is it paid?"
    return program


def test_version_1_state_loads_with_typed_demos():
    program = InvoiceProgram().load(VERSION_1)
    assert program.read.demos == [Example(DEMO)]
    assert program.checks[0].instruction == "Is it paid?"


def test_save_is_deterministic_and_load_restores_prompts(tmp_path):
    make_tuned_program().save(tmp_path / "new directory" / "a.json")
    loaded = InvoiceProgram().load(tmp_path / "new directory" / "a.json")
    loaded.save(tmp_path / "b.json")
    assert (tmp_path / "b.json").read_bytes() == VERSION_1.read_bytes()
    assert loaded.read.predict.build_chat(text="x") == make_tuned_program().read.predict.build_chat(text="x")


def test_file_from_windows_editor_loads(tmp_path):
    (tmp_path / "a.json").write_text(VERSION_1.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert InvoiceProgram().load(tmp_path / "a.json").read.demos == [Example(DEMO)]


def get_check_entry(state):
    return state["predictors"]["checks[0]"]


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (lambda state: state.update(version=2), "version 2"),
        (lambda state: state.pop("format"), "not state saved by"),
        (lambda state: state["predictors"].update(extra={}), "no predictor 'extra'"),
        (lambda state: state["predictors"].pop("checks[0]"), "no entry for predictor 'checks[0]'"),
        (lambda state: get_check_entry(state)["inputs"].update(page={"type": "int"}), "input 'page' was removed"),
        (lambda state: get_check_entry(state)["outputs"].clear(), "output 'ok' is new"),
        (lambda state: get_check_entry(state)["outputs"]["ok"].update(type="str"), "was str and is now bool"),
        (lambda state: get_check_entry(state).update(demos=[{"text": "x", "ok": "perhaps"}]), "Demo 0"),
        (lambda state: get_check_entry(state).update(instruction=None), "instruction"),
    ],
)
def test_state_mismatch_is_reported_and_nothing_is_applied(corrupt_state, message):
    state = json.loads(VERSION_1.read_bytes())
    corrupt_state(state)
    program = InvoiceProgram()
    with pytest.raises(DataError, match=re.escape(message)):
        program.load_state(state)
    assert program.dump_state() == InvoiceProgram().dump_state()


def test_save_omits_secrets_and_load_keeps_lm(tmp_path):
    program = make_tuned_program()
    secrets = {"api_key": "sk-secret-key", "extra_headers": {"x-token": "secret-header"}}
    program.set_lm(declaim.LM("openai/m", api_base="http://127.0.0.1:9/v1", temperature=0.5, **secrets))
    program.save(tmp_path / "a.json")
    program.save(tmp_path / "whole", save_program=True)
    assert all(b"secret" not in file.read_bytes() for file in tmp_path.rglob("*.*"))

    fresh = InvoiceProgram()
    fresh.set_lm(lm := DummyLM([]))
    assert fresh.load(tmp_path / "a.json").get_lm() is lm
    assert fresh.load(tmp_path / "a.json", load_lm=True).read.lm.kwargs["temperature"] == 0.5


def test_unserializable_demo_leaves_existing_file_intact(tmp_path):
    predictor = Predict(Signature({"thing": (Any, InputField()), "a": (str, OutputField())}))
    predictor.save(file := tmp_path / "a.json")
    before = file.read_bytes()
    predictor.demos = [{"thing": object(), "a": "b"}]
    with pytest.raises(DataError, match="Demo 0"):
        predictor.save(file)
    assert file.read_bytes() == before


def test_full_disk_leaves_existing_file_intact(tmp_path):
    InvoiceProgram().save(file := tmp_path / "a.json")
    before, limits = file.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            make_tuned_program().save(file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_bytes() == before
    assert list(tmp_path.iterdir()) == [file]


def test_killed_save_leaves_valid_file(tmp_path):
    script = """
import declaim
predictor = declaim.Predict("q -> a", demos=[{"q": "x" * 3_000_000, "a": "b"}])
while True:
    predictor.save("a.json")
    print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as saver:
        saver.stdout.readline()
        deadline = time.monotonic() + 10
        while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:  # until a write is in progress
            pass
        saver.kill()
    assert len(Predict("q -> a").load(tmp_path / "a.json").demos[0].q) == 3_000_000


def test_pickled_program_loads_in_new_process_only_with_allow_pickle(tmp_path):
    class Local(Module):
        def __init__(self):
            self.step = ChainOfThought("q -> n: int", demos=[{"q": "shown", "n": 1}])

        def forward(self, q):
            return self.step(q=q).n + 1

    program = Local()
    with declaim.context(lm=DummyLM([{"reasoning": "r", "n": 1}])):
        program("a private question")
    program.save(tmp_path / "whole", save_program=True)
    assert b"private" not in (tmp_path / "whole" / "program.pkl").read_bytes()
    with pytest.raises(declaim.ConfigurationError, match="allow_pickle"):
        declaim.load(tmp_path / "whole")
    script = """
import declaim
declaim.configure(lm=declaim.DummyLM([{"reasoning": "r", "n": 41}]))
program = declaim.load("whole", allow_pickle=True)
print(program("x"), program.step.demos[0]["q"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "42 shown\n"


def port_dspy_program(path, tmp_path):
    """Copy a DSPy program, changing only its imports."""
    source = re.sub(r"^from dspy[\w.]* import", "from declaim import", path.read_text(), flags=re.MULTILINE)
    source = re.sub(r"^(import .*)\bdspy$", r"\1declaim as dspy", source, flags=re.MULTILINE)
    (tmp_path / path.name).write_text(source)
    return str(tmp_path / path.name)


def test_dspy_state_loads(shared, tmp_path):
    program = runpy.run_path(port_dspy_program(shared / "dspy-files/make_state_rag.py", tmp_path))["RAG"]()
    program.load(shared / "dspy-files/dspy_state_rag.json")
    assert program.respond.demos[0].context == ["Paris is the capital of France."]
    assert program.rewrite.lm is None
    program.set_lm(lm := DummyLM([{"query": "Peru"}, {"reasoning": "It says so.", "answer": "Lima"}]))
    assert program("Capital of Peru?").answer == "Lima"
    assert "Tokyo" in str(lm.history[-1]["messages"])

    program.rewrite.signature = "topic -> query"
    with pytest.raises(DataError, match="it had Question, Query and has topic, query"):
        program.load(shared / "dspy-files/dspy_state_rag.json")


@pytest.mark.parametrize("number", ["01", "03", "05", "06"])
def test_dspy_programs_pass_with_only_imports_changed(shared, tmp_path, number):
    [program] = (shared / "dspy-files").glob(f"{number}_*.py")
    runpy.run_path(port_dspy_program(program, tmp_path), run_name="__main__")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"demos"', '"demos": [], "demos"', "'demos' appears twice"),
        ('"q": "why"', '"qq": "why"', "has the key 'qq'"),
        ('"why"', "1" * 5000, "not valid JSON"),
        ('"version": 1', '"version": "1"', "without quotes"),
        ('"demos"', '"lm": {"temperature": 1}, "demos"', "lm.model"),
        ('"demos"', '"nearest": {"pool": [3]}, "demos"', "nearest.pool"),
    ],
    ids=range(6),
)
def test_manual_edit_error_is_reported(tmp_path, old, new, message):
    file = tmp_path / "state.json"
    Predict("q -> a", demos=[{"q": "why", "a": "so"}]).save(file)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(DataError, match=message):
        Predict("q -> a").load(file, load_lm=True)


def test_truncated_pickle_is_reported(tmp_path):
    Predict("q -> a").save(tmp_path, save_program=True)
    os.truncate(tmp_path / "program.pkl", 100)
    with pytest.raises(DataError, match="corrupt"):
        declaim.load(tmp_path, allow_pickle=True)


def test_save_writes_to_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        Predict("q -> a").save(pipe)
        assert json.load(reader)["version"] == 1 and pipe.is_fifo()
