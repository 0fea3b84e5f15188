"""For each output type and provider, either no schema is sent, or a supported schema that accepts every value."""

import datetime
import json
import uuid
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter
from support.apis import ANTHROPIC, CHAT, GEMINI, RESPONSES, override_base_url, parametrize_apis
from support.http_stub import StubResponse, make_error_reply
from support.sdk_types import validate_request_body

import declaim
from declaim import InputField, OutputField, Predict, Signature


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Address(BaseModel):
    street: str = Field(description="With its number.")
    floor: int | None = None
    country: str = "NO"


class Tree(BaseModel):
    name: str
    children: list[Tree] = []


class Chain(BaseModel):
    value: int
    next: Chain | None


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    tricks: int


@dataclass
class Point:
    x: float
    y: float


class Sparse(TypedDict):
    name: str
    age: NotRequired[int]


APIS_WITHOUT_MAPS = {"chat", "responses", "anthropic"}
# A type, a JSON value of that type, and the APIs that receive no schema for it.
TYPES = {
    "str": (str, "text", ()),
    "bool": (bool, True, ()),
    "float": (float, 1.5, ()),
    "bounded": (Annotated[int, Field(ge=1, le=5)], 5, ()),
    "exclusive": (Annotated[float, Field(gt=0, lt=1, multiple_of=0.25)], 0.5, ()),
    "length": (Annotated[str, Field(min_length=2, max_length=4)], "abc", ()),
    "pattern": (Annotated[str, Field(pattern=r"^[A-Z]{3}$")], "NOK", ()),
    "literal": (Literal["a", "b"], "b", ()),
    "mixed literal": (Literal["a", 1, None], 1, ()),
    "enum": (Colour, "blue", ()),
    "optional": (int | None, None, ()),
    "union": (int | list[str], ["a"], ()),
    "tagged union": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "tricks": 2}, ()),
    "list": (Annotated[list[int], Field(min_length=2, max_length=3)], [1, 2], ()),
    "tuple": (tuple[int, str], [1, "a"], ()),
    "long tuple": (tuple[int, ...], [1, 2, 3], ()),
    "set": (set[int], [1], ()),
    "date": (datetime.date, "2026-02-03", ()),
    "datetime": (datetime.datetime, "2026-02-03T04:05:06", ()),
    "decimal": (Decimal, 1.25, ()),
    "uuid": (uuid.UUID, str(uuid.UUID(int=5)), ()),
    "model": (Address, {"street": "Storgata 1", "floor": None, "country": "NO"}, ()),
    "dataclass": (list[Point], [{"x": 1.0, "y": 2.0}], ()),
    "absent key": (Sparse, {"name": "a"}, {"chat", "responses"}),
    "map": (dict[str, int], {"any key": 1}, APIS_WITHOUT_MAPS),
    "nested map": (list[dict[int, list[str]]], [{"7": ["a"]}], APIS_WITHOUT_MAPS),
    "anything": (dict[str, Any], {"a": [1, {"b": None}]}, APIS_WITHOUT_MAPS),
    "tree": (Tree, {"name": "a", "children": [{"name": "b", "children": []}]}, {"anthropic"}),
    "chain": (Chain, {"value": 1, "next": {"value": 2, "next": None}}, {"anthropic", "gemini"}),
}
# The keywords in each provider's API reference. All providers support STRUCTURAL_KEYWORDS.
STRUCTURAL_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "enum",
    "anyOf",
    "description",
}
RANGES = {"minimum", "maximum", "minItems", "maxItems"}
OPENAI = RANGES | {"pattern", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
KEYWORDS = {"chat": OPENAI, "responses": OPENAI, "anthropic": {"pattern"}, "gemini": RANGES | {"prefixItems"}}


def make_signature(annotation):
    return Signature({"q": (str, InputField()), "value": (annotation, OutputField())})


def extract_schema(body):
    output_format = (
        body.get("response_format", {}).get("json_schema")
        or body.get("text", {}).get("format")
        or body.get("output_config", {}).get("format")
    )
    return output_format["schema"] if output_format else body.get("generationConfig", {}).get("responseJsonSchema")


def walk_schema(node):
    yield node
    children = [*node.get("properties", {}).values(), *node.get("$defs", {}).values(), *node.get("anyOf", ())]
    for child in [*children, *node.get("prefixItems", ()), node.get("items"), node.get("additionalProperties")]:
        if isinstance(child, dict):
            yield from walk_schema(child)


@pytest.fixture
def make_hosted_lm(stub, monkeypatch):
    def make_hosted_lm(api, answer):
        stub.replies = [api.make_reply(json.dumps(answer))]
        override_base_url(monkeypatch, api.model.partition("/")[0], stub)
        return api.create_lm(stub, api_base=None, api_key="key-for-tests")

    return make_hosted_lm


@parametrize_apis
@pytest.mark.parametrize("name", TYPES)
def test_output_type_is_supported_by_each_provider(api, name, make_hosted_lm, stub):
    annotation, value, unconstrained_apis = TYPES[name]
    result = Predict(make_signature(annotation), lm=make_hosted_lm(api, {"value": value}))(q="Which?")
    assert result.value == TypeAdapter(annotation).validate_python(value)
    validate_request_body(api.name, body := stub.requests[0].json)
    schema = extract_schema(body)
    assert result.metadata.constrained == (schema is not None) == (api.name not in unconstrained_apis)
    if schema is None:
        assert b"JSON" in stub.requests[0].body
        return
    jsonschema.validate({"value": value}, schema, jsonschema.Draft202012Validator)
    for node in walk_schema(schema):
        assert node.keys() == {"$ref"} or node.keys() <= STRUCTURAL_KEYWORDS | KEYWORDS[api.name] | {"format", "$defs"}
        if node.get("type") == "object" and api is not GEMINI:
            assert node["additionalProperties"] is False and node["properties"]
            assert api is ANTHROPIC or node["required"] == list(node["properties"])


@pytest.mark.parametrize("name", TYPES)
def test_output_type_is_constrained_on_compatible_server(name, stub):
    annotation, value, _ = TYPES[name]
    stub.replies = [json.dumps({"value": value})]
    assert Predict(make_signature(annotation), lm=CHAT.create_lm(stub, "openai/m"))(q="Which?").metadata.constrained
    jsonschema.validate({"value": value}, extract_schema(stub.requests[0].json), jsonschema.Draft202012Validator)


@parametrize_apis
def test_bound_is_enforced_or_described_and_always_validated(api, make_hosted_lm, stub):
    with pytest.raises(declaim.AdapterParseError, match="value"):
        Predict(make_signature(TYPES["bounded"][0]), lm=make_hosted_lm(api, {"value": 9}))(q="Which?")
    node = extract_schema(stub.requests[0].json)["properties"]["value"]
    assert (json.loads(node["description"]) if api is ANTHROPIC else node).items() >= {("minimum", 1), ("maximum", 5)}


@parametrize_apis
def test_property_order_is_preserved(api, make_hosted_lm, stub):
    declaim.configure(lm=make_hosted_lm(api, {"notes": "r", "zebra": "z", "apple": "a"}))
    declaim.Predict("q -> notes, zebra, apple")(q="Which?")
    assert list(extract_schema(stub.requests[0].json)["properties"]) == ["notes", "zebra", "apple"]


@pytest.mark.parametrize(
    ("api", "fields"),
    [(ANTHROPIC, [int | None] * 17), (RESPONSES, [Literal[tuple(f"label{index}" for index in range(1001))]])],
)
def test_schema_exceeding_provider_limits_is_not_sent(api, fields, make_hosted_lm):
    outputs = {f"f{index}": (annotation, OutputField()) for index, annotation in enumerate(fields)}
    lm = make_hosted_lm(api, dict.fromkeys(outputs, 1 if api is ANTHROPIC else "label7"))
    assert not Predict(Signature({"q": (str, InputField()), **outputs}), lm=lm)(q="Which?").metadata.constrained


REJECTIONS = [
    make_error_reply(400, "response_format is not supported by this model"),
    make_error_reply(400, "Unsupported parameter.", param="response_format"),
    make_error_reply(400, "This response_format type is unavailable now"),
    make_error_reply(500, "json_schema is not implemented"),
    StubResponse({"detail": [{"loc": ["body", "response_format"], "msg": "Extra inputs are not permitted"}]}, 422),
]


@pytest.mark.parametrize("rejection", REJECTIONS)
def test_schema_is_not_resent_to_server_without_schema_support(rejection, stub):
    stub.replies = [lambda request: rejection if "response_format" in request.json else '{"a": "x", "b": 1}']
    lm = CHAT.create_lm(stub, "openai/m")
    results = [Predict("q -> a", lm=lm)(q="Which?"), Predict("q -> a, b: int", lm=lm.copy(timeout=99))(q="Which?")]
    assert [(result.a, result.metadata.constrained) for result in results] == [("x", False)] * 2
    assert ["response_format" in request.json for request in stub.requests] == [True, False, False]
    Predict("q -> a", lm=lm.copy(model="openai/another"))(q="Which?")
    assert "response_format" in stub.requests[3].json


def test_rejected_schema_does_not_disable_other_schemas(stub):
    stub.replies = [make_error_reply(400, "Invalid schema for response_format 'reply'"), '{"a": "x"}']
    lm = CHAT.create_lm(stub, "openai/m")
    first, second = Predict("q -> a", lm=lm), Predict("q, r -> a", lm=lm)
    results = [first(q="?"), first(q="?"), second(q="?", r="?")]
    assert [result.metadata.constrained for result in results] == [False, False, True] and len(stub.requests) == 4


def test_unrelated_error_does_not_disable_schemas(stub):
    stub.replies = [make_error_reply(400, "top_p must be below 1"), '{"a": "x"}']
    predict = Predict("q -> a", lm=CHAT.create_lm(stub, "openai/m"))
    with pytest.raises(declaim.LMInvalidRequestError):
        predict(q="Which?")
    assert predict(q="Which?").metadata.constrained and len(stub.requests) == 2


def test_resend_without_schema_happens_once(stub):
    stub.replies = [REJECTIONS[0]]
    with pytest.raises(declaim.LMInvalidRequestError):
        Predict("q -> a", lm=CHAT.create_lm(stub, "openai/m"))(q="Which?")
    assert len(stub.requests) == 2


def test_error_quoting_request_does_not_disable_schemas(stub):
    stub.replies = [
        lambda request: make_error_reply(422, f"Bad: {request.json}") if "top_p" in request.json else '{"a": "x"}'
    ]
    predict = Predict("q -> a", lm=CHAT.create_lm(stub, "openai/quoting"))
    with pytest.raises(declaim.LMInvalidRequestError):
        predict(q="Which?", config={"top_p": 7})
    assert predict(q="Which?").metadata.constrained
