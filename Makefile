PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLER ?= $(BIN)/python -m pip install
.DEFAULT_GOAL := run
.PHONY: run test test-all test-rest test-pytorch test-flax lint docs benchmark check-device

run: $(VENV)/has-examples
	$(BIN)/python examples/neural_ode_ensemble.py

TESTS := test test-all test-rest test-pytorch test-flax
# Most of the tests' time is compilation, and a hit in this cache still counts as one in the tests
# that count them.
$(TESTS): export JAX_COMPILATION_CACHE_DIR = $(abspath $(VENV))/compiled
$(TESTS): export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS = 0

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --dist worksteal --part=quick $(ARGS)

# `test-all` adds the exhaustive crossings and the long generated runs, and `test-rest` is just those.
test-all test-rest: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --dist worksteal --part=$(@:test-%=%) $(ARGS)

test-pytorch: $(VENV)/has-test $(VENV)/has-torch
	$(BIN)/python -m pytest -o addopts=--import-mode=importlib tests/pytorch $(ARGS)

# The newest Flax cannot be imported with the newest JAX: pass PINS="jax==0.10.2 jaxlib==0.10.2".
test-flax: $(VENV)/has-test $(VENV)/has-flax
	$(BIN)/python -m pytest -o addopts=--import-mode=importlib tests/flax $(ARGS)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/zensical build --clean --strict

benchmark: $(VENV)/has-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

# For a GPU, pass the build of JAX that has it, as in PINS="'jax[cuda13]'".
check-device: $(VENV)/has-test
	$(BIN)/python -m benchmarks.device

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs one extra, once. PINS holds further requirements, such as jax==0.10.2.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(INSTALLER) --quiet --editable ".[$*]" $(PINS)
	touch $@
