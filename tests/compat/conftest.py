import os

import pytest


@pytest.fixture
def dspy_python():
    """Return the path of an interpreter that has DSPy 3.5.1."""
    python = os.environ.get("DECLAIM_TEST_DSPY_PYTHON")
    if not python:
        pytest.skip("needs DECLAIM_TEST_DSPY_PYTHON, the path of a Python with DSPy 3.5.1")
    return python
