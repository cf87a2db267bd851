PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DATA ?= ../shared/data

.PHONY: demo test test-all lint docs bench clean-cache

demo: $(VENV)/.has-test
	$(BIN)/occamgp demo

# Two processes with one thread each; the tests of threaded code ask for more.
# Bytecode is kept, or each process that a test starts would compile torch's sources again.
test: $(VENV)/.has-test
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 $(FLAGS)

# With the cases in tests/slow.txt, which take most of as long again.
test-all:
	$(MAKE) test FLAGS="tests --slow"

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The site, in build/docs. It runs the gallery, and any warning or broken link fails it.
docs: $(VENV)/.has-docs
	mkdir -p docs/generated
	$(BIN)/python -m typer occamgp.cli utils docs --name occamgp --output docs/generated/commands.md
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env docs build/docs

# PARTS names some of the benchmarks; see docs/benchmarks.md.
bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(DATA) $(PARTS)

clean-cache:
	find src -name '*.nb[ci]' -delete

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '.[$*]'
	touch $@
