# Each target makes the environment that it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
OLDEST_PYTHON ?= python3.10
CORE_TESTS := tests --ignore tests/manual --ignore tests/sweeps/test_streams.py --ignore tests/exactness/test_kills.py --ignore tests/cuda/test_simulation.py
CUDA_TESTS := $(shell grep -rlE 'mark\.(cuda|hardware)' tests --include 'test_*.py')
WHEELS := .wheels
GPU_PYTHON_VERSION ?= 3.12
GPU_ARCH ?= x86_64
GPU_PACKAGES ?= addict filelock greenlet pillow pydantic zlib-ng

.PHONY: demo test test-long lint docs check-install property ranks chaos kills optimizers sweeps gpu-wheels test-gpu test-newest test-oldest test-seaweedfs bench

demo: $(VENV)/.examples
	$(BIN)/python -m engine train configs/digits.yaml --work-dir runs/digits
	$(BIN)/python -m engine evaluate configs/digits.yaml --checkpoint runs/digits/best --json

test: $(VENV)/.dev
	$(PYTEST) -q -n 2 --dist worksteal -m 'not long' $(TEST_FLAGS)

test-long: $(VENV)/.dev $(VENV)/timm $(VENV)/streams
	$(PYTEST) -q -n 2 --dist worksteal -m long $(TEST_FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python -m tools.reference

check-install: $(VENV)/.dev
	PYTHON=$(abspath $(BIN))/python tools/check_install.sh

property: $(VENV)/.dev
	$(PYTEST) -q -n 2 tests/exactness/test_resume_property.py tests/exactness/test_plain_property.py --draws 1000

ranks: $(VENV)/.dev
	$(PYTEST) -q tests/global_batch/test_any_ranks.py -k moves --rank-draws 100

chaos: $(VENV)/.dev
	$(BIN)/python -m tools.chaos

kills: $(VENV)/.dev
	$(PYTEST) -q -s tests/exactness/test_kills.py --kills 200 --stride 1 --before-fsync

optimizers: $(VENV)/.dev
	$(PYTEST) -q -s tests/exactness/test_optimizer_sweep.py --all-optimizers

sweeps: $(VENV)/.dev $(VENV)/timm $(VENV)/streams
	$(PYTEST) -q -n 2 --dist worksteal -rP tests/sweeps --whole-sweeps $(TEST_FLAGS)

# Run it where there is a network. It gathers what a GPU machine with the usual PyTorch stack lacks, and their needs.
gpu-wheels:
	rm -rf $(WHEELS)
	$(PYTHON) -m pip download -q -c constraints.txt -d $(WHEELS) --only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
		--platform manylinux_2_28_$(GPU_ARCH) --platform manylinux2014_$(GPU_ARCH) $(GPU_PACKAGES)

# Needs no network and installs nothing: it uses the packages of $(PYTHON), and before those the wheels of gpu-wheels.
test-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH)):$(abspath $(WHEELS))/unpacked
test-gpu:
	$(PYTHON) -c 'import torch; print(torch.cuda.get_device_name())'
	for wheel in $(wildcard $(WHEELS)/*.whl); do $(PYTHON) -m zipfile -e $$wheel $(WHEELS)/unpacked || exit; done
	$(PYTHON) -m pytest -q -rs -m 'cuda or hardware' $(CUDA_TESTS) $(TEST_FLAGS)
	$(PYTHON) -m tools.bench --no-others --only step pause overlap $(BENCH_FLAGS)

# The core's tests on the newest release of everything, and on the lowest versions that pyproject.toml allows.
# Without constraints.txt, pip searches for more than ten minutes for versions that fit, so uv installs them.
test-newest:
	$(PYTHON) -m venv $(VENV)-newest
	$(VENV)-newest/bin/python -m pip install -q uv
	$(VENV)-newest/bin/python -m uv pip install -q --upgrade -e '.[dev]'
	$(VENV)-newest/bin/python -m pytest -q -n 2 --dist worksteal $(CORE_TESTS)

test-oldest:
	$(OLDEST_PYTHON) -m venv $(VENV)-oldest
	sed '1,/^\[project\]/d' pyproject.toml | grep -oE '"[A-Za-z][A-Za-z0-9-]*>=[0-9.]+' | tr -d '"' | sed 's/>=/==/' \
		> $(VENV)-oldest/lowest.txt
	$(VENV)-oldest/bin/python -m pip install -q uv
	$(VENV)-oldest/bin/python -m uv pip install -q -c $(VENV)-oldest/lowest.txt -e '.[dev]'
	$(VENV)-oldest/bin/python -m pytest -q -n 2 --dist worksteal $(CORE_TESTS)

# Needs SeaweedFS's `weed` on the PATH, or in WEED.
test-seaweedfs: $(VENV)/.dev
	S3_SERVER=seaweedfs $(PYTEST) -q tests/checkpoint/history/test_mirror.py tests/checkpoint/history/test_transfers.py \
		tests/large/test_machines.py

bench: $(VENV)/.bench
	$(BIN)/python -m tools.bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# For its schedulers alone. It stays off the import path, since the rest of it needs torchvision.
$(VENV)/timm: | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt --no-deps --target $@ timm

# For the sweep of streams. litdata asks for torchvision, which its streams don't need.
$(VENV)/streams: | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt --no-deps --target $@ webdataset braceexpand litdata obstore tifffile

# The stem is the name of an extra.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[$*]'
	touch $@
