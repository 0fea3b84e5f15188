"""Coercers for sequences, dicts and `Any`."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, MappingView, Sequence
from typing import Any

from declaim.signatures.coercion.lenient_json import MalformedJsonError, UnquotedText, add_entry, parse_json
from declaim.signatures.coercion.scalars import (
    JSON_NUMBER,
    BooleanCoercer,
    ChoiceCoercer,
    Coercer,
    CoercionError,
    CoercionProblem,
    CoercionState,
    DateTimeCoercer,
    NumberCoercer,
    StringCoercer,
    to_builtin,
)
from declaim.signatures.coercion.text_parsers import (
    extract_json,
    parse_key_value_lines,
    parse_list_items,
    strip_code_fence,
)

MAX_PROBLEMS = 20
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}


def coerce_all(entries: Iterable[tuple[Any, Coercer, object]], state: CoercionState) -> list[object]:
    """Coerce each (path step, coercer, value) entry. Raises one error with the problems of all entries."""
    values = []
    problems: list[CoercionProblem] = []
    for step, coercer, value in entries:
        try:
            values.append(coercer.coerce_value(value, state))
        except CoercionError as error:
            problems += error.prefix_paths(step)
            if len(problems) >= MAX_PROBLEMS:
                break
    if problems:
        raise CoercionError(problems=problems)
    return values


def decode_json_container(coercer: Coercer, value: object, state: CoercionState) -> object:
    """Return the JSON object or array in a string. Any other value is returned unchanged."""
    if not isinstance(value, str):
        return value
    try:
        container = extract_json(value.strip())
        if container is None and value.startswith('"') and isinstance(value, UnquotedText):
            container = extract_json(parse_json(value))
    except MalformedJsonError as error:
        if value.startswith('"'):
            return value
        raise CoercionError(f"expected {coercer.expected}, but {error.reason}") from None
    if container is None:
        return value
    if not isinstance(value, UnquotedText):
        state.record_coercion("json_in_string", coercer, value)
    elif value[0] not in "[{" or value[-1] not in "]}":
        state.record_coercion("json_in_text", coercer, value)
    return container


def decode_mapping(coercer: Coercer, value: object, state: CoercionState) -> object:
    """Decode a string as `decode_json_container` does, or as `key: value` lines."""
    value = decode_json_container(coercer, value, state)
    if isinstance(value, UnquotedText) and (mapping := parse_key_value_lines(value)):
        state.record_coercion("object_from_lines", coercer, value)
        return mapping
    return value


def normalize_key(key: object) -> str:
    """Normalize a key by removing case and separators."""
    return re.sub(r"[\W_]+", "", str(key)).casefold()


def can_wrap_answer(key: object) -> bool:
    """Return whether the value of this unknown key can be the answer itself."""
    return not re.search(
        "error|example|format|template|input|schema|default|previous|draft|wrong|incorrect|reject", normalize_key(key)
    )


class AnyCoercer(Coercer):
    """Coerces to `Any`: unquoted text becomes the JSON value that it denotes."""

    accepts_any_string = True

    def convert_value(self, value: object, state: CoercionState) -> object:
        if state.exact:
            return value
        if isinstance(value, UnquotedText):
            return self._convert_unquoted(value, state)
        if type(value) is list:
            return coerce_all(((index, self, item) for index, item in enumerate(value)), state)
        if isinstance(value, dict):
            items = coerce_all(((key, self, item) for key, item in value.items()), state)
            return dict(zip(value, items, strict=True))
        return value

    def _convert_unquoted(self, text: UnquotedText, state: CoercionState) -> object:
        if number_match := re.fullmatch(JSON_NUMBER, text):
            return NumberCoercer(float if number_match.lastindex else int).coerce_value(text, state)
        if text in _CONSTANTS:
            return _CONSTANTS[text]
        if re.fullmatch(r"-?\d++(_\d++)+|-?\.\d++", text):
            return NumberCoercer(float if "." in text else int).coerce_value(text, state)
        content = strip_code_fence(text)
        if content.startswith(("{", "[")):
            try:
                return self.coerce_value(parse_json(content), state)
            except MalformedJsonError as error:
                if re.match(r"""\[?\s*+\{?\s*+["']""", content):
                    raise CoercionError(f"expected a JSON value, but {error.reason}") from None
        return str(text)


class SequenceCoercer(Coercer):
    """Coerces to a list, set or tuple: the `positional` items first, then any number of `variadic` items."""

    expected = "a JSON array"

    def __init__(self, sequence_type: type, variadic: Coercer | None, positional: Sequence[Coercer] = ()) -> None:
        self.sequence_type = sequence_type
        self.variadic = variadic
        self.positional = positional
        self.needs_strict_check = any(coercer and coercer.needs_strict_check for coercer in (variadic, *positional))

    def is_strict_safe(self, value: object) -> bool:
        if not isinstance(value, list | tuple | set | frozenset):
            return True
        if self.variadic and not self.positional:
            return all(map(self.variadic.is_strict_safe, value))
        return all(coercer.is_strict_safe(item) for _, coercer, item in self._assign_coercers(value))

    def _assign_coercers(self, items: Iterable[object]) -> Iterator[tuple[int, Coercer, object]]:
        for index, item in enumerate(items):
            if index < len(self.positional):
                yield index, self.positional[index], item
            else:
                yield index, self.variadic or Coercer(), item

    def convert_value(self, value: object, state: CoercionState) -> Sequence[object]:
        raw_items = self._extract_items(to_builtin(value), state)
        items = coerce_all(self._assign_coercers(raw_items), state)
        # A union selects its member by this type. A set of models cannot be built before the models are validated.
        return tuple(items) if self.sequence_type is tuple else items

    def _extract_items(self, value: object, state: CoercionState) -> Iterable[object]:
        if isinstance(value, list | tuple | set | frozenset | deque | range | MappingView | Iterator):
            return value  # type: ignore[return-value]
        if state.exact:
            raise CoercionError(f"expected a {self.sequence_type.__name__}, got {type(value).__name__}")
        try:
            value = decode_json_container(self, value, state)
        except CoercionError:
            if not re.match(r"\(?\w+[.)] ", str(value)):  # `(1) Rinse` begins a numbered list, not a tuple
                raise
        if isinstance(value, list):
            return value
        if isinstance(value, dict) and len(value) == 1:
            [(key, inner)] = value.items()
            if (
                isinstance(inner, list)
                and can_wrap_answer(key)
                and not (self.variadic and self.variadic.find_member(key))
            ):
                state.flags.append("envelope")
                return inner
        if isinstance(value, dict) and self.variadic and any(map(self.variadic.find_member, value)):
            state.flags.append("single_item")
            return [value]
        coercers = [coercer for coercer in (self.variadic, *self.positional) if coercer]
        is_free_text = not all(
            isinstance(coercer, NumberCoercer | BooleanCoercer | ChoiceCoercer | DateTimeCoercer)
            for coercer in coercers
        )
        if isinstance(value, str) and (items := parse_list_items(value, is_free_text=is_free_text)):
            state.flags.append("list_from_text")
            return items
        raise self.make_error(value)


class DictCoercer(Coercer):
    """Coerces to a dict."""

    expected = "a JSON object"

    def __init__(self, key_coercer: Coercer, value_coercer: Coercer) -> None:
        self.key_coercer = key_coercer
        self.value_coercer = value_coercer
        self._has_string_keys = isinstance(key_coercer, StringCoercer | AnyCoercer)
        self.needs_strict_check = value_coercer.needs_strict_check or not self._has_string_keys

    def is_strict_safe(self, value: object) -> bool:
        if not isinstance(value, dict):
            return True
        # Two spellings of one key, such as "1" and "01", would overwrite each other.
        keys_are_safe = self._has_string_keys or all(
            type(key) is not str and self.key_coercer.is_strict_safe(key) for key in value
        )
        return keys_are_safe and all(map(self.value_coercer.is_strict_safe, value.values()))

    def convert_value(self, value: object, state: CoercionState) -> dict[object, object]:
        mapping = decode_mapping(self, value, state)
        if not isinstance(mapping, Mapping):
            raise self.make_error(mapping)
        keys = coerce_all(((key, self.key_coercer, self._unquote_key(key)) for key in mapping), state)
        entries: dict[object, object] = {}
        for key, item in zip(keys, mapping.values(), strict=True):
            add_entry(entries, tuple(key) if isinstance(key, list) else key, item)
        items = coerce_all(((key, self.value_coercer, item) for key, item in entries.items()), state)
        return dict(zip(entries, items, strict=True))

    def _unquote_key(self, key: object) -> object:
        # JSON quotes every key, so the quotes do not imply that the key is a string.
        if type(key) is str and not self.key_coercer.accepts_any_string:
            return UnquotedText(key)
        return key
