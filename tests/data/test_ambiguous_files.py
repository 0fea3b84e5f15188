"""A file is read exactly, or rejected with the alternatives."""

import pickle
from decimal import Decimal

import pytest

from declaim import DataError, load_examples


def load_text(directory, name, text, **options):
    (directory / name).write_text(text)
    return [row.toDict() for row in load_examples(directory / name, **options)]


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        ("str", "3.10", "3.10"),
        ("str", "3.0", "3.0"),
        ("str", "[3.10, 1.0]", ["3.10", "1.0"]),
        ("float", "1.250", 1.25),
        ("int", "12345678901234567891.0", 12345678901234567891),
        ("int | str", "1.50", "1.50"),
        ("Decimal", "1234567890123456.78", Decimal("1234567890123456.78")),
        ("Decimal", "1.250", Decimal("1.250")),
        ("Decimal", "[1.250, 2.50]", [Decimal("1.250"), Decimal("2.50")]),
        ("list[str]", "[3.10]", ["3.10"]),
        ("list[float]", "[1.250]", [1.25]),
        ("dict[str, Decimal]", '{"a": 1234567890123456.78}', {"a": Decimal("1234567890123456.78")}),
        ("dict", '{"a": 1.50, "b": "2.50"}', {"a": 1.5, "b": "2.50"}),
    ],
)
def test_json_numbers_keep_their_digits(tmp_path, annotation, text, expected):
    signature = f"key -> value: {annotation}"
    [row] = load_text(tmp_path, "rows.jsonl", f'{{"key": "k", "value": {text}}}', signature=signature)
    untyped_rows = pickle.loads(pickle.dumps(load_examples(tmp_path / "rows.jsonl")))
    [converted_later] = load_examples(untyped_rows, signature=signature)
    assert repr(row["value"]) == repr(converted_later.value) == repr(expected)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('"editor", "Shorten this"', "Shorten this"),
        ('editor,  "One, ""two""\nthree"', 'One, "two"\nthree'),
        ('editor, "Hi" he wrote', '"Hi" he wrote'),
        ('editor,"a, ""b"""', 'a, "b"'),
    ],
)
def test_quoted_cell_may_follow_spaces(tmp_path, line, expected):
    assert load_text(tmp_path, "rows.csv", f"role,prompt\n{line}\n") == [{"role": "editor", "prompt": expected}]


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        ("Sentence,Kind\nWhat time is it?,question\nNoon,statement\n", "question"),
        ("Sentence,Kind\n\nWhen?,question\n\nWhere?,question\n", "question"),
        ("Kind\nstatement\nquestion\ncommand\n", "question"),
        ("text\nHello, my parcel is late\nHi, I was charged twice\n", None),
        ("full name\nSmith, John\nDoe, Jane\n", None),
        ("amount\n1,5\n2,5\n", None),
    ],
)
def test_ambiguous_header_is_rejected_with_both_rows(tmp_path, text, inputs):
    with pytest.raises(DataError, match=r"line 1: the header could be this row \(.*\) or row [23] "):
        load_text(tmp_path, "rows.csv", text, inputs=inputs)


@pytest.mark.parametrize("archive_header", [["message", "note"], ["message", "team"]])
def test_two_sheets_with_the_input_column_are_rejected(tmp_path, archive_header):
    workbook = pytest.importorskip("openpyxl").Workbook()
    sheets = {
        "New": [["message"], ["new"]],
        "Archive": [archive_header, ["old", "tech"]],
        "Teams": [["team"], ["tech"]],
    }
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(tmp_path / "rows.xlsx")
    with pytest.raises(DataError, match=r"New, Archive\. Select one"):
        load_examples(tmp_path / "rows.xlsx", signature="message -> team")
