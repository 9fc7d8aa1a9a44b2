PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PYO3_PYTHON := $(BIN)/python

.PHONY: build demo test lint bench zoo

$(VENV)/installed: requirements-dev.txt constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -c constraints.txt
	touch $@

build: $(VENV)/installed
	env -u CONDA_PREFIX VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --release --locked --quiet

demo: build
	$(BIN)/python examples/demo.py

lint: $(VENV)/installed
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked --quiet -- -D warnings
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint build
	cargo test --workspace --locked --quiet
	$(BIN)/python -m pytest -q

# ARGS narrows a run, as in: make bench ARGS="-k kernel_ --engines firesteel"
bench: build
	$(BIN)/python benchmarks/race.py $(ARGS)

# ARGS narrows a run, as in: make zoo ARGS="-k llama timm"
zoo: build
	$(BIN)/python benchmarks/zoo.py $(ARGS)
