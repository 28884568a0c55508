# Every target but test-gpu and gpu-report builds its own environment.
# PYTHON=python3.12 chooses the interpreter, and ARGS passes flags on.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=
# Further requirements, such as 'torch==2.11.*'.
WITH ?=
# What test-slow runs, as an expression of pytest's markers.
SLOW ?= (slow or exhaustive) and not candidates
# What test-versions runs on. The newest is the environment's own, and CI has another environment for the oldest.
MEGATRONS ?= 0.17.1 0.18.2 0.19.2 0.20.1
CONTRACT := $(addprefix tests/unit_tests/megatron/test_,versions.py fields.py checkpoints.py)

BIN := $(VENV)/bin
# Everything is installed there, so a missing package is an error and skips no test.
PYTEST := MOEKIT_REQUIRE_ALL=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2
# Training needs only the package. All else needs the dev extra too.
RUNNABLE := $(VENV)/.runnable
READY := $(VENV)/.installed
# uv does the same job several times faster, where it is installed. It leaves bytecode to Python, if Python may write it.
UV_INSTALL := uv pip install $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode) --python $(BIN)/python
INSTALL := $(if $(shell uv --version 2>/dev/null),$(UV_INSTALL),$(BIN)/python -m pip install)

.PHONY: train test test-slow test-versions test-candidates test-gpu gpu-report lint bench bench-hf bench-host bench-lora bench-nodes bench-reshard bench-scale bench-sharding bench-skew bench-tensors install

train: $(RUNNABLE)
	$(BIN)/python -m moekit train $(ARGS)

test: $(READY)
	$(PYTEST) --dist worksteal -m 'not slow and not exhaustive' $(ARGS)

test-slow: $(READY)
	$(PYTEST) --dist loadfile --no-loadscope-reorder -m '$(SLOW)' $(ARGS)

# Each release is unpacked beside the environment, and borrows its torch. Two run at a time.
test-versions: $(READY)
	$(MAKE) --jobs 2 --output-sync $(addprefix test-megatron-,$(MEGATRONS))

test-megatron-%: $(READY)
	test -d $(VENV)/megatron-$* || $(INSTALL) --no-deps --target $(VENV)/megatron-$* 'megatron-core==$*'
	PYTHONPATH=$(abspath $(VENV))/megatron-$* $(PYTEST) --numprocesses 0 -p no:cacheprovider -m contract $(CONTRACT) $(ARGS)

test-candidates: $(READY)
	$(PYTEST) -m candidates $(ARGS)

# In the environment of $(PYTHON), as it is. Nothing is installed.
test-gpu:
	@$(PYTHON) -c 'import pytest, tomllib' 2>/dev/null || { echo "The test suite needs Python 3.11 or newer with \
	pytest, hypothesis, torch, triton and numpy. To choose another than $(PYTHON), pass PYTHON=..." >&2; exit 1; }
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest --require-gpu -ra $(ARGS)

# Likewise.
gpu-report:
	@$(PYTHON) -c 'import tomllib, psutil, pytest, rich, typer' || { echo "The report needs Python 3.11 or newer \
	with psutil, pytest, rich and typer. To choose another than $(PYTHON), pass PYTHON=..." >&2; exit 1; }
	$(PYTHON) -m benchmarks.gpu_report $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff check --preview --select PLC2701 moekit
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

bench-hf: $(READY)
	$(BIN)/python benchmarks/huggingface.py $(ARGS)

bench-host: $(READY)
	$(BIN)/python -m benchmarks.host_work $(ARGS)
	$(BIN)/python -m benchmarks.host_work.launches

bench-lora: $(READY)
	$(BIN)/python benchmarks/lora.py $(ARGS)

bench-nodes: $(READY)
	$(BIN)/python -m benchmarks.nodes $(ARGS)
	$(BIN)/python -m benchmarks.overlap

bench-scale: $(READY)
	$(BIN)/python benchmarks/scale.py $(ARGS)

bench-reshard: $(READY)
	$(BIN)/python benchmarks/reshard.py $(ARGS)

bench-sharding: $(READY)
	$(BIN)/python benchmarks/sharding.py

bench-skew: $(READY)
	$(BIN)/python benchmarks/skew.py $(ARGS)
	$(BIN)/python benchmarks/replicas.py $(ARGS)

bench-tensors: $(READY)
	$(BIN)/python -m benchmarks.many_tensors

bench: $(READY)
	$(BIN)/python -m benchmarks.targets $(ARGS)

install: $(READY)

$(RUNNABLE): pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable . $(WITH)
	touch $@

$(READY): pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[dev]' $(WITH)
	touch $@ $(RUNNABLE)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "moekit needs Python 3.11 or newer: try PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
