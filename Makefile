# Each target makes the environment that it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest

.PHONY: demo test lint check-install property kills test-seaweedfs bench

demo: $(VENV)/.examples
	$(BIN)/python -m engine train configs/digits.yaml --work-dir runs/digits
	$(BIN)/python -m engine evaluate configs/digits.yaml --checkpoint runs/digits/best --json

# TEST_FLAGS=--cov measures coverage, and fails below 90%.
test: $(VENV)/.dev
	$(PYTEST) -q -n 2 --dist worksteal $(TEST_FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install: $(VENV)/.dev
	PYTHON=$(abspath $(BIN))/python tools/check_install.sh

property: $(VENV)/.dev
	$(PYTEST) -q -n 2 tests/exactness/test_resume_property.py --draws 1000

kills: $(VENV)/.dev
	$(PYTEST) -q -s tests/exactness/test_kills.py --kills 200

# Needs SeaweedFS's `weed` on the PATH, or in WEED.
test-seaweedfs: $(VENV)/.dev
	S3_SERVER=seaweedfs $(PYTEST) -q tests/checkpoint/history/test_mirror.py

bench: $(VENV)/.bench
	$(BIN)/python -m tools.bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The stem is the name of an extra.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[$*]'
	touch $@
