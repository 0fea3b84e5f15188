"""Percentages, accounting formats and rows of totals are read alike from a workbook and from its CSV export."""

import openpyxl
import pytest

from declaim import DataError, DummyLM, InputField, OutputField, Predict, Signature, load_examples


def load_csv(directory, text, **options):
    (directory / "rows.csv").write_text(text)
    return load_examples(directory / "rows.csv", **options)


def load_workbook(directory, rows, number_format="General", **options):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell in workbook.active["B"]:
        cell.number_format = number_format
    workbook.save(directory / "rows.xlsx")
    return load_examples(directory / "rows.xlsx", **options)


def make_signature(annotation, **constraints):
    return Signature({"key": (str, InputField()), "value": (annotation, OutputField(**constraints))})


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        (make_signature(str), ["87%", "7%", "100%"]),
        (make_signature(int), [87, 7, 100]),
        (make_signature(float, le=100), [87, 7, 100]),
        (make_signature(float, ge=0, le=1), [0.87, 0.07, 1]),
    ],
)
def test_percentage_has_one_value_in_both_formats(tmp_path, signature, expected):
    from_csv = load_csv(tmp_path, "key,value\na,87%\nb,7%\nc,100%\n", signature=signature)
    cells = [["key", "value"], ["a", 0.87], ["b", 0.07], ["c", 1]]
    from_workbook = load_workbook(tmp_path, cells, "0%", signature=signature)
    assert [row.value for row in from_csv] == [row.value for row in from_workbook] == expected


@pytest.mark.parametrize("number_format", ['0"%"', r"0\%"])
def test_literal_percent_sign_does_not_scale_a_number(tmp_path, number_format):
    assert load_workbook(tmp_path, [["key", "value"], ["a", 87]], number_format)[0].value == "87"


def test_percentages_mixed_with_plain_numbers_need_a_bound(tmp_path):
    text = "key,value\na,0\nb,87%\nc,0.5\n"
    with pytest.raises(DataError, match=r"line 4.*mixes percentages"):
        load_csv(tmp_path, text, signature=make_signature(float))
    assert [row.value for row in load_csv(tmp_path, text, signature=make_signature(float, le=1))] == [0, 0.87, 0.5]


@pytest.mark.parametrize("cell", ["(1,200.25)", "($1,200.25)", "$ (1,200.25)"])
def test_parenthesized_number_is_negative(tmp_path, cell):
    assert load_csv(tmp_path, f'key,value\na,"{cell}"\n', signature=make_signature(float))[0].value == -1200.25


@pytest.mark.parametrize(
    "text",
    [
        "key,value\na,1\nb,2.5\nTotal,3.5\n",
        "key,value\na,1\nb,2\n\nGRAND TOTAL:,3\n",
        "key,team\na,x\nb,y\nTotal,2\n",
        "note,key,value\n,a,1\n,b,2\n,Total,3\n",
        'key,team,value\na,x,"$1,200.50"\nb,y,-$200.00\nTotal,,"$1,000.50"\n',
        "key;value\na;1.200,50 €\nb;0,25 €\nSumme;1.200,75 €\n",
    ],
)
def test_totals_row_is_omitted_with_a_warning(tmp_path, caplog, text):
    assert [row.key for row in load_csv(tmp_path, text)] == ["a", "b"]
    assert "omitted a row of totals" in caplog.text


def test_subtotals_of_a_workbook_are_omitted(tmp_path):
    cells = [["key", "value"], ["a", 1], ["b", 2], ["North Total", 3], ["c", 4], ["South Total", 4], ["Grand Total", 7]]
    assert [row.key for row in load_workbook(tmp_path, cells)] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "text",
    [
        "word,length\na,1\nbe,2\ntotal,5\n",
        "id,message\n1,a\n2,b\n3,\n",
        "id,message,team\n1,a,x\n2,b,y\n3,total,\n",
        "message,team\na,x\nb,y\nTotal,\n",
        "message,team,value\na,x,1\nb,y,2\nTotal,x,3\n",
        "note,value\n,1\n,2\n,3\n",
        "review,positive\ngood,1\nbad,0\ntotal bargain,1\n",
        "review,positive\ngood,1\nbad,0\n,1\n",
    ],
)
def test_data_row_that_resembles_a_total_is_kept(tmp_path, text):
    assert len(load_csv(tmp_path, text)) == 3


@pytest.mark.parametrize("first_cell", ["", "total waste", "Total Recall", "sum"])
def test_row_that_could_be_data_or_a_total_is_rejected(tmp_path, first_cell):
    with pytest.raises(DataError, match="line 4: this could be data or a row of totals"):
        load_csv(tmp_path, f"review,stars\nbad,1\npoor,2\n{first_cell},3\n")
    assert len(load_csv(tmp_path, f"review,stars\n{first_cell},3\nbad,1\npoor,2\n")) == 3


def test_incomplete_totals_row_with_another_sum_is_rejected(tmp_path):
    with pytest.raises(DataError, match=r"line 4: this looks like a row of totals"):
        load_csv(tmp_path, "key,team,value\na,x,1\nb,y,2\nTotal,,1.5\n")


@pytest.mark.parametrize(
    ("row", "row_count"), [(",$,kg", 1), (",(EUR),-", 1), (",[ms],", 1), ("b,-,-", 2), ("m,,", 2), (",3,kg", 2)]
)
def test_row_of_units_is_part_of_the_header(tmp_path, caplog, row, row_count):
    rows = load_csv(tmp_path, f"key,price,weight\n{row}\na,-1.5,2\n")
    assert (len(rows), rows[-1].key) == (row_count, "a")
    assert ("line 2: omitted a row of units" in caplog.text) == (row_count == 1)


@pytest.mark.parametrize("rows", ["[deleted],\n10,x", "(unknown),\n42,x", "-,\n42,x", "m,\n10 reasons to leave,x"])
def test_unlabelled_first_row_is_not_a_row_of_units(tmp_path, rows):
    assert len(load_csv(tmp_path, f"text,label\n{rows}\n")) == 2


@pytest.mark.parametrize("constraints", [{}, {"le": 2}])
def test_workbook_percentage_of_unknown_scale_is_rejected(tmp_path, constraints):
    signature = make_signature(float, **constraints)
    untyped_rows = load_workbook(tmp_path, [["key", "value"], ["a", 0.87]], "0%")
    for source in (tmp_path / "rows.xlsx", untyped_rows):
        with pytest.raises(DataError, match=r"row 2.*le=1 to read 0\.87, or le=100 to read 87"):
            load_examples(source, signature=signature)


@pytest.mark.parametrize("cell", ["(3)", "(2019)"])
def test_parenthesized_integer_is_rejected(tmp_path, cell):
    with pytest.raises(DataError, match="may or may not mean negative"):
        load_csv(tmp_path, f"key,value\na,{cell}\n", signature=make_signature(int))


def test_formula_error_in_an_unused_column_is_passed_through(tmp_path):
    rows = load_workbook(tmp_path, [["key", "value", "lookup"], ["a", 1, "#N/A"]], signature=make_signature(int))
    assert rows[0].toDict() == {"key": "a", "value": 1, "lookup": "#N/A"}
    assert Predict(make_signature(int), lm=DummyLM([{"value": 2}])).batch(rows)[0].value == 2
    with pytest.raises(DataError, match=r"row 2, column 'lookup'.*formula error"):
        load_examples(rows, signature="lookup -> value")


@pytest.mark.parametrize(
    "cells",
    [
        [["key", "value"], ["#N/A", "x"]],
        [["key", "value"], ["a", "#N/A"]],
        [["key", "expected"], ["a", "#N/A"]],
    ],
)
@pytest.mark.parametrize("options", [{"signature": make_signature(str)}, {"inputs": "key"}])
def test_formula_error_in_an_input_or_a_label_is_rejected(tmp_path, cells, options):
    with pytest.raises(DataError, match=r"row 2, column .*'#N/A'.*formula error"):
        load_workbook(tmp_path, cells, **options)
