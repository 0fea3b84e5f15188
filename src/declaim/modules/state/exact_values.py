"""A JSON encoding of demo values that bypasses validators and serializers.

It is used for a value whose ordinary JSON form would load as a different value. Decoding imports nothing: a class name
is looked up among the types that the signature declares, their subclasses, and a fixed table of scalar types.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from uuid import UUID

from pydantic import AnyHttpUrl, AnyUrl, BaseModel, ConfigDict, HttpUrl, TypeAdapter

from declaim.signatures.json_schema import build_type_adapter
from declaim.signatures.signature import Signature

EXACT_KEY = "$exact"
_COLLECTION_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (tuple, set, frozenset, deque)}
_SCALAR_TYPES = {
    cls.__name__: cls
    for cls in (date, datetime, time, timedelta, Decimal, UUID, Path, bytes, AnyUrl, AnyHttpUrl, HttpUrl)
}


@cache
def _get_scalar_adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_SCALAR_TYPES[name], config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))


def is_exact_value(data: object) -> bool:
    """Return whether `data` has the form that `ExactCodec.dump_value` writes."""
    return isinstance(data, dict) and data.keys() == {EXACT_KEY}


def _iterate_schema_classes(schema: object) -> Iterator[type]:
    if isinstance(schema, dict):
        if isinstance(schema.get("cls"), type):
            yield schema["cls"]
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for member in schema:
            yield from _iterate_schema_classes(member)


class ExactCodec:
    """Encodes and decodes the values of one signature's fields."""

    def __init__(self, signature: type[Signature]) -> None:
        self._signature = signature

    @cached_property
    def _classes_by_name(self) -> dict[str, Any]:
        schema = build_type_adapter("Demo", self._signature.fields).core_schema
        pending = deque(_iterate_schema_classes(schema))
        classes: dict[str, type] = {}
        while pending:
            cls = pending.popleft()
            is_supported = issubclass(cls, BaseModel | Enum) or dataclasses.is_dataclass(cls)
            if is_supported and cls.__name__ not in classes:
                classes[cls.__name__] = cls
                pending.extend(type.__subclasses__(cls))
        return classes

    def dump_value(self, value: object) -> dict[str, object]:
        """Encode `value`. Raises `TypeError` if it contains an object of an unsupported type."""
        return {EXACT_KEY: self._encode_member(value)}

    def load_value(self, data: dict[str, object]) -> object:
        """Decode the result of `dump_value`. Raises `ValueError` if it is corrupt or a class has changed."""
        try:
            return self._decode_member(data[EXACT_KEY])
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"its {EXACT_KEY} value is corrupt: {error!r}") from None

    def _encode_member(self, value: Any) -> object:
        cls = type(value)
        name = "Path" if isinstance(value, Path) else cls.__name__
        if value is None or cls in (str, int, float, bool):
            return value
        if cls is list:
            return [self._encode_member(member) for member in value]
        if cls is dict:
            return {"dict": [self._encode_member(list(entry)) for entry in value.items()]}
        if cls in _COLLECTION_TYPES.values():
            members = [self._encode_member(member) for member in value]
            return {name: sorted(members, key=repr) if cls in (set, frozenset) else members}
        if name in _SCALAR_TYPES and isinstance(value, _SCALAR_TYPES[name]):
            return {name: _get_scalar_adapter(name).dump_python(value, mode="json")}
        if self._classes_by_name.get(name) is not cls:
            raise TypeError(f"a {name} has no exact JSON form")
        if isinstance(value, Enum):
            return {"class": name, "value": self._encode_member(value.value)}
        fields = {field_name: self._encode_member(getattr(value, field_name)) for field_name in _get_field_names(cls)}
        encoded: dict[str, object] = {"class": name, "fields": fields}
        if isinstance(value, BaseModel):
            encoded["extra"] = self._encode_member(value.__pydantic_extra__)
            encoded["private"] = self._encode_member(value.__pydantic_private__)
        return encoded

    def _decode_member(self, data: Any) -> Any:
        if isinstance(data, list):
            return [self._decode_member(member) for member in data]
        if not isinstance(data, dict):
            return data
        if "class" in data:
            return self._decode_instance(data)
        ((name, content),) = data.items()
        if name in _SCALAR_TYPES:
            return _get_scalar_adapter(name).validate_python(content)
        collection_type = dict if name == "dict" else _COLLECTION_TYPES[name]
        return collection_type(self._decode_member(content))

    def _decode_instance(self, data: dict[str, Any]) -> object:
        cls = self._classes_by_name[data["class"]]
        if issubclass(cls, Enum):
            return cls(self._decode_member(data["value"]))
        if data["fields"].keys() != set(_get_field_names(cls)):
            raise ValueError(f"{cls.__name__} had the fields {list(data['fields'])}, and has {_get_field_names(cls)}")
        attributes = {name: self._decode_member(data["fields"][name]) for name in _get_field_names(cls)}
        if issubclass(cls, BaseModel):  # `model_construct` would run `model_post_init` again
            attributes["__pydantic_fields_set__"] = set(attributes)
            if not cls.__pydantic_root_model__:
                attributes["__pydantic_extra__"] = self._decode_member(data["extra"])
                attributes["__pydantic_private__"] = self._decode_member(data["private"])
        instance = object.__new__(cls)
        for name, value in attributes.items():
            object.__setattr__(instance, name, value)
        return instance


def _get_field_names(cls: Any) -> list[str]:
    if issubclass(cls, BaseModel):
        return list(cls.model_fields)
    return [field.name for field in dataclasses.fields(cls)]
