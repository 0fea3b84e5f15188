"""Match a table's columns to a program's fields, and convert cells to the fields' types."""

import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from types import NoneType
from typing import Any, get_origin

from declaim.core.errors import AdapterParseError, DataError, SignatureError
from declaim.data.json_numbers import JsonFloat, contains_json_float, encode_exact_json
from declaim.signatures.fields import Field
from declaim.signatures.labels import get_union_members
from declaim.signatures.validator import FieldSetValidator

_NAME_SEPARATORS = re.compile(r"[\W_]+")
_SINGLE_GROUP_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 or 1.234
_DECIMAL_COMMA = re.compile(r"[+-]?(\d+|[1-9]\d{0,2}([. \u00a0\u202f]\d{3})+),\d+")
_DECIMAL_POINT = re.compile(r"[+-]?[\d,]*\.\d+")
_NUMBER_WITH_AFFIXES = re.compile(r"(\D*?)([+-]?\d(?:[\d.,\s]*\d)?)([eE][+-]?\d+|\D*)")  # currency, unit or exponent
_PARENTHESIZED_NUMBER = re.compile(r"(\D*)\(([^()-]+)\)")  # a negative number in accounting formats
_SCIENTIFIC_NOTATION = re.compile(r"[+-]?\d[.,]\d+[eE]\+\d\d+")  # 1.23457E+19
_LOCALE_DATE = re.compile(r"(\d\d?)([/.-])(\d\d?)\2(\d{4})((?:\s.*)?)")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MAX_EXACT_FLOAT = 2**53
_MAX_CACHED_HEADERS = 1000  # each row of a JSON file may have different keys
_PRECISION_LOSS_MESSAGE = (
    "this number has lost digits, as long ids do in spreadsheets and data frames. Store the column as text"
)
_USE_DEFAULT = object()
_CELL_REPR = reprlib.Repr(maxstring=80)

type _ColumnMapping = list[tuple[str, str, _CellConverter | None]]  # (column, field name, converter)


def normalize_column_name(name: object) -> str:
    """Remove the case, spaces and punctuation of `name`, so that "Ticket ID" matches `ticket_id`."""
    return _NAME_SEPARATORS.sub("", str(name).casefold()) or str(name)


class ClassLabelIndex(int):
    """A dataset's class index, which is converted to the class's `name` for a non-numeric field."""

    name: str


class SemicolonOrigin(str):
    """The origin of a row in a semicolon-delimited file, in whose locale "." may be a thousands separator."""


class WorkbookCell(str):
    """The text of a workbook's number, date, boolean or error, with what is needed to write that cell again."""

    value: Any  # as openpyxl reads it
    number_format: str
    is_error: bool

    @property
    def is_percentage(self) -> bool:
        return self.endswith("%")


class _CellConverter:
    """Convert the cells of one field. Only its type applies: a label need not satisfy the field's constraints."""

    def __init__(self, field: Field, *, is_input: bool) -> None:
        self._field = field
        self._is_input = is_input
        self._validator = FieldSetValidator(field.name, [Field(field.name, field.annotation)])
        members = get_member_types(field.annotation)
        required_members = members - {NoneType}
        self._is_optional = NoneType in members
        self._is_str = required_members == {str}
        self._is_int = required_members == {int}
        self._is_datetime = required_members == {datetime}
        self._is_numeric = required_members <= {int, float, bool}
        self._accepts_str = str in members
        self._is_exact_number = bool(members & {int, Decimal})
        self._accepts_float = float in members
        self._parses_decimals = bool(members & {float, Decimal}) and not self._accepts_str
        self._parses_dates = bool(members & {date, datetime}) and not self._accepts_str
        upper_bound = field.constraints.get("le", field.constraints.get("lt")) if self._parses_decimals else None
        self._is_fraction = upper_bound is not None and upper_bound <= 1
        self._has_scale = upper_bound is not None and not 1 < upper_bound < 100
        # The conventions of earlier cells, which resolve ambiguous ones.
        self._decimal_marks: set[str] = set()
        self._day_first_values: set[bool] = set()
        self._is_percentage_values: set[bool] = set()

    def convert_cell(self, value: object, origin: str = "") -> object:
        """Return `value` in the field's type. Raises `ValueError` with the reason."""
        if self._is_str and type(value) is str and value:
            return value
        if isinstance(value, WorkbookCell):
            return self.convert_cell(self._read_workbook_cell(value), origin)
        if isinstance(value, ClassLabelIndex):
            with suppress(ValueError):
                return self.convert_cell(int(value) if self._is_numeric else value.name)
            value = int(value)
        if hasattr(value, "tolist"):  # numpy
            value = value.tolist()
        if value is None or value != value or (isinstance(value, str) and not value.strip()):
            return self._convert_empty_cell(value)
        if isinstance(value, JsonFloat):
            return self._convert_json_float(value)
        if (self._is_str or self._is_int) and isinstance(value, float) and abs(value) > _MAX_EXACT_FLOAT:
            raise ValueError(_PRECISION_LOSS_MESSAGE)
        if self._is_str and isinstance(value, int | float):
            return str(value).removesuffix(".0")  # pandas stores an integer column with missing values as floats
        if isinstance(value, str):
            value = self._normalize_text(value, origin)
        return self._coerce_value(value)

    def _read_workbook_cell(self, cell: WorkbookCell) -> str:
        if cell.is_percentage and self._parses_decimals and not self._has_scale:
            raise ValueError(
                f"the workbook stores this percentage as {cell.value}. Declare the field with le=1 to read "
                f"{cell.value}, or le=100 to read {cell.removesuffix('%')}, or format the column as numbers"
            )
        return str(cell)

    def _convert_json_float(self, number: JsonFloat) -> object:
        if self._is_int and abs(number) > _MAX_EXACT_FLOAT and "e" in number.text.lower():
            raise ValueError(_PRECISION_LOSS_MESSAGE)
        if self._accepts_str and not self._accepts_float:
            return self._coerce_value(number.text)
        if self._is_exact_number and not self._accepts_float:
            return self._coerce_value(Decimal(number.text))
        return self._coerce_value(float(number))

    def _coerce_value(self, value: object) -> object:
        name = self._field.name
        # As JSON text, nested numbers reach their types with all their digits.
        is_encoded = isinstance(value, list | dict) and not self._accepts_str and contains_json_float(value)
        try:
            return self._validator.coerce_values({name: encode_exact_json(value) if is_encoded else value})[name]
        except AdapterParseError as error:
            if isinstance(value, list) and self._is_accepted_answer_list(value):
                return [self.convert_cell(answer) for answer in value]
            reasons = (failure.reason if failure.path == name else str(failure) for failure in error.failures)
            raise ValueError("; ".join(reasons) or str(error)) from None

    def _is_accepted_answer_list(self, values: list[object]) -> bool:
        return bool(values) and not self._is_input and not any(isinstance(value, list) for value in values)

    def _convert_empty_cell(self, value: object) -> object:
        if self._is_input and not self._field.required:
            return _USE_DEFAULT
        if self._is_optional:
            return None
        if self._accepts_str:
            return value if isinstance(value, str) else ""
        raise ValueError("the cell is empty. Enter a value, remove the row, or allow None in the field's type")

    def _normalize_text(self, text: str, origin: str) -> str:
        """Rewrite a locale-specific number or date in the form that the validator accepts."""
        if self._parses_decimals or self._is_int:
            if self._is_int and _SCIENTIFIC_NOTATION.fullmatch(text.strip()):
                raise ValueError(_PRECISION_LOSS_MESSAGE)
            if match := _PARENTHESIZED_NUMBER.fullmatch(text.strip()):
                if not match[1] and match[2].isdecimal():
                    raise ValueError(f"the parentheses may or may not mean negative. Write -{match[2]} or {match[2]}")
                text = f"-{match[1].strip()}{match[2]}"
            if match := _NUMBER_WITH_AFFIXES.fullmatch(text.strip()):
                prefix, number, suffix = match.groups()
                number = self._normalize_number(number, isinstance(origin, SemicolonOrigin))
                text = prefix + number + self._resolve_percent_sign(number, suffix)
        elif self._parses_dates:
            text = self._normalize_date(text.strip())
            if self._is_datetime and _ISO_DATE.fullmatch(text):  # spreadsheets and data frames omit midnight
                text += "T00:00:00"
        return text

    def _resolve_percent_sign(self, number: str, suffix: str) -> str:
        """Return the suffix that gives `number` its scale: `87%` is 0.87 in a field of at most 1, and otherwise 87."""
        is_percentage = suffix.strip() == "%"
        if self._is_fraction:
            return "e-2" if is_percentage else suffix
        if self._parses_decimals and number.strip("+-0.,"):  # zero is the same on both scales
            self._is_percentage_values.add(is_percentage)
        if len(self._is_percentage_values) > 1:
            raise ValueError("the column mixes percentages and plain numbers. Use one form, or give the field le=1")
        return suffix

    def _normalize_date(self, text: str) -> str:
        match = _LOCALE_DATE.fullmatch(text)
        if not match:
            return text
        first = int(match[1])
        second = int(match[3])
        if (first > 12) != (second > 12):
            self._day_first_values.add(first > 12)
        if len(self._day_first_values) > 1:
            raise ValueError("the column mixes day-first and month-first dates. Write them as YYYY-MM-DD")
        if not self._day_first_values and first != second and first <= 12:
            raise ValueError("either number could be the month. Write it as YYYY-MM-DD")
        if True in self._day_first_values:
            return f"{match[4]}-{second:02}-{first:02}{match[5]}"
        return f"{match[4]}-{first:02}-{second:02}{match[5]}"

    def _normalize_number(self, text: str, semicolon_delimited: bool) -> str:
        if not self._parses_decimals:
            ambiguous_marks = "."
        elif semicolon_delimited:
            ambiguous_marks = ".,"
        else:
            ambiguous_marks = ","
        match = _SINGLE_GROUP_NUMBER.fullmatch(text)
        if match and match[1] in ambiguous_marks:
            mark = match[1]
            integer_text = text.replace(mark, "")
            if not self._decimal_marks:
                alternatives = f"{integer_text} or {text}0" if self._parses_decimals else integer_text
                raise ValueError(f"the {mark!r} could mark thousands or decimals. Write {alternatives}")
            if mark not in self._decimal_marks:
                return integer_text
        if not self._parses_decimals:
            return text
        if _DECIMAL_COMMA.fullmatch(text):
            self._decimal_marks.add(",")
            text = re.sub(r"[.\s]", "", text).replace(",", ".")
        elif _DECIMAL_POINT.fullmatch(text):
            self._decimal_marks.add(".")
        else:
            return text
        if len(self._decimal_marks) > 1:
            raise ValueError("the column mixes ',' and '.' as decimal marks. Use one, and no thousands separator")
        return text


class ColumnMapper:
    """Rename the columns of one table to field names, and convert its cells.

    Args:
        inputs: The program's input fields.
        outputs: The program's output fields, or None if the labels are not read.
        input_columns: The columns to mark as inputs; those of `inputs` by default.
    """

    def __init__(
        self,
        inputs: Mapping[str, Field],
        outputs: Mapping[str, Field] | None,
        *,
        input_columns: Sequence[str] | None = None,
    ) -> None:
        fields = {**(outputs or {}), **inputs}
        self._outputs = outputs
        self._fields = fields
        self._inputs = inputs
        self._converters: dict[str, _CellConverter | None] = {}
        self._field_names = {normalize_column_name(name): name for name in input_columns or ()}
        self._field_names |= {normalize_column_name(field.alias): name for name, field in fields.items() if field.alias}
        self._field_names |= {normalize_column_name(name): name for name in fields}
        self._mappings_by_header: dict[tuple[str, ...], _ColumnMapping] = {}
        if input_columns is None:
            self._required_names = [name for name, field in inputs.items() if field.required]
            self._input_keys = frozenset(inputs) or None
        else:
            self._required_names = [self.get_field_name(name) for name in input_columns]
            self._input_keys = frozenset(self._required_names)

    def get_field_name(self, column: str) -> str:
        """Return the name of the field that matches `column`, or else `column`."""
        if column in self._fields:
            return str(column)
        return str(self._field_names.get(normalize_column_name(column), column))

    def get_field_names(self, columns: frozenset[str]) -> frozenset[str]:
        """Return the field name of each of `columns`."""
        if columns <= self._fields.keys():
            return columns
        return frozenset(map(self.get_field_name, columns))

    def get_input_keys(self, names: Collection[str], origin: str) -> frozenset[str] | None:
        """Return the input names, or None if unknown. Raises `DataError` if a required input is not in `names`."""
        for name in self._required_names:
            if name not in names:
                raise DataError(f"{origin} has no column for the input {name!r}. It has: {', '.join(names)}.")
        return self._input_keys

    def convert_row(self, cells: Mapping[str, object], origin: str) -> dict[str, Any]:
        """Return a row with the fields' names and types. Other columns are unchanged. Raises `DataError`.

        Args:
            cells: The row's values, by column.
            origin: The row's location, for error messages.
        """
        header = tuple(cells)
        mapping = self._mappings_by_header.get(header) or self._map_header(header, origin)
        values = {}
        for column, name, converter in mapping:
            value = cells[column]
            try:
                if isinstance(value, WorkbookCell) and value.is_error and self._is_field_used(name, mapping):
                    raise ValueError("the cell contains a formula error. Fix or clear it")
                if converter:
                    value = converter.convert_cell(value, origin)
            except ValueError as error:
                reason = str(error).rstrip(".")
                raise DataError(
                    f"{origin}, column {column!r}: cannot read {_CELL_REPR.repr(value)}: {reason}."
                ) from None
            if value is not _USE_DEFAULT:
                values[name] = value
        return values

    def _is_field_used(self, name: str, mapping: _ColumnMapping) -> bool:
        """Return whether `name` is an input or a label. If no column is named after an output, any may be a label."""
        if name in self._fields or name in self._required_names:
            return True
        return self._outputs is not None and self._outputs.keys().isdisjoint(name for _, name, _ in mapping)

    def _map_header(self, header: tuple[str, ...], origin: str) -> _ColumnMapping:
        exact_names = set(header)
        columns: dict[str, str] = {}
        for column in header:
            name = self.get_field_name(column)
            if name in exact_names:  # a column with exactly the field's name takes precedence
                name = str(column)
            if name in columns:
                raise DataError(
                    f"{origin}: the columns {columns[name]!r} and {column!r} both match {name!r}. Rename one."
                )
            columns[name] = column
        mapping = [(column, name, self._get_converter(name)) for name, column in columns.items()]
        if len(self._mappings_by_header) < _MAX_CACHED_HEADERS:
            self._mappings_by_header[header] = mapping
        return mapping

    def _get_converter(self, name: str) -> _CellConverter | None:
        field = self._fields.get(name)
        if field is None or field.annotation is Any:
            return None
        if name not in self._converters:
            try:
                self._converters[name] = _CellConverter(field, is_input=name in self._inputs)
            except SignatureError:  # `forward` takes a type that has no text representation
                self._converters[name] = None
        return self._converters[name]


def get_member_types(annotation: object) -> set[object]:
    """Return the unparameterized types that `annotation` accepts."""
    return {get_origin(member) or member for member in get_union_members(annotation)}
