import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import declaim

ROOT = Path(__file__).resolve().parents[1]


def test_the_public_names_are_those_of_the_api_reference():
    """Users depend on each name on that page, so one comes or goes only with an edit there."""
    documented = re.findall(r"^::: declaim\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(documented) == declaim.__all__ == dir(declaim)


def test_type_checkers_see_the_same_objects_as_programs():
    stub = ast.parse(Path(declaim.__file__).with_suffix(".pyi").read_text())
    homes = {name.asname: line.module for line in stub.body if isinstance(line, ast.ImportFrom) for name in line.names}
    assert sorted(homes) == declaim.__all__
    for name, home in homes.items():
        assert getattr(declaim, name) is getattr(sys.modules[home], name)
    with pytest.raises(AttributeError, match="Predikt"):
        declaim.Predikt  # noqa: B018


def test_importing_every_name_needs_no_extra_and_touches_neither_disk_nor_network():
    script = """
import os, sys
for extra in "starlette uvicorn yaml ray mcp optuna numpy openpyxl cloudpickle opentelemetry xllamacpp".split():
    sys.modules[extra] = None

def watch(event, arguments):
    if event == "open":
        path, _, flags = arguments
        is_code = str(path).startswith(tuple(filter(None, sys.path)))
        assert is_code and not flags & (os.O_WRONLY | os.O_RDWR), path
    assert not event.startswith(("socket.", "subprocess.", "sqlite3.", "os.mkdir")), event

sys.addaudithook(watch)
from declaim import *

for use in (lambda: Program.load("any.yaml"), lambda: create_app(Predict("q -> a"))):
    try:
        use()
    except MissingExtraError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r'pip install "\.\[(\w+)', done.stdout) == ["cli", "serve"]
