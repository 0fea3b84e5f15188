from datetime import date
from decimal import Decimal
from enum import Enum

import pytest
from pydantic import BaseModel

from declaim import Example, Prediction
from declaim.core.serialization import format_cell, to_json_value, to_strict_json_value


class Color(Enum):
    RED = "red"


class Invoice(BaseModel):
    due: date
    total: Decimal


class Opaque:
    def __repr__(self):
        return "<opaque>"


def make_cycle():
    cycle = []
    cycle.append(cycle)
    return cycle


for_each_converter = pytest.mark.parametrize("convert", [to_json_value, to_strict_json_value])


@for_each_converter
def test_known_types_convert_recursively(convert):
    value = Example(invoice=Invoice(due="2031-01-02", total="1.50"), rows=(Prediction(color=Color.RED),))
    assert convert(value) == {"invoice": {"due": "2031-01-02", "total": "1.50"}, "rows": [{"color": "red"}]}


@for_each_converter
def test_numpy_values_convert_to_builtin_types(convert):
    numpy = pytest.importorskip("numpy")
    converted = convert([numpy.array([[1, 2]]), numpy.int64(3), numpy.float32(0.5), numpy.bool_(True)])
    assert repr(converted) == "[[[1, 2]], 3, 0.5, True]"


def test_on_unknown_replaces_only_the_unknown_value():
    assert to_json_value({"a": Opaque(), "b": 1}) == {"a": "<opaque>", "b": 1}
    assert to_json_value([Opaque(), 1], on_unknown=lambda value: type(value).__name__) == ["Opaque", 1]


def test_on_unknown_exception_propagates():
    def reject_value(value):
        raise ValueError("rejected")

    with pytest.raises(ValueError, match="rejected"):
        to_json_value([Opaque()], on_unknown=reject_value)


@pytest.mark.parametrize("value", [make_cycle(), [b"\xff"]], ids=["cycle", "undecodable_bytes"])
def test_on_error_replaces_the_entire_value(value):
    assert to_json_value(value) == repr(value)
    assert to_json_value(value, on_error=lambda _: "replacement") == "replacement"
    with pytest.raises(ValueError):
        to_strict_json_value(value)


def test_strict_conversion_names_the_unknown_type():
    with pytest.raises(ValueError, match="Opaque"):
        to_strict_json_value({"a": [Opaque()]})


def test_get_fields_applies_to_nested_examples():
    value = [Example(answer=Prediction(answer=1, trajectory=2), trajectory=3)]
    assert to_json_value(value, get_fields=lambda example: {"answer": example.answer}) == [{"answer": {"answer": 1}}]


def test_bytes_mode_selects_the_encoding():
    assert to_json_value([b"abc"]) == ["abc"]
    assert to_json_value([b"abc"], bytes_mode="base64") == ["YWJj"]


@pytest.mark.parametrize(
    ("value", "expected"), [("é", "é"), (None, ""), (Color.RED, "red"), (False, "false"), (["é", 1], '["é", 1]')]
)
def test_cell_text_formats_non_strings_as_json(value, expected):
    assert format_cell(value) == expected
