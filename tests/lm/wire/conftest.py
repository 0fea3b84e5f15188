import os
import re

import pytest
from support.http_stub import HttpStub


@pytest.fixture(autouse=True)
def _unset_key_and_proxy_variables(monkeypatch):
    for name in list(os.environ):
        if re.search(
            r"^(OPENAI|AZURE|ANTHROPIC|GEMINI|GOOGLE|OPENROUTER|AWS|VERTEXAI|DATABRICKS)_|_PROXY$", name.upper()
        ):
            monkeypatch.delenv(name)


@pytest.fixture
def stub():
    """Yield a loopback server whose `replies` the test sets."""
    with HttpStub() as server:
        yield server


@pytest.fixture
def other_stub():
    with HttpStub() as server:
        yield server
