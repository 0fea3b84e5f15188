"""A module's request and response bodies, and the OpenAPI document that describes them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import JsonValue
from pydantic_core import to_json

from declaim.core.errors import InputError
from declaim.core.example import Example, Prediction, metadata_of
from declaim.core.serialization import reject_unknown, to_json_value
from declaim.modules.introspection import get_module_interface
from declaim.modules.module import Module
from declaim.serving.errors import create_input_error
from declaim.signatures.fields import Field
from declaim.signatures.validator import FieldSetValidator

CONFIDENCE_KEY = "_confidence"  # a signature's field name cannot start with an underscore
CONVERSATION_KEY = "_conversation"


def encode_json(value: object) -> bytes:
    """Encode `value` without agent trajectories. Raises `ValueError` if part of it has no JSON form."""
    data = to_json_value(value, on_unknown=reject_unknown, on_error=None, get_fields=_get_public_fields)
    return to_json(data, inf_nan_mode="strings")


def _get_public_fields(example: Example) -> dict[str, object]:
    return {name: value for name, value in vars(example).items() if name != "trajectory"}


def _format_confidences(prediction: Prediction, names: Iterable[str]) -> dict[str, object]:
    """Return the confidence of each measured field among `names`, with the probabilities of a label field."""
    fields = metadata_of(prediction).fields
    if not isinstance(fields, dict):  # Measured fields are a dict. Reading a lazy mapping parses the reply again.
        return {}
    confidences: dict[str, object] = {}
    for name in names:
        metadata = fields.get(name)
        if metadata is None or metadata.confidence is None:
            continue
        entry: dict[str, object] = {"confidence": metadata.confidence}
        if metadata.probabilities is not None:
            # Pairs, because a label can be a number, a boolean or null, which a JSON key cannot be.
            entry["probabilities"] = list(metadata.probabilities.items())
        confidences[name] = entry
    return confidences


def _describe_object(**properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _describe_json_content(schema_name: str) -> dict[str, object]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema_name}"}}}


def _describe_response(description: str, schema_name: str = "Error") -> dict[str, object]:
    return {"description": description, "content": _describe_json_content(schema_name)}


def _describe_post(operation_id: str, summary: str, schema_name: str) -> dict[str, object]:
    body = {"required": True, "content": _describe_json_content(schema_name)}
    return {"post": {"operationId": operation_id, "summary": summary, "requestBody": body, "responses": _RESPONSES}}


_STRING = {"type": "string"}
_SHARED_SCHEMAS = {
    "Error": _describe_object(error=_describe_object(type=_STRING, message=_STRING)),
    "Approval": _describe_object(approval=_describe_object(id=_STRING, tool=_STRING, arguments={"type": "object"})),
    "Decision": {
        **_describe_object(id=_STRING, approved={"type": "boolean"}, reason=_STRING, arguments={"type": "object"}),
        "required": ["id", "approved"],
        "additionalProperties": False,
    },
}
_CONFIDENCE_SCHEMA = {
    "type": "object",
    "description": "By output name, for the outputs whose confidence was measured.",
    "additionalProperties": {
        "type": "object",
        "properties": {
            "confidence": {"type": "number"},
            "probabilities": {"type": "array", "items": {"type": "array", "prefixItems": [{}, {"type": "number"}]}},
        },
        "required": ["confidence"],
    },
}
_CONVERSATION_SCHEMA = {
    "description": "True to start a conversation, or the id of one to continue.",
    "anyOf": [{"const": True}, _STRING],
}
_DELETE_CONVERSATION = {
    "operationId": "delete_conversation",
    "parameters": [{"name": "id", "in": "path", "required": True, "schema": _STRING}],
    "responses": {"204": {"description": "The conversation was deleted."}},
}
_RESPONSES = {
    "200": {
        "description": "The outputs, or a stream of events that ends with them.",
        "content": {
            **_describe_json_content("Outputs"),
            "text/event-stream": {"schema": _describe_object(event=_STRING, data=_STRING)},
        },
    },
    "202": _describe_response("A tool call requires approval. Send the decision to /resume.", "Approval"),
    "413": _describe_response("The body is too large."),
    "422": _describe_response("An input is missing, unknown or of the wrong type."),
    "429": _describe_response("Too many runs are in progress."),
    "default": _describe_response("The request was rejected, or the run failed."),
}
_METRICS = {"operationId": "metrics", "responses": {"200": {"description": "Metrics in the Prometheus text format."}}}
_HEALTH_CHECK = {"operationId": "healthz", "security": [], "responses": {"200": {"description": "The server is up."}}}


class ServiceSchema:
    """The request and response types of a served module."""

    def __init__(self, module: Module) -> None:
        self._title = getattr(module, "name", None) or type(module).__name__
        self._interface = get_module_interface(module)
        self._inputs = self._create_validator(self._interface.inputs)
        self._outputs = self._create_validator(self._interface.outputs)

    def _create_validator(self, fields: Mapping[str, Field]) -> FieldSetValidator:
        # An alias names a field in the prompt only. Clients use the field's own name.
        return FieldSetValidator(self._title, [replace(field, alias=None) for field in fields.values()])

    def parse_arguments(self, body: Mapping[str, JsonValue]) -> dict[str, object]:
        """Validate a request body, and return the module's keyword arguments. Raises `HttpError`."""
        try:
            validated = self._inputs.validate(body)
        except InputError as error:
            raise create_input_error(error.failures, str(error)) from None
        if self._interface.validates_inputs:
            return dict(body)  # the module validates again, and a transforming validator must apply only once
        return {name: validated[name] for name in body}

    def format_result(self, result: object) -> dict[str, object]:
        """Return the response body for the module's return value."""
        if not isinstance(result, Example):
            name = list(self._interface.outputs)[-1] if self._interface.declares_outputs else "result"
            return {name: result}
        if self._interface.declares_outputs:
            body = {name: result[name] for name in self._interface.outputs}
        else:
            body = _get_public_fields(result)
        if isinstance(result, Prediction) and (confidences := _format_confidences(result, body)):
            body[CONFIDENCE_KEY] = confidences
        return body

    def build_openapi(self, *, root_path: str, requires_token: bool, history_name: str | None) -> dict[str, object]:
        """Build the OpenAPI document of an app that is mounted at `root_path`.

        Args:
            root_path: The path prefix of the app.
            requires_token: Whether clients must send a bearer token.
            history_name: The input that conversations fill, or None if they are disabled.
        """
        schemas = self._build_component_schemas()
        conversation_paths = {}
        if history_name:
            conversation_paths["/conversations/{id}"] = {"delete": _DELETE_CONVERSATION}
            inputs = schemas["Inputs"]
            inputs["properties"][CONVERSATION_KEY] = _CONVERSATION_SCHEMA
            inputs["required"] = [name for name in inputs.get("required", ()) if name != history_name]
            schemas["Outputs"].setdefault("properties", {})[CONVERSATION_KEY] = _STRING
        return {
            "openapi": "3.1.0",
            "info": {"title": self._title, "version": "1"},
            "servers": [{"url": root_path or "/"}],
            "security": [{"token": []}] if requires_token else [],
            "paths": {
                "/run": _describe_post("run", "Run the program", "Inputs"),
                "/stream": _describe_post("stream", "Run the program, as server-sent events", "Inputs"),
                "/resume": _describe_post("resume", "Approve or decline a tool call", "Decision"),
                "/healthz": {"get": _HEALTH_CHECK},
                "/metrics": {"get": _METRICS},
                **conversation_paths,
            },
            "components": {
                "schemas": schemas,
                "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            },
        }

    def _build_component_schemas(self) -> dict[str, Any]:
        schemas: dict[str, Any] = dict(_SHARED_SCHEMAS)
        for name, validator in (("Inputs", self._inputs), ("Outputs", self._outputs)):
            schema = json.loads(
                json.dumps(validator.json_schema).replace('"#/$defs/', f'"#/components/schemas/{name}.')
            )
            schemas[name] = schema
            for definition_name, definition in schema.pop("$defs", {}).items():
                schemas[f"{name}.{definition_name}"] = definition
            if name == "Outputs":
                schema["properties"][CONFIDENCE_KEY] = _CONFIDENCE_SCHEMA
        if not self._interface.declares_outputs:
            schemas["Outputs"] = {"type": "object", "description": "The result's fields, or its value as `result`."}
        return schemas
