"""A tool's parameters, built from annotations or JSON Schema. Arguments are coerced like a model's outputs."""

import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, partial, reduce
from typing import Annotated, Any, Literal, Union

from pydantic.fields import FieldInfo
from pydantic_core import from_json, to_json

from declaim.core.errors import AdapterParseError, SignatureError
from declaim.core.messages import JsonObject
from declaim.signatures.annotations import resolve_annotation
from declaim.signatures.fields import Field
from declaim.signatures.validator import FieldSetValidator
from declaim.tools.introspection import get_tool_signature, is_named_parameter

_JSON_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}
_CONSTRAINTS_BY_KEYWORD = {"minimum": "ge", "maximum": "le", "exclusiveMinimum": "gt", "exclusiveMaximum": "lt"}
_ARGUMENT_DEFINING_KEYWORDS = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties", "then", "dependentSchemas")


class _ArgumentMarker(Enum):
    OMITTED = auto()  # An optional argument that was not passed, so the function's own default applies.


def get_omitted_marker() -> _ArgumentMarker:
    return _ArgumentMarker.OMITTED


class ToolParameters:
    """The typed parameters of one tool.

    Args:
        name: The tool's name.
        fields: One field per parameter.
        declared_schema: A JSON Schema to send unchanged, instead of one generated from `fields`.
        defaults: The default values to include in the schema, by name.
        allows_extra: Whether arguments that are not in `fields` are accepted.
    """

    def __init__(
        self,
        name: str,
        fields: Sequence[Field],
        *,
        declared_schema: JsonObject | None = None,
        defaults: Mapping[str, object] | None = None,
        allows_extra: bool = False,
    ) -> None:
        self.validator = FieldSetValidator(name, list(fields))
        self._declared_schema = declared_schema
        self._defaults = defaults or {}
        self.allows_extra = allows_extra

    @cached_property
    def schema(self) -> JsonObject:
        """The JSON Schema of the arguments object."""
        schema = dict(self._declared_schema or self.validator.json_schema)
        properties = dict(schema.get("properties", {}))
        for name, default in self._defaults.items():
            if name in properties and isinstance(default, str | int | float | None):
                properties[name] = {**properties[name], "default": default}
        schema["properties"] = properties
        if self.allows_extra:
            schema["additionalProperties"] = True
        return schema

    @cached_property
    def schemas_by_name(self) -> dict[str, JsonObject]:
        """A self-contained JSON Schema for each argument."""
        definitions = self.schema.get("$defs", {})
        return {name: _inline_definitions(schema, definitions) for name, schema in self.schema["properties"].items()}

    def parse_json(self, text: str) -> tuple[dict[str, object], JsonObject]:
        """Parse a model's arguments into typed values and JSON data, or raise `AdapterParseError`."""
        extra: JsonObject = {}
        if self.allows_extra:
            arguments = parse_arguments(text)
            if not isinstance(arguments, dict):
                raise AdapterParseError("the arguments must be a JSON object", raw=text)
            extra = {key: arguments.pop(key) for key in list(arguments) if key not in self.validator.fields}
            text = to_json(arguments).decode()
        values, data = self._build_arguments(self.validator.coerce_json(text.strip() or "{}"), extra)
        if self._is_lossless(data, values):
            return values, data
        # Approval and repeat detection use the JSON data, so it must include secrets and excluded fields.
        raw_arguments = parse_arguments(text)
        if not isinstance(raw_arguments, dict):
            raise AdapterParseError("the arguments must be a well-formed JSON object", raw=text)
        return values, raw_arguments | extra

    def _is_lossless(self, data: JsonObject, values: dict[str, object]) -> bool:
        """Return whether coercing `data` reproduces `values`."""
        if data == values:
            return True
        fields = self.validator.fields
        try:
            coerced = self.validator.coerce_values({key: data[key] for key in data if key in fields}, partial=True)
            return all(coerced.get(key) == values[key] for key in values if key in fields)
        except AdapterParseError, ValueError:  # The truth value of an array comparison raises ValueError.
            return False

    def validate_arguments(self, arguments: Mapping[str, object]) -> tuple[dict[str, object], JsonObject]:
        """Validate Python arguments into typed values and JSON data, or raise `InputError`."""
        extra: JsonObject = {}
        if self.allows_extra:
            extra = {name: value for name, value in arguments.items() if name not in self.validator.fields}
        declared = {name: value for name, value in arguments.items() if name not in extra}
        return self._build_arguments(self.validator.validate(declared), extra)

    def _build_arguments(self, validated: dict[str, object], extra: JsonObject) -> tuple[dict[str, object], JsonObject]:
        values = {name: value for name, value in validated.items() if value is not _ArgumentMarker.OMITTED}
        return values | extra, self.validator.dump_values(values) | extra


def _inline_definitions(schema: JsonObject, definitions: JsonObject) -> JsonObject:
    """Replace each `$ref` by its definition. A recursive type keeps its references, and `$defs` is added."""
    inlined: dict[str, JsonObject | None] = {}  # None while that definition is being inlined.
    is_recursive = False

    def inline_node(node: Any) -> Any:
        nonlocal is_recursive
        if isinstance(node, list):
            return [inline_node(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: inline_node(value) for key, value in node.items()}
        name = str(node.get("$ref")).removeprefix("#/$defs/")
        if not isinstance(definitions.get(name), dict):
            return node
        if name not in inlined:
            inlined[name] = None
            inlined[name] = inline_node(definitions[name])
        definition = inlined[name]
        if definition is None:
            is_recursive = True
            return node
        return definition | {key: value for key, value in node.items() if key != "$ref"}

    result: JsonObject = inline_node(schema)
    return result | {"$defs": definitions} if is_recursive else result


def parse_arguments(text: str) -> object:
    """Parse a model's arguments as JSON. Return `text` unchanged if it is malformed."""
    try:
        return from_json(text.strip() or "{}")
    except ValueError:
        return text


def build_from_function(
    tool_name: str, func: Callable[..., object], arg_types: Mapping[str, object], descriptions: Mapping[str, str]
) -> ToolParameters:
    """Build one field per parameter of `func`. A model cannot set the keywords bound by `functools.partial`."""
    bound_keywords = func.keywords if isinstance(func, partial) else {}
    signature = get_tool_signature(tool_name, func)
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in bound_keywords]
    kinds = [parameter.kind for parameter in parameters]
    if kinds == [inspect.Parameter.VAR_POSITIONAL]:
        raise SignatureError(
            f"Tool {tool_name!r} takes only *{parameters[0].name}, which a model cannot pass. Use a list parameter."
        )
    fields = []
    defaults = {}
    for parameter in filter(is_named_parameter, parameters):
        annotation = arg_types.get(parameter.name) or _resolve_parameter_type(tool_name, func, parameter)
        fields.append(_build_field(parameter, annotation, descriptions.get(parameter.name, "")))
        defaults[parameter.name] = parameter.default
    allows_extra = not bound_keywords and inspect.Parameter.VAR_KEYWORD in kinds
    return ToolParameters(tool_name, fields, defaults=defaults, allows_extra=allows_extra)


def _resolve_parameter_type(tool_name: str, func: Callable[..., object], parameter: inspect.Parameter) -> object:
    if parameter.annotation is parameter.empty:
        return Any
    try:
        return resolve_annotation(parameter.annotation, func)
    except NameError as error:
        raise SignatureError(
            f"Tool {tool_name!r} cannot resolve the type of {parameter.name!r} ({error}). "
            f"Define it at module level, or pass Tool(..., arg_types={{{parameter.name!r}: TYPE}})."
        ) from None


def _build_field(parameter: inspect.Parameter, annotation: Any, description: str) -> Field:
    default = parameter.default
    description = description or _find_description(annotation, default)
    if isinstance(default, FieldInfo):
        if default.metadata:
            annotation = Annotated[annotation, *default.metadata]
        factory = None if default.is_required() else partial(default.get_default, call_default_factory=True)
        return Field(parameter.name, annotation, description, default_factory=factory)
    if default is parameter.empty:
        return Field(parameter.name, annotation, description)
    if default is None and annotation is not Any:  # The schema includes this default, so a model may pass it.
        annotation = Union[annotation, None]  # noqa: UP007 (not every annotation supports `|`)
    return Field(parameter.name, annotation, description, default_factory=get_omitted_marker)


def _find_description(annotation: object, default: object) -> str:
    """Return the description in a pydantic `Field`, or else the first string in `Annotated` metadata."""
    metadata = getattr(annotation, "__metadata__", ())
    for item in (*metadata, default):
        if isinstance(item, FieldInfo) and item.description:
            return item.description
    return next((item for item in metadata if isinstance(item, str)), "")


def build_from_schema(
    tool_name: str, schema: JsonObject, arg_types: Mapping[str, object], descriptions: Mapping[str, str]
) -> ToolParameters:
    """Build fields from an object schema. Types, enums and bounds are validated; nested objects are not."""
    fields = []
    properties = {}
    for name, subschema in schema.get("properties", {}).items():
        if subschema is False:  # the argument is forbidden
            continue
        if subschema is True:
            subschema = {}
        if not isinstance(subschema, Mapping):
            raise SignatureError(
                f"Argument {name!r} of tool {tool_name!r} must have a schema such as {{'type': 'string'}}, "
                f"got {subschema!r}."
            )
        properties[name] = dict(subschema)
        if name in descriptions:
            properties[name]["description"] = descriptions[name]
        constraints = {
            constraint: subschema[keyword]
            for keyword, constraint in _CONSTRAINTS_BY_KEYWORD.items()
            if type(subschema.get(keyword)) in (int, float)
        }
        field = Field(name, arg_types.get(name) or _infer_python_type(subschema), constraints=constraints)
        if name not in schema.get("required", ()):
            field = replace(field, default_factory=get_omitted_marker)
        fields.append(field)
    return ToolParameters(
        tool_name,
        fields,
        declared_schema={"type": "object", **schema, "properties": properties},
        allows_extra=_allows_unlisted_arguments(schema),
    )


def _allows_unlisted_arguments(schema: JsonObject) -> bool:
    """Return whether a call may have arguments outside `properties`. Otherwise, one is reported as a misspelling."""
    if "additionalProperties" in schema:
        return schema["additionalProperties"] is not False or "patternProperties" in schema
    if any(keyword in schema for keyword in _ARGUMENT_DEFINING_KEYWORDS):
        return True
    return schema.get("type") == "object" and "properties" not in schema


def _infer_python_type(schema: object) -> object:
    if not isinstance(schema, Mapping):
        return Any
    json_type = schema.get("type")
    if schema.get("enum") and all(isinstance(choice, str | int | None) for choice in schema["enum"]):
        return Literal[*schema["enum"]]
    if isinstance(json_type, list):
        return _infer_python_type({"anyOf": [{**schema, "type": member} for member in json_type]})
    if schema.get("anyOf"):
        members = [_infer_python_type(member) for member in schema["anyOf"]]
        return Any if Any in members else reduce(operator.or_, members)
    if json_type == "array":
        return list[_infer_python_type(schema.get("items"))]  # type: ignore[misc]
    if json_type == "object":
        return dict[str, Any]
    return _JSON_TYPES.get(str(json_type), Any)
