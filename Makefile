PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DATA ?= ../shared/data

.PHONY: demo test lint bench clean-cache

demo: $(VENV)/.has-test
	$(BIN)/occamgp demo

# Two processes, whose idle BLAS threads must sleep and not spin.
test: $(VENV)/.has-test
	OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PARTS names some of the benchmarks; see docs/benchmarks.md.
bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(DATA) $(PARTS)

clean-cache:
	find src -name '*.nb[ci]' -delete

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
