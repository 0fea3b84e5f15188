"""Tool parameter schemas, as each API receives them."""

import random

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field
from support.apis import RESPONSES, make_ollama_reply, parametrize_apis, send_request

from declaim import LM, Tool
from declaim.lm.wire.schema_dialects import GEMINI, OLLAMA_TOOLS, OPENAI
from declaim.lm.wire.tool_schemas import rewrite_tools

UNION_SCHEMA = {
    "type": "object",
    "$defs": {"ById": {"properties": {"id": {"type": "integer"}, "kind": {"const": "id"}}, "required": ["id", "kind"]}},
    "oneOf": [
        {"$ref": "#/$defs/ById"},
        {"properties": {"name": {"type": "string"}, "kind": {"const": "name"}}, "required": ["name", "kind"]},
    ],
}


class Node(BaseModel):
    weight: int = Field(ge=1)
    children: list[Node] = []


def plan_route(point: tuple[float, str], start: Node, extras: list, limit: int = 3):
    """Plan a route.

    Args:
        start: The first node.
    """


def get_sent_schema(request):
    tool = request.json["tools"][0]
    tool = tool.get("functionDeclarations", [tool.get("function", tool)])[0]
    return tool.get("parameters") or tool.get("input_schema") or tool["parametersJsonSchema"]


def send_schema(api, stub, schema):
    stub.replies = [api.make_reply("Hi.")]
    send_request(api.create_lm(stub), tools=[{"name": "find", "description": "Find.", "parameters": schema}])
    return get_sent_schema(stub.requests[-1])


@parametrize_apis
def test_rewritten_schema_keeps_valid_arguments_and_optional_keys(api, stub):
    schema = send_schema(api, stub, Tool(plan_route).spec({})["parameters"])
    properties = schema["properties"]
    assert "items" in properties["point"] and "items" in properties["extras"]
    assert schema["required"] == ["point", "start", "extras"]
    assert "The first node." in properties["start"]["description"] and "$ref" not in properties["start"]
    validator = Draft202012Validator(schema)
    arguments = {"point": [1.5, "north"], "start": {"weight": 1, "children": [{"weight": 2}]}, "extras": [None, {}]}
    assert validator.is_valid(arguments)
    assert not validator.is_valid({**arguments, "point": [None, "north"]})


@parametrize_apis
def test_root_union_is_flattened(api, stub):
    schema = send_schema(api, stub, UNION_SCHEMA)
    assert schema.keys().isdisjoint({"oneOf", "anyOf", "allOf"}) and schema["required"] == ["kind"]
    assert list(schema["properties"]) == ["id", "kind", "name"] and '["name","kind"]' in schema["description"]
    validator = Draft202012Validator(schema)
    assert validator.is_valid({"kind": "id", "id": 7}) and validator.is_valid({"kind": "name", "name": "a"})
    assert "oneOf" in UNION_SCHEMA and "properties" not in UNION_SCHEMA


def test_root_reference_is_inlined(stub):
    query = {"type": "object", "properties": {"id": {"type": "integer"}}, "required": ["id"]}
    tool = Tool.from_spec(
        {"name": "find", "parameters": {"$ref": "#/definitions/Query", "definitions": {"Query": query}}}
    )
    schema = send_schema(RESPONSES, stub, tool.spec({})["parameters"])
    assert "$ref" not in schema and (schema["properties"], schema["required"]) == (query["properties"], ["id"])


def make_random_schema(rng, depth):
    if depth == 0:
        return rng.choice(
            [True, {"type": "integer", "minimum": 1}, {"const": "a"}, {"$ref": "#/$defs/Text", "title": "T"}]
        )
    first, second = (make_random_schema(rng, rng.randrange(depth)) for _ in range(2))
    return rng.choice(
        [
            {"oneOf": [first, second]},
            {"type": "array", "prefixItems": [first], "maxItems": rng.choice([1, 2])},
            {"type": "array", "prefixItems": [first], "items": second},
            {"type": "object", "properties": {"a": first}, "additionalProperties": second},
        ]
    )


@pytest.mark.parametrize("dialect", [OPENAI, GEMINI, OLLAMA_TOOLS], ids=["openai", "gemini", "ollama"])
def test_rewrite_never_rejects_valid_arguments(dialect):
    rng = random.Random(0)
    scalars = [0, 1, "a", "b", None]
    values = [*scalars, *([x] for x in scalars), *([1, x] for x in scalars), *({"a": 1, "b": x} for x in scalars)]
    valid_count = 0
    for _ in range(60):
        schema = {"properties": {"x": make_random_schema(rng, 3)}, "$defs": {"Text": {"type": "string"}}}
        [tool] = rewrite_tools([{"name": "f", "description": "", "parameters": schema}], dialect)
        for arguments in ({"x": value} for value in values):
            if Draft202012Validator(schema).is_valid(arguments):
                valid_count += 1
                assert Draft202012Validator(tool["parameters"]).is_valid(arguments), schema
    assert valid_count > 100


def test_keyword_named_arguments_and_unsupported_pattern_are_preserved(stub):
    properties = {"const": {"type": "string", "pattern": "^(?!x)"}, "default": {"type": ["array", "null"]}}
    schema = send_schema(RESPONSES, stub, {"type": "object", "properties": properties})
    assert schema["properties"] == {
        "const": {"type": "string", "description": '{"pattern":"^(?!x)"}'},
        "default": {"type": ["array", "null"], "items": {}},
    }


@pytest.mark.parametrize("depth", [3, 40])
def test_ollama_references_are_inlined_up_to_a_limit(depth, stub):
    definitions = {
        f"Level{level}": {
            "type": "object",
            "properties": {name: {"$ref": f"#/$defs/Level{level + 1}"} for name in "ab"},
        }
        for level in range(depth)
    }
    schema = {"$ref": "#/$defs/Level0", "$defs": {**definitions, f"Level{depth}": {"type": "integer", "minimum": 1}}}
    stub.replies = [make_ollama_reply("Hi.")]
    send_request(LM("ollama/m", api_base=stub.url), tools=[{"name": "find", "description": "", "parameters": schema}])
    node = get_sent_schema(stub.requests[0])
    for _ in range(depth):
        node = node["properties"]["a"]
    assert node == {"type": "integer", "description": '{"minimum":1}'}
    assert len(stub.requests[0].body) < 100_000
