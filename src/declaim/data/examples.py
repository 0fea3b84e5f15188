"""Convert any collection of rows to examples for one program."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol, Self, runtime_checkable

from declaim.core.errors import DataError
from declaim.core.example import Example, get_input_keys, require_input_keys, set_input_keys
from declaim.data.columns import ClassLabelIndex, ColumnMapper
from declaim.signatures.annotations import get_signature
from declaim.signatures.fields import Field
from declaim.signatures.signature import Signature, ensure_signature


@runtime_checkable
class DeclaresFields(Protocol):
    """An object that reports its own fields, such as a `Module`."""

    def get_declared_fields(self) -> tuple[Mapping[str, Field], Mapping[str, Field]]:
        """Return the input fields and the output fields, by name."""
        ...


type FieldSource = DeclaresFields | type[Signature] | str | Callable[..., object] | None


class LoadedExample(Example):
    """An example that records its source location, so that a program can convert its cells later."""

    __slots__ = ("_origin",)
    _origin: str

    def __copy__(self) -> Self:
        result = super().__copy__()
        result._origin = self._origin
        return result

    def __repr__(self) -> str:
        return super().__repr__().removeprefix("Loaded")


def create_loaded_example(
    values: dict[str, object], origin: str, input_keys: frozenset[str] | None = None
) -> LoadedExample:
    """Create an example without copying its values.

    Args:
        values: The fields. The example takes ownership of this dict.
        origin: The location to use in error messages, such as "rows.csv, line 3".
        input_keys: The names of the input fields, if known.
    """
    example = object.__new__(LoadedExample)
    example.__dict__ = values
    set_input_keys(example, input_keys)
    example._origin = origin
    return example


def get_example_inputs(example: Example) -> dict[str, Any]:
    """Return the input fields of `example`, as keyword arguments for a program."""
    input_keys = require_input_keys(example)
    return {name: value for name, value in vars(example).items() if name in input_keys}


def convert_to_examples(
    rows: object, program: FieldSource = None, *, inputs: str | Sequence[str] | None = None, labels: bool = True
) -> Iterator[Example]:
    """Convert rows to examples, lazily. Raises `DataError`, which names the row.

    Columns are matched to the program's fields regardless of case and spacing, and cells are converted to the fields'
    types. An `Example` constructed in Python keeps its names and values.

    Args:
        rows: An iterable of examples, dicts, dataclasses or pydantic models; a data frame; or a dataset.
        program: A module, a signature or a function.
        inputs: The input columns. By default, those that a row has marked, or else the program's inputs.
        labels: Whether to rename and convert the columns of the program's outputs too.
    """
    converter = RowConverter(program, inputs=inputs, labels=labels)
    for index, row in enumerate(_iterate_rows(rows)):
        yield converter.to_example(row, index)


class RowConverter:
    """Run `convert_to_examples` one row at a time, for a caller that continues after an invalid row."""

    def __init__(self, program: FieldSource, *, inputs: str | Sequence[str] | None = None, labels: bool = True) -> None:
        self._program = program
        self._input_columns = [inputs] if isinstance(inputs, str) else inputs
        self._converts_labels = labels

    @cached_property
    def _columns(self) -> ColumnMapper:
        inputs, outputs = get_declared_fields(self._program)
        return ColumnMapper(inputs, outputs if self._converts_labels else None, input_columns=self._input_columns)

    def to_example(self, row: object, index: int) -> Example:
        """Convert `row`. `index` identifies it in error messages, unless it was read from a file."""
        marked_keys = None
        if isinstance(row, Example) and self._input_columns is None:
            marked_keys = get_input_keys(row)
        if isinstance(row, Example) and not isinstance(row, LoadedExample):
            if marked_keys is not None:
                return row
            input_keys = self._columns.get_input_keys(vars(row), f"Row {index}")
            return row if input_keys is None else Example.with_inputs(row, *input_keys)
        columns = self._columns
        origin = row._origin if isinstance(row, LoadedExample) else f"Row {index}"
        values = columns.convert_row(_get_row_values(row, origin), origin)
        if marked_keys is None:
            input_keys = columns.get_input_keys(values, origin)
        else:
            input_keys = columns.get_field_names(marked_keys)
        return create_loaded_example(values, origin, input_keys)


def get_declared_fields(program: FieldSource) -> tuple[Mapping[str, Field], Mapping[str, Field]]:
    """Return the input fields and the output fields that a module, a signature or a function declares."""
    if program is None:
        return {}, {}
    if isinstance(program, str) or (isinstance(program, type) and issubclass(program, Signature)):
        signature = ensure_signature(program)
        return signature.input_fields, signature.output_fields
    if isinstance(program, DeclaresFields):
        return program.get_declared_fields()
    inputs = {}
    for name, parameter in get_signature(program).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            continue
        if parameter.default is parameter.empty:
            inputs[name] = Field(name, Any)
        else:
            inputs[name] = Field(name, Any, default=parameter.default)
    return inputs, {}


def _iterate_rows(rows: Any) -> Iterable[object]:
    if isinstance(rows, str | bytes | os.PathLike):
        raise DataError(f"Expected rows, not {rows!r}. To read a file, pass load_examples(path).")
    if isinstance(rows, Mapping | Example):
        raise DataError(
            f"Expected a list of rows, not one {type(rows).__name__} with the keys {', '.join(map(str, rows))}. "
            "Wrap a single row in a list, or select one split of a dataset."
        )
    if hasattr(rows, "itertuples"):  # pandas, whose missing values are NaN, NaT or NA
        cells = rows.astype(object).where(rows.notna(), None)
        names = [str(name) for name in rows.columns]
        if len(set(names)) < len(names):
            raise DataError(f"The data frame repeats a column name: {', '.join(names)}. Rename one.")
        return (dict(zip(names, row, strict=True)) for row in cells.itertuples(index=False, name=None))
    if hasattr(rows, "iter_rows"):  # polars
        return rows.iter_rows(named=True)  # type: ignore[no-any-return]
    if hasattr(rows, "to_pylist"):  # Arrow
        return rows.to_pylist()  # type: ignore[no-any-return]
    features = getattr(rows, "features", None)
    if isinstance(features, Mapping):  # Hugging Face
        class_names = {column: feature.names for column, feature in features.items() if hasattr(feature, "names")}
        return (_attach_class_names(row, class_names) for row in rows)
    if not isinstance(rows, Iterable):
        raise DataError(f"Expected a list of rows, not {type(rows).__name__}.")
    return rows


def _attach_class_names(row: dict[str, object], class_names: Mapping[str, Sequence[str]]) -> dict[str, object]:
    for column, names in class_names.items():
        value = row[column]
        if value == -1:  # a dataset's marker for an unlabeled row
            row[column] = None
        elif isinstance(value, int):
            label = ClassLabelIndex(value)
            label.name = names[value]
            row[column] = label
    return row


def _get_row_values(row: Any, origin: str) -> Mapping[str, object]:
    if isinstance(row, Example):
        return vars(row)
    if isinstance(row, Mapping):
        return row
    if hasattr(type(row), "model_fields"):
        return dict(row)
    if dataclasses.is_dataclass(row):
        return {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
    if hasattr(row, "_asdict"):
        return dict(row._asdict())
    raise DataError(
        f"{origin} is a {type(row).__name__}, which has no field names. "
        "A row must be an Example, a dict, a dataclass or a pydantic model."
    )
