"""Coercers that delegate to other coercers: optionals, unions, before-validators, strict and recursive types."""

from collections.abc import Sequence
from decimal import Decimal

from declaim.signatures.coercion.containers import AnyCoercer
from declaim.signatures.coercion.lenient_json import UnquotedText
from declaim.signatures.coercion.objects import ObjectMember
from declaim.signatures.coercion.scalars import (
    ChoiceCoercer,
    Coercer,
    CoercionError,
    CoercionOutcome,
    CoercionState,
    NumberCoercer,
    StringCoercer,
)
from declaim.signatures.coercion.text_parsers import strip_formatting

_NULL_SPELLINGS = ("null", "none", "nil", "n/a", "")


def try_coerce(coercer: Coercer, value: object, state: CoercionState) -> CoercionOutcome:
    """Return the flags and the result of coercing `value`, or the error. The flags of `state` are not modified."""
    trial_state = CoercionState(exact=state.exact, union_cache=state.union_cache)
    try:
        return trial_state.flags, coercer.coerce_value(value, trial_state)
    except CoercionError as error:
        return error


class NullableCoercer(Coercer):
    """Coerces to `X | None`."""

    def __init__(self, inner: Coercer) -> None:
        self.inner = inner
        self.expected = f"{inner.expected}, or null"
        self.needs_strict_check = inner.needs_strict_check
        self.accepts_any_string = inner.accepts_any_string

    def find_member(self, key: object) -> ObjectMember | None:
        return self.inner.find_member(key)

    def is_strict_safe(self, value: object) -> bool:
        return self.inner.is_strict_safe(value)

    def convert_value(self, value: object, state: CoercionState) -> object:
        if value is None:
            return None
        if isinstance(value, UnquotedText) and value.lower() in ("null", "none", ""):
            label_outcome = None if self.accepts_any_string else try_coerce(self.inner, value, state)
            if isinstance(label_outcome, tuple):
                flags, label = label_outcome
                if not flags:
                    return label
                if value != "null":
                    raise self.make_error(value)  # `None` could mean null or the label "none"
            if value != "null":
                state.flags.append("null_spelling")
            return None
        try:
            return self.inner.coerce_value(value, state)
        except CoercionError as error:
            if isinstance(value, str) and any(text.lower() in _NULL_SPELLINGS for text in strip_formatting(value)):
                state.record_coercion("null_spelling", self, value)
                return None
            problems = [(path, reason if path else f"{reason} (null is allowed)") for path, reason in error.problems]
            raise CoercionError(problems=problems) from None


class UnionCoercer(Coercer):
    """Selects the union member with the fewest flags. On a tie, `str` is first for quoted text and last otherwise."""

    def __init__(self, choices: Sequence[Coercer]) -> None:
        self.choices = sorted(choices, key=lambda choice: not _is_integer_coercer(choice))
        self.expected = " or ".join(dict.fromkeys(choice.expected for choice in choices))
        self.needs_strict_check = any(choice.needs_strict_check for choice in choices)
        self.accepts_any_string = any(choice.accepts_any_string for choice in choices)

    def find_member(self, key: object) -> ObjectMember | None:
        return next(filter(None, (choice.find_member(key) for choice in self.choices)), None)

    def is_strict_safe(self, value: object) -> bool:
        return all(choice.is_strict_safe(value) for choice in self.choices if choice.needs_strict_check)

    def convert_value(self, value: object, state: CoercionState) -> object:
        # Without the cache, a recursive union takes exponential time. Storing `value` keeps its id from being reused.
        cache_key = (id(self), id(value))
        if cache_key not in state.union_cache:
            state.union_cache[cache_key] = (value, self._select_outcome(value, state))
        _, outcome = state.union_cache[cache_key]
        if isinstance(outcome, CoercionError):
            raise CoercionError(problems=outcome.problems)
        flags, result = outcome
        state.flags += flags
        return result

    def _select_outcome(self, value: object, state: CoercionState) -> CoercionOutcome:
        choices = sorted(
            self.choices, key=lambda choice: isinstance(choice, StringCoercer) == isinstance(value, UnquotedText)
        )
        outcomes = [try_coerce(choice, value, state) for choice in choices]
        successes = [outcome for outcome in outcomes if isinstance(outcome, tuple)]
        if not successes:
            nested_errors = [error for error in outcomes if isinstance(error, CoercionError) and error.problems[0][0]]
            if nested_errors:
                return min(nested_errors, key=lambda error: len(error.problems))
            return self.make_error(value)
        best_flags, best_result = min(successes, key=lambda success: len(success[0]))
        if best_flags and any(len(flags) == len(best_flags) and result != best_result for flags, result in successes):
            return CoercionError(f"could be read in more than one way; expected {self.expected}")
        return best_flags, best_result


def _is_integer_coercer(coercer: Coercer) -> bool:
    return isinstance(coercer, NumberCoercer) and coercer.number_type is int


class _WrappingCoercer(Coercer):
    """A coercer that accepts the type of `inner`."""

    def __init__(self, inner: Coercer) -> None:
        self.inner = inner
        self.expected = inner.expected
        self.is_raw_text = inner.is_raw_text
        self.needs_strict_check = inner.needs_strict_check
        self.accepts_any_string = inner.accepts_any_string


class BeforeValidatorCoercer(_WrappingCoercer):
    """Preserves the original form of a value, because a user's validator receives it before type validation."""

    def convert_value(self, value: object, state: CoercionState) -> object:
        is_raw_text = isinstance(value, UnquotedText) and self.is_raw_text
        original = str(value) if is_raw_text else AnyCoercer().coerce_value(value, state)
        outcome = try_coerce(self.inner, value, state)
        if isinstance(outcome, CoercionError):
            if isinstance(self.inner, NumberCoercer | ChoiceCoercer) and isinstance(original, bool):
                raise outcome
            return original
        flags, result = outcome
        if isinstance(value, UnquotedText) and (isinstance(result, Decimal) or (isinstance(result, str) and not flags)):
            return str(value)
        if result is None or (not state.exact and not isinstance(value, str) and _contains_decimal(result)):
            return result  # a Decimal would lose digits as a float
        return original


def _contains_decimal(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_decimal, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_contains_decimal, value))
    return isinstance(value, Decimal)


class StrictCoercer(_WrappingCoercer):
    """Rejects any value that needs coercion, for a scalar declared with `strict=True`."""

    def is_strict_safe(self, value: object) -> bool:
        return self.inner.is_strict_safe(value)

    def convert_value(self, value: object, state: CoercionState) -> object:
        outcome = try_coerce(self.inner, value, state)
        if isinstance(outcome, CoercionError) or outcome[0]:
            raise self.make_error(value)
        return outcome[1]


class RecursiveCoercer(Coercer):
    """A reference to an enclosing type. `target` is assigned after that type is compiled."""

    needs_strict_check = True
    target: Coercer

    def find_member(self, key: object) -> ObjectMember | None:
        return self.target.find_member(key)

    def is_strict_safe(self, value: object) -> bool:
        return not self.target.needs_strict_check or self.target.is_strict_safe(value)

    def convert_value(self, value: object, state: CoercionState) -> object:
        return self.target.convert_value(value, state)
