"""Snapshots of user values: copies that later mutations do not affect, and a JSON encoding that cannot fail."""

import copy
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from declaim.core.example import Example
from declaim.core.metadata import ToolResult
from declaim.core.serialization import to_json_value

MAX_DEPTH = 64  # the recursion limit for a value that the JSON encoder rejected

_IMMUTABLE_TYPES = frozenset({str, int, float, bool, bytes, type(None)})
_set_dict, _set_fields_set, _set_extra, _set_private = (
    vars(BaseModel)[slot].__set__
    for slot in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)


def snapshot_value(value: object) -> Any:
    """Deep-copy containers, examples, dataclasses and pydantic models. Other objects are shared.

    `copy.deepcopy` is ten times slower, and would also copy clients, files and any other argument of a module.
    """
    if type(value) in _IMMUTABLE_TYPES:
        return value
    try:
        return _copy_value(value)
    except Exception:  # noqa: BLE001 - a reference cycle, or a user class whose copy hook raises
        return _format_placeholder(value)


def snapshot_fields(values: Mapping[str, object]) -> dict[str, Any]:
    """Return a dict with a snapshot of each of `values`."""
    copied = {**values}
    for name, value in copied.items():
        if type(value) not in _IMMUTABLE_TYPES:
            copied[name] = snapshot_value(value)
    return copied


def snapshot_result(result: ToolResult) -> ToolResult:
    """Return a copy of `result` with snapshots of its arguments and value."""
    return replace(result, arguments=snapshot_value(result.arguments), value=snapshot_value(result.value))


def _copy_value(value: object) -> object:
    return _get_copier(type(value))(value)


def _copy_list(values: Iterable[object]) -> list[object]:
    return [value if type(value) in _IMMUTABLE_TYPES else _get_copier(type(value))(value) for value in values]


def _copy_dict[K](values: Mapping[K, object]) -> dict[K, object]:
    copied = {**values}
    for key, value in values.items():
        if type(value) not in _IMMUTABLE_TYPES:
            copied[key] = _get_copier(type(value))(value)
    return copied


def _copy_instance_dict(model: Example | BaseModel) -> object:
    copied = model.__copy__()
    state = copied.__dict__
    for name, value in state.items():
        if type(value) not in _IMMUTABLE_TYPES:
            state[name] = _copy_value(value)
    return copied


def _copy_pydantic_model(model: BaseModel) -> BaseModel:
    # `BaseModel.__copy__` is slow, and would dominate the cost of capturing a typed reply.
    copied = object.__new__(type(model))
    _set_dict(copied, _copy_dict(model.__dict__))
    _set_fields_set(copied, model.__pydantic_fields_set__.copy())
    _set_extra(copied, None)
    _set_private(copied, None)
    return copied


def _copy_dataclass(instance: Any) -> object:
    copied = copy.copy(instance)
    for field in fields(copied):
        object.__setattr__(copied, field.name, _copy_value(getattr(copied, field.name)))
    return copied


def _select_copier(value_type: type) -> Callable[[Any], object]:
    if issubclass(value_type, list):
        return _copy_list
    if issubclass(value_type, dict):
        return _copy_dict
    if issubclass(value_type, tuple):
        constructor = getattr(value_type, "_make", tuple)
        return lambda values: constructor(_copy_list(values))
    if issubclass(value_type, Example):
        return _copy_instance_dict
    if issubclass(value_type, BaseModel):
        has_extra_state = (
            value_type.__pydantic_root_model__
            or value_type.__private_attributes__
            or value_type.model_config.get("extra") == "allow"
        )
        return _copy_instance_dict if has_extra_state else _copy_pydantic_model
    if is_dataclass(value_type):
        return _copy_dataclass
    if issubclass(value_type, set | deque | bytearray):
        return copy.copy
    if issubclass(value_type, Iterator):
        return _format_placeholder  # serializing an iterator would consume it
    return lambda value: value


_get_copier: Callable[[type], Callable[[Any], object]] = lru_cache(maxsize=512)(_select_copier)


def _format_placeholder(value: object) -> str:
    # The repr of a client or a connection may contain a password.
    return f"<{type(value).__name__}>"


def _replace_unknown(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else _format_placeholder(value)


def _convert_non_json_value(value: object) -> object:
    return to_json_value(value, on_unknown=_replace_unknown, on_error=None, bytes_mode="base64")


def _encode_json(value: object) -> bytes:
    return to_json(value, fallback=_convert_non_json_value, bytes_mode="base64", inf_nan_mode="strings")


def encode_json_line(value: object) -> bytes:
    """Encode `value` as one line of JSON. A nested value with no JSON form is replaced by its type name."""
    try:
        return _encode_json(value)
    except Exception:  # noqa: BLE001 - a user's serializer may raise any exception
        return _encode_json(_sanitize_for_json(value, MAX_DEPTH))


def _sanitize_for_json(value: object, remaining_depth: int) -> object:
    if isinstance(value, str):
        return value.encode(errors="replace").decode()  # replaces lone surrogates
    if remaining_depth and isinstance(value, dict):
        return {
            _sanitize_for_json(str(key), 0): _sanitize_for_json(item, remaining_depth - 1)
            for key, item in value.items()
        }
    if remaining_depth and isinstance(value, list | tuple):
        return [_sanitize_for_json(item, remaining_depth - 1) for item in value]
    if remaining_depth and is_dataclass(value):
        return {
            field.name: _sanitize_for_json(getattr(value, field.name), remaining_depth - 1) for field in fields(value)
        }
    try:
        return from_json(_encode_json(value))
    except Exception:  # noqa: BLE001
        return _format_placeholder(value)


def make_picklable(value: object) -> Any:
    """Return `value` if it is picklable, and its JSON form otherwise."""
    if type(value) not in _IMMUTABLE_TYPES:
        try:
            pickle.dumps(value)
        except Exception:  # noqa: BLE001 - a user's pickle hook may raise any exception
            return _sanitize_for_json(value, MAX_DEPTH)
    return value
