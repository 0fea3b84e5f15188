"""Rewrite a tool's parameter schema into a provider's dialect.

Tools are sent in non-strict mode, so optional keys, maps and recursion stay unchanged, and every schema has a rewrite.
As with output schemas, the result never accepts fewer values than the original.
"""

from collections.abc import Sequence

from pydantic_core import to_json

from declaim.core.messages import JsonObject, ToolSpec
from declaim.lm.wire.schema_dialects import DESCRIBED_KEYWORDS, SchemaDialect, is_enforceable

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_DEFINITION_KEYWORDS = ("$defs", "definitions")
_SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", *_DEFINITION_KEYWORDS)
_RENAMED_LIST_KEYWORDS = {"oneOf": "anyOf", "items": "prefixItems"}  # in draft 7, a list in `items` is a tuple
_OMITTED_KEYWORDS = ("$schema", "$comment", "discriminator")
_FORBIDDEN_ROOT_KEYWORDS = (*_COMBINATORS, "$ref", "enum", "const", "not")  # OpenAI and Anthropic return HTTP 400
_MAX_INLINED_REFERENCES = 500  # inlining can grow a schema exponentially


def rewrite_tools(tools: Sequence[ToolSpec], dialect: SchemaDialect) -> list[ToolSpec]:
    """Return `tools` with their parameter schemas in `dialect`.

    Args:
        tools: The tool definitions. They are not modified.
        dialect: The target dialect.
    """
    return [{**tool, "parameters": _ToolSchemaRewriter(tool["parameters"], dialect).rewrite_root()} for tool in tools]


class _ToolSchemaRewriter:
    def __init__(self, schema: JsonObject, dialect: SchemaDialect) -> None:
        self._schema = schema
        self._dialect = dialect
        self._inlined_count = 0

    def rewrite_root(self) -> JsonObject:
        root = self._flatten_object(self._schema, ("#",))
        constraints = {key: root.pop(key) for key in _FORBIDDEN_ROOT_KEYWORDS if key in root}
        constraints.pop("$ref", None)
        root["type"] = "object"
        return _append_description(self._rewrite_node(root, ("#",)), constraints)

    def _flatten_object(self, node: JsonObject, active_pointers: tuple[str, ...]) -> JsonObject:
        """Return `node` with the properties of its `$ref` target and its combinators' members merged into it."""
        if target := self._resolve_reference(node, active_pointers):
            return self._flatten_object(target, (*active_pointers, node["$ref"]))
        result = {**node, "properties": dict(node.get("properties", {}))}
        for combinator in _COMBINATORS:
            members = [
                self._flatten_object(member, active_pointers)
                for member in node.get(combinator, ())
                if isinstance(member, dict)
            ]
            if members:
                _merge_members(result, combinator, members)
        return result

    def _resolve_reference(self, node: JsonObject, active_pointers: tuple[str, ...]) -> JsonObject | None:
        """Return `node` with its `$ref` inlined, or None if it has none, or one that is recursive or unresolvable."""
        pointer = node.get("$ref")
        if pointer is None or pointer in active_pointers or self._inlined_count >= _MAX_INLINED_REFERENCES:
            return None
        section, _, name = pointer.removeprefix("#/").partition("/")
        target = self._schema.get(section, {}).get(name) if section in _DEFINITION_KEYWORDS else None
        if not isinstance(target, dict):
            return None
        self._inlined_count += 1
        result = target | {key: value for key, value in node.items() if key != "$ref"}
        if "properties" in target and "properties" in node:
            result["properties"] = target["properties"] | node["properties"]
        return result

    def _rewrite_node(self, node: object, active_pointers: tuple[str, ...]) -> JsonObject:
        if not isinstance(node, dict):  # a boolean schema
            return {}
        if "$ref" in node and (len(node) > 1 or not self._dialect.supports_tool_references):
            # Providers reject the siblings of `$ref`, and inlining keeps the argument's description.
            if target := self._resolve_reference(node, active_pointers):
                return self._rewrite_node(target, (*active_pointers, node["$ref"]))
            return {"$ref": node["$ref"]}
        result: JsonObject = {}
        unenforced: JsonObject = {}
        for keyword, value in node.items():
            if keyword in _SCHEMA_MAP_KEYWORDS:
                result[keyword] = {name: self._rewrite_node(item, active_pointers) for name, item in value.items()}
            elif keyword in (*_COMBINATORS, "prefixItems", "items") and isinstance(value, list):
                members = [self._rewrite_node(member, active_pointers) for member in value]
                result[_RENAMED_LIST_KEYWORDS.get(keyword) or keyword] = members
            elif keyword == "items" or (keyword == "additionalProperties" and isinstance(value, dict)):
                result[keyword] = self._rewrite_node(value, active_pointers)
            elif keyword == "const":
                result["enum"] = [value]
            elif keyword in DESCRIBED_KEYWORDS and not is_enforceable(self._dialect, keyword, value):
                unenforced[keyword] = value
            elif keyword not in _OMITTED_KEYWORDS:
                result[keyword] = value
        if "prefixItems" in result and "prefixItems" not in self._dialect.constraint_keywords:
            members = result.pop("prefixItems")
            unenforced["prefixItems"] = members
            other_items = result.pop("items", {})
            if other_items:
                result["items"] = _build_union([*members, other_items])
            elif members and node.get("maxItems") == len(members):
                result["items"] = _build_union(members)
        if "array" in result.get("type", ()):
            result.setdefault("items", {})  # OpenAI rejects an array schema without `items`
        return _append_description(result, unenforced)


def _merge_members(root: JsonObject, combinator: str, members: list[JsonObject]) -> None:
    """Add the properties of `members` to `root`, and reduce the combinator to the argument names of each member."""
    schemas_by_name: dict[str, list[JsonObject]] = {}
    for member in members:
        for name, schema in member["properties"].items():
            schemas_by_name.setdefault(name, []).append(schema)
    for name, schemas in schemas_by_name.items():
        root["properties"].setdefault(name, _build_union(schemas))
    required_sets = [set(member.get("required", ())) for member in members]
    if combinator == "allOf":
        required_names = set.union(*required_sets)
        del root[combinator]
    else:
        required_names = set.intersection(*required_sets)
        root[combinator] = [_summarize_member(member) for member in members]
    if required_names:
        root["required"] = sorted(required_names.union(root.get("required", ())))


def _summarize_member(member: JsonObject) -> JsonObject:
    """Return the required names and the constant values that distinguish one member of a union."""
    constants = {
        name: {"const": schema["const"]}
        for name, schema in member["properties"].items()
        if isinstance(schema, dict) and "const" in schema
    }
    summary: JsonObject = {"required": member.get("required", [])}
    if constants:
        summary["properties"] = constants
    return summary


def _build_union(members: list[JsonObject]) -> JsonObject:
    unique_members = list({to_json(member): member for member in members}.values())
    return unique_members[0] if len(unique_members) == 1 else {"anyOf": unique_members}


def _append_description(schema: JsonObject, keywords: JsonObject) -> JsonObject:
    if keywords:
        schema["description"] = f"{schema.get('description', '')} {to_json(keywords).decode()}".strip()
    return schema
