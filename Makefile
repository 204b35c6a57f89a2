PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
# Compiling only what gets imported saves a minute, as long as Python may keep the result.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint speed

demo: .venv/core-installed
	$(BIN)/loopdt demo

# These models are small, so a process for each core beats threads.
test: .venv/dev-installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

speed: .venv/peers
	$(BIN)/python benchmarks/speed.py

.venv/peers: benchmarks/peer-requirements.txt .venv/dev-installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@ --requirement $<
	touch $@

.venv/core-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/dev-installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ .venv/core-installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv
