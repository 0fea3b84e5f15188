"""Metrics that call no LM."""

import dataclasses
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from decimal import Decimal
from math import isclose
from types import SimpleNamespace
from typing import Any

from declaim.core.errors import InputError
from declaim.core.example import Example, get_input_keys, get_row_fields
from declaim.core.serialization import format_cell, to_json_value, to_strict_json_value
from declaim.evaluation.answer_normalization import tokenize_answer
from declaim.evaluation.scoring import Score


def get_outputs(prediction: Any, name: str = "output", label_names: Iterable[str] = ()) -> Mapping[str, Any]:
    """Return a program's result as a mapping of fields.

    Args:
        prediction: The result.
        name: The key of a result that has no fields.
        label_names: Other names to look up on a plain object, which may define them as properties or slots.
    """
    if isinstance(prediction, Example | Mapping):
        return get_row_fields(prediction)
    if hasattr(type(prediction), "model_fields"):
        return dict(prediction)
    if dataclasses.is_dataclass(prediction):
        return {field.name: getattr(prediction, field.name) for field in dataclasses.fields(prediction)}
    return _get_attributes(prediction, [name, *label_names]) or {name: prediction}


def _get_attributes(result: object, names: list[str]) -> dict[str, object]:
    """Return the public attributes of a plain object, or an empty dict if `result` is a value, such as a date."""
    if not hasattr(result, "_asdict"):  # A named tuple has a JSON form, but its fields are attributes.
        with suppress(ValueError):
            to_strict_json_value(result)
            return {}
    present_names = [name for name in names if hasattr(result, name)]
    is_comparable = type(result).__eq__ is not object.__eq__ and not isinstance(result, SimpleNamespace)
    if is_comparable and not present_names:
        return {}
    public_names = [name for name in getattr(result, "__dict__", ()) if not name.startswith("_")]
    attributes = {name: getattr(result, name) for name in (*public_names, *present_names)}
    return {name: value for name, value in attributes.items() if not callable(value)}


def get_labels(example: Example) -> dict[str, object]:
    """Return the fields of `example` that are not marked as inputs."""
    input_names = get_input_keys(example) or ()
    return {name: value for name, value in vars(example).items() if name not in input_names}


def require_field(fields: Mapping[str, object], name: str, owner: str) -> object:
    """Return `fields[name]`, or raise an `InputError` that names `owner`."""
    if name not in fields:
        raise InputError(f"the {owner} has no field {name!r}. It has: {', '.join(fields)}")
    return fields[name]


def _get_answers(example: Example, prediction: object) -> tuple[list[object], object]:
    """Return the accepted answers and the predicted answer."""
    expected = require_field(get_outputs(example), "answer", "example")
    actual = require_field(get_outputs(prediction, "answer"), "answer", "prediction")
    if isinstance(expected, list | tuple) and not isinstance(actual, list | tuple):
        return list(expected), actual
    return [expected], actual


def answer_exact_match(example: Example, pred: object, trace: object = None, frac: float = 1.0) -> bool:
    """Return whether `pred.answer` equals `example.answer`, ignoring case, articles and the punctuation of prose.

    Args:
        example: The row. Its `answer` is one label or a list of accepted labels.
        pred: The program's result.
        trace: Unused; part of the metric calling convention.
        frac: If below 1, the minimum `answer_f1` that counts as a match.
    """
    if frac < 1:
        return answer_f1(example, pred) >= frac
    accepted, actual = _get_answers(example, pred)
    return any(
        expected == actual
        or _are_equal_numbers(expected, actual)
        or tokenize_answer(expected) == tokenize_answer(actual)
        for expected in accepted
    )


def answer_f1(example: Example, pred: object, trace: object = None) -> float:
    """Compute the word-level F1 of `pred.answer` against `example.answer`.

    Args:
        example: The row. If its `answer` is a list of accepted labels, the highest F1 is returned.
        pred: The program's result.
        trace: Unused; part of the metric calling convention.
    """
    accepted, actual = _get_answers(example, pred)
    actual_words = Counter(tokenize_answer(actual))
    return max((_compute_f1(Counter(tokenize_answer(label)), actual_words) for label in accepted), default=0.0)


def _compute_f1(expected_words: Counter[str], actual_words: Counter[str]) -> float:
    if not (expected_words or actual_words):
        return 1.0
    return 2 * (actual_words & expected_words).total() / (actual_words.total() + expected_words.total())


def field_match(*names: str) -> Callable[[Example, object], Score]:
    """Create a metric that scores the fraction of fields equal to their labels, with feedback on each mismatch.

    Strings are compared without case and repeated whitespace. If the label of a scalar output is a list, any of its
    elements is accepted.

    Args:
        *names: The fields to compare. By default, every output for which the example has a label.
    """
    if not all(isinstance(name, str) for name in names):
        raise InputError("field_match takes field names and returns the metric. Write metric=field_match().")
    return FieldMatch(names)


class FieldMatch:
    """The metric that `field_match` returns. It is a class so that a saved program stores no library code."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.__name__ = "field_match"

    def __call__(self, example: Example, pred: object) -> Score:
        names = self.names
        labels = get_labels(example)
        label_names = names or labels
        default_name = next(iter(label_names)) if len(label_names) == 1 else "output"
        outputs = get_outputs(pred, default_name, label_names)
        compared_names = names or [name for name in outputs if name in labels]
        if not compared_names:
            raise InputError(f"no output ({', '.join(outputs)}) has a label ({', '.join(labels)})")
        mismatches = []
        for name in compared_names:
            expected = require_field(vars(example), name, "example")
            actual = require_field(outputs, name, "prediction")
            if not matches_label(expected, actual):
                mismatches.append(f"{name}: expected {to_json_value(expected)!r}, got {to_json_value(actual)!r}.")
        return Score(1 - len(mismatches) / len(compared_names), " ".join(mismatches))


def _to_comparable(value: Any) -> object:
    """Convert `value` to JSON data, but keep each Decimal: as a string, 31.00 would differ from 31."""
    if hasattr(type(value), "model_dump"):
        return _to_comparable(value.model_dump(by_alias=True))
    if isinstance(value, dict) or dataclasses.is_dataclass(type(value)):
        return {format_cell(key): _to_comparable(item) for key, item in get_outputs(value).items()}
    if isinstance(value, list | tuple):
        return [_to_comparable(item) for item in value]
    if isinstance(value, Decimal):
        return value
    return to_json_value(value)


def matches_label(expected: object, actual: object) -> bool:
    """Return whether `actual` equals the label `expected`, by the rules of `field_match`."""
    expected = _to_comparable(expected)
    actual = _to_comparable(actual)
    if isinstance(expected, list) and not isinstance(actual, list):
        return any(_are_equivalent(label, actual) for label in expected)
    return _are_equivalent(expected, actual)


def _are_equivalent(expected: object, actual: object) -> bool:
    if expected == actual:
        return True
    if isinstance(expected, dict) and isinstance(actual, dict):
        return expected.keys() == actual.keys() and all(_are_equivalent(expected[key], actual[key]) for key in expected)
    if isinstance(expected, list) and isinstance(actual, list):
        return len(expected) == len(actual) and all(map(_are_equivalent, expected, actual, strict=True))
    return _are_equal_numbers(expected, actual) or _normalize_text(expected) == _normalize_text(actual)


def _normalize_text(value: object) -> list[str]:
    return unicodedata.normalize("NFC", format_cell(value)).casefold().split()


def _are_equal_numbers(expected: Any, actual: Any) -> bool:
    """Compare a float or a Decimal with a number or a numeric string: "42" equals 42.0, and 0.3 equals 0.1 + 0.2."""
    types = type(expected), type(actual)
    try:
        if isinstance(expected, float) or isinstance(actual, float):
            return isclose(float(expected), float(actual), rel_tol=1e-15)
        return Decimal in types and Decimal(expected) == Decimal(actual)
    except TypeError, ValueError, ArithmeticError:
        return False
