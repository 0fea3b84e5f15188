"""Tool definitions for a model without native tool calls: prompt text, and the JSON Schema of a step."""

from collections.abc import Sequence
from typing import Any

from declaim.adapters.schema_description import SchemaFormatter
from declaim.core.messages import JsonObject, ToolSpec

_DEFINITION_KEYS = ("$defs", "definitions")


def describe_tools(specs: Sequence[ToolSpec]) -> str:
    """List the tools and their arguments as prompt text."""
    lines = []
    for spec in specs:
        schema, definitions = _extract_definitions(spec["parameters"], "")
        shapes = SchemaFormatter({**schema, "$defs": definitions})
        description = spec["description"].replace("\n", "\n  ")
        lines.append(f"- {spec['name']}: {description}".rstrip(": "))
        arguments = shapes.format_schema(schema, "  ") if schema.get("properties") else "{}"
        lines.append(f"  next_tool_args: {arguments}")
        lines += [f"  {line}" for line in shapes.format_definitions()]
    return "\n".join(lines)


def build_step_schema(specs: Sequence[ToolSpec]) -> JsonObject:
    """Build a schema with one branch per tool, so that the tool name constrains the arguments."""
    branches = []
    all_definitions: JsonObject = {}
    for spec in specs:
        schema, definitions = _extract_definitions(spec["parameters"], f"{spec['name']}.")
        all_definitions.update(definitions)
        name = {"type": "string", "enum": [spec["name"]]}
        fields = {"next_thought": {"type": "string"}, "next_tool_name": name, "next_tool_args": schema}
        branches.append({"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False})
    return {"anyOf": branches, "$defs": all_definitions} if all_definitions else {"anyOf": branches}


def _extract_definitions(schema: JsonObject, prefix: str) -> tuple[JsonObject, JsonObject]:
    """Split `schema` into its body and definitions. `prefix` keeps different tools' type names distinct."""
    definitions_by_ref = {
        f"#/{keyword}/{name}": (prefix + name, definition)
        for keyword in _DEFINITION_KEYS
        for name, definition in schema.get(keyword, {}).items()
    }

    def rewrite_refs(node: Any) -> Any:
        if isinstance(node, list):
            return [rewrite_refs(item) for item in node]
        if not isinstance(node, dict):
            return node
        copy = {key: rewrite_refs(value) for key, value in node.items()}
        target = copy.get("$ref")
        if isinstance(target, str):
            # A reference to any other location would no longer resolve. Without it, the node accepts any value.
            del copy["$ref"]
            if target in definitions_by_ref:
                copy["$ref"] = f"#/$defs/{definitions_by_ref[target][0]}"
        return copy

    body = {key: value for key, value in schema.items() if key not in (*_DEFINITION_KEYS, "$schema", "$id")}
    return rewrite_refs(body), {name: rewrite_refs(definition) for name, definition in definitions_by_ref.values()}
