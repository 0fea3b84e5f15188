"""Rewrite JSON Schema into each provider's dialect.

A rewritten schema may accept more values than the original, because replies are validated afterwards. It must never
accept fewer: a model that cannot generate the correct value generates a wrong one. If no such rewrite exists, no
schema is sent. Key order is preserved, because it determines the order of generation.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pydantic_core import to_json

from declaim.core.messages import JsonObject


@dataclass(frozen=True, eq=False)
class SchemaDialect:
    """The subset of JSON Schema that one constrained decoder supports.

    Args:
        constraint_keywords: The supported keywords, in addition to the structural ones.
        formats: The supported values of `format`.
        supports_maps: Whether objects with arbitrary keys, and values of any type, are supported.
        supports_optional_keys: Whether a property can be omitted from `required`.
        supports_recursion: Whether `$ref` cycles are supported.
        supports_required_cycles: Whether a cycle may consist of required properties only.
        limits: The maximum value of each size measure of a schema.
        supports_tool_references: Whether `$ref` is supported in a tool's parameters.
    """

    constraint_keywords: frozenset[str]
    formats: frozenset[str]
    supports_maps: bool = False
    supports_optional_keys: bool = True
    supports_recursion: bool = True
    supports_required_cycles: bool = True
    limits: Mapping[str, int] = field(default_factory=dict)
    supports_tool_references: bool = True


_COMMON_FORMATS = frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"})
_INCLUSIVE_BOUNDS = frozenset({"minimum", "maximum", "minItems", "maxItems"})
_EXCLUSIVE_BOUNDS = frozenset({"exclusiveMinimum", "exclusiveMaximum"})

# No dialect includes `maxLength`: decoders enforce it by truncating the string, which would then pass validation.
OPENAI = SchemaDialect(
    _INCLUSIVE_BOUNDS | _EXCLUSIVE_BOUNDS | {"multipleOf", "pattern"},
    _COMMON_FORMATS,
    supports_optional_keys=False,
    limits={"properties": 5000, "depth": 10, "enum_values": 1000, "characters": 120_000, "large_enum_length": 15_000},
)
OPENAI_STRUCTURAL = replace(OPENAI, constraint_keywords=frozenset(), formats=frozenset())  # fine-tuned models and Azure
ANTHROPIC = SchemaDialect(
    frozenset({"pattern"}),
    _COMMON_FORMATS | {"uri"},
    supports_recursion=False,
    limits={"optional_keys": 24, "unions": 16},
)
GEMINI = SchemaDialect(
    _INCLUSIVE_BOUNDS | {"prefixItems"},
    frozenset({"date-time", "date", "time"}),
    supports_maps=True,
    supports_required_cycles=False,
)
COMPATIBLE = SchemaDialect(
    _INCLUSIVE_BOUNDS | _EXCLUSIVE_BOUNDS | {"pattern"}, frozenset({"date-time", "date", "uuid"}), supports_maps=True
)
COMPATIBLE_STRICT = replace(COMPATIBLE, supports_maps=False, supports_optional_keys=False)
OLLAMA_TOOLS = SchemaDialect(frozenset(), frozenset(), supports_tool_references=False)  # it drops other keywords

# Keywords that are appended to the description when the dialect cannot enforce them.
DESCRIBED_KEYWORDS = (
    *("default", "format", "pattern", "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum"),
    *("exclusiveMaximum", "multipleOf", "minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties"),
)
_JSON_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
_MAX_ENFORCED_ITEM_COUNT = 100  # grammars expand each repetition
_LARGE_ENUM_THRESHOLD = 250
# Matches anchored patterns that all decoders interpret identically: no escapes, lookaround, `.` or negated class.
_PORTABLE_PATTERN = r"\^(?!.*(\(\?|[*+?}]\?))([\w ,:@#/+*?(){}-]|\[[\w ,.:@#/+-]+\])+\$"


class _InexpressibleSchemaError(Exception):
    pass


def rewrite_schema(schema: JsonObject, dialect: SchemaDialect) -> JsonObject | None:
    """Return `schema` in `dialect`, or None if the dialect cannot express every value that `schema` accepts.

    Args:
        schema: The JSON Schema of an object. It is not modified.
        dialect: The target dialect.
    """
    try:
        return _SchemaRewriter(schema, dialect).rewrite_root()
    except _InexpressibleSchemaError:
        return None


def is_enforceable(dialect: SchemaDialect, keyword: str, value: object) -> bool:
    """Return whether `dialect` supports a constraint.

    Args:
        dialect: The target dialect.
        keyword: The constraint's keyword.
        value: The constraint's value.
    """
    if keyword == "format":
        return value in dialect.formats
    if keyword not in dialect.constraint_keywords or keyword == "prefixItems":
        return False
    if keyword == "pattern":
        return isinstance(value, str) and bool(re.fullmatch(_PORTABLE_PATTERN, value, re.ASCII))
    return isinstance(value, int | float) and (not keyword.endswith("Items") or value <= _MAX_ENFORCED_ITEM_COUNT)


def _require_expressible(condition: object) -> None:
    if not condition:
        raise _InexpressibleSchemaError


class _SchemaRewriter:
    def __init__(self, schema: JsonObject, dialect: SchemaDialect) -> None:
        self._schema = schema
        self._dialect = dialect
        self._definitions: JsonObject = {}
        self._optional_depth = 0  # the number of optional properties on the path from the root
        self._active_references: dict[str, int] = {"#": 0}  # each with `_optional_depth` when its expansion began
        self._sizes: Counter[str] = Counter()

    def rewrite_root(self) -> JsonObject:
        result = self._rewrite_node(self._schema, 0)
        _require_expressible(result.get("type") == "object")
        _require_expressible(all(self._sizes[name] <= limit for name, limit in self._dialect.limits.items()))
        return {**result, "$defs": self._definitions} if self._definitions else result

    def _rewrite_node(self, node: object, depth: int) -> JsonObject:
        if node is True:
            node = {}
        if not isinstance(node, dict):
            raise _InexpressibleSchemaError
        if "allOf" in node:
            _require_expressible(len(node["allOf"]) == 1)
            node = {**node["allOf"][0], **{key: value for key, value in node.items() if key != "allOf"}}
        if "$ref" in node:
            return self._rewrite_reference(node["$ref"], depth)
        result = self._rewrite_type(node, depth)
        description = str(node.get("description", ""))
        unenforced = {key: node[key] for key in DESCRIBED_KEYWORDS if key in node and key not in result}
        if unenforced:
            description += " " + to_json(unenforced).decode()
        if description.strip():
            result["description"] = description.strip()
        return result

    def _rewrite_type(self, node: JsonObject, depth: int) -> JsonObject:
        if "const" in node:
            return self._rewrite_enum([node["const"]])
        if "enum" in node:
            return self._rewrite_enum(node["enum"])
        if members := node.get("anyOf") or node.get("oneOf"):
            _require_expressible("properties" not in node)
            return self._build_union([self._rewrite_node(member, depth) for member in members])
        node_type = node.get("type")
        if isinstance(node_type, list):
            return self._build_union([self._rewrite_type({**node, "type": member}, depth) for member in node_type])
        if node_type is None:  # list every type, because some decoders treat an empty schema as an object
            _require_expressible(self._dialect.supports_maps)
            scalars: list[JsonObject] = [{"type": name} for name in ("string", "number", "boolean", "null")]
            return {"anyOf": [*scalars, {"type": "array"}, {"type": "object", "additionalProperties": True}]}
        result: JsonObject = {"type": node_type}
        if node_type == "object":
            result |= self._rewrite_object(node, depth + 1)
        elif node_type == "array":
            result |= self._rewrite_array(node, depth)
        return result | {key: value for key, value in node.items() if is_enforceable(self._dialect, key, value)}

    def _build_union(self, members: list[JsonObject]) -> JsonObject:
        if len(members) == 1:
            return members[0]
        self._sizes["unions"] += 1
        return {"anyOf": members}

    def _rewrite_enum(self, values: list[object]) -> JsonObject:
        values_by_type: dict[str, list[object]] = {}
        for value in values:
            _require_expressible(type(value) in _JSON_TYPE_NAMES)
            values_by_type.setdefault(_JSON_TYPE_NAMES[type(value)], []).append(value)
        character_count = sum(len(value) for value in values if isinstance(value, str))
        self._sizes.update(enum_values=len(values), characters=character_count)
        if len(values) > _LARGE_ENUM_THRESHOLD:
            self._sizes["large_enum_length"] = max(self._sizes["large_enum_length"], character_count)
        members: list[JsonObject] = []
        for type_name, typed_values in values_by_type.items():
            if type_name in ("null", "boolean"):
                members.append({"type": type_name})
            else:
                members.append({"type": type_name, "enum": typed_values})
        return self._build_union(members)

    def _rewrite_object(self, node: JsonObject, depth: int) -> JsonObject:
        self._sizes["depth"] = max(self._sizes["depth"], depth)
        result = self._rewrite_properties(node, depth) if "properties" in node else {}
        additional = node.get("additionalProperties", "properties" not in node)
        if pattern_properties := node.get("patternProperties"):
            additional = {"anyOf": list(pattern_properties.values())}
        if additional is False:
            return {"properties": {}, "required": [], **result, "additionalProperties": False}
        _require_expressible(self._dialect.supports_maps)
        if additional in (True, {}):
            return {**result, "additionalProperties": True}
        return {**result, "additionalProperties": self._rewrite_node(additional, depth)}

    def _rewrite_properties(self, node: JsonObject, depth: int) -> JsonObject:
        properties = {}
        required = []
        originally_required = set(node.get("required", ()))
        for name, subschema in node["properties"].items():
            # Decoders generate optional keys last, so a key stays optional only if no value is equivalent to omission.
            can_require = self._dialect.supports_required_cycles and _has_value_for_omission(subschema)
            is_optional = name not in originally_required and not can_require
            _require_expressible(self._dialect.supports_optional_keys or not is_optional)
            self._sizes.update(properties=1, characters=len(name), optional_keys=is_optional)
            self._optional_depth += is_optional
            properties[name] = self._rewrite_node(subschema, depth)
            self._optional_depth -= is_optional
            if not is_optional:
                required.append(name)
        return {"properties": properties, "required": required}

    def _rewrite_array(self, node: JsonObject, depth: int) -> JsonObject:
        prefix_items = node.get("prefixItems")
        items = node.get("items")
        if not prefix_items:
            return {"items": self._rewrite_node(True if items is None else items, depth)}
        members = [self._rewrite_node(item, depth) for item in prefix_items]
        if "prefixItems" in self._dialect.constraint_keywords and not items:
            return {"prefixItems": members}
        if items:
            members.append(self._rewrite_node(items, depth))
        unique_members = [member for index, member in enumerate(members) if member not in members[:index]]
        return {"items": self._build_union(unique_members)}

    def _rewrite_reference(self, pointer: str, depth: int) -> JsonObject:
        name = pointer.removeprefix("#/$defs/")
        if name in self._active_references:
            has_optional_edge = self._optional_depth > self._active_references[name]
            _require_expressible(self._dialect.supports_recursion)
            _require_expressible(self._dialect.supports_required_cycles or has_optional_edge)
        elif name not in self._definitions:
            _require_expressible(name in self._schema.get("$defs", ()))
            self._active_references[name] = self._optional_depth
            self._sizes["characters"] += len(name)
            self._definitions[name] = self._rewrite_node(self._schema["$defs"][name], depth)
            del self._active_references[name]
        return {"$ref": pointer}  # providers reject sibling keywords; the prompt includes the description


def _has_value_for_omission(subschema: object) -> bool:
    """Return whether the model can generate a value that is equivalent to omitting the property."""
    if not isinstance(subschema, dict):
        return False
    if "default" not in subschema:  # a `default_factory` does not appear in the schema
        return subschema.get("type") == "array" and not subschema.get("minItems")
    if subschema["default"] is not None:
        return True
    members = subschema.get("anyOf", [subschema])
    return any(isinstance(member, dict) and member.get("type") == "null" for member in members)
