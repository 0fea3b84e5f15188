"""Every file that version 0.1.0 wrote still loads, and its stored replies are reused."""

import json
import pickletools
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.http_stub import HttpStub

import declaim
from declaim.modules.state.pickle_names import INTERNAL_NAMES, resolve_stored_name

FIXTURES = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"
EXPECTED_REQUESTS = json.loads((FIXTURES / "requests.json").read_text())
PROGRAMS_WITHOUT_CODE = {"markers", "bootstrapped", "optimized", "nearest", "program_file"}


@pytest.fixture
def source():
    """Return the functions of the script that wrote the fixtures."""
    namespace = SimpleNamespace(**runpy.run_path(str(FIXTURES / "write_fixtures.py")))
    with declaim.context(lm=declaim.DummyLM(namespace.get_dummy_reply)):
        yield namespace


@pytest.fixture
def stub(tmp_path, monkeypatch):
    """Copy the fixtures to the working directory, and route their model's URL to a stub with a different answer."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    with HttpStub('{"answer": "live"}') as server:
        monkeypatch.setenv("http_proxy", server.url)
        monkeypatch.setenv("DECLAIM_CACHE_DIR", str(tmp_path / "cache"))
        yield server


def load_released_pickle(name):
    if sys.version_info[:2] != (3, 14) and name not in PROGRAMS_WITHOUT_CODE:
        pytest.skip("the pickle holds Python 3.14 bytecode")
    return declaim.load(FIXTURES / "pickles" / name, allow_pickle=True)


@pytest.mark.parametrize("name", EXPECTED_REQUESTS)
def test_released_pickle_sends_same_requests(name, source, tmp_path):
    program = load_released_pickle(name)
    assert source.record_requests(program) == EXPECTED_REQUESTS[name]
    assert source.record_requests(program.deepcopy()) == EXPECTED_REQUESTS[name]
    program.save(tmp_path / "saved", save_program=True)
    assert source.record_requests(declaim.load(tmp_path / "saved", allow_pickle=True)) == EXPECTED_REQUESTS[name]


def test_released_pickle_retains_held_objects(source):
    holder = load_released_pickle("holder")
    media, _, _, match, budget, tools, prediction, params, augmentation, dummy_lm = holder.extras
    assert (holder.lm.model, holder.lm.kwargs["temperature"]) == ("openai/stub", 0.2)
    assert media.demos[0].photo.url == "https://example.com/parcel.png"
    assert match(declaim.Example(answer="a", other="b"), declaim.Prediction(answer="a", other="c")).score == 1
    assert "in transit" in str(tools["run_js"](code="return await track_order({number: 7})"))
    assert (prediction.answer, prediction.metadata.usage.requests) == ("shipped", 1)
    assert list(params) == ["rewrite", "steps[0].predict"]
    assert list(augmentation("question -> answer").output_fields) == ["reasoning", "answer"]
    with budget:
        assert declaim.Predict("question -> answer", lm=dummy_lm)(question="Why?").answer == "a"
    assert budget.spent.lm_calls == 1


def test_released_pickle_retains_report_and_program_text():
    report = declaim.report_of(load_released_pickle("optimized"))
    assert "100.0" in str(report) and report.spent.lm_calls == 6
    assert load_released_pickle("program_file").to_text() == (FIXTURES / "program.yaml").read_text()


def test_new_pickles_contain_no_library_path_or_code(source, tmp_path):
    for name, program in source.build_programs().items():
        program.save(tmp_path / name, save_program=True)
        data = (tmp_path / name / "program.pkl").read_bytes().partition(b"\n")[2]
        strings = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
        strings.discard("declaim.program")  # The format name of a program file.
        assert not {text for text in strings if text.startswith("declaim.") or "/src/declaim/" in text}
        loaded = declaim.load(tmp_path / name, allow_pickle=True)
        assert source.record_requests(loaded) == source.record_requests(program)


def test_stored_names_resolve_and_are_not_public():
    assert all(callable(resolve_stored_name(name)) for name in INTERNAL_NAMES)
    assert not INTERNAL_NAMES.keys() & set(declaim.__all__)


def test_pickle_of_unimportable_class_raises_data_error(tmp_path, monkeypatch):
    (tmp_path / "routing.py").write_text("import declaim\nclass Router(declaim.Predict): ...")
    script = "import routing; routing.Router('message -> team').save('saved', save_program=True)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with pytest.raises(declaim.DataError, match="No module named 'routing'"):
        declaim.load(tmp_path / "saved", allow_pickle=True)


@pytest.mark.parametrize("name", ["pipeline", "bootstrapped", "nearest", "react"])
def test_released_state_loads(name, source):
    builders = {"pipeline": source.Pipeline, "react": lambda: declaim.ReAct("question -> answer", [source.track_order])}
    program = builders[name]() if name in builders else declaim.Predict("question -> answer")
    assert source.record_requests(program.load(FIXTURES / "state" / f"{name}.json")) == EXPECTED_REQUESTS[name]


def test_released_program_file_loads(source):
    program = declaim.Program.load(FIXTURES / "program.yaml")
    assert source.record_requests(program) == EXPECTED_REQUESTS["program_file"]


def test_released_trace_replays(source):
    with declaim.replay(FIXTURES / "trace.jsonl") as replay:
        result = declaim.ReAct("question -> answer", [source.track_order])(question=source.QUESTION)
    assert (result.answer, replay.served, replay.live) == ("shipped", 3, 0)


def test_released_suspension_resumes(source):
    suspension = json.loads((FIXTURES / "suspension.json").read_text())
    result = source.build_approval_agent().resume(suspension, approvals={suspension["pending"][0]["id"]: True})
    assert (result.answer, result.trajectory["observation_0"]) == ("shipped", "in transit")


def test_released_run_directory_is_reused(source, stub):
    assert source.evaluate_rows()(run_dir="run").score == 100
    assert not stub.requests


def test_released_cache_is_reused(stub):
    script = "import write_fixtures; print(write_fixtures.evaluate_rows(cache=True)().score)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "100.0\n"
    assert not stub.requests


def test_released_interrupted_run_resumes(source, stub):
    subprocess.run([sys.executable, "-m", "declaim", *source.RUN_COMMAND], check=True)
    answers = [json.loads(line)["answer"] for line in Path("out.jsonl").read_text().splitlines()]
    assert answers == ["shipped"] * 4 + ["live"] * 2
    assert len(stub.requests) == 2
