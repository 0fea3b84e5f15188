import datetime
import json

import openpyxl
import pytest
from support.command_line import (
    TRIAGE,
    get_error_line,
    get_lm_arguments,
    get_user_message,
    read_table,
    reply_with_team,
    run_cli,
    write_table,
)
from support.http_stub import HttpStub

from declaim import DataError, load_examples

LABELLED_ROWS = [[f"{word} {n}", team] for n in range(20) for word, team in (("charge", "billing"), ("crash", "tech"))]


def test_full_run_reuses_and_replaces_a_trial_but_not_the_reverse(tmp_path):
    write_table(tmp_path / "in.csv", ["message"], *([str(n)] for n in range(30)))
    with HttpStub(reply_with_team) as stub:
        arguments = ["run", TRIAGE, "--data", "in.csv", "--out", "out.csv", *get_lm_arguments(stub)]

        def run_rows(*options):
            run_cli(tmp_path, *arguments, *options)
            return [int(row[0]) for row in read_table(tmp_path / "out.csv")[1:]]

        assert (run_rows("--limit", 3), len(stub.requests)) == ([0, 1, 2], 3)
        sample = run_rows("--sample", 5)
        assert (len(set(sample)), sorted(sample)) == (5, sample)
        assert sample != list(range(5))
        assert (run_rows(), len(stub.requests)) == (list(range(30)), 30)
        assert "--overwrite" in get_error_line(tmp_path, *arguments, "--limit", 3)


def test_limit_is_an_input_if_the_program_has_one(tmp_path):
    (tmp_path / "app.py").write_text("def double(limit: int):\n    return 2 * limit\n")
    assert run_cli(tmp_path, "run", "app:double", "--limit", -4).stdout == "-8\n"
    assert "integer >= 1" in get_error_line(tmp_path, "run", TRIAGE, "--data", "in.csv", "--limit", 0)


def test_xlsx_output_keeps_text_and_exact_numbers(tmp_path):
    texts = ["007", "=1+1", "#N/A", "1e5", "2026-01-02", "a\x1bb", "_x0041_", "12345678901234567890"]
    write_table(tmp_path / "in.csv", ["text"], *([text] for text in texts))
    (tmp_path / "app.py").write_text("def echo(text):\n    return {'copy': text, 'n': 1.5, 'id': 2**60, 'ok': True}\n")
    run_cli(tmp_path, "run", "app:echo", "--data", "in.csv", "--out", "out.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == ["text", "copy", "n", "id", "ok", "error"]
    assert [cell.value for cell in rows[0]] == ["007", "007", 1.5, str(2**60), True, None]
    assert {cell.data_type for row in rows for cell in row[:2]} == {"s"}
    assert [row["copy"] for row in load_examples(tmp_path / "out.xlsx")] == texts


@pytest.mark.parametrize("program", ["app:echo", "app:predictor"])
def test_xlsx_output_keeps_the_types_and_formats_of_a_workbook(tmp_path, program):
    workbook = openpyxl.Workbook()
    values = ["007", 1200, 0.87, datetime.datetime(2026, 1, 2), True]
    workbook.active.append(["text", "amount", "share", "received", "paid"])
    workbook.active.append(values)
    workbook.active["C2"].number_format = "0%"
    workbook.save(tmp_path / "in.xlsx")
    (tmp_path / "app.py").write_text(
        "import declaim\ndef echo(text):\n    return {'copy': text}\n"
        "predictor = declaim.Predict('text -> copy', lm=declaim.DummyLM([{'copy': '007'}]))\n"
    )
    run_cli(tmp_path, "run", program, "--data", "in.xlsx", "--out", "out.xlsx")
    row = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [cell.value for cell in row] == [*values, "007", None]
    assert row[2].number_format == "0%"


@pytest.mark.parametrize(("length", "message"), [(40_000, "line 2, column 'text'"), (20_000, "Row 2 has an output")])
def test_xlsx_output_never_truncates_a_cell(tmp_path, length, message):
    write_table(tmp_path / "in.csv", ["text"], ["x" * length])
    (tmp_path / "app.py").write_text("def double(text):\n    return text * 2\n")
    assert message in get_error_line(tmp_path, "run", "app:double", "--data", "in.csv", "--out", "out.xlsx")
    assert not (tmp_path / "out.xlsx").exists()


def test_optimize_uses_labelled_rows_and_the_prompt_model(tmp_path):
    write_table(tmp_path / "in.csv", ["message", "team"], *LABELLED_ROWS, *([f"new {n}", ""] for n in range(9)))

    def create_reply(request):
        if request.json["model"] == "writer":
            return json.dumps({"instruction": "Route it."})
        is_correct = len(request.json["messages"]) > 20 and "3" not in get_user_message(request)  # with 16 demos
        return reply_with_team(request) if is_correct else json.dumps({"team": "other"})

    with HttpStub(create_reply) as stub:
        arguments = ["--data", "in.csv", "--out", "p.yaml", "--report", "r.html", "--prompt-model", "openai/writer"]
        result = run_cli(tmp_path, "optimize", "message -> team", *arguments, *get_lm_arguments(stub))
    assert "Using the 40 labelled rows of 49 in in.csv." in result.stderr
    assert (result.stdout.count("Total spend"), result.stderr.count("Total spend")) == (1, 0)
    assert {request.json["model"] for request in stub.requests} == {"stub", "writer"}
    assert "<td>eliminated after " in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [("a, b", "012"), ("a: int, b: int", "0"), ("a: int, b: int | None", "01"), ("a: int | None", "0123")],
)
def test_empty_cell_is_a_label_only_where_the_field_accepts_it(tmp_path, outputs, expected):
    write_table(tmp_path / "in.csv", ["q", "A", "b"], [0, 1, 1], [1, 1, ""], [2, "", 1], [3, " ", ""])
    rows = load_examples(tmp_path / "in.csv", signature=f"q -> {outputs}", labelled_only=True)
    assert "".join(row.q for row in rows) == expected
    with pytest.raises(DataError, match="no row with labels"):
        load_examples(tmp_path / "in.csv", signature="q -> c", labelled_only=True)


def test_compare_fails_only_on_a_regression_beyond_noise(tmp_path):
    write_table(tmp_path / "in.csv", ["message", "team"], *LABELLED_ROWS)
    (tmp_path / "app.py").write_text(
        "def good(message):\n    return 'billing' if 'charge' in message else 'tech'\n"
        "def bad(message):\n    return 'tech'\n"
        "def short(example, pred):\n    return len(pred) < 5\n"
    )
    for name in ("good", "bad"):
        metrics = ["--metric", "correct=match", "--metric", "app:short"]
        run_cli(tmp_path, "eval", f"app:{name}", "--data", "in.csv", *metrics, "--out", f"{name}.json")
    arguments = ["compare", "good.json", "bad.json", "--fail-on-regression"]
    result = run_cli(tmp_path, *arguments, "--out", "page.html", code=1)
    for text in ("100.0 -> 50.0: -50.0 points", "Cost", "Latency", "charge 0  [1] billing  [0] tech"):
        assert text in result.stdout
    assert "charge 19" in (tmp_path / "page.html").read_text()
    summary = json.loads(run_cli(tmp_path, *arguments, "--metric", "short", "--json").stdout)
    assert (summary["difference"], summary["metrics"]["correct"]["difference"], summary["rows"]) == (50, -50, 40)
    assert "is not valid JSON" in get_error_line(tmp_path, "compare", "good.json", "in.csv")
    assert "charge 19" in run_cli(tmp_path, "view", "bad.json").stdout
