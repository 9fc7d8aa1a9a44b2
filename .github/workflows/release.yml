# Tests each platform, and builds what a release is made of. It publishes nothing: the files are the run's artifacts.
name: Test and build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  lint:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint
      - name: Check with the oldest supported Rust
        run: |
          oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install --profile minimal "$oldest"
          cargo "+$oldest" check --workspace --locked

  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -c constraints.txt -r requirements-dev.txt . ./bindings/python
      - run: cargo test --workspace --locked
      - run: python tests/platforms/first_steps.py
      - run: python -m pytest -q

  wheels:
    if: github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.11", "3.12", "3.13", "3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install -c constraints.txt maturin ziglang
      - name: Build
        run: |
          options=(--release --locked --interpreter python --out dist)
          # Zig links against an older C library than the runner's.
          if [ "$RUNNER_OS" = Linux ]; then options+=(--zig --compatibility manylinux_2_28); fi
          maturin build "${options[@]}"
          (cd bindings/python && maturin build "${options[@]}" && mv dist/* ../../dist)
      - run: python -m pip install -c constraints.txt dist/*.whl
      - run: python tests/platforms/first_steps.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error

  sources:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -c constraints.txt maturin
      - run: |
          maturin sdist --out dist
          (cd bindings/python && maturin sdist --out ../../dist)
      - uses: actions/upload-artifact@v4
        with:
          name: sources
          path: dist/*.tar.gz
          if-no-files-found: error
