# Each target sets up what it needs in .venv. Python 3.11 or later is the only requirement.
PYTHON ?= python3
BIN := .venv/bin
export TEXT

# `emulate` and `test-floors` keep what they download here. See docs/platforms.md.
CACHE ?= build
FLOORS := $(abspath $(CACHE))/floors
FLOORS_TESTS ?= -k 'not avx512 and not neon' tests/autograd tests/cli tests/compat tests/takeover \
	tests/compatibility tests/heads tests/tutorial tests/core tests/portable \
	tests/backends/cpu/test_accuracy.py $(patsubst %,tests/test_%.py,block cache functional layer masks nn)

.PHONY: fuzz run test test-quick lint benchmark emulate test-floors

run: .venv/base
	@$(BIN)/headwise explain $${TEXT:+"$$TEXT"}

test: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-quick: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile -m 'not (slow or network or browser)'

fuzz: .venv/dev
	$(BIN)/python tests/fuzz.py

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/dev
	$(BIN)/python -m benchmarks

emulate:
	PYTHON=$(PYTHON) scripts/emulate.sh --cache $(CACHE)/emulate windows
	PYTHON=$(PYTHON) scripts/emulate.sh --cache $(CACHE)/emulate arm

test-floors: $(FLOORS)/installed
	PYTHONPATH=$(CURDIR)/src $(FLOORS)/bin/pytest $(FLOORS_TESTS)
	PYTHONPATH=$(CURDIR)/src:$(FLOORS)/triton $(FLOORS)/bin/pytest tests/gpu/test_gpu_compile.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	@touch $@

.venv/dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet -r requirements-dev.txt
	@touch $@ .venv/base

# The oldest torch pins a Triton below our floor, so ours goes in a folder of its own.
$(FLOORS)/installed: pyproject.toml requirements-floors.txt
	$(PYTHON) -m venv $(FLOORS)
	grep -v '^triton' requirements-floors.txt > $(FLOORS)/constraints.txt
	$(FLOORS)/bin/pip install --quiet --no-compile -c $(FLOORS)/constraints.txt -e '.[serve]' \
		httpx hypothesis playwright psutil pytest
	$(FLOORS)/bin/pip install --quiet -c requirements-floors.txt --upgrade --no-deps \
		--target $(FLOORS)/triton triton
	@touch $@
