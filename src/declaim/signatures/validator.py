"""The validator of a set of named fields, used for inputs, demos, replies and tool arguments.

Well-formed data is validated directly by pydantic in strict mode. Other data is coerced first. On both paths, a user's
validator runs once on each value. Failure reasons are sent to the model in the repair turn, so they are prompt text.
"""

import copy
import re
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from decimal import Decimal
from functools import cached_property
from typing import Any

from pydantic.json_schema import JsonSchemaValue
from pydantic_core import ErrorDetails, SchemaSerializer, ValidationError, from_json, to_json

from declaim.core.errors import AdapterParseError, FieldFailure, InputError
from declaim.signatures.coercion.compiler import compile_coercion_plan
from declaim.signatures.coercion.containers import MAX_PROBLEMS, decode_json_container
from declaim.signatures.coercion.lenient_json import (
    UnquotedText,
    add_entry,
    exceeds_max_depth,
    has_ambiguous_commas,
    has_ambiguous_escape,
)
from declaim.signatures.coercion.scalars import CoercionError, CoercionState, StringCoercer, ValuePath, describe_value
from declaim.signatures.fields import Field
from declaim.signatures.json_schema import (
    NONSTANDARD_CONSTRAINTS,
    FieldsAdapter,
    build_type_adapter,
    generate_json_schema,
)
from declaim.signatures.subclass_fields import add_subclass_fields

MAX_LENGTH = 2_000_000
LENGTH_EXCEEDED_REASON = f"it is longer than the limit of {MAX_LENGTH:,} characters"
_UNDERFLOW_EXPONENT = re.compile(r"-(?<=\d[eE]-)\d{3}")

type FlagsByField = dict[str, tuple[str, ...]]


class FieldSetValidator:
    """Validates a signature's inputs or outputs, or a tool's parameters. Values are keyed by name, JSON by alias."""

    def __init__(self, name: str, fields: Sequence[Field]) -> None:
        self.name = name
        self.fields: Mapping[str, Field] = {field.name: field for field in fields}
        self.derived_cache: dict[str, Any] = {}  # values that parsers derive from this object
        self._adapter = build_type_adapter(name, self.fields)
        self._validate_python = self._adapter.validator.validate_python
        plan = compile_coercion_plan(self._adapter.core_schema, self.fields)
        self.coercer = plan.coercer
        self._allows_fast_path = plan.allows_fast_path
        self._has_unbounded_depth = plan.has_unbounded_depth
        self._schema_types = plan.schema_types
        self._dataclass_types = plan.dataclass_types
        self.has_decimals = "decimal" in self._schema_types
        self._has_sets = not self._schema_types.isdisjoint(("set", "frozenset"))
        self._names = tuple(self.fields)
        self._has_aliases = any(field.alias for field in fields)
        self._has_only_strings = all(
            type(member.coercer) is StringCoercer for member in self.coercer.members.values()
        ) and all(field.annotation is str and not field.constraints and not field.validators for field in fields)

    def __reduce__(self) -> tuple[type[FieldSetValidator], tuple[str, list[Field]]]:
        return type(self), (self.name, list(self.fields.values()))

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        return self._adapter.serializer

    @cached_property
    def _fields_by_key(self) -> dict[str, Field]:
        return {field.key: field for field in self.fields.values()}

    @cached_property
    def _keyed_adapter(self) -> FieldsAdapter:
        return build_type_adapter(self.name, self._fields_by_key) if self._has_aliases else self._adapter

    @cached_property
    def json_schema(self) -> JsonSchemaValue:
        return generate_json_schema(self._keyed_adapter, self._fields_by_key)

    @cached_property
    def prompt_schema(self) -> JsonSchemaValue:
        """The schema for prompts, which includes the constraints on dates and decimals."""
        if self._schema_types.isdisjoint(NONSTANDARD_CONSTRAINTS):
            return self.json_schema
        return generate_json_schema(self._keyed_adapter, self._fields_by_key, for_prompt=True)

    def validate(self, values: Mapping[str, object], *, partial: bool = False) -> dict[str, Any]:
        """Validate a caller's values without coercion. Raises `InputError`."""
        validated = self.try_validate_strict(values if type(values) is dict else dict(values), partial=partial)
        if validated is not None:
            return validated
        unknown = [self._make_unknown_name_failure(name, self.fields) for name in values if name not in self.fields]
        given = {name: value for name, value in values.items() if name in self.fields}
        try:
            return self.coerce_with_flags(given, partial=partial, exact=True, failures=unknown)[0]
        except AdapterParseError as error:
            raise InputError(f"{self.name} cannot take these values. {error}.", failures=error.failures) from None

    def coerce_values(self, data: Mapping[str, object], *, partial: bool = False) -> dict[str, Any]:
        """Coerce and validate data such as a file row. Unknown keys are ignored. Raises `AdapterParseError`."""
        return self.coerce_with_flags({name: data[name] for name in self._names if name in data}, partial=partial)[0]

    def coerce_json(self, text: str) -> dict[str, Any]:
        """Parse and validate the arguments of a tool call. An unknown key is an error. Raises `AdapterParseError`."""
        if len(text) > MAX_LENGTH:
            raise AdapterParseError(f"the arguments cannot be read: {LENGTH_EXCEEDED_REASON}", raw=text)
        validated = self.try_validate_strict_json(text)
        if validated is not None:
            return validated
        try:
            data = decode_json_container(self.coercer, UnquotedText(text.strip() or "{}"), CoercionState())
        except CoercionError as error:
            raise AdapterParseError(error.problems[0][1], raw=text) from None
        if not isinstance(data, dict):
            raise AdapterParseError(f"the arguments must be a JSON object, not {describe_value(data)}", raw=text)
        given: dict[str, object] = {}
        unknown: list[FieldFailure] = []
        for key, value in data.items():
            if member := self.coercer.find_member(key):
                add_entry(given, member.key, value)
            elif len(unknown) < MAX_PROBLEMS:
                unknown.append(self._make_unknown_name_failure(key, self._fields_by_key))
        try:
            return self.coerce_with_flags(given, failures=unknown)[0]
        except AdapterParseError as error:
            error.raw = text
            raise

    def dump_values(
        self, values: Mapping[str, object], *, decimals: bool = False, polymorphic: bool = False
    ) -> dict[str, Any]:
        """Serialize the fields in `values` to JSON data.

        Args:
            values: The values, by field name.
            decimals: Preserve `Decimal` values.
            polymorphic: Include the fields that an instance of a subclass adds to the declared class.
        """
        present = {name: values[name] for name in self._names if name in values}
        if self._has_only_strings and _are_all_strings(present):
            return present
        dumped: dict[str, Any] = self._serializer.to_python(
            present,
            mode="json",
            by_alias=True,
            round_trip=True,
            warnings=False,
            polymorphic_serialization=polymorphic or None,
        )
        if polymorphic and self._dataclass_types:
            add_subclass_fields(present, dumped, self._dataclass_types)
        return normalize_dump(present, dumped, decimals) if decimals or self._has_sets else dumped

    def try_validate_strict(self, given: dict[str, Any], *, partial: bool = False) -> dict[str, Any] | None:
        """Validate on the fast path. Returns None if `given` is invalid, needs coercion or lacks a required field."""
        if self._has_only_strings and tuple(given) == self._names and _are_all_strings(given):
            return given.copy()
        try:
            if not self._allows_fast_path or (
                self.coercer.needs_strict_check and not self.coercer.is_strict_safe(given)
            ):
                return None
            validated = self._validate_python(given, strict=True, extra="forbid")
        except ValidationError, RecursionError:
            return None
        return validated if partial or len(validated) == len(self._names) else self._fill_defaults(validated)

    def try_validate_strict_json(self, text: str) -> dict[str, Any] | None:
        """Validate a JSON object on the fast path. Returns None if the slow path is required."""
        if not self._allows_fast_path or (self._has_unbounded_depth and exceeds_max_depth(text)):
            return None
        if not self._has_only_strings and has_ambiguous_commas(text):
            return None
        if "\\" in text and has_ambiguous_escape(text):
            return None
        try:
            validated = self._keyed_adapter.validator.validate_json(text, strict=True, extra="forbid")
            # With at most one colon per field, no key can be duplicated.
            if not self._has_only_strings or text.count(":") > len(validated):
                data = from_json(text, allow_inf_nan=False, cache_strings="keys")
                if _is_lossy(text, data):
                    return None
                if self.coercer.needs_strict_check and not self.coercer.is_strict_safe(self._rekey_by_name(data)):
                    return None
        except ValueError:
            return None
        if self._has_aliases:
            validated = self._rekey_by_name(validated)
        return validated if len(validated) == len(self._names) else self._fill_defaults(validated)

    def coerce_with_flags(
        self,
        given: Mapping[str, object],
        *,
        partial: bool = False,
        exact: bool = False,
        failures: Iterable[FieldFailure] = (),
    ) -> tuple[dict[str, Any], FlagsByField]:
        """Coerce and validate `given`, and return the values and the coercion flags of each field.

        Raises one `AdapterParseError` that lists `failures`, followed by every field that is invalid.
        """
        all_failures = list(failures)
        failed_names = {failure.field for failure in all_failures}
        coerced = {}
        flags = {}
        for name, member in self.coercer.members.items():
            if name in given:
                state = CoercionState(exact=exact)
                try:
                    coerced[name] = member.coercer.coerce_value(given[name], state)
                    flags[name] = tuple(dict.fromkeys(state.flags))
                except CoercionError as error:
                    all_failures += [make_field_failure(path, reason) for path, reason in error.prefix_paths(name)]
                except RecursionError:
                    all_failures.append(FieldFailure(name, name, "nested too deeply"))
            elif member.required and not partial and name not in failed_names:
                all_failures.append(FieldFailure(name, name, "missing"))
        try:
            validated = self._validate_python(coerced, strict=False)
        except ValidationError as error:
            all_failures += [
                _convert_pydantic_error(details, coerced) for details in error.errors(include_url=False)[:100]
            ]
        if all_failures:
            all_failures = list(dict.fromkeys(all_failures))
            raise AdapterParseError("; ".join(map(str, all_failures)), failures=all_failures)
        return validated if partial else self._fill_defaults(validated), flags  # type: ignore[return-value]

    def _rekey_by_name(self, data: dict[str, Any]) -> dict[str, Any]:
        return {self._fields_by_key[key].name: value for key, value in data.items()} if self._has_aliases else data

    def _fill_defaults(self, validated: dict[str, Any]) -> dict[str, Any] | None:
        """Return `validated` with defaults added, or None if a required field is missing."""
        values = {}
        for name, field in self.fields.items():
            if name in validated:
                values[name] = validated[name]
            elif field.required:
                return None
            else:
                values[name] = field.default_factory() if field.default_factory else copy.deepcopy(field.default)
        return values

    def _make_unknown_name_failure(self, name: object, valid_names: Iterable[str]) -> FieldFailure:
        name = str(name)[:60]
        return FieldFailure(name, name, f"unknown name (the known ones are: {', '.join(valid_names) or 'none'})")


def normalize_dump(value: object, dumped: object, decimals: bool) -> Any:
    """Sort sets, and restore `Decimal` values if `decimals` is true.

    Set order differs between processes, which would change prompts, cache keys and saved files.
    """
    if not isinstance(dumped, list | dict):
        is_number = decimals and isinstance(value, Decimal) and value.is_finite() and dumped == str(value)
        return value if is_number else dumped
    parts = value if isinstance(value, Collection) else getattr(value, "__dict__", ())
    if len(parts) != len(dumped):  # a custom serializer changed the structure
        return dumped
    original_items = parts.values() if isinstance(parts, Mapping) else parts
    dumped_items = dumped.values() if isinstance(dumped, dict) else dumped
    pairs = zip(original_items, dumped_items, strict=True)
    members = [normalize_dump(part, data, decimals) for part, data in pairs]
    if isinstance(dumped, dict):
        return dict(zip(dumped, members, strict=True))
    return sorted(members, key=to_json) if isinstance(value, Set) else members


def _are_all_strings(values: Mapping[str, object]) -> bool:
    for value in values.values():  # noqa: SIM110 - a generator would double the cost
        if type(value) is not str:
            return False
    return True


def _is_lossy(text: str, data: object) -> bool:
    """Return whether parsing may have lost 1e999 or 1e-999, or a duplicate key, which lowers the quote count."""
    if "-" in text and _UNDERFLOW_EXPONENT.search(text):
        return True
    reserialized = to_json(data)
    return (
        reserialized.count(b'"') != text.count('"')
        or b"Infinity" in reserialized
        or ("\\" in text and "\\u0022" in text)
    )


def make_field_failure(path: ValuePath, reason: str) -> FieldFailure:
    """Create a failure whose path is formatted as in `order.lines[0].qty`."""
    steps = (
        f".{step[:60]}" if isinstance(step, str) and step.isidentifier() else f"[{describe_value(step)}]"
        for step in path[1:]
    )
    return FieldFailure(str(path[0]), str(path[0]) + "".join(steps), reason)


def _convert_pydantic_error(details: ErrorDetails, value: Any) -> FieldFailure:
    path = []
    for step in details["loc"]:  # this also contains the names of union members, which are not part of the path
        is_key = isinstance(value, dict) and step in value
        is_index = isinstance(value, list | tuple) and step in range(len(value))
        if is_key or is_index:
            path.append(step)
            value = value[step]
        elif details["type"] == "missing" and step is details["loc"][-1]:
            path.append(step)
    reason = details["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
    if reason.startswith("Input should"):
        reason = f"{reason.removeprefix('Input ')}, got {describe_value(details['input'])}"
    return make_field_failure(tuple(path), reason)
