"""Select the rows of a partly labelled table that have their labels."""

from collections.abc import Iterable, Iterator, Mapping
from types import NoneType
from typing import Any

from declaim.core.example import Example
from declaim.data.columns import ColumnMapper, get_member_types
from declaim.signatures.fields import Field


def select_labelled_rows(rows: Iterable[Example], outputs: Mapping[str, Field]) -> Iterator[Example]:
    """Yield the rows that have labels for `outputs`.

    An empty cell is a label if the field accepts None. It is also one if the field accepts a str and the row has
    another label that is not empty.

    Args:
        rows: Rows whose cells have not been converted.
        outputs: The program's output fields.
    """
    mapper = ColumnMapper({}, outputs)
    types_by_name = {name: get_member_types(field.annotation) for name, field in outputs.items()}
    for row in rows:
        has_label = False
        empty_field_types = []
        for column, value in vars(row).items():
            field_types = types_by_name.get(mapper.get_field_name(column))
            if field_types is None:
                continue
            if value is None or (isinstance(value, str) and not value.strip()):
                empty_field_types.append(field_types)
            else:
                has_label = True
        accepted_types = {NoneType, str, Any} if has_label else {NoneType}
        if (has_label or empty_field_types) and all(types & accepted_types for types in empty_field_types):
            yield row
