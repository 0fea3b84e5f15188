"""Validate request bodies against the official SDKs' types. Unlike the SDKs, this rejects unknown keys."""

from collections.abc import Iterable, Mapping
from functools import cache
from types import NoneType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict  # the SDKs use typing_extensions.TypedDict


def validate_request_body(api, body):
    if api == "gemini":
        _validate_gemini_body(body)
    else:
        errors = _find_errors(body, _get_param_types(api)[bool(body.get("stream"))], "body")
        assert not errors, "\n".join(errors)


def _get_param_types(api):
    if api == "anthropic":
        from anthropic.types import message_create_params as params

        return params.MessageCreateParamsNonStreaming, params.MessageCreateParamsStreaming
    if api == "responses":
        from openai.types.responses import response_create_params as params

        return params.ResponseCreateParamsNonStreaming, params.ResponseCreateParamsStreaming
    from openai.types.chat import completion_create_params as params

    return params.CompletionCreateParamsNonStreaming, params.CompletionCreateParamsStreaming


def _validate_gemini_body(body):
    import json

    from google.genai import types
    from pydantic import TypeAdapter

    fields = {
        "contents": list[types.Content],
        "systemInstruction": types.Content,
        "generationConfig": types.GenerationConfig,
        "tools": list[types.Tool],
        "toolConfig": types.ToolConfig,
        "safetySettings": list[types.SafetySetting],
    }
    assert body["contents"] and body.keys() <= fields.keys()
    for name, value in body.items():
        TypeAdapter(fields[name]).validate_json(json.dumps(value))


@cache
def _get_hints(annotation):
    return get_type_hints(annotation, include_extras=True)


def _find_errors(value, annotation, path):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation in (Any, object):
        return []
    if hasattr(annotation, "__value__"):  # a named alias
        return _find_errors(value, annotation.__value__, path)
    if origin in (Required, NotRequired, Annotated):
        return _find_errors(value, arguments[0], path)
    if origin is Union:
        member_errors = [_find_errors(value, member, path) for member in arguments]
        return (
            [] if [] in member_errors else max(member_errors, key=lambda errors: (errors[0].count("."), -len(errors)))
        )
    if is_typeddict(annotation) and isinstance(value, dict):
        return _find_object_errors(value, _get_hints(annotation), path)
    if origin is Literal:
        is_valid = value in arguments
    elif origin and issubclass(origin, Mapping) and isinstance(value, dict):
        return [error for key, item in value.items() for error in _find_errors(item, arguments[1], f"{path}.{key}")]
    elif origin and issubclass(origin, Iterable) and not issubclass(origin, Mapping) and isinstance(value, list):
        return [
            error for index, item in enumerate(value) for error in _find_errors(item, arguments[0], f"{path}.{index}")
        ]
    else:
        is_valid = type(value) is (annotation or NoneType) or (annotation is float and type(value) is int)
    return [] if is_valid else [f"{path}: {value!r:.80} is not {annotation}"]


def _find_object_errors(value, hints, path):
    errors = [f"{path}.{key} is unknown" for key in value.keys() - hints.keys()]
    for key, annotation in hints.items():
        if key in value:
            errors += _find_errors(value[key], annotation, f"{path}.{key}")
        elif get_origin(annotation) is Required:
            errors.append(f"{path}.{key} is missing")
    return errors
