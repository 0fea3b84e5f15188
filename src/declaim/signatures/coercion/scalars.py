"""The coercer base class, and the coercers of scalar types.

A coercer converts loosely formatted data to a value that the type's validator accepts without loss. Constraints and
user validators are left to pydantic. Error reasons are sent to the model in the repair turn, so they are prompt text.
"""

import math
import numbers
import re
import unicodedata
from collections.abc import Sequence
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import TYPE_CHECKING, Any

from declaim.signatures.coercion.lenient_json import DuplicateValues, JsonToken, UnquotedText
from declaim.signatures.coercion.text_parsers import is_time_range, parse_datetime, parse_number, strip_formatting
from declaim.signatures.labels import format_label

if TYPE_CHECKING:
    from declaim.signatures.coercion.objects import ObjectMember

type ValuePath = tuple[str | int, ...]
type CoercionProblem = tuple[ValuePath, str]
type CoercionOutcome = tuple[list[str], object] | CoercionError  # the flags and the value, or the error

JSON_NUMBER = r"-?(?:0|[1-9][0-9]*+)(\.[0-9]++)?([eE][+-]?[0-9]++)?"
_SHORT_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]{0,99})")
_SHORT_NUMBER = re.compile(rf"{_SHORT_INTEGER.pattern}(?:\.[0-9]{{1,99}})?")


class CoercionError(Exception):
    """A value cannot be coerced. Each problem is a path relative to that value, and a reason."""

    def __init__(self, reason: str = "", problems: Sequence[CoercionProblem] = ()) -> None:
        self.problems = list(problems) or [((), reason)]

    def prefix_paths(self, step: str | int) -> list[CoercionProblem]:
        """Return the problems with `step` prepended to each path."""
        return [((step, *path), reason) for path, reason in self.problems]


class CoercionState:
    """The flags recorded while one value is coerced. `exact` mode, for a caller's own values, allows no coercion."""

    def __init__(
        self, *, exact: bool = False, union_cache: dict[tuple[int, int], tuple[object, CoercionOutcome]] | None = None
    ) -> None:
        self.exact = exact
        self.flags: list[str] = []
        self.union_cache = {} if union_cache is None else union_cache  # keyed by the ids of a union and a value

    def record_coercion(self, flag: str, coercer: Coercer, value: object) -> None:
        """Record `flag`, or reject `value` in exact mode."""
        if self.exact:
            raise coercer.make_error(value)
        self.flags.append(flag)


def describe_value(value: object) -> str:
    """Format a value for an error message."""
    if isinstance(value, str):
        if not value:
            return "nothing"
        return repr(value[:60] + "…" if len(value) > 60 else value)
    if value is None:
        return "null"
    if value is ...:
        return "a placeholder or a non-value such as NaN"
    if isinstance(value, float | Decimal | date | Enum) or (isinstance(value, int) and value.bit_length() < 200):
        return str(value)
    return "an object" if isinstance(value, dict) else f"a value of type {type(value).__name__}"


class Coercer:
    """The base coercer. It leaves the value for pydantic to validate, which suits a UUID, a URL or a user's class."""

    expected = "a valid value"
    is_raw_text = False  # after a marker, the value is raw text and not JSON
    accepts_any_string = False  # every string is a valid value
    needs_strict_check = False  # pydantic's strict mode can alter a value, so `is_strict_safe` must be called

    def is_strict_safe(self, value: object) -> bool:
        """Return whether strict validation of `value`, if it succeeds, has the same result as `coerce_value`."""
        return True

    def find_member(self, key: object) -> ObjectMember | None:
        """Return the member that `key` names. Only object types have members."""
        return None

    def coerce_value(self, value: object, state: CoercionState) -> Any:
        """Convert `value`, which may be a placeholder or the values of a duplicate key."""
        if isinstance(value, DuplicateValues):
            first, *others = (self.coerce_value(duplicate, state) for duplicate in value.values)
            if any(other != first or isinstance(other, bool) != isinstance(first, bool) for other in others):
                raise CoercionError("given more than once with different values; give exactly one")
            state.flags.append("repeated")
            return first
        if value is ...:
            raise self.make_error(value)
        return self.convert_value(value, state)

    def convert_value(self, value: object, state: CoercionState) -> object:
        """Convert a single value. Subclasses override this method."""
        if isinstance(value, bool):
            raise self.make_error(value)
        return str(value) if isinstance(value, UnquotedText) else value

    def make_error(self, value: object) -> CoercionError:
        return CoercionError(f"expected {self.expected}, got {describe_value(value)}")


def to_builtin(value: object) -> object:
    """Convert an array library's scalar or array to built-in types."""
    return value.tolist() if hasattr(value, "tolist") else value


class StringCoercer(Coercer):
    """Coerces to `str`."""

    expected = "text"
    is_raw_text = True
    accepts_any_string = True

    def convert_value(self, value: object, state: CoercionState) -> str:
        if isinstance(value, JsonToken):
            if value.lower() in ("none", "nil", "n/a"):
                raise self.make_error(value)
            state.flags.append("unquoted_text")
        if isinstance(value, str):
            return str(value) if isinstance(value, UnquotedText) else value
        if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal) or value != value:
            raise self.make_error(value)
        state.record_coercion("number_as_text", self, value)
        return str(value)


class NumberCoercer(Coercer):
    """Coerces to `int`, `float` or `Decimal`."""

    def __init__(self, number_type: type) -> None:
        self.number_type = number_type
        if number_type is int:
            self.expected = "one whole number in digits"
        else:
            self.expected = "one number in digits, such as 1234.5"
        self.needs_strict_check = number_type is Decimal

    def is_strict_safe(self, value: object) -> bool:
        return not self.needs_strict_check or not isinstance(value, float | str)  # a float has already lost digits

    def convert_value(self, value: object, state: CoercionState) -> object:
        is_integer = self.number_type is int
        pattern = _SHORT_INTEGER if is_integer else _SHORT_NUMBER
        if isinstance(value, UnquotedText) and pattern.fullmatch(value):
            return self.number_type(value)
        value = to_builtin(value)
        if isinstance(value, str):
            number = self._parse_text(value, state)
        elif isinstance(value, bool) or not isinstance(value, int | float | Decimal):
            raise self.make_error(value)
        elif state.exact and type(value) is self.number_type:
            return value
        elif isinstance(value, float) and not is_integer:
            number = Decimal(repr(value))
        else:
            number = Decimal(value)
        if not number.is_finite():
            raise self.make_error(value)
        if self.number_type is float and number and abs(float(number)) in (0, math.inf):
            raise self.make_error(value)  # underflow or overflow
        if is_integer and number != number.to_integral_value():
            raise self.make_error(value)
        return self.number_type(number)

    def _parse_text(self, text: str, state: CoercionState) -> Decimal:
        is_integer = self.number_type is int
        number = parse_number(text)
        if number is None or (isinstance(text, JsonToken) and re.search(r"\d \d", text)):
            raise self.make_error(text)
        if is_integer and re.search(r"(?<!\d)[1-9]\d{0,2}\.000(?!\d)", text[:50]):
            raise self.make_error(text)  # many locales write one thousand as 1.000
        if is_integer and number.adjusted() > 4000:
            raise self.make_error(text)
        json_match = re.fullmatch(JSON_NUMBER, text)
        if not json_match or (is_integer and json_match.lastindex):
            state.record_coercion("number_spelling", self, text)
        elif not isinstance(text, UnquotedText) and self.number_type is not Decimal:
            state.record_coercion("number_from_text", self, text)
        return number


class BooleanCoercer(Coercer):
    """Coerces to `bool`."""

    expected = "true or false"
    _VALUES = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}

    def convert_value(self, value: object, state: CoercionState) -> bool:
        value = to_builtin(value)
        if isinstance(value, bool):
            return value
        if isinstance(value, str) or value in (0, 1):
            for candidate in strip_formatting(str(value)):
                if candidate.lower() in self._VALUES:
                    if not (isinstance(value, UnquotedText) and value in ("true", "false")):
                        state.record_coercion("bool_spelling", self, value)
                    return self._VALUES[candidate.lower()]
        raise self.make_error(value)


def _normalize_label(label: str) -> str:
    # A separator is normalized only between words, so that `A-` and `-1` stay distinct from `A` and `1`.
    label = unicodedata.normalize("NFC", label.casefold())
    return re.sub(r"(?<=[^\W_])[\s_-]++(?=[^\W_])", " ", label.replace("\\_", "_"))


class ChoiceCoercer(Coercer):
    """Coerces to a Literal or an Enum. Only a complete label matches, never a substring or a similar string."""

    def __init__(self, options: Sequence[object]) -> None:
        self._options = [(option.value if isinstance(option, Enum) else option, option) for option in options]
        self._by_text = {label: option for label, option in self._options if isinstance(label, str)}
        self._by_token = {format_label(label): option for label, option in self._options if not isinstance(label, str)}
        self._by_normalized_label: dict[str, list[object]] | None = None
        self.is_raw_text = len(self._by_text) == len(self._options)
        self.needs_strict_check = not self.is_raw_text  # pydantic accepts true for 1
        self.expected = "exactly one of " + ", ".join(describe_value(label) for label, _ in self._options[:100])
        if len(self._options) > 100:
            self.expected += ", …"

    def is_strict_safe(self, value: object) -> bool:
        return not isinstance(value, int | float) or any(
            value is option or (type(value) is type(label) and value == label) for label, option in self._options
        )

    def convert_value(self, value: object, state: CoercionState) -> object:
        value = to_builtin(value)
        if not isinstance(value, str):
            for label, option in self._options:
                if value is option or (value == label and isinstance(value, bool) == isinstance(label, bool)):
                    return option
            if not isinstance(value, int) or value.bit_length() > 200:
                raise self.make_error(value)
        elif isinstance(value, JsonToken) and value in self._by_token:
            return self._by_token[value]
        elif value in self._by_text:
            return self._by_text[value]
        matches = self._find_matches(str(value))
        if len(matches) != 1:
            raise self.make_error(value)
        if not (isinstance(value, UnquotedText) and value in self._by_token):
            state.record_coercion("label_spelling", self, value)
        return matches[0]

    def _find_matches(self, text: str) -> list[object]:
        if self._by_normalized_label is None:
            self._by_normalized_label = self._build_index()
        candidates = list(strip_formatting(text))
        single_item_list = self.is_raw_text and re.fullmatch(r"\[([^\n]*)\]|[-*•] ([^\n]*)", text)
        if single_item_list:
            candidates += strip_formatting(single_item_list[1] or single_item_list[2] or "")
        for candidate in candidates:
            if candidate in self._by_text:
                return [self._by_text[candidate]]
            for spelling in (candidate, re.sub(r"(?<=[a-z])(?=[A-Z])", " ", candidate)):
                if matches := self._by_normalized_label.get(_normalize_label(spelling)):
                    return matches
        number = parse_number(text)
        return [
            option for label, option in self._options if type(label) in (int, float) and Decimal(repr(label)) == number
        ]

    def _build_index(self) -> dict[str, list[object]]:
        index: dict[str, list[object]] = {}
        by_member_name: dict[str, list[object]] = {}
        for label, option in self._options:
            index.setdefault(_normalize_label(format_label(label)), []).append(option)
            if isinstance(option, Enum):
                for name in (option.name, f"{type(option).__name__}.{option.name}", repr(option)):
                    by_member_name.setdefault(_normalize_label(name), []).append(option)
        for name, options in by_member_name.items():
            matches = index.setdefault(name, [])
            matches.extend(option for option in options if option not in matches)
        return index


class TimeCoercer(Coercer):
    """Coerces to `time`. pydantic alone would read the end of a range as a UTC offset."""

    expected = "one time as HH:MM:SS"
    needs_strict_check = True

    def is_strict_safe(self, value: object) -> bool:
        return not isinstance(value, str) or not is_time_range(value)

    def convert_value(self, value: object, state: CoercionState) -> object:
        if not self.is_strict_safe(value):
            raise self.make_error(value)
        return super().convert_value(value, state)


class DateTimeCoercer(Coercer):
    """Coerces to `date` or `datetime`. pydantic alone would read digits as a Unix time, and a date as midnight."""

    is_raw_text = True
    needs_strict_check = True

    def __init__(self, *, with_time: bool) -> None:
        self.with_time = with_time
        self.expected = "a date and time as YYYY-MM-DDTHH:MM:SS" if with_time else "a date as YYYY-MM-DD"

    def is_strict_safe(self, value: object) -> bool:
        return not isinstance(value, str) or (
            value[4:5] == value[7:8] == "-" and not ("-" in value[10:] and is_time_range(value))
        )

    def convert_value(self, value: object, state: CoercionState) -> date:
        parsed = parse_datetime(value) if isinstance(value, str) else value
        if isinstance(parsed, datetime) and not self.with_time and parsed.time() == time():
            parsed = parsed.date()
        if not isinstance(parsed, date) or isinstance(parsed, datetime) != self.with_time:
            raise self.make_error(value)
        if isinstance(value, str) and not re.fullmatch(r"\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?", value):
            state.record_coercion("date_spelling", self, value)
        return parsed
