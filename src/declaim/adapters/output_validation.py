"""Validation of parsed outputs with model validators, checks and asserts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic_core import ValidationError

from declaim.adapters.parser import ParsedReply
from declaim.core.errors import AdapterParseError, AssertFailedError, FieldFailure, InputError
from declaim.core.metadata import CheckResult, FieldMetadata
from declaim.signatures.compiled import CompiledSignature, ModelValidator


def validate_outputs(
    compiled: CompiledSignature, parsed: ParsedReply, inputs: Mapping[str, object], raw: str
) -> ParsedReply:
    """Return `parsed` with check results in its field metadata. Raises if a model validator or an assert fails."""
    values = dict(parsed.values)
    fields = dict(parsed.fields)
    for validator in compiled.validators:
        values |= _run_validator(compiled, validator, {**inputs, **values}, raw)
    failures = []
    for name, field in compiled.output_fields.items():
        outcomes = [(check, check.fault(values[name])) for check in (*field.checks, *field.asserts)]
        if outcomes:
            results = tuple(CheckResult(check.label, check.expression, reason is None) for check, reason in outcomes)
            fields[name] = replace(fields.get(name) or FieldMetadata(""), checks=results)
            assert_outcomes = outcomes[len(field.checks) :]
            failures += [FieldFailure(name, name, reason) for _, reason in assert_outcomes if reason]
    if failures:
        raise AssertFailedError(_format_error_message(compiled, failures, raw), failures=failures, raw=raw)
    return ParsedReply(values, fields, parsed.thinking)


def _run_validator(
    compiled: CompiledSignature, validator: ModelValidator, field_values: dict[str, object], raw: str
) -> dict[str, object]:
    """Run one `@model_validator`, and return the outputs that it replaced."""
    owner, method = validator
    if validator not in compiled.derived_cache:
        from pydantic import AfterValidator, TypeAdapter

        compiled.derived_cache[validator] = TypeAdapter(Annotated[Any, AfterValidator(method)])
    instance: object = object.__new__(owner)
    vars(instance).update(field_values)
    try:
        compiled.derived_cache[validator].validate_python(instance)
        attributes = vars(instance)
        changed = {
            name: attributes[name] for name in compiled.output_fields if attributes[name] is not field_values[name]
        }
        if not changed:
            return {}
        return compiled.outputs.validate(changed, partial=True)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
    except InputError as error:
        reason = f"it set a value of the wrong type: {error}"
    failures = [FieldFailure(method.__name__, method.__name__, reason)]
    raise AdapterParseError(_format_error_message(compiled, failures, raw), failures=failures, raw=raw)


def _format_error_message(compiled: CompiledSignature, failures: list[FieldFailure], raw: str) -> str:
    # `ProseAdapter` sends this message to the model, so it is part of the request key of a repair turn.
    return f"{compiled.display_name} refused the reply. {'; '.join(map(str, failures))}. The reply began: {raw[:200]!r}"
