"""Annotations that contain undefined names, with and without `from __future__ import annotations`."""

import functools
import sys
from types import ModuleType, NoneType
from typing import Annotated

import pytest

from declaim import SignatureError
from declaim.signatures.annotations import get_signature, resolve_annotations

SOURCE = """
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

if TYPE_CHECKING:
    import sqlite3
    from sqlite3 import Row

def find_rows(key: Annotated[int, "id"], row: Row | None, cursor: sqlite3.Cursor, limit=1) -> list[Row]: ...

class Finder:
    def __call__(self, entry: Entry, row: Row) -> None: ...

@dataclass
class Entry:
    count: int
    rows: list[Row]
"""


@pytest.fixture(params=["", "from __future__ import annotations"], ids=["deferred", "strings"])
def load_module(request, monkeypatch):
    def load_source(source):
        module = ModuleType("annotated_module")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(request.param + source, vars(module))
        return module

    return load_source


def test_get_signature_accepts_undefined_names(load_module):
    assert list(get_signature(load_module(SOURCE).find_rows).parameters) == ["key", "row", "cursor", "limit"]


def test_resolve_annotations_omits_only_unresolvable_annotations(load_module):
    module = load_module(SOURCE)
    decorated = functools.cache(module.find_rows)
    for function in (module.find_rows, decorated, functools.partial(decorated, limit=2)):
        assert resolve_annotations(function) == {"key": Annotated[int, "id"]}
    for function in (module.Finder(), module.Finder().__call__):
        assert resolve_annotations(function) == {"entry": module.Entry, "return": NoneType}
    assert resolve_annotations(module.Entry) == {"count": int}


def test_resolve_annotations_raises_when_strict(load_module):
    module = load_module(SOURCE)
    for owner in (module.find_rows, module.Entry):
        with pytest.raises(NameError, match="Row"):
            resolve_annotations(owner, strict=True)


def test_resolve_annotations_uses_local_names(load_module):
    assert resolve_annotations(load_module(SOURCE).find_rows, local_names={"Row": str})["return"] == list[str]


@pytest.mark.parametrize(
    "annotation", ["Row", "Row | None", "list[Row]", "sqlite3.Row", "Annotated[Row, 1]", "Entry", "list[Entry]"]
)
def test_signature_with_undefined_name_raises_signature_error(load_module, annotation):
    declaration = f"class Lookup(declaim.Signature):\n    row: {annotation} = declaim.OutputField()"
    with pytest.raises(SignatureError, match=r"Lookup\.row.*(Row|sqlite3)"):
        load_module(f"{SOURCE}\nimport declaim\n{declaration}")


def test_signature_ignores_undefined_names_outside_fields(load_module):
    declaration = """
from datetime import date
from typing import ClassVar
from declaim import InputField, OutputField, Signature

class Dated:
    _cursor: sqlite3.Cursor
    date: date = InputField()

class Lookup(Dated, Signature):
    rows: ClassVar[list[Row]] = []
    _row: Row
    count: int = OutputField()
"""
    module = load_module(SOURCE + declaration)
    fields = module.Lookup.fields
    assert {name: field.annotation for name, field in fields.items()} == {"date": module.date, "count": int}
