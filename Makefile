PYTHON ?= python3
VENV ?= .venv
PACKAGES ?= -r requirements-dev.txt
BIN := $(abspath $(VENV))/bin
export PYO3_PYTHON := $(BIN)/python
# Cargo chooses its own number of jobs, also under `make -j`.
CARGO := MAKEFLAGS= cargo

.PHONY: costs fuzz fuzz-costs fuzz-tensors test-operators fuzz-python test-load test-install test-torch
.PHONY: test-windows test-arm check-macos
.PHONY: test-triton test-gpu bench-gpu gpu-bundle
.PHONY: runtime dev-runtime fuzz-models zoo-export
.PHONY: lint lint-rust lint-python test test-rust test-programs test-stages
.PHONY: build dev demo test-capture test-pythons bench zoo

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: requirements-dev.txt constraints.txt | $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet $(PACKAGES) -c constraints.txt
	touch $@

# The bytecode is written as `pip install` would write it, so that benchmarks see a user's import time.
build: $(VENV)/installed
	env -u CONDA_PREFIX PIP_QUIET=1 VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --release --locked --quiet
	$(BIN)/python -m compileall -q python/firesteel

dev: $(VENV)/installed
	env -u CONDA_PREFIX PIP_QUIET=1 VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --locked --quiet

# `firesteel_runtime`, which runs exported models. The tests take the build that is quick to make, and checks more.
runtime: PROFILE = --release
runtime dev-runtime: $(VENV)/installed
	cd bindings/python && env -u CONDA_PREFIX PIP_QUIET=1 VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop $(PROFILE) --locked --quiet

demo: build
	$(BIN)/python examples/demo.py

lint: lint-rust lint-python

lint-rust: | $(VENV)/pyvenv.cfg
	cargo fmt --all --check
	$(CARGO) clippy --workspace --all-targets --locked --quiet -- -D warnings

lint-python: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Two jobs run at a time, since neither pip nor pytest keeps two cores busy.
test:
	$(MAKE) -j2 lint-python test-rust
	$(MAKE) build dev-runtime
	$(MAKE) -j2 --keep-going test-programs test-stages

test-rust: lint-rust
	$(CARGO) test --workspace --locked --quiet

# The two halves of the Python tests. A thread that spins while it waits would take a core from the other half.
PROGRAMS := tests/export tests/fuzz tests/integration
test-programs: PATHS = $(PROGRAMS)
test-stages: PATHS = $(addprefix --ignore=,$(PROGRAMS))
test-programs test-stages:
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -q -p no:cacheprovider $(PATHS)

test-capture: build
	$(BIN)/python -m pytest -q $(patsubst %,tests/capture/test_%.py,language cpython breaks) tests/integration/test_cases.py

# The tests of capture on each supported Python that is on the path, or on those in a list such as
# PYTHONS="python3.12 /opt/python3.14/bin/python". Each gets an environment and a build of its own.
PYTHONS ?= $(foreach minor,11 12 13 14 15,$(shell python3.$(minor) -c 'import sys; print(sys.executable)' 2>/dev/null))
test-pythons:
	@test -n "$(strip $(PYTHONS))" || { echo "No supported Python was found. Name some in PYTHONS."; exit 1; }
	set -e; for python in $(PYTHONS); do \
	    version=$$($$python -c 'import sys; print(*sys.version_info[:2], sep=".")'); \
	    CARGO_TARGET_DIR=target/python$$version $(MAKE) test-capture PYTHON=$$python VENV=.venv-$$version \
	        PACKAGES="maturin numpy pytest torch"; \
	done

# The tests on another release of torch, in an environment of its own.
TORCH ?= 2.11.0
test-torch:
	$(PYTHON) -m venv .venv-torch-$(TORCH)
	.venv-torch-$(TORCH)/bin/python -m pip install --quiet torch==$(TORCH) -r requirements-dev.txt . ./bindings/python
	.venv-torch-$(TORCH)/bin/python -m pytest -q

test-load: build
	$(BIN)/python -m pytest -q -s --long tests/integration/test_faults.py tests/integration/test_load.py tests/kernels/test_huge_tensors.py

# These four install what they need, on x86-64 Debian with micromamba. docs/platforms.md says what each runs.
test-install:
	$(PYTHON) tests/platforms/installation.py

# ARGS goes to pytest, as in: make test-windows ARGS="tests/api -k logs"
test-windows:
	$(PYTHON) tests/platforms/windows.py $(ARGS)

test-arm:
	$(PYTHON) tests/platforms/arm.py $(ARGS)

check-macos:
	$(PYTHON) tests/platforms/macos.py

test-operators: build
	$(BIN)/python tests/kernels/operator_database.py --grad --variant plain in-place out strided resized errors
	$(BIN)/python tests/kernels/operator_database.py --grad --dynamic
	$(BIN)/python tests/kernels/operator_database.py --dtype float64 bfloat16 float16 int64 uint8 bool --variant plain in-place out strided

fuzz: fuzz-tensors fuzz-costs fuzz-python fuzz-models

# ARGS is the first seed and the number of files.
fuzz-models: build runtime
	PYTHONPATH=tests $(BIN)/python -m fuzz.model_fuzzer $(ARGS)

fuzz-costs: build
	PYTHONPATH=tests $(BIN)/python -m fuzz.cost_fuzzer $(ARGS)

# Time and peak memory beside eager's, on programs that are hard for a compiler.
costs: build
	$(BIN)/python benchmarks/costs.py $(ARGS)

TENSOR_PROGRAMS ?= 30000
fuzz-tensors: build
	PYTHONPATH=tests $(BIN)/python -m fuzz.tensor_fuzzer --programs $(TENSOR_PROGRAMS)
	PYTHONPATH=tests $(BIN)/python -m fuzz.tensor_fuzzer --first 1000000 --programs 1000
	FIRESTEEL_TEST_PROGRAMS=2000 $(BIN)/python -m pytest -q tests/fuzz/test_random_programs.py
	FIRESTEEL_TEST_SCALE=20 cargo test --locked --quiet -p firesteel-ir -p firesteel-cpu

# ARGS chooses the seeds, as in: make fuzz-python ARGS="--first 500 --count 1"
fuzz-python: build
	PYTHONPATH=tests $(BIN)/python -m fuzz.python_fuzzer $(ARGS)
	$(BIN)/python -m pytest -q --long tests/api/test_insight.py -k any_setting

# ARGS narrows a run, as in: make bench ARGS="-k kernel_ --engines firesteel"
bench: build
	$(BIN)/python benchmarks/race.py $(ARGS)

# The kernel tests and random programs in full, run by Triton's interpreter.
test-triton: build
	$(BIN)/python -m pytest -q --long tests/kernels/test_triton.py

test-gpu: build
	$(BIN)/python -m pytest -q -rs tests/gpu --device=cuda

bench-gpu: build
	$(BIN)/python benchmarks/gpu.py $(ARGS)

# A folder that tests and times Firesteel on a GPU machine with no network and no Rust. See docs/gpu.md.
GPU_PYTHON ?= python3.12
gpu-bundle: $(VENV)/installed
	rm -rf target/gpu-bundle/wheels
	env -u PYO3_PYTHON CARGO_TARGET_DIR=target/gpu-bundle $(BIN)/maturin build --release --locked --quiet --strip \
	    --compatibility linux --interpreter $(GPU_PYTHON)
	$(BIN)/python tests/gpu/bundle.py build target/gpu-bundle/wheels/*.whl gpu-bundle

# ARGS narrows a run, as in: make zoo ARGS="-k llama timm"
zoo: build
	$(BIN)/python benchmarks/zoo.py $(ARGS)

zoo-export: build runtime
	$(BIN)/python benchmarks/zoo_export.py $(ARGS)
