"""Convert JSON Schema to an llguidance grammar that is verified to be enforced.

If llama.cpp cannot compile a grammar, it decodes without constraints and reports success. Each grammar is therefore
tested first, and constraints that do not compile are checked only by the validator.
"""

import json
from collections.abc import Callable
from functools import partial

from declaim.core.errors import LMUnsupportedFeatureError
from declaim.core.messages import JsonObject

_LLGUIDANCE_OPTIONS = {
    "whitespace_flexible": False,  # otherwise a small model can generate whitespace indefinitely
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,
    "lenient": True,  # skip unknown keywords and formats, such as uniqueItems
}

_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}
_SUBSCHEMA_KEYWORDS = {"items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"}
_STRUCTURAL_KEYWORDS = {"type", "enum", "const", "required", "$ref", *_SCHEMA_MAP_KEYWORDS, *_SUBSCHEMA_KEYWORDS}
_STRUCTURAL_KEYWORDS.remove("patternProperties")

# llguidance's built-in formats require a UTC offset, which would force the model to invent one.
_TIME_PATTERN = r"([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]{1,6})?)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])?"
_FORMAT_PATTERNS = {
    "time": f"^{_TIME_PATTERN}$",
    "date-time": f"^[0-9]{{4}}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])T{_TIME_PATTERN}$",
}


def build_grammar(schema: JsonObject, is_valid_grammar: Callable[[str], bool]) -> str:
    """Return the strictest valid grammar for `schema`.

    Args:
        schema: The JSON Schema of the reply. It is not modified.
        is_valid_grammar: Returns whether llama.cpp enforces a grammar.
    """

    def drop_invalid_pattern(node: JsonObject) -> JsonObject:
        if "pattern" in node:
            pattern_grammar = format_grammar({"type": "string", "pattern": node["pattern"]})
            if not is_valid_grammar(pattern_grammar):
                del node["pattern"]
        return node

    def drop_constraints(node: JsonObject) -> JsonObject:
        return {keyword: value for keyword, value in node.items() if keyword in _STRUCTURAL_KEYWORDS}

    adapt_node = partial(_adapt_node, definitions=schema.get("$defs", {}))
    for transform in (adapt_node, drop_invalid_pattern, drop_constraints):
        schema = _transform_schema(schema, transform)
        grammar = format_grammar(schema)
        if is_valid_grammar(grammar):
            return grammar
    raise LMUnsupportedFeatureError(
        "The embedded model cannot constrain a reply to this schema, which may be unsatisfiable. "
        f"Simplify the output types, or use ChatAdapter() for unconstrained decoding. "
        f"Schema: {json.dumps(schema)[:500]}"
    )


def format_grammar(schema: JsonObject) -> str:
    """Return the llguidance grammar of `schema`, without verifying it."""
    return "%llguidance {}\nstart: %json " + json.dumps({**schema, "x-guidance": _LLGUIDANCE_OPTIONS})


def _adapt_node(node: JsonObject, *, definitions: JsonObject) -> JsonObject:
    items = node.get("items")
    if node.get("uniqueItems") and isinstance(items, dict):
        # A grammar cannot enforce uniqueness, but a set of enum values has a maximum length.
        items = definitions.get(items.get("$ref", "").removeprefix("#/$defs/"), items)
        if enum_values := items.get("enum"):
            node["maxItems"] = min(len(enum_values), node.get("maxItems", len(enum_values)))
    if "properties" in node:
        node.setdefault("additionalProperties", False)
    if node.get("format") in _FORMAT_PATTERNS:
        node.setdefault("pattern", _FORMAT_PATTERNS[node.pop("format")])
    return node


def _transform_schema(schema: JsonObject, transform: Callable[[JsonObject], JsonObject]) -> JsonObject:
    """Return a copy with `transform` applied to every subschema, but not to data values or property names."""

    def transform_value(value: object) -> object:
        if isinstance(value, list):
            return [transform_value(item) for item in value]
        return _transform_schema(value, transform) if isinstance(value, dict) else value

    node = transform(dict(schema))
    for keyword in node.keys() & _SUBSCHEMA_KEYWORDS:
        node[keyword] = transform_value(node[keyword])
    for keyword in node.keys() & _SCHEMA_MAP_KEYWORDS:
        node[keyword] = {name: transform_value(subschema) for name, subschema in node[keyword].items()}
    return node
