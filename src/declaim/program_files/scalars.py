"""Typing of unquoted YAML scalars by the JSON Schema of the field that holds them.

An unquoted scalar remains a str until its field's type is known, so `no`, `007` and `1.10` are valid labels.
"""

import json
import re
from collections.abc import Mapping
from math import isfinite
from typing import Any

type _Schema = Mapping[str, Any]

_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_KEYWORD_VALUES = {
    spelling: value
    for keyword, value in {"true": True, "false": False, "null": None, "~": None}.items()
    for spelling in (keyword, keyword.title(), keyword.upper())
}
_SCHEMA_TYPES: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    type(None): {"null"},
    str: {"string"},
}


class UnquotedScalar(str):
    """A scalar written without quotes."""

    __slots__ = ()


def resolve_scalars(value: object, schema: _Schema | None = None, definitions: _Schema | None = None) -> Any:
    """Return `value` as JSON data. An unquoted scalar is parsed as JSON, unless `schema` accepts only its str form.

    Args:
        value: A value from the YAML loader.
        schema: The JSON Schema of `value`.
        definitions: The targets of `$ref`. Defaults to the `$defs` of `schema`.
    """
    schema = schema or {}
    if type(value) is UnquotedScalar:
        return _resolve_scalar(str(value), schema, definitions or {})
    if not isinstance(value, dict | list):
        return value
    definitions = definitions or schema.get("$defs", {})
    branches = _expand_branches(schema, definitions)
    if isinstance(value, list):
        return [
            resolve_scalars(item, _get_member_schema(branches, index), definitions) for index, item in enumerate(value)
        ]
    return {key: resolve_scalars(item, _get_member_schema(branches, key), definitions) for key, item in value.items()}


def _resolve_scalar(text: str, schema: _Schema, definitions: _Schema) -> object:
    if text in _KEYWORD_VALUES:
        parsed = _KEYWORD_VALUES[text]
    elif _JSON_NUMBER.fullmatch(text):
        parsed = json.loads(text)
    else:
        return text
    if not isfinite(parsed or 0):
        return text
    branches = _expand_branches(schema, definitions)
    if any(_accepts_value(branch, parsed) for branch in branches):
        return parsed
    return text if any(_accepts_value(branch, text) for branch in branches) else parsed


def _expand_branches(schema: _Schema, definitions: _Schema) -> list[_Schema]:
    """Return the alternatives of `schema`, with references and nested unions expanded."""
    if "$ref" in schema:
        return _expand_branches(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    branches = schema.get("anyOf") or schema.get("oneOf")
    if not branches:
        return [schema]
    return [leaf for branch in branches for leaf in _expand_branches(branch, definitions)]


def _accepts_value(schema: _Schema, value: object) -> bool:
    if "enum" in schema or "const" in schema:
        return value in schema.get("enum", [schema.get("const")])
    return "type" not in schema or schema["type"] in _SCHEMA_TYPES[type(value)]


def _get_member_schema(branches: list[_Schema], key: str | int) -> _Schema:
    """Return the schema of one array item or object member."""
    candidates = []
    for schema in branches:
        if isinstance(key, int):
            prefix_items = schema.get("prefixItems", ())
            candidates.append(prefix_items[key] if key < len(prefix_items) else schema.get("items"))
        else:
            candidates.append(schema.get("properties", {}).get(key, schema.get("additionalProperties")))
    member_schemas = [candidate for candidate in candidates if isinstance(candidate, dict)]
    return member_schemas[0] if len(member_schemas) == 1 else {"anyOf": member_schemas}
