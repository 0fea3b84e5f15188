import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("cases.py")


def run_checker(*arguments):
    process = subprocess.run([sys.executable, "-m", *map(str, arguments), CASES], capture_output=True, text=True)
    assert process.returncode == 1, process.stdout + process.stderr
    return process.stdout


def get_mypy_errors(tmp_path):
    output = run_checker("mypy", "--strict", "--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}")
    return {int(line): message for line, message in re.findall(r"cases\.py:(\d+): error: (.*)", output)}


def get_pyright_errors(_):
    diagnostics = json.loads(run_checker("pyright", "--outputjson", "--pythonpath", sys.executable))[
        "generalDiagnostics"
    ]
    return {
        entry["range"]["start"]["line"] + 1: entry["message"] for entry in diagnostics if entry["severity"] == "error"
    }


@pytest.mark.parametrize("get_errors", [get_mypy_errors, get_pyright_errors])
def test_type_checker_rejects_exactly_marked_lines(get_errors, tmp_path):
    lines = dict(enumerate(CASES.read_text(encoding="utf-8").splitlines(), 1))
    marked = {number for number, line in lines.items() if line.endswith("  # rejected")}
    errors = get_errors(tmp_path)
    wrongly_rejected = [f"{lines[number].strip()}: {errors[number]}" for number in sorted(errors.keys() - marked)]
    wrongly_accepted = [lines[number].strip() for number in sorted(marked - errors.keys())]
    assert not wrongly_rejected and not wrongly_accepted, "\n".join([*wrongly_rejected, "Accepted:", *wrongly_accepted])
