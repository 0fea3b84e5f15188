import json

import pytest
from support.command_line import get_error_line, get_lm_arguments, get_user_message, read_table, run_cli, write_table
from support.http_stub import HttpStub
from support.topics import build_rows, find_topic

ROUTE = "message -> topic: Literal['billing', 'shipping', 'account']"
EMBEDDER_SOURCE = (
    "def embed(texts):\n    return [[text.count(c) for c in map(chr, range(97, 123))] for text in texts]\n"
)
LOCAL_EMBEDDER_SOURCE = f"""
from pathlib import Path
import numpy
from declaim import Embedder
from declaim.embeddings.local import LocalBackend
{EMBEDDER_SOURCE}
async def embed_texts(backend, texts):
    Path("was_called").touch()
    return numpy.array(embed(texts), "float32")

LocalBackend.embed_texts = embed_texts
embedder = Embedder("local/letters")
"""


def reply_with_topic(request):
    return json.dumps({"topic": find_topic(get_user_message(request))})


def test_file_is_distilled_and_resumes_after_the_budget_ends(tmp_path):
    rows = sorted(build_rows(500), key=lambda row: row["topic"])
    write_table(tmp_path / "in.csv", ["message"], *([row["message"]] for row in rows))
    with HttpStub(reply_with_topic) as stub:
        arguments = ["run", ROUTE, "--data", "in.csv", "--out", "out.csv", "--min-agreement", "0.95"]
        run_cli(tmp_path, *arguments, *get_lm_arguments(stub), "--max-calls", "50", "--concurrency", "1", code=4)
        result = run_cli(tmp_path, *arguments, *get_lm_arguments(stub), "--json")
    header, *table = read_table(tmp_path / "out.csv")
    assert header == ["message", "topic", "confidence", "answered_by", "error"]
    assert [line[0] for line in table] == [row["message"] for row in rows]
    assert sum(line[1] == row["topic"] for line, row in zip(table, rows, strict=True)) >= 475
    sources = [line[3] for line in table]
    assert all(0 < float(line[2]) <= 1 if line[3] == "classifier" else line[2] == "" for line in table)
    assert len(stub.requests) <= sources.count("model") < 200
    assert json.loads(result.stdout)["classifier_rows"] == sources.count("classifier") == 500 - sources.count("model")
    assert "at least 95%" in result.stderr


def test_small_file_goes_to_the_model_and_an_empty_cell_fails(tmp_path):
    write_table(tmp_path / "in.csv", ["id", "message"], ["1", "refund"], ["2", ""])
    with HttpStub(reply_with_topic) as stub:
        arguments = ["--data", "in.csv", "--min-agreement", "0.95", *get_lm_arguments(stub)]
        result = run_cli(tmp_path, "run", ROUTE, *arguments, code=1)
    assert result.stdout.splitlines()[1] == "1,refund,billing,,model,"
    assert "Every row goes to the model" in result.stderr and "the cell is empty" in result.stderr


@pytest.mark.parametrize(
    ("program", "agreement", "message"),
    [(ROUTE, "95", "> 0 and < 1"), ("message -> topic", "0.9", "outputs are all labels")],
)
def test_invalid_usage(tmp_path, program, agreement, message):
    write_table(tmp_path / "in.csv", ["message"], ["refund"])
    assert message in get_error_line(tmp_path, "run", program, "--data", "in.csv", "--min-agreement", agreement)


def test_optimize_saves_a_classifier_that_run_loads(tmp_path):
    (tmp_path / "letters.py").write_text(EMBEDDER_SOURCE)
    write_table(tmp_path / "in.csv", ["message", "topic"], *(row.values() for row in build_rows(100)))
    embedder = ["--embedder", "letters:embed"]
    with HttpStub(json.dumps({"topic": "account"})) as stub:
        arguments = ["--data", "in.csv", "--out", "route.yaml", "--max-calls", "80", *get_lm_arguments(stub)]
        assert "No model" in run_cli(tmp_path, "optimize", ROUTE, *arguments, *embedder).stdout
    inputs = ["--message", "please refund invoice charge today"]
    assert run_cli(tmp_path, "run", "route.yaml", *inputs, *embedder).stdout == "billing\n"
    assert "'embed', which is not saved" in get_error_line(tmp_path, "run", "route.yaml", *inputs)


def test_resumed_run_reuses_local_embeddings(tmp_path):
    (tmp_path / "letters.py").write_text(LOCAL_EMBEDDER_SOURCE)
    write_table(tmp_path / "in.csv", ["message"], *([row["message"]] for row in build_rows(300)))
    with HttpStub(reply_with_topic) as stub:
        arguments = ["run", ROUTE, "--data", "in.csv", "--out", "out.csv", "--min-agreement", "0.9"]
        arguments += ["--embedder", "letters:embedder", *get_lm_arguments(stub)]
        run_cli(tmp_path, *arguments, "--max-calls", "10", "--concurrency", "1", code=4)
        (tmp_path / "was_called").unlink()
        run_cli(tmp_path, *arguments)
    assert not (tmp_path / "was_called").exists()
    assert "classifier" in [line[3] for line in read_table(tmp_path / "out.csv")]
