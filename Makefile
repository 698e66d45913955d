PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
SOURCES := pyproject.toml constraints.txt $(shell find kernels/cpu -type f)

.PHONY: run test lint bench llama gpu-check

# ARGS is passed on: make run ARGS="--data-dir ~/datasets", make test ARGS="-k formats".
run: .venv/.installed
	$(BIN)/qbench run suites/llm.toml $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses $(JOBS) --dist worksteal $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Run it on an otherwise idle machine.
bench: .venv/.installed-dev
	$(BIN)/python -m pytest $(or $(ARGS),benchmarks)

# Installs nothing: PYTHON is an interpreter that has a CUDA build of torch, Triton, numpy, pytest and hypothesis.
gpu-check:
	$(PYTHON) benchmarks/gpu/check.py $(ARGS)

# llama-cpp-python compiles for minutes, so only this installs it. Without it the tests of that runtime skip.
# Its image and audio library is left out, since nothing here loads it.
llama: .venv/.installed-dev
	CMAKE_ARGS="-DLLAVA_BUILD=OFF $$CMAKE_ARGS" $(BIN)/python -m pip install --quiet --constraint constraints.txt llama-cpp-python

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	@$(BIN)/python -c "from qbench_kernels import core; print('Installed. Kernels:', core.describe())"
	@touch $@

.venv/.installed-dev: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@$(BIN)/python -c "from qbench_kernels import core; print('Installed. Kernels:', core.describe())"
	@touch $@ .venv/.installed
