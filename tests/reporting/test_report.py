import csv
import json
from typing import Literal

import pytest
from playwright.sync_api import expect
from support.traced import using_tools

import declaim
from declaim import DummyLM, Evaluate, InputField, OutputField, Predict, Prediction, Score, field_match
from declaim.reporting.html_sections import (
    build_diff_section,
    build_plot_section,
    build_table_section,
    build_text_section,
)

MARKUP = '</script>"><img src=x onerror=oops()><b id=bold>&amp; <!--'
CONTROLS = "\x1b[2J\x9b\u202e\rScore 100\nScore 100"


class Triage(declaim.Signature):
    """Route a support message."""

    message: str = InputField()
    team: Literal["billing", "tech"] = OutputField()


@pytest.fixture(scope="module")
def triage():
    """120 rows, half of each team. Ten billing rows are predicted as tech, and three tech rows get no usable reply."""
    rows = [{"message": f"ticket {n}.", "team": "tech" if n % 2 else "billing"} for n in range(120)]
    replies = {row["message"]: {"team": row["team"]} for row in rows}
    replies |= {f"ticket {n}.": {"team": "tech"} for n in range(0, 20, 2)}
    replies |= {f"ticket {n}.": {"team": "sales"} for n in (101, 103, 105)}
    return Evaluate(devset=rows, metric=field_match())(Predict(Triage, lm=DummyLM(replies)))


def evaluate_with_text(text):
    """Evaluate with `text` as a column name, input, label, instruction, reply, feedback, error and program name."""
    echo = Predict("question -> answer", instruction=text, lm=DummyLM(lambda _: {"answer": text}))

    def run_program(question):
        if question is None:
            raise ValueError(text)
        return echo(question=question)

    run_program.__name__ = text
    rows = [{"question": question, "answer": text, text: 1} for question in (text, text, None)]
    return Evaluate(devset=rows, metric=lambda example, pred: Score(0, text))(run_program)


def test_terminal_summary_shows_totals_and_rows(triage, capsys):
    lines = [" ".join(line.split()) for line in str(triage).splitlines()]
    assert lines[1:3] == ["Score 89.2 (95% interval 82.3 to 93.6)", "Rows 107 right (10 wrong, 3 failed)"]
    assert "Mixed up team: billing -> tech (10)" in lines
    assert lines[-1].startswith("Failed 3 x AdapterParseError")
    Evaluate(devset=[{"n": 7}, {"n": 8}], metric=lambda example, pred: 1, display_table=1)(lambda n: n * n)
    assert [line.split() for line in capsys.readouterr().out.splitlines()[-2:]] == [
        ["0", "7", "49", "1"],
        ["...", "and", "1", "more"],
    ]


@pytest.mark.parametrize(
    ("terminal_width", "expected"),
    [
        (80, ["0  注文が届きません  x            1", "1  cafe\u0301              x            1"]),
        (30, ["0  注文が...  x          1", "1  cafe\u0301       x          1"]),
    ],
)
def test_terminal_table_aligns_wide_and_combining_characters(monkeypatch, terminal_width, expected):
    monkeypatch.setenv("COLUMNS", str(terminal_width))
    rows = [{"text": "注文が届きません"}, {"text": "cafe\u0301"}]
    result = Evaluate(devset=rows, metric=lambda example, pred: 1)(lambda text: "x")
    assert result.table().splitlines()[2:] == expected


def test_terminal_output_escapes_control_characters(caplog):
    result = evaluate_with_text(CONTROLS)
    for output in (str(result), result.table(), caplog.records[0].getMessage()):
        assert "[2J" in output
        assert all(line.isprintable() and not line.startswith("Score 100") for line in output.split("\n"))


@pytest.mark.parametrize("text", ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", " =1", "\t=1"])
def test_csv_export_escapes_formulas(tmp_path, text):
    evaluate_with_text(text).save_csv(tmp_path / "r.csv")
    with (tmp_path / "r.csv").open(encoding="utf-8-sig", newline="") as file:
        header, first, *_ = csv.reader(file)
    assert (header[2], first[0], first[1], first[-2]) == (f"'{text}",) * 4
    assert first[3].lstrip().startswith("'")


def test_csv_and_json_exports_preserve_rows_and_numbers(tmp_path):
    rows = [{"n": -1.5, "score": "mine"}, {"n": 0, "score": "größer"}]
    files = {"save_as_csv": tmp_path / "out/r.csv", "save_as_json": tmp_path / "out/r.json"}
    Evaluate(devset=rows, metric=lambda example, pred: 1, **files)(lambda n: Prediction(n=3 / n))
    assert files["save_as_csv"].read_text("utf-8-sig").splitlines() == [
        "n,score,pred_n,score_,feedback,error",
        "-1.5,mine,-2.0,1.0,,",
        "0,größer,,0.0,,ZeroDivisionError: division by zero",
    ]
    saved = json.loads(files["save_as_json"].read_text("utf-8"))
    assert (saved["version"], saved["score"], saved["failures"]) == (1, 50, 1)
    assert [row["example"] for row in saved["results"]] == rows


def get_row_indices(page):
    return [int(text) for text in page.locator(".opener").all_inner_texts()]


def test_html_report_shows_score_and_filterable_confusion_matrix(open_page, triage):
    page = open_page(triage)
    expect(page.locator(".fact").first).to_contain_text("89.295% interval 82.3 to 93.6")
    assert [line.split() for line in page.locator(".matrix tr").all_inner_texts()] == [
        ["billing", "tech", "(failed)", "Recall", "Precision"],
        ["billing", "50", "10", "·", "83%", "100%"],
        ["tech", "·", "57", "3", "95%", "85%"],
    ]
    page.locator(".matrix").get_by_title("billing → tech").click()
    assert get_row_indices(page) == list(range(0, 20, 2))
    page.locator(".mix-ups button").nth(1).click()
    assert get_row_indices(page) == [101, 103, 105]


def test_html_report_rows_support_paging_filtering_search_and_expansion(open_page, triage):
    page = open_page(triage)
    page.get_by_role("button", name="Next").click()
    assert get_row_indices(page) == list(range(50, 100))
    page.get_by_label("Order").select_option("Lowest score")
    assert get_row_indices(page)[9:11] == [18, 101]
    page.locator("#rows").get_by_role("button", name="Failed").click()
    page.get_by_label("Search rows").fill("TICKET 103")
    assert get_row_indices(page) == [103]
    page.get_by_label("Row 103").press("Enter")
    expect(page.locator(".detail .error")).to_contain_text("AdapterParseError")
    expect(page.locator(".step")).to_have_count(2)  # Includes the repair request.
    expect(page.locator(".turn.answer").first).to_contain_text("sales")
    page.locator(".prefix summary").first.click()
    expect(page.locator(".prefix").first).to_contain_text("Route a support message.")


def test_html_report_escapes_markup(open_page):
    sections = [
        build_text_section(MARKUP, MARKUP),
        build_table_section(MARKUP, [MARKUP], [[MARKUP]]),
        build_diff_section(MARKUP, "before", MARKUP),
        build_plot_section(MARKUP, [(0, 1, MARKUP), (5, 2)], x_label=MARKUP, y_label=MARKUP),
    ]
    page = open_page(evaluate_with_text(MARKUP), title=MARKUP, sections=sections)
    for row in (0, 2):
        page.get_by_label(f"Row {row}").click()
    page.locator(".prefix summary").click()
    for selector in ("h1", "h2", ".diff ins", ".plain td", ".plot", ".matrix", ".prefix", ".detail .prose", ".error"):
        expect(page.locator(selector).first).to_contain_text(MARKUP)
    assert (page.title(), page.locator("img, #bold").count()) == (MARKUP, 0)


def test_notebook_view_escapes_markup(open_page):
    page = open_page(evaluate_with_text(MARKUP)._repr_html_())
    expect(page.locator("tbody tr").first).to_contain_text(MARKUP)
    expect(page.locator("body")).to_contain_text("95% interval")
    assert page.locator("img, #bold").count() == 0


def test_trace_page_shows_tool_runs_and_report_shows_credit(open_page):
    def double(n: int) -> int:
        """Twice n."""
        return 2 * n

    agent = Predict("question -> answer", tools=[double], lm=using_tools(("double", {"n": 21})))
    result = Evaluate(devset=[{"question": "?"}], metric=lambda example, pred: Score(0, credit={"self": 0.5}))(agent)
    page = open_page(declaim.trace_page(result.results[0].trace))
    expect(page.locator(".step .heading b")).to_have_text(["acme/scripted", "Tool double", "acme/scripted"])
    expect(page.locator(".step").nth(1)).to_contain_text("result42")
    open_page(result).get_by_label("Row 0").click()
    expect(page.locator(".span summary").first).to_contain_text("credit 0.5")


def test_large_report_renders_one_page_and_searches_all_rows(open_page):
    rows = [{"text": f"row {n}.", "label": f"class {n % 77}"} for n in range(50_000)]
    result = Evaluate(devset=rows, metric=lambda example, pred: pred == example.label, num_threads=1)(lambda text: "x")
    page = open_page(result)
    assert (len(get_row_indices(page)), page.locator(".matrix tbody tr").count()) == (50, 77)
    page.get_by_label("Search rows").fill("row 49999.")
    assert get_row_indices(page) == [49_999]


def test_csv_export_does_not_escape_negative_amounts(tmp_path):
    amounts = ["-1,234.50", "-1.234,50", "-$5.00", "-5 €", "-"]
    rows = [{"amount": amount} for amount in [*amounts, "-$A$1", "-5+1"]]
    declaim.Evaluate(devset=rows, metric=lambda example, pred: True)(lambda amount: "ok").save_csv(tmp_path / "a.csv")
    saved = [row.amount for row in declaim.load_examples(tmp_path / "a.csv")]
    assert saved == [*amounts, "'-$A$1", "'-5+1"]
