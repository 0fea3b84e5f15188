"""The compiled signature, from which the prompt, the JSON Schema and the validator are derived."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import MappingProxyType
from typing import Any

from pydantic_core import SchemaSerializer

from declaim.core.errors import AdapterParseError, FieldFailure, InputError, SignatureError
from declaim.core.example import Example, get_row_fields
from declaim.signatures.field_validation import validate_field
from declaim.signatures.fields import SignatureField
from declaim.signatures.reply_serializer import build_reply_serializer
from declaim.signatures.untyped_inputs import format_untyped_input
from declaim.signatures.validator import FieldSetValidator


class InputValidator(FieldSetValidator):
    """Also accepts an alias as the keyword, as type checkers expect, and JSON data for an untyped field."""

    def __init__(self, name: str, fields: Sequence[SignatureField]) -> None:
        super().__init__(name, fields)
        self._aliases = [(field.key, field.name) for field in fields if field.key != field.name]
        self._untyped_names = [field.name for field in fields if not field.has_declared_type]

    def validate(self, values: Mapping[str, object], *, partial: bool = False) -> dict[str, Any]:
        for alias, name in self._aliases:
            if alias in values:
                if name in values:
                    raise InputError(f"{self.name} received both {name} and its alias {alias}. Pass one of them.")
                values = {name if key == alias else key: value for key, value in values.items()}
        for name in self._untyped_names:
            if name in values and type(values[name]) is not str:
                values = {**values, name: self._format_untyped_input(name, values[name])}
        return FieldSetValidator.validate(self, values, partial=partial)

    def _format_untyped_input(self, name: str, value: object) -> str:
        try:
            return format_untyped_input(value)
        except ValueError as error:
            failure = FieldFailure(name, name, f"an input without a declared type takes text or JSON data: {error}")
            raise InputError(f"{self.name} cannot take these values. {failure}.", failures=[failure]) from None


# A `@model_validator`, and the class that declares it.
class OutputValidator(FieldSetValidator):
    """Validates a signature's outputs, and serializes them as a reply to the prompt would have them."""

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        return build_reply_serializer(self._adapter.core_schema)

    @property
    def has_validator_functions(self) -> bool:
        """Whether validation calls a Python function, which can change or reject a value."""
        return any(schema_type.startswith("function-") for schema_type in self._schema_types)


type ModelValidator = tuple[type, Callable[..., Any]]

DEFAULT_SIGNATURE_NAME = "StringSignature"


class CompiledSignature:
    """A signature without its instructions. It is immutable, so signatures that differ only in those share it."""

    def __init__(self, name: str, fields: Iterable[SignatureField], validators: Sequence[ModelValidator] = ()) -> None:
        ordered_fields = sorted(fields, key=lambda field: field.role == "output")
        _validate_field_names(name, ordered_fields)
        self.name = name
        self.fields = MappingProxyType({field.name: field for field in ordered_fields})
        self.input_fields = MappingProxyType({field.name: field for field in ordered_fields if field.role == "input"})
        self.output_fields = MappingProxyType({field.name: field for field in ordered_fields if field.role == "output"})
        self.validators = tuple(validators)
        self.has_rules = bool(validators) or any(field.checks or field.asserts for field in ordered_fields)
        self.derived_cache: dict[Hashable, Any] = {}  # values that adapters derive from this object

    @cached_property
    def display_name(self) -> str:
        """The name used in error messages. An unnamed signature is identified by its fields."""
        if self.name != DEFAULT_SIGNATURE_NAME:
            return self.name
        fields = f"{', '.join(self.input_fields)} -> {', '.join(self.output_fields)}"
        if len(fields) > 80:
            fields = fields[:80] + "..."
        return f'Signature("{fields}")'

    @cached_property
    def inputs(self) -> FieldSetValidator:
        return InputValidator(self.display_name, list(self.input_fields.values()))

    @cached_property
    def outputs(self) -> OutputValidator:
        return OutputValidator(self.display_name, list(self.output_fields.values()))

    def validate_declaration(self) -> CompiledSignature:
        """Return a copy with converted defaults and built validators, so that errors are raised at declaration."""
        fields = [validate_field(self.name, field) for field in self.fields.values()]
        compiled = CompiledSignature(self.name, fields, self.validators)
        _ = compiled.inputs, compiled.outputs
        return compiled

    def coerce_row(
        self, row: Mapping[str, object] | Example, description: str
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the inputs and outputs of `row`, coerced to their types. `description` names the row in errors."""
        row_fields = get_row_fields(row)

        def coerce_fields(validator: FieldSetValidator) -> dict[str, Any]:
            values = {name: row_fields[name] for name in validator.fields if name in row_fields}
            with suppress(InputError):
                return validator.validate(values, partial=True)
            try:
                return validator.coerce_values(values, partial=True)
            except AdapterParseError as error:
                raise InputError(
                    f"{description} does not fit {self.display_name}. {'; '.join(map(str, error.failures))}"
                ) from None

        return coerce_fields(self.inputs), coerce_fields(self.outputs)

    def __reduce__(self) -> tuple[object, ...]:
        return CompiledSignature, (self.name, list(self.fields.values()), self.validators)


def _validate_field_names(signature: str, fields: Sequence[SignatureField]) -> None:
    used_names: set[str] = set()
    for field in fields:
        if not isinstance(field.name, str) or not field.name.isidentifier() or field.name.startswith("_"):
            raise SignatureError(
                f"{signature} has a field named {field.name!r}. A name must be a letter followed by letters, digits "
                "or underscores. Use alias= for a different name in the prompt."
            )
        if not field.key.isprintable() or field.key != field.key.strip() or "##" in field.key:
            raise SignatureError(f"The alias of {signature}.{field.name} must be one trimmed line without '##'.")
        if duplicates := used_names & {field.name, field.key}:
            raise SignatureError(f"{signature} has two fields named {min(duplicates)!r}. Rename one of them.")
        used_names |= {field.name, field.key}
