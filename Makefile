# Each target installs what it needs into $(VENV) first, and again when the requirements change.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test test-full lint bench
.NOTPARALLEL:
.SECONDARY:

demo: $(VENV)/has-demo
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal $(ARGS)

test-full: export CONROD_TEST_FULL := 1
test-full: test

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	@touch $@

$(VENV)/has-benchmarks: pyproject.toml $(wildcard benchmarks/requirements*.txt) | $(BIN)/pip
	$(INSTALL) --editable . --requirement benchmarks/requirements.txt
	$(INSTALL) --no-deps --requirement benchmarks/requirements-openvino.txt
	@touch $@
