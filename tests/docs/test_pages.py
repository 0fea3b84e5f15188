"""The manual's code runs. Each page's blocks run in order, in one process, in an empty directory and with no key."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```python[^\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]


def extract_script(page):
    """The blocks that run, each on the lines that it has in the page. The others must at least compile."""
    text, lines = page.read_text(), []
    for block in BLOCK.finditer(text):
        compile(block[2], str(page), "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if not block[1]:
            lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines)) + block[2].splitlines()
    return "\n".join(lines)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_code_blocks_run(page, tmp_path):
    script = tmp_path / f"page_{page.stem.replace('-', '_')}.py"
    script.write_text(extract_script(page))
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    if '"local/' not in script.read_text():  # the embedded model is converted once, into the user's cache
        environment["DECLAIM_CACHE_DIR"] = str(tmp_path / "cache")
    process = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
