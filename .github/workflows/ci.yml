# Runs .ci/run, which has every check that a change must pass.
name: CI

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.ref != 'refs/heads/main' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    # tests/install-programs takes Chromium, nginx and Prometheus from Debian.
    container:
      image: rust:1.95.0-bookworm
      # The tests kill processes, whose orphans an init must reap.
      options: --init --shm-size 2g
      volumes:
        - /usr/local/lib/android:/unused/android
        - /usr/share/dotnet:/unused/dotnet
    steps:
      - name: Free disk space
        # The build, the Python environment and the models take more than a runner is sure to have.
        run: rm -rf /unused/*/*
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Set up Git and Rust
        run: |
          git config --global --add safe.directory "$PWD"
          rustup component add clippy rustfmt
          rustup target add aarch64-unknown-linux-gnu x86_64-pc-windows-msvc
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Cache the Rust build
        uses: actions/cache@v4
        with:
          path: |
            /usr/local/cargo/registry
            target
          key: cargo-${{ hashFiles('Cargo.lock', '.github/workflows/ci.yml') }}
      - name: Cache the tests' packages and programs
        uses: actions/cache@v4
        with:
          path: .venv
          key: venv-${{ hashFiles('tests/requirements.txt', 'tests/install-programs') }}
      - name: Cache the published models
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('tests/support/harness.py') }}
          restore-keys: models-
      - run: .ci/run
