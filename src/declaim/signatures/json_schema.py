"""Builds the pydantic validator and the compact JSON Schema of a set of fields."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import SchemaError, core_schema

from declaim.core.errors import SignatureError
from declaim.signatures.fields import Field
from declaim.signatures.type_aliases import replace_iterables

type FieldsAdapter = pydantic.TypeAdapter[dict[str, Any]]

_make_typed_dict: Any = TypedDict  # type checkers reject the functional syntax with computed keys

# Constraints that JSON Schema has no keyword for, by core schema type.
NONSTANDARD_CONSTRAINTS = {
    **dict.fromkeys(("date", "datetime", "time", "timedelta"), ("ge", "gt", "le", "lt", "now_op")),
    "decimal": ("max_digits", "decimal_places"),
}


def build_type_adapter(owner: str, fields: Mapping[str, Field]) -> FieldsAdapter:
    """Build the validator of a dict of `fields`. All keys are optional: the caller handles defaults and omissions."""
    try:
        return _build_adapter(fields)
    except Exception:
        for key, field in fields.items():
            try:
                _build_adapter({key: field})
            except Exception as error:  # pydantic raises many classes for a bad declaration
                raise SignatureError(f"{owner}.{field.name} {_explain_invalid_field(field, error)}") from error
        raise


def _explain_invalid_field(field: Field, error: Exception) -> str:
    if "regex parse error" in str(error):
        reason = str(error).splitlines()[-1].strip().removeprefix("error: ")
        return f"has an invalid pattern: {reason}. For Python's regex syntax, pass re.compile(...)."
    if isinstance(error, SchemaError) and field.constraints:
        return f"has constraints that are invalid for its type: {str(error).splitlines()[-1].strip()}."
    return (
        f"has the type {field.annotation!r}, which cannot be validated: {str(error).split('. ')[0].splitlines()[0]}. "
        "Use a type that pydantic supports, such as str, list[int], an Enum, a dataclass or a BaseModel."
    )


def _build_adapter(fields: Mapping[str, Field]) -> FieldsAdapter:
    hints = {key: _build_annotated_type(field) for key, field in fields.items()}
    typed_dict = _make_typed_dict("Fields", hints, total=False)
    typed_dict.__pydantic_config__ = pydantic.ConfigDict(extra="forbid")
    adapter: FieldsAdapter = pydantic.TypeAdapter(typed_dict)
    adapter.rebuild(raise_errors=True)  # an unresolved name would otherwise surface on the first call
    return adapter


def _build_annotated_type(field: Field) -> object:
    metadata = list(field.validators)
    if field.constraints:
        metadata.insert(0, pydantic.Field(**field.constraints))
    annotation = replace_iterables(field.annotation)
    return Annotated[annotation, *metadata] if metadata else annotation


class _CompactSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def sort(self, value: JsonSchemaValue, parent_key: str | None = None) -> JsonSchemaValue:
        return value

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        # pydantic adds a string branch whose look-ahead pattern no constrained decoder accepts.
        json_schema = super().decimal_schema(schema)
        return dict(json_schema["anyOf"][0]) if "anyOf" in json_schema else json_schema

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        json_schema = super().dict_schema(schema)
        if "keys_schema" in schema and schema["keys_schema"]["type"] == "int":
            json_schema["propertyNames"] = {"pattern": "^-?[0-9]+$"}  # pydantic omits the key type
        return json_schema

    def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> JsonSchemaValue:
        return {}


class _PromptSchemaGenerator(_CompactSchemaGenerator):
    """Adds `NONSTANDARD_CONSTRAINTS` under "x-limits". Only for prompts: a provider may reject the keyword."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        json_schema = super().generate_inner(schema)
        names = NONSTANDARD_CONSTRAINTS.get(schema.get("type"), ())
        limits = {name: str(schema[name]) for name in names if schema.get(name) is not None}
        return {**json_schema, "x-limits": limits} if limits else json_schema


def generate_json_schema(
    adapter: FieldsAdapter, fields: Mapping[str, Field], *, for_prompt: bool = False
) -> JsonSchemaValue:
    """Return the object schema of `fields`, which must have the same keys as `adapter`."""
    generated = adapter.json_schema(schema_generator=_PromptSchemaGenerator if for_prompt else _CompactSchemaGenerator)
    properties = generated.get("properties", {})
    for key, field in fields.items():
        if field.desc:
            properties[key] = {**properties[key], "description": field.desc}
    required = [key for key, field in fields.items() if field.required]
    schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    if definitions := generated.get("$defs"):
        schema["$defs"] = {name: _remove_title(definition) for name, definition in definitions.items()}
    return schema


def _remove_title(schema: JsonSchemaValue) -> JsonSchemaValue:
    return {keyword: value for keyword, value in schema.items() if keyword != "title"}
