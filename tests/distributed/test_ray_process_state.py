"""Transfer of the driver's process state to workers."""

import importlib
import os
import sys
import threading
from pathlib import Path

import pytest
from support import cluster_programs as programs

import declaim
from declaim import Predict, capture, forward_all

ray = pytest.importorskip("ray", reason="Ray has no build for Python 3.15")
pytestmark = pytest.mark.xdist_group("ray")

ROW = [{"word": "w-x"}]
SCRIPT = """
from __future__ import annotations
import dataclasses, functools, typing, declaim
Side = typing.Literal["left", "right"]
@dataclasses.dataclass
class Location:
    side: Side
    tags: list[str] = dataclasses.field(default_factory=list)
class Find(declaim.Signature):
    word: str = declaim.InputField()
    location: Location = declaim.OutputField()
Count = int
def look(count: Count) -> str:
    '''Look.'''
@functools.cache
def steps(n): return n and 1 + steps(n - 1)
find = declaim.Predict(Find)
@declaim.module
def program(word): return find(word=word).location, declaim.Tool(look).args, steps(3)
"""


def test_main_module_dataclasses_cached_functions_and_string_annotations_work(monkeypatch):
    script = type(sys)("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    exec(SCRIPT, vars(script))
    with declaim.context(lm=declaim.DummyLM({"w-": {"location": {"side": "left"}}})):
        assert forward_all(script.program, ROW, ray=2) == [(script.Location("left"), {"count": {"type": "integer"}}, 3)]


def test_modified_instructions_of_imported_signature_reach_workers():
    before, programs.Measure.instructions = programs.Measure.instructions, "Add 100."
    try:
        assert forward_all(programs.WordMeasurer(), ROW, ray=1)[0].size.letters == 103
    finally:
        programs.Measure.instructions = before
    assert forward_all(programs.WordMeasurer(), ROW, ray=1)[0].size.letters == 3


def test_class_and_global_predictors_reach_workers(monkeypatch):
    for predictor in (programs.global_predictor, programs.SharedPredictorUser.class_predictor):
        monkeypatch.setattr(predictor, "signature", predictor.signature.with_instructions("Add 100."))
    assert forward_all(programs.SharedPredictorUser(), ROW, ray=2) == [(103, 103)]


def test_registered_providers_reach_workers(monkeypatch):
    class CustomProvider:
        def __init__(self, endpoint): ...

        def capabilities(self):
            return declaim.Capabilities()

        def chat(self, request):
            return declaim.Reply("mine", declaim.Usage(1, 1))

    for prefix in ("vllm", "hosted_vllm"):  # so that they are unregistered afterwards
        monkeypatch.setitem(declaim.lm.provider.registered_factories, prefix, CustomProvider)
    lock = threading.Lock()
    declaim.register_provider("vllm", CustomProvider)
    declaim.register_provider("hosted_vllm", lambda endpoint: lock and CustomProvider(endpoint))
    call_lm = declaim.module(lambda model: declaim.LM(model, api_base="http://127.0.0.1:9", num_retries=0)("hi"))
    assert forward_all(call_lm, [{"model": "vllm/x"}], ray=2) == [["mine"]]
    with pytest.raises(declaim.ClusterError, match="'hosted_vllm' cannot be pickled"):
        forward_all(call_lm, [{"model": "hosted_vllm/x"}], ray=2)


def test_program_threads_use_configured_lm():
    assert forward_all(programs.ThreadedMeasurer(), ROW, ray=2)[0].size.letters == 3


def test_workers_use_driver_working_directory(tmp_path, monkeypatch):
    (tmp_path / "note.txt").write_text("here")
    monkeypatch.chdir(tmp_path)
    assert forward_all(declaim.module(lambda: Path("note.txt").read_text()), [{}], ray=2) == ["here"]


def test_span_records_previous_span():
    first, second = Predict(programs.Measure), Predict(programs.Measure)
    with capture() as trace:
        forward_all(declaim.module(lambda word: [first(word=word), second(word=word)]), ROW, ray=2)
    assert trace.named("second")[0].after_id == trace.named("first")[0].id


def test_reserved_resources_are_released_when_options_change():
    pid, cpus = declaim.module(lambda: os.getpid()), ray.cluster_resources()["CPU"]
    pids = [forward_all(pid, [{}], ray={"workers": 1, "num_cpus": count})[0] for count in (1 / 2, cpus)]
    assert len({*pids, os.getpid()}) == 3


def test_reloaded_module_runs_new_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (source := tmp_path / "edited_program.py").write_text("def version(): return 1")
    edited = importlib.import_module(source.stem)
    assert forward_all(declaim.module(edited.version), [{}], ray=1) == [1]
    source.write_text("def version(): return 22")
    assert forward_all(declaim.module(importlib.reload(edited).version), [{}], ray=1) == [22]
