PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
PYTEST = $(BIN)/python -m pytest --numprocesses $(JOBS) --dist worksteal
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all -g1
SOURCES := pyproject.toml constraints.txt $(shell find kernels/cpu -type f)

.PHONY: run test test-slow bytecode sanitize smoke publish lint bench llama gpu-check

# ARGS is passed on: make run ARGS="--data-dir ~/datasets", make test ARGS="-k formats".
run: .venv/.installed
	$(BIN)/qbench run suites/llm.toml $(ARGS)

test: bytecode
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: bytecode
	$(PYTEST) -m slow $(ARGS)

# The tests start many processes. Where PYTHONDONTWRITEBYTECODE is set, each would compile the source anew.
bytecode: .venv/.installed-dev
	@$(BIN)/python -m compileall -q qbench quantizers kernels

# The core's tests, on a second build of it under AddressSanitizer and UndefinedBehaviorSanitizer.
sanitize: .venv/.installed-dev build/sanitized/.installed
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 $(BIN)/python tests/support/sanitized.py build/sanitized $(ARGS)

# After a change that is meant to move these figures: .venv/bin/qbench run smoke --out results/baselines/smoke
smoke: .venv/.installed
	$(BIN)/qbench run smoke --device cpu --baseline results/baselines/smoke $(ARGS)

# Run it on an otherwise idle machine. Allow two hours. It resumes.
publish: .venv/.installed
	$(BIN)/qbench run leaderboard --device cpu $(ARGS)
	$(BIN)/python benchmarks/publish.py results/leaderboard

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

build/sanitized/.installed: $(SOURCES) | $(BIN)/python
	rm -rf $(@D)
	CXXFLAGS="$(SANITIZERS)" $(BIN)/python -m pip install --quiet --no-deps --target $(@D) . \
		--config-settings=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O1
	@touch $@

.venv/.installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	@$(BIN)/python -c "from qbench_kernels import core; print('Installed. Kernels:', core.describe())"
	@touch $@

.venv/.installed-dev: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@$(BIN)/python -c "from qbench_kernels import core; print('Installed. Kernels:', core.describe())"
	@touch $@ .venv/.installed
