"""Serialize output values in the structure that the prompt asks for, which is that of the validation schema."""

from typing import Any

from pydantic_core import CoreSchema, SchemaSerializer

_FIELD_SCHEMA_TYPES = ("model-field", "dataclass-field", "typed-dict-field")
_USER_DATA_KEYS = ("default", "metadata", "expected")


def _get_requested_key(field_schema: dict[str, Any]) -> str | None:
    """Return the alias under which the JSON Schema lists a field, or None if it uses the field's name."""
    alias = field_schema.get("validation_alias")
    if not isinstance(alias, list):
        return alias
    return next((path[0] for path in alias if isinstance(path, list) and len(path) == 1), None)


def _rewrite_schema(schema: Any, uses_aliases: bool) -> Any:
    """Return a copy of a core schema without serialization aliases, exclusions and users' model serializers."""
    if type(schema) is list:
        return [_rewrite_schema(member, uses_aliases) for member in schema]
    if type(schema) is not dict:
        return schema
    schema_type = schema.get("type")
    is_schema = isinstance(schema_type, str)  # otherwise, it maps field names to schemas
    if is_schema:
        uses_aliases = schema.get("config", {}).get("validate_by_alias", uses_aliases)
    rewritten = {
        key: value if is_schema and key in _USER_DATA_KEYS else _rewrite_schema(value, uses_aliases)
        for key, value in schema.items()
    }
    if schema_type in _FIELD_SCHEMA_TYPES:
        for key in ("serialization_alias", "serialization_exclude", "serialization_exclude_if"):
            rewritten.pop(key, None)
        if uses_aliases and (alias := _get_requested_key(schema)):
            rewritten["serialization_alias"] = alias
    elif schema_type in ("model", "dataclass") and "serialization" in schema:
        serializer = schema["serialization"].get("function")
        if not str(getattr(serializer, "__module__", "")).startswith("declaim."):
            del rewritten["serialization"]
    return rewritten


def build_reply_serializer(schema: CoreSchema) -> SchemaSerializer:
    """Return a serializer for `schema` that writes every field under the key that validation reads."""
    return SchemaSerializer(_rewrite_schema(schema, True), _use_prebuilt=False)
