PYTHON ?= python3
VENV ?= .venv
TEST_EXTRAS ?= dev
BIN = $(VENV)/bin

.PHONY: demo test lint docs bench

demo: $(VENV)/with-local,classifier
	$(BIN)/python examples/demo.py

test: $(VENV)/with-$(TEST_EXTRAS)
	$(BIN)/python -m compileall -q src  # for subprocesses, which cache no bytecode under PYTHONDONTWRITEBYTECODE
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

docs: $(VENV)/with-dev
	$(BIN)/zensical build --strict

bench: $(VENV)/with-dev
	$(BIN)/python benchmarks/run.py

# One stamp file for each list of extras, so that the demo does not install the test tools.
$(VENV)/with-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
