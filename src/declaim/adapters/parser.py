"""Parsing of reply text into typed values. A well-formed reply takes a fast path that skips the lenient parser."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

from pydantic_core import to_json

from declaim.adapters.markers import (
    COMPLETED_MARKER,
    MARKER_PATTERN,
    count_fences,
    format_marker,
    is_placeholder,
    iter_strings,
    trim_body,
)
from declaim.core.errors import AdapterParseError, FieldFailure
from declaim.core.metadata import FieldMetadata
from declaim.signatures.coercion.lenient_json import UnquotedText, parse_json, parse_valid_json
from declaim.signatures.validator import LENGTH_EXCEEDED_REASON, MAX_LENGTH, FieldSetValidator, FlagsByField

_EMPTY: Mapping[str, Any] = MappingProxyType({})


@dataclass(slots=True)
class ParsedReply:
    """A parsed reply: the typed output values, the metadata of each field, and any inline reasoning text."""

    values: dict[str, Any]
    fields: Mapping[str, FieldMetadata]
    thinking: str = ""


class _LazyFieldMetadata(Mapping[str, FieldMetadata]):
    """Field metadata that is built on first access. `source` is a JSON object's text, or raw texts by field name."""

    __slots__ = ("_cache", "_flags", "_record", "_source")

    def __init__(
        self, record: FieldSetValidator, source: str | dict[str, str], flags: Mapping[str, tuple[str, ...]]
    ) -> None:
        self._record = record
        self._source = source
        self._flags = flags
        self._cache: dict[str, FieldMetadata] | None = None

    def _get_all(self) -> dict[str, FieldMetadata]:
        if self._cache is None:
            raw_texts = self._get_raw_texts()
            metadata = {}
            for name in self._record.fields:
                if name in raw_texts:
                    metadata[name] = FieldMetadata(raw_texts[name], self._flags.get(name, ()))
                else:
                    metadata[name] = FieldMetadata("", ("default",))
            self._cache = metadata
        return self._cache

    def _get_raw_texts(self) -> dict[str, str]:
        if not isinstance(self._source, str):
            return self._source
        from declaim.adapters.lenient_parser import get_raw_text

        data = parse_json(self._source)
        return {name: get_raw_text(data, field.key) for name, field in self._record.fields.items() if field.key in data}

    def __getitem__(self, name: str) -> FieldMetadata:
        return self._get_all()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._record.fields)

    def __len__(self) -> int:
        return len(self._record.fields)

    def __repr__(self) -> str:
        return repr(self._get_all())

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (self._get_all(),)


def parse_reply(
    record: FieldSetValidator,
    text: str,
    *,
    prefer: Literal["json", "markers"],
    input_keys: Collection[str] = (),
    inputs: Mapping[str, object] = _EMPTY,
) -> ParsedReply:
    """Parse a reply in either format. Raises `AdapterParseError` if it has no valid value for each field.

    Args:
        record: The validator of the output fields.
        text: The text of the reply.
        prefer: The format that the prompt requested.
        input_keys: The keys of the input fields, which are ignored if the reply contains them.
        inputs: The input values. An echo of one is never parsed as the answer.
    """
    try:
        if len(text) > MAX_LENGTH:
            raise _make_parse_error(record, LENGTH_EXCEEDED_REASON)
        parsed = None
        if prefer == "json" and text.startswith("{"):
            parsed = _parse_json(record, text)
        elif prefer == "markers" and text.startswith("[["):
            parsed = _parse_markers(record, text, inputs)
        if parsed is None:
            parsed = _parse_leniently(record, text, prefer, input_keys, inputs)
        if '"{' in text or '"<' in text:
            _reject_placeholders(record, text, parsed.values)
        return parsed
    except AdapterParseError as error:
        message = f"The reply for {record.name} cannot be used. {error}. The reply began: {text[:200]!r}"
        raise AdapterParseError(message, failures=error.failures, raw=text) from None


def is_field_placeholder(value: object, key: str) -> bool:
    """Return whether `value` is the template placeholder `{key}` or `<key>`."""
    return type(value) is str and value in (f"{{{key}}}", f"<{key}>")


def _reject_placeholders(record: FieldSetValidator, text: str, values: Mapping[str, Any]) -> None:
    """Raise `AdapterParseError` for an unfilled template, such as `{"answer": "{answer}"}`."""
    for name, field in record.fields.items():
        if not is_field_placeholder(values[name], field.key):
            continue
        if re.search(rf'"{re.escape(field.key)}"\s*+:\s*+"{re.escape(values[name])}"', text):
            failure = FieldFailure(name, name, f"expected a value, got the placeholder {values[name]!r}")
            raise AdapterParseError(str(failure), failures=[failure])


def _parse_json(record: FieldSetValidator, text: str, context_flags: tuple[str, ...] = ()) -> ParsedReply | None:
    """Parse a valid JSON object with the expected keys, or return None. `context_flags` is added to each field."""
    values = record.try_validate_strict_json(text)
    if values is not None:
        uniform_flags = dict.fromkeys(values, context_flags) if context_flags else _EMPTY
        return ParsedReply(values, _LazyFieldMetadata(record, text, uniform_flags))
    data = parse_valid_json(text)
    if type(data) is not dict or list(data) != [field.key for field in record.fields.values()]:
        return None
    if any(type(value) is dict and key in value for key, value in data.items()):
        return None  # the value may be wrapped in its own key
    values, flags = record.coerce_with_flags(dict(zip(record.fields, data.values(), strict=True)))
    flags = {name: context_flags + field_flags for name, field_flags in flags.items()}
    return ParsedReply(values, _LazyFieldMetadata(record, text, flags))


class _MarkerFormat:
    """The structure of a well-formed marker reply for one record."""

    def __init__(self, record: FieldSetValidator) -> None:
        shapes = [member.coercer for member in record.coercer.members.values()]
        keys = [field.key for field in record.fields.values()]
        self.markers = [*map(format_marker, keys), COMPLETED_MARKER]
        self.names = list(zip(record.fields, keys, strict=True))
        self.all_text = all(shape.is_raw_text and shape.accepts_any_string for shape in shapes)
        # A field that accepts both strings and other types needs its coercer to choose between them.
        self.is_json = all(shape.is_raw_text or not shape.accepts_any_string for shape in shapes)
        self.members = [(to_json(key).decode(), shape.is_raw_text) for key, shape in zip(keys, shapes, strict=True)]

    def format_json(self, raw: dict[str, str]) -> str:
        """Join the section texts in `raw` into one JSON object, quoting those of string fields."""
        members = [
            f"{key}:{to_json(text).decode() if is_string else text}"
            for (key, is_string), text in zip(self.members, raw.values(), strict=True)
        ]
        return "{" + ",".join(members) + "}"


def _parse_markers(record: FieldSetValidator, text: str, inputs: Mapping[str, object]) -> ParsedReply | None:
    """Parse a well-formed marker reply, or return None if the lenient parser is required."""
    marker_format: _MarkerFormat | None = record.derived_cache.get("markers")
    if marker_format is None:
        marker_format = record.derived_cache["markers"] = _MarkerFormat(record)
    parts = MARKER_PATTERN.split(text)
    if parts[1::2] != marker_format.markers or parts[0] or parts[-1].strip() or _contains_markers(inputs):
        return None
    raw = {}
    for index, (name, key) in enumerate(marker_format.names, 1):
        body = parts[2 * index]
        raw[name] = value = trim_body(body)
        if body[:1] != "\n" or body[-1] != "\n" or is_placeholder(value, key) or count_fences(body) % 2:
            return None
    values = None
    if marker_format.all_text:
        values = record.try_validate_strict(raw)
    elif marker_format.is_json:
        with suppress(ValueError):  # a lone surrogate cannot be encoded as JSON
            values = record.try_validate_strict_json(marker_format.format_json(raw))
    flags: FlagsByField = {}
    if values is None:
        if any(key.lower() in raw[name][:100].lower() for name, key in marker_format.names):
            return None  # the value may be wrapped in its own key
        values, flags = record.coerce_with_flags({name: UnquotedText(value) for name, value in raw.items()})
    return ParsedReply(values, _LazyFieldMetadata(record, raw, flags))


def _contains_markers(inputs: Mapping[str, object]) -> bool:
    for value in inputs.values():
        for text in (value,) if type(value) is str else iter_strings(value):
            if "#" in text and MARKER_PATTERN.search(text):
                return True
    return False


def _parse_leniently(
    record: FieldSetValidator, text: str, prefer: str, input_keys: Collection[str], inputs: Mapping[str, object]
) -> ParsedReply:
    from declaim.adapters.lenient_parser import LenientParser, UnparsableReplyError
    from declaim.adapters.thinking import split_thinking

    parser = LenientParser(record, input_keys, inputs)
    parts = split_thinking(record, text.removeprefix("\ufeff"))
    if parts is None:
        raise _make_parse_error(record, "it ends inside a block of thinking")
    thinking, answer = parts
    try:
        single_object = parser.find_single_object(answer)
        if single_object:
            source, is_entire_reply = single_object
            context_flags: tuple[str, ...] = () if prefer == "json" else ("other_format",)
            if not is_entire_reply:
                context_flags += ("json_in_text",)
            parsed = _parse_json(record, source, context_flags)
            if parsed:
                parsed.thinking = thinking
                return parsed
        parser.parse_text(answer.rstrip().lstrip("\r\n"), prefer)
    except UnparsableReplyError as error:
        raise _make_parse_error(record, str(error)) from None
    values, flags = record.coerce_with_flags(parser.values, failures=parser.failures)
    flags = {name: tuple(dict.fromkeys([*parser.flags[name], *field_flags])) for name, field_flags in flags.items()}
    return ParsedReply(values, _LazyFieldMetadata(record, parser.raw, flags), thinking)


def _make_parse_error(record: FieldSetValidator, reason: str) -> AdapterParseError:
    failures = [FieldFailure(name, name, f"not read from the reply: {reason}") for name in record.fields]
    return AdapterParseError(f"{', '.join(record.fields)}: not read from the reply: {reason}", failures=failures)
