# Each target sets up what it needs. Choose the interpreter with `make test PYTHON=python3.12`,
# and pass options with `make demo ARGS="--mesh dp=8"`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test fuzz lint format bench

demo: $(VENV)/.installed
	$(BIN)/python -m meshpar.demo $(ARGS)

test: lint
	$(BIN)/python -m pytest -n 2 $(ARGS)

fuzz: $(VENV)/.installed-dev
	$(BIN)/python -m pytest tests/fuzz.py $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks.traffic $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --disable-pip-version-check --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed
