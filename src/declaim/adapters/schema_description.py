"""Compact JSON Schema notation for prompts. Many servers enforce a schema without showing it to the model."""

from collections import Counter
from collections.abc import Iterator

from declaim.adapters.json_formatting import format_json
from declaim.core.messages import JsonObject

_BOUND_TEMPLATES = {
    "minimum": ">= {}",
    "exclusiveMinimum": "> {}",
    "maximum": "<= {}",
    "exclusiveMaximum": "< {}",
    "multipleOf": "multiple of {}",
    "pattern": "matching /{}/",
}
_EXTENSION_TEMPLATES = {
    "ge": ">= {}",
    "gt": "> {}",
    "le": "<= {}",
    "lt": "< {}",
    "now_op": "in the {}",
    "max_digits": "at most {} digits",
    "decimal_places": "at most {} decimal places",
}
_SIZE_UNITS = {"Length": "characters", "Items": "items", "Properties": "entries"}
_FORMAT_DESCRIPTIONS = {
    "date": "YYYY-MM-DD",
    "time": "HH:MM:SS",
    "date-time": "ISO 8601 date and time",
    "duration": "ISO 8601 duration",
}


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


class SchemaFormatter:
    """Formats the subschemas of `root`. A definition is inlined unless it is referenced more than once."""

    def __init__(self, root: JsonObject) -> None:
        self._definitions: JsonObject = root.get("$defs", {})
        self._reference_counts = Counter(_iter_references(root))
        self._referenced_names: list[str] = []

    def format_schema(self, schema: JsonObject | bool, indent: str = "") -> str:
        """Format the type and the constraints of `schema`. `indent` prefixes each line after the first."""
        if not isinstance(schema, dict):
            return "any"
        text = self._format_type(schema, indent)
        limits = _format_constraints(schema)
        return f"{text} ({', '.join(limits)})" if limits else text

    def get_description(self, schema: JsonObject) -> str:
        """Return the description of `schema`, followed by those of its inlined types and by its examples."""
        descriptions = [schema.get("description", "")]
        if "x-medium" in schema:
            return ""
        if "$ref" in schema and not self._is_named(_get_reference_name(schema)):
            descriptions.append(self.get_description(self._definitions[_get_reference_name(schema)]))
        descriptions += map(self._describe_option, [*schema.get("anyOf", ()), *schema.get("oneOf", ())])
        subschemas = [*schema.get("prefixItems", ()), schema.get("items"), schema.get("additionalProperties")]
        descriptions += [self.get_description(subschema) for subschema in subschemas if isinstance(subschema, dict)]
        if examples := schema.get("examples"):
            descriptions.append(f"e.g. {', '.join(map(format_json, examples))}")
        return "; ".join(dict.fromkeys(collapse_whitespace(description) for description in descriptions if description))

    def format_definitions(self) -> list[str]:
        """Return one definition for each type that the schemas formatted so far reference by name."""
        lines = []
        for name in self._referenced_names:  # formatting a definition may append to this list
            definition = self._definitions[name]
            description = self.get_description(definition)
            lines.append(f"{name} is {self.format_schema(definition)}" + (f" // {description}" if description else ""))
        return lines

    def _describe_option(self, option: JsonObject) -> str:
        """Return the description of a union member. That of a label is prefixed with the label."""
        description = self.get_description(option)
        if description and ("const" in option or "enum" in option):
            return f"{self._format_type(option, '')}: {description}"
        return description

    def _is_named(self, name: str) -> bool:
        # A recursive type is referenced at least twice, so it is never inlined and the recursion terminates.
        definition = self._definitions[name]
        return self._reference_counts[name] > 1 and not 0 < len(definition.get("enum", ())) <= 4

    def _format_type(self, schema: JsonObject, indent: str) -> str:
        if "$ref" in schema:
            name = _get_reference_name(schema)
            if medium := self._definitions[name].get("x-medium"):
                return str(medium)
            if not self._is_named(name):
                return self.format_schema(self._definitions[name], indent)
            if name not in self._referenced_names:
                self._referenced_names.append(name)
            return name
        if "const" in schema or "enum" in schema:
            return " | ".join(map(format_json, schema["enum"] if "enum" in schema else [schema["const"]]))
        if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            return " | ".join(dict.fromkeys(self.format_schema(option, indent) for option in options))
        kind = schema.get("type", "any")
        if kind == "array":
            return self._format_array(schema, indent)
        if kind == "object":
            return self._format_object(schema, indent)
        return " | ".join(kind) if isinstance(kind, list) else str(kind)

    def _format_array(self, schema: JsonObject, indent: str) -> str:
        if "prefixItems" in schema:
            return f"[{', '.join(self.format_schema(item, indent) for item in schema['prefixItems'])}]"
        return f"[{self.format_schema(schema.get('items', True), indent)}, ...]"

    def _format_object(self, schema: JsonObject, indent: str) -> str:
        if not schema.get("properties"):
            if schema.get("additionalProperties") is False and "patternProperties" not in schema:
                return "{}"
            key_schema = {"type": "string", **schema.get("propertyNames", {})}
            value_schema = schema.get("additionalProperties", True)
            for pattern, pattern_schema in schema.get("patternProperties", {}).items():
                key_schema["pattern"] = pattern
                value_schema = pattern_schema
            return f"{{{self.format_schema(key_schema, indent)}: {self.format_schema(value_schema, indent)}, ...}}"
        members = [
            (f"{format_json(key)}: {self.format_schema(subschema, indent + '  ')}", self.describe_property(schema, key))
            for key, subschema in schema["properties"].items()
        ]
        if not any(description or "\n" in member for member, description in members):
            return f"{{{', '.join(member for member, _ in members)}}}"
        lines = []
        for number, (member, description) in enumerate(members, 1):
            separator = "," if number < len(members) else ""
            comment = f" // {description}" if description else ""
            lines.append(f"{indent}  {member}{separator}{comment}")
        return "\n".join(["{", *lines, indent + "}"])

    def describe_property(self, owner: JsonObject, key: str) -> str:
        """Return the description and the default value of the property `key` of the object schema `owner`."""
        subschema = owner["properties"][key]
        default = ""
        if subschema.get("default") not in (None, "", [], {}):
            default = f"default {format_json(subschema['default'])}"
        return "; ".join(filter(None, [self.get_description(subschema), default]))


def _get_reference_name(reference: JsonObject) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def _iter_references(node: object) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(node.get("$ref"), str):
            yield _get_reference_name(node)
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from _iter_references(child)


def _format_constraints(schema: JsonObject) -> list[str]:
    limits = [_FORMAT_DESCRIPTIONS.get(schema["format"], str(schema["format"]))] if "format" in schema else []
    bounds = {keyword: schema[keyword] for keyword in _BOUND_TEMPLATES if keyword in schema}
    if "minimum" in bounds and "maximum" in bounds:
        limits.append(f"{bounds.pop('minimum')} to {bounds.pop('maximum')}")
    limits += [collapse_whitespace(_BOUND_TEMPLATES[keyword].format(bound)) for keyword, bound in bounds.items()]
    limits += [_EXTENSION_TEMPLATES[name].format(bound) for name, bound in schema.get("x-limits", {}).items()]
    for suffix, unit in _SIZE_UNITS.items():
        minimum = schema.get(f"min{suffix}")
        maximum = schema.get(f"max{suffix}")
        if "prefixItems" in schema or (not minimum and maximum is None):
            continue
        if not minimum:
            limits.append(f"at most {maximum} {unit}")
        elif maximum is None:
            limits.append(f"{minimum} or more {unit}")
        elif minimum == maximum:
            limits.append(f"exactly {minimum} {unit}")
        else:
            limits.append(f"{minimum} to {maximum} {unit}")
    if schema.get("uniqueItems"):
        limits.append("no repeats")
    return limits
