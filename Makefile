PYTHON ?= python3
BIN := .venv/bin

export ORT_DISABLE_TELEMETRY := 1
export AWS_EC2_METADATA_DISABLED := true
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install tools lint test test-models demo bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

tools: install
	$(BIN)/python -m tests.support.tools

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint tools
	$(BIN)/pytest -n 2 --dist loadfile

test-models: tools
	$(BIN)/pytest -m models

demo: install
	$(BIN)/python examples/demo.py

bench: tools
	$(BIN)/python -m benchmarks $(ROWS)
