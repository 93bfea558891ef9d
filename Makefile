# Each target sets up what it needs in .venv, with or without a GPU.
PYTHON ?= python3
BIN := .venv/bin
# The first GPU's compute capability, such as 90; empty without one.
GPU := $(firstword $(subst .,,$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep '^[0-9]')))
CUDA := $(if $(GPU),cuda13,)
SOURCES := pyproject.toml CMakeLists.txt $(shell find cpp -type f)
# Compiles for this machine's GPU alone; without one, for Hopper.
export CUDAARCHS ?= $(or $(GPU),90)
comma := ,

.PHONY: example test lint benchmark stress check-install

example: .venv/examples.done
	$(BIN)/python examples/read_digits.py $(ARGS)

test: .venv/dev.done
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(if $(GPU),--require-gpu) $(ARGS)

lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(shell find cpp -type f)

benchmark: .venv/dev.done
	$(BIN)/python benchmarks/run.py $(ARGS)

stress: .venv/dev.done
	$(BIN)/python tests/stress.py $(ARGS)

check-install: | .venv
	$(BIN)/python tests/check_install.py $(ARGS)

.venv:
	$(PYTHON) -m venv .venv

.venv/%.done: $(SOURCES) | .venv
	$(BIN)/pip install --quiet --editable '.[$*$(if $(CUDA),$(comma)$(CUDA))]'
	touch $@
