PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
GPU_PYTHON_VERSION ?= 3.12
BIN := $(VENV)/bin

.PHONY: demo test test-fast docs lint bench bench-counts bench-gpu gpu-wheels

demo: $(VENV)/.installed
	$(BIN)/python -m runner +exp=gpt_tp2_pp2

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-fast: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m fast $(ARGS)

docs: $(VENV)/.installed
	$(BIN)/python -m runner.cli.help > docs/keys.md

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed $(PEERS)/.installed
	$(BIN)/python -m benchmarks.training $(PEERS)/bin/python $(ARGS)

bench-counts: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.counts $(ARGS)

bench-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.gpu $(ARGS)

gpu-wheels:
	$(PYTHON) -m benchmarks.gpu.wheels wheels --python-version $(GPU_PYTHON_VERSION) $(ARGS)

$(PEERS)/.installed: constraints.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --constraint constraints.txt torch transformers ninja setuptools wheel
	DS_ACCELERATOR=cpu $(PEERS)/bin/python -m pip install --quiet --constraint constraints.txt deepspeed==0.20.3
	@touch $@

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Lockstep needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
