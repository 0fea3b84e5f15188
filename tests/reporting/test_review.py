import json
from typing import Literal

import pytest
from playwright.sync_api import expect
from support.command_line import TRIAGE, get_lm_arguments, reply_with_team, run_cli, write_table
from support.http_stub import HttpStub

import declaim
from declaim import DummyLM, Evaluate, Predict, compare, field_match, load_examples

MARKUP = '</script>"><img src=x onerror=oops()>'


def download_labels(page, directory):
    with page.expect_download() as download:
        page.get_by_role("button", name="Download labels").click()
    download.value.save_as(directory / "labels.jsonl")
    return [json.loads(line) for line in (directory / "labels.jsonl").read_bytes().splitlines()]


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def get_table(page, selector):
    return [line.split() for line in page.locator(f"{selector} tr").all_inner_texts()]


def evaluate_tickets(row_count=60, signature=TRIAGE):
    rows = [
        {"message": f"ticket {n}.", "team": "billing", "region": "eu" if n < 20 else "us", "amount": n}
        for n in range(row_count)
    ]
    replies = {row["message"]: {"team": "tech" if row["amount"] < 5 else "billing"} for row in rows}
    metrics = {"correct": field_match(), MARKUP: lambda example, pred: 0.5}
    return Evaluate(devset=rows, metric=metrics)(Predict(signature, lm=DummyLM(replies)))


def test_report_shows_provenance_metric_columns_and_scores_by_column(open_page):
    result = evaluate_tickets()
    page = open_page(result)
    for text in (result.model, result.program_hash[:12], result.data_hash[:12], f"{result.date:%Y-%m-%d}"):
        expect(page.locator(".provenance")).to_contain_text(text)
    assert page.locator(".rows th").all_inner_texts()[4:] == ["correct", MARKUP, "Time"]
    assert page.locator(".row").first.locator(".badge").all_inner_texts() == ["0", "0.5"]
    assert get_table(page, "#breakdown tbody") == [["us", "40", "100.0", "50.0"], ["eu", "20", "75.0", "50.0"]]
    page.get_by_label("Group by").select_option("amount")
    assert get_table(page, "#breakdown tbody")[0] == ["0", "to", "11", "12", "58.3", "50.0"]
    page.get_by_role("button", name="12 to 23").click()
    assert page.locator(".opener").all_inner_texts() == [str(n) for n in range(12, 24)]
    assert open_page(result._repr_html_()).locator("img").count() == 0


def test_keyboard_edits_survive_a_reload_and_are_downloaded(open_page, tmp_path):
    page = open_page(evaluate_tickets(signature="message -> team"))
    press_keys(page, "j", "a", "2", "e")
    page.keyboard.type("sales")
    press_keys(page, "Enter", "3", "a", "k", "u", "e", "x", "Escape")
    page.reload()
    assert page.locator(".edited").all_inner_texts() == ["billingtech"] * 2 + ["billingsales"] * 2
    rows = download_labels(page, tmp_path)
    assert [row["team"] for row in rows] == ["tech", "tech", "sales", "sales", *["billing"] * 56]
    assert rows[0] == {"message": "ticket 0.", "team": "tech", "region": "eu", "amount": 0}
    assert open_page(evaluate_tickets(61)).locator(".edited").count() == 0


def test_cursor_crosses_pages(open_page):
    page = open_page(evaluate_tickets())
    page.get_by_label("Row 49").focus()
    press_keys(page, "2", "2")
    expect(page.get_by_label("Row 51")).to_be_focused()
    page.get_by_role("button", name="Reviewed").click()
    assert page.locator(".opener").all_inner_texts() == ["49", "50"]


def test_download_preserves_exact_values_and_label_types(open_page, tmp_path):
    rows = [
        {"text": text, "id": 2**63 + 1, "__proto__": [1.5, None], "count": 1}
        for text in (MARKUP, "a\r\nb\x1b\u202e\ud800", "x" * 200_001)
    ]
    page = open_page(Evaluate(devset=rows, metric=field_match())(lambda text: {"count": 2}))
    press_keys(page, "j", "e", "7", "Enter")
    assert download_labels(page, tmp_path) == [rows[0] | {"count": 7}, *rows[1:]]


def test_warning_is_shown_if_storage_is_full(open_page, tmp_path):
    page = open_page(evaluate_tickets())
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('quota'); }; }")
    press_keys(page, "j", "a")
    expect(page.get_by_role("alert")).to_be_visible()
    assert download_labels(page, tmp_path)[0]["team"] == "tech"


@pytest.mark.parametrize("output_name", ["out.csv", "out.xlsx", "out.jsonl", "out.json"])
def test_view_of_run_output_downloads_only_labelled_and_reviewed_rows(open_page, tmp_path, output_name):
    rows = [["007", "=charge", ""], ["008", "crash", ""], ["009", "slow", "billing"], ["010", "charge 2", ""]]
    write_table(tmp_path / "in.csv", ["ID", "Message", "Team"], *rows)
    with HttpStub(reply_with_team) as stub:
        run_cli(tmp_path, "run", TRIAGE, "--data", "in.csv", "--out", output_name, *get_lm_arguments(stub))
    page = open_page(run_cli(tmp_path, "view", output_name).stdout)
    expect(page.locator(".fact").last).to_contain_text("0.0on the 1 row with a label")
    press_keys(page, "j", "a", "1")
    assert download_labels(page, tmp_path) == [{"ID": row[0], "Message": row[1], "team": "billing"} for row in rows[:3]]
    assert load_examples(tmp_path / "labels.jsonl", signature=TRIAGE)[0].message == "=charge"


def test_typed_label_is_completed_or_rejected_and_the_table_has_the_corrections(open_page, tmp_path):
    rows = [["-5", '=charge "x"'], ["2", "charge é"], ["3", "charge 3"]]
    write_table(tmp_path / "in.csv", ["ID", "Message"], *rows)
    with HttpStub(reply_with_team) as stub:
        run_cli(tmp_path, "run", TRIAGE, "--data", "in.csv", "--out", "out.csv", *get_lm_arguments(stub))
    page = open_page(run_cli(tmp_path, "view", "out.csv").stdout)
    press_keys(page, "j", "e", "T", "e", "Enter", "e", "x", "Enter")
    expect(page.locator(".label input:invalid")).to_be_focused()
    page.get_by_label("Search rows").click()
    assert [row["team"] for row in download_labels(page, tmp_path)] == ["tech"]
    with page.expect_download() as download:
        page.get_by_role("button", name="Download all rows").click()
    download.value.save_as(tmp_path / "corrected.csv")
    assert [row.toDict() for row in load_examples(tmp_path / "corrected.csv")] == [
        {"id": "-5", "message": '\'=charge "x"', "team": "tech", "reviewed": "true"},
        {"id": "2", "message": "charge é", "team": "billing", "reviewed": "false"},
        {"id": "3", "message": "charge 3", "team": "billing", "reviewed": "false"},
    ]


def test_large_run_output_sorts_by_confidence(open_page, tmp_path):
    rows = [[f"row {n}", "tech", "" if n == 0 else 1 - n / 50_000, ""] for n in range(50_000)]
    write_table(tmp_path / "out.csv", ["message", "team", "confidence", "error"], *rows)
    page = open_page(declaim.review_page(tmp_path / "out.csv"))
    expect(page.get_by_role("button", name="Download labels")).to_be_disabled()
    page.get_by_label("Order").select_option("Lowest confidence")
    press_keys(page, "j", "a")
    assert download_labels(page, tmp_path) == [{"message": "row 49999", "team": "tech"}]


def test_run_output_that_was_edited_in_a_spreadsheet_opens(open_page, tmp_path):
    rows = [["a", "tech", "0,25", "", "checked"], ["b", "tech", "nan", "", ""]]
    write_table(tmp_path / "out.csv", ["message", "team", "confidence", "error", "remarks"], *rows)
    page = open_page(declaim.review_page(tmp_path / "out.csv"))
    expect(page.locator("header p")).to_have_text("Outputs: team")
    assert page.locator(".row td:last-child").all_inner_texts() == ["0.25", ""]


def test_several_outputs_are_labelled_by_field(open_page, tmp_path):
    class Triage(declaim.Signature):
        message: str = declaim.InputField()
        team: Literal["billing", "tech"] = declaim.OutputField()
        urgency: int = declaim.OutputField()

    write_table(tmp_path / "out.csv", ["message", "team", "urgency", "error"], ["a", "tech", "1", ""])
    page = open_page(declaim.review_page(tmp_path / "out.csv", outputs=["team", "urgency"]))
    press_keys(page, "j", "a", "f", "e", "4", "Enter")
    download_labels(page, tmp_path)
    assert vars(load_examples(tmp_path / "labels.jsonl", signature=Triage)[0]) == {
        "message": "a",
        "team": "tech",
        "urgency": 4,
    }


def test_comparison_page_shows_changed_rows_side_by_side(open_page):
    evaluate = Evaluate(devset=[{"n": n, "answer": "yes"} for n in range(4)], metric=field_match())
    before = evaluate(lambda n: ["no", "yes", "no", "yes"][n])
    after = evaluate(lambda n: ["yes", "no", MARKUP, "yes"][n])
    page = open_page(compare(before, after))
    assert get_table(page, ".changes tbody") == [
        ["1", "1", "yes", "1", "yes", "0", "no"],
        ["2", "2", "yes", "0", "no", "0", *MARKUP.split()],
        ["0", "0", "yes", "0", "no", "1", "yes"],
    ]
    page.get_by_role("button", name="Improved").click()
    assert len(get_table(page, ".changes tbody")) == 1


def test_saved_evaluation_accepts_only_declared_labels(open_page, tmp_path):
    evaluate_tickets(6).save_json(tmp_path / "result.json")
    page = open_page(declaim.EvaluationResult.load(tmp_path / "result.json"))
    press_keys(page, "j", "e", "T", "e", "Enter", "e", "x", "Enter")
    expect(page.locator(".label input:invalid")).to_be_focused()
    page.get_by_label("Search rows").click()
    assert [row["team"] for row in download_labels(page, tmp_path)] == ["tech", *["billing"] * 5]
