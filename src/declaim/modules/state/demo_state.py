"""Convert demos to and from JSON data, so that a loaded demo equals the saved one."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from declaim.core.errors import DataError, InputError
from declaim.core.example import Example, get_row_fields
from declaim.modules.state.exact_values import ExactCodec, is_exact_value
from declaim.modules.state.params import Demo
from declaim.signatures.signature import Signature


def _coerce_demo(signature: type[Signature], demo: Demo, description: str) -> dict[str, object]:
    """Return a demo's fields in their declared types. Other keys are never rendered, and are dropped."""
    try:
        inputs, outputs = signature.compiled.coerce_row(demo, description)
    except InputError as error:
        raise DataError(str(error)) from None
    return inputs | outputs


def _serialize_values(signature: type[Signature], values: Mapping[str, object]) -> dict[str, Any]:
    return signature.compiled.inputs.dump_values(values) | signature.compiled.outputs.dump_values(values)


def _loads_equal(signature: type[Signature], data: dict[str, Any], values: dict[str, object]) -> bool:
    """Return whether `data` loads as `values`, and is unchanged by the validation that rendering repeats."""
    if any(map(is_exact_value, data.values())):
        return False
    with suppress(DataError, ValueError, TypeError, AttributeError):  # a validator may not expect its own result
        loaded = _coerce_demo(signature, data, "")
        return loaded == values and _coerce_demo(signature, loaded, "") == values
    return False


def _dump_demo(signature: type[Signature], codec: ExactCodec, demo: Demo, description: str) -> dict[str, Any]:
    values = _coerce_demo(signature, demo, description)
    row = _serialize_values(signature, values)
    if _loads_equal(signature, row, values):
        return row
    for name, data in row.items():
        if _loads_equal(signature, {name: data}, {name: values[name]}):
            continue
        try:
            row[name] = codec.dump_value(get_row_fields(demo)[name])
        except TypeError:  # such as a secret, which must stay masked
            if _serialize_values(signature, _coerce_demo(signature, {name: data}, description)) != {name: data}:
                raise
    return row


def dump_demos(path: str, signature: type[Signature], demos: Iterable[Demo]) -> list[dict[str, Any]]:
    """Convert demos to JSON data.

    Args:
        path: The predictor's path, for error messages.
        signature: Declares the fields to keep, and their types.
        demos: The demos to convert.
    """
    codec = ExactCodec(signature)
    rows = []
    for index, demo in enumerate(demos):
        description = f"Demo {index} of predictor {path!r}"
        try:
            rows.append(_dump_demo(signature, codec, demo, description))
        except DataError:
            raise
        except (ValueError, TypeError) as error:
            raise DataError(f"{description} cannot be written as JSON: {error}") from None
    return rows


def load_demos(path: str, signature: type[Signature], rows: Iterable[Mapping[str, Any]]) -> list[Demo]:
    """Validate the result of `dump_demos`, and convert it to examples.

    Args:
        path: The predictor's path, for error messages.
        signature: Declares the fields and their types.
        rows: The saved demos.
    """
    codec = ExactCodec(signature)
    demos: list[Demo] = []
    for index, row in enumerate(rows):
        description = f"Demo {index} of predictor {path!r}"
        try:
            exact_values = {name: codec.load_value(data) for name, data in row.items() if is_exact_value(data)}
        except ValueError as error:
            raise DataError(f"{description} cannot be loaded: {error}.") from None
        values = _coerce_demo(signature, {**row, **exact_values}, description)
        example = Example({name: exact_values.get(name, value) for name, value in values.items()})
        demos.append(Example.with_inputs(example, *(name for name in values if name in signature.input_fields)))
    return demos
