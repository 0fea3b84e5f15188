"""The prompt, the JSON Schema and the validator are consistent for every supported type."""

import dataclasses
from datetime import date, datetime
from decimal import Decimal
from enum import Enum, IntEnum
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import jsonschema
import pytest
from pydantic import AfterValidator, BaseModel, Field, field_validator
from pydantic_core import to_jsonable_python
from support.prompts import build_chat, build_system_prompt, call_with_reply

from declaim import AdapterParseError, ChatAdapter, InputField, JSONAdapter, OutputField, Signature


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Level(IntEnum):
    LOW = 1
    HIGH = 2


class Item(BaseModel):
    sku: str = Field(alias="SKU")
    qty: int = Field(gt=0)

    @field_validator("sku")
    @classmethod
    def _reject_spaces(cls, sku):
        assert " " not in sku
        return sku


@dataclasses.dataclass
class Point:
    x: int
    y: int


class Movie(TypedDict):
    title: str
    year: NotRequired[int]


class Tree(BaseModel):
    name: str
    kids: list[Tree]


def require_even(number):
    if number % 2:
        raise ValueError("it is odd")
    return number


# The type, its description in the prompt, a valid value, and an invalid reply.
TYPES = [
    (str, "string", "naïve\ntext", None),
    (int, "integer", -3, 3.7),
    (float, "number", 0.25, "about one"),
    (bool, "boolean", False, "perhaps"),
    (Literal["a", "b"], '"a" | "b"', "b", "c"),
    (Colour, '"red" | "blue"', Colour.BLUE, "green"),
    (Level, "1 | 2", Level.HIGH, 3),
    (int | None, "integer | null", None, "x"),
    (int | list[int], "integer | [integer, ...]", [1, 2], {"a": 1}),
    (list[int], "[integer, ...]", [1, 2], ["x"]),
    (tuple[int, str], "[integer, string]", (1, "a"), [1]),
    (tuple[int, ...], "[integer, ...]", (1, 2, 3), ["x"]),
    (set[int], "[integer, ...] (no repeats)", {1, 2}, ["x"]),
    (dict[str, float], "{string: number, ...}", {"a": 1.5}, {"a": "x"}),
    (dict[int, str], "{string (matching /^-?[0-9]+$/): string, ...}", {1: "a"}, {"one": "a"}),
    (date, "string (YYYY-MM-DD)", date(2024, 2, 29), "2023-02-29"),
    (datetime, "string (ISO 8601 date and time)", datetime(2024, 1, 2, 3, 4), "soon"),
    (Decimal, "number", Decimal("19.90"), "cheap"),
    (Item, '{"SKU": string, "qty": integer (> 0)}', Item(SKU="a", qty=1), {"SKU": "a b", "qty": 1}),
    (Point, '{"x": integer, "y": integer}', Point(1, 2), {"x": 1}),
    (Movie, '{"title": string, "year": integer}', {"title": "Up"}, {"year": 1}),
    (Tree, 'Tree is {"name": string, "kids": [Tree, ...]}', Tree(name="a", kids=[Tree(name="b", kids=[])]), {}),
    (Annotated[int, Field(ge=1, le=5)], "integer (1 to 5)", 5, 6),
    (Annotated[int, AfterValidator(require_even)], "integer", 2, 3),
    (Annotated[str, Field(pattern="^[A-Z]+$", max_length=3)], "at most 3 characters", "ABC", "ABCD"),
    (Annotated[list[int], Field(min_length=2)], "(2 or more items)", [1, 2], [1]),
]


def make_output_signature(annotation):
    return Signature({"value": (annotation, OutputField()), "other": (int, OutputField())})


@pytest.mark.parametrize("adapter", [JSONAdapter(), ChatAdapter()])
@pytest.mark.parametrize(("annotation", "value"), [(row[0], row[2]) for row in TYPES])
def test_formatted_demo_round_trips_through_parser(annotation, value, adapter):
    signature = make_output_signature(annotation).append("given", InputField(), annotation)
    written = build_chat(signature, adapter, [{"given": value, "value": value, "other": 1}], given=value)[2]["content"]
    found = call_with_reply(signature, written, adapter, given=value).value
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(("annotation", "prompt_type", "value", "invalid_reply"), TYPES, ids=[row[1] for row in TYPES])
def test_prompt_schema_and_validator_agree(annotation, prompt_type, value, invalid_reply):
    signature = make_output_signature(annotation)
    assert prompt_type in build_system_prompt(signature)
    as_json = float(value) if annotation is Decimal else to_jsonable_python(value, by_alias=True)
    jsonschema.validate({"value": as_json, "other": 1}, JSONAdapter().prefix(signature, "", []).schema)
    with pytest.raises(AdapterParseError) as caught:
        call_with_reply(signature, {"value": invalid_reply, "other": 1})
    assert caught.value.fields == ["value"]


def test_any_type_accepts_every_json_value():
    assert call_with_reply(make_output_signature(Any), {"value": {"a": [1]}, "other": 1}).value == {"a": [1]}
