import csv
import dataclasses
import datetime
import json
from typing import Literal

import openpyxl
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import declaim
from declaim import DataError, Evaluate, Example, InputField, OutputField, load_examples, split_examples


class Ticket(declaim.Signature):
    ticket_id: str = InputField()
    message: str = InputField()
    team: Literal["billing", "tech"] = OutputField()
    amount: float = OutputField()


ROWS = [
    {"ticket_id": "007", "message": "Größe, bitte", "team": "billing", "amount": 12.5},
    {"ticket_id": "12", "message": "It broke", "team": "tech", "amount": 3.0},
]
HEADER, BODY = "ticket_id,message,team,amount\n", '007,"Größe, bitte",billing,12.5\n12,It broke,tech,3\n'


@pytest.fixture
def load_file(tmp_path):
    def load_file(name, content, **options):
        path = tmp_path / name
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_examples(path, **{"signature": Ticket, **options})

    return load_file


def make_workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


FILE_VARIANTS = {
    "clean.csv": HEADER + BODY,
    "windows.CSV": "\ufeff" + (HEADER + BODY).replace("\n", "\r\n"),
    "mac.csv": (HEADER + BODY).replace("\n", "\r"),
    "semicolons.csv": "ticket_id;message;team;amount\n007;Größe, bitte;billing;12,5\n12;It broke;tech;3\n",
    "hint.csv": "sep=,\n" + HEADER + BODY,
    "kept-zeros.csv": HEADER + BODY.replace("007", '="007"'),
    "euros.csv": "ticket_id;message;team;amount\n007;Größe, bitte;billing;12,50 €\n12;It broke;tech;3,00 €\n",
    "headers.csv": " Ticket ID,MESSAGE ,Team,Amount\n" + BODY,
    "gaps.csv": "\n" + HEADER + ",,,\n" + BODY.replace("\n", "\n\n") + " \n",
    "title.csv": "Tickets, March\n\n" + HEADER + BODY,
    "padded-title.csv": "Tickets,,,\n" + HEADER + BODY,
    "trailing.csv": (HEADER + BODY).replace("\n", ",\n"),
    "tabs.tsv": "ticket_id\tmessage\tteam\tamount\n007\tGröße, bitte\tbilling\t12.5\n12\tIt broke\ttech\t3",
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)),
    "book.xlsx": make_workbook(["Tickets"], [], list(ROWS[0]), list(ROWS[0].values()), [], [12, "It broke", "tech", 3]),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_variants_load_same_rows(load_file, name):
    examples = load_file(name, FILE_VARIANTS[name])
    assert [example.toDict() for example in examples] == ROWS
    assert examples[0].inputs().keys() == ["ticket_id", "message"]
    untyped = load_file(name, FILE_VARIANTS[name], signature=None, inputs=["message"])
    assert [(row.ticket_id, row.inputs().toDict()) for row in untyped] == [
        (row["ticket_id"], {"message": row["message"]}) for row in ROWS
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", HEADER + BODY + "1,x,sales,2\n", r"line 4, column 'team'.*'sales'"),
        ("a.csv", HEADER + '1,"two\nlines",tech,2\n1,x,tech,lots\n', r"line 4, column 'amount'.*'lots'"),
        ("a.csv", HEADER + '1,x,tech,"1,234"\n', "line 2.*thousands or decimals"),
        ("a.csv", HEADER + '1,x,tech,1.5\n1,x,tech,"1,5"\n', "line 3.*mixes"),
        ("a.csv", HEADER + '1,x,tech,"1,234 €"\n', "line 2.*thousands or decimals"),
        ("a.csv", (HEADER + "1,x,tech,1.234\n").replace(",", ";"), "line 2.*thousands or decimals"),
        ("a.tsv", (HEADER + '1,"x,tech,2\n2,a 5",tech,2\n').replace(",", "\t"), "line 2.*quote"),
        ("a.xlsx", make_workbook(list(ROWS[0]), [1, "#REF!", "tech", 1]), "#REF!': the cell contains a formula error"),
        ("a.csv", HEADER + "1,x,tech,\n", "line 2.*empty"),
        ("a.csv", HEADER + BODY + "1,x, y,tech,2\n", "line 4.*quotes"),
        ("a.csv", HEADER + BODY + "1,x\n", "line 4.*only 2"),
        ("a.csv", HEADER + '1,"never closed,tech,2\n' + "2,x,tech,2\n", "line 2.*quote"),
        ("a.csv", "message,message\nx,y\n", "line 1.*two columns named"),
        ("a.csv", "id,message\n1,x\n", "no column for the input 'ticket_id'"),
        ("a.csv", (HEADER + BODY).encode("cp1252"), "line 2.*UTF-8"),
        ("a.csv", HEADER, "no rows"),
        ("a.jsonl", json.dumps(ROWS[0]) + '\n{"ticket_id": oops}\n', "line 2: not valid JSON"),
        ("a.jsonl", '{"message": 1, "message": 2}', "line 1.*twice"),
        ("a.json", "[[1, 2]]", "line 1: expected a row"),
        ("a.json", '[{"a": ' + "[" * 100_000, "nested too deeply"),
        ("a.xlsx", HEADER, "not an xlsx workbook"),
        ("a.xlsx", make_workbook(list(ROWS[0]), [1, "x", "tech", "=1+1"]), "row 2.*D2 has no stored result"),
        ("a.parquet", "", "Save it as"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_ambiguous_or_invalid_file_reports_line_and_cause(load_file, name, content, message):
    with pytest.raises(DataError, match=message):
        load_file(name, content)


@pytest.mark.parametrize(("earlier_cell", "amount"), [("0,5", 1.234), ("0.5", 1234)])
def test_earlier_cells_disambiguate_comma(load_file, earlier_cell, amount):
    assert load_file("a.csv", f'{HEADER}1,x,tech,"{earlier_cell}"\n2,y,tech,"1,234"\n')[1].amount == amount


def test_encoding_option_is_applied(load_file):
    assert load_file("a.csv", (HEADER + BODY).encode("cp1252"), encoding="cp1252")[0].message == "Größe, bitte"
    with pytest.raises(declaim.ConfigurationError, match="encoding"):
        load_file("a.csv", HEADER + BODY, encoding="ansi-ish")
    with pytest.raises(DataError, match="line 1: this is not utf-16 text"):
        load_file("a.csv", HEADER + BODY, encoding="utf-16")
    assert "ticket_id" in load_file("a.csv", (HEADER + BODY).encode("utf-16"), encoding="utf-16-le", signature=None)[0]


@pytest.mark.parametrize(("earlier_cell", "amount"), [("0,5", 1234), ("0.5", 1.234)])
def test_earlier_cells_disambiguate_point_in_semicolon_file(load_file, earlier_cell, amount):
    assert (
        load_file("a.csv", f"{HEADER.replace(',', ';')}1;x;tech;{earlier_cell}\n2;y;tech;1.234\n")[1].amount == amount
    )


def test_earlier_cells_disambiguate_day_and_month(load_file):
    def load_dates(*cells):
        signature = declaim.Signature({"n": (int, InputField()), "day": (datetime.date, OutputField())})
        rows = load_file("a.csv", "n,day\n" + "".join(f"1,{cell}\n" for cell in cells), signature=signature)
        return [row.day.isoformat() for row in rows]

    assert load_dates("3.3.2024", "15.03.2024", "02.01.2024") == ["2024-03-03", "2024-03-15", "2024-01-02"]
    assert load_dates("3/15/2024", "2/1/2024") == ["2024-03-15", "2024-02-01"]
    with pytest.raises(DataError, match=r"line 2.*either number could be the month"):
        load_dates("2/1/2024")
    with pytest.raises(DataError, match=r"line 3.*mixes day-first and month-first"):
        load_dates("3/15/2024", "15/3/2024")


def test_workbook_midnight_loads_as_datetime(load_file):
    signature = declaim.Signature({"n": (int, InputField()), "sent": (datetime.datetime, OutputField())})
    midnight = datetime.datetime(2024, 3, 15)
    assert load_file("a.xlsx", make_workbook(["n", "sent"], [1, midnight]), signature=signature)[0].sent == midnight


def test_id_with_precision_loss_is_rejected(load_file):
    with pytest.raises(DataError, match=r"line 2.*lost digits"):
        load_file("a.csv", "id,label\n1.23457E+19,x\n", signature="id: int -> label")
    with pytest.raises(DataError, match=r"Row 0.*lost digits"):
        load_examples([{"id": float(1234567890123456789), "label": "x"}], signature="id -> label")


def test_tsv_needs_no_quoting(load_file):
    text = 'id\tmessage\n1\t"Hi," he wrote\n2\t"two\nlines"\n3\t5" wide\n'
    assert [row.message for row in load_file("a.tsv", text, signature=None)] == [
        '"Hi," he wrote',
        "two\nlines",
        '5" wide',
    ]


def test_merged_cell_applies_to_all_its_rows(load_file):
    book = make_workbook(["Tickets"], ["message", "team"], ["a", "billing"], ["b"], [], ["c"], ["d", "tech"])
    book.active.merge_cells("A1:B1")
    book.active.merge_cells("B3:B5")
    rows = load_file("a.xlsx", book, signature=None)
    assert [(row.message, row.team) for row in rows] == [("a", "billing"), ("b", "billing"), ("c", ""), ("d", "tech")]


def test_workbook_keeps_leading_zeros_and_requires_sheet_if_ambiguous(load_file):
    book = make_workbook(list(ROWS[0]), [7, "x", "tech", 1], [8, "y", "tech", 1])
    book.active["A2"].number_format = "000"
    book.copy_worksheet(book.active).title = "Other"
    with pytest.raises(DataError, match="sheet="):
        load_file("a.xlsx", book)
    assert load_file("a.xlsx", book, sheet="Other")[0].ticket_id == "007"


def test_cells_are_converted_when_used_with_program(load_file):
    class Due(declaim.Signature):
        code: str = InputField()
        count: int = InputField()
        due: datetime.date = OutputField()
        paid: bool = OutputField()
        tags: list[str] = OutputField()
        note: str | None = OutputField()

    text = 'code,count,due,paid,tags,note\n007,007,2024-03-15,TRUE,"[""a""]",\n'
    rows = load_file("a.csv", text, signature=None)
    assert rows[0].count == "007"
    labels = {"due": datetime.date(2024, 3, 15), "paid": True, "tags": ["a"], "note": None}
    result = Evaluate(devset=rows, metric=declaim.field_match())(declaim.Predict(Due, lm=declaim.DummyLM([labels])))
    assert (result.score, result.results[0].example.toDict()) == (100, {"code": "007", "count": 7, **labels})


CELL = st.text(st.sampled_from("ab ,;|\t\"'\né"), min_size=1, max_size=8).map(lambda text: f"x{text}x")


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_csv_writer_output_round_trips(tmp_path_factory, rows, separator):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("question", "answer"), *rows])
    assert [(row.question, row.answer) for row in load_examples(path, "question")] == rows


@dataclasses.dataclass
class Plain:
    ticket_id: str
    message: str
    team: str
    amount: float


Model = pydantic.create_model("Model", **{name: (type(value), ...) for name, value in ROWS[0].items()})

COLLECTIONS = {
    "dicts": lambda: ROWS,
    "generator": lambda: (dict(row) for row in ROWS),
    "examples": lambda: [Example(row) for row in ROWS],
    "dataclasses": lambda: [Plain(**row) for row in ROWS],
    "pydantic": lambda: [Model(**row) for row in ROWS],
    "pandas": lambda: pytest.importorskip("pandas").DataFrame(ROWS).rename(columns={"ticket_id": "Ticket ID"}),
    "arrow": lambda: pytest.importorskip("pyarrow").Table.from_pylist(ROWS),
    "datasets": lambda: pytest.importorskip("datasets").Dataset.from_list(ROWS),
}


@pytest.mark.parametrize("kind", COLLECTIONS)
def test_every_row_type_is_evaluated_with_program_inputs(kind):
    program = declaim.Predict(Ticket, lm=declaim.DummyLM(lambda _: {"team": "tech", "amount": 3}))
    evaluate = Evaluate(devset=COLLECTIONS[kind](), metric=declaim.field_match())
    for _ in range(2):
        result = evaluate(program)
        assert (result.score, [row.example.toDict() for row in result.results]) == (50, ROWS)
    assert "billing" not in "".join(entry["messages"][-1]["content"] for entry in program.lm.history)


def test_data_frame_missing_values_become_none_and_integers_are_preserved():
    frame = pytest.importorskip("pandas").DataFrame({"code": [7, None], "count": [1, None]})
    rows = load_examples(frame, signature="code -> count: int | None")
    assert [row.toDict() for row in rows] == [{"code": "7", "count": 1}, {"code": "", "count": None}]


def test_class_labels_become_names_unless_field_is_numeric():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["neg", "pos"])})
    data = datasets.Dataset.from_list([{"text": "fine", "label": 1}], features=features)
    declared = ["text -> label", "text -> label: Literal['neg', 'pos']", "text -> label: int", "text -> label: bool"]
    assert [load_examples(data, signature=text)[0].label for text in declared] == ["pos", "pos", 1, True]
    assert load_examples(split_examples(data.select([0, 0]), 0.5)[0], signature=declared[0])[0].label == "pos"
    with pytest.raises(DataError, match="select one split"):
        load_examples(datasets.DatasetDict(train=data))


def test_splits_are_seeded_disjoint_and_stratified():
    rows = [{"n": n, "rare": n < 10} for n in range(100)]
    parts = split_examples(rows, 0.6, 20, seed=1, stratify="rare")
    assert [(len(part), sum(row.rare for row in part)) for part in parts] == [(60, 6), (20, 2), (20, 2)]
    assert sorted(row.n for part in parts for row in part) == list(range(100))
    assert parts == split_examples(rows, 0.6, 20, seed=1, stratify="rare") != split_examples(rows, 0.6, 20, seed=2)
    assert [len(part) for part in split_examples(rows, 0.7, 0.3)] == [70, 30]
    with pytest.raises(DataError, match="too few"):
        split_examples(rows, 101)
