name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: bash .ci/run

  macos-ops:
    runs-on: macos-15
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -e ".[test]"
      # MLX's own products need simdgroup matrices too. On the CPU, the automatic target is `ops`.
      - name: Make the CPU the default device of every process
        run: |
          packages=$(python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
          echo "import mlx.core as mx; mx.set_default_device(mx.cpu)" > "$packages/sitecustomize.py"
      - run: python -m kvcache check
      - run: python -m pytest -n auto

  macos-metal:
    runs-on: macos-15
    env:
      # Both make a fallback to `ops` an error.
      KVCACHE_TARGET: metal
      KVCACHE_TEST_REQUIRE: metal
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -e ".[test]"
      - name: See whether the runner's GPU can run the kernels
        id: probe
        run: |
          if why=$(python .github/probe_metal.py 2>&1); then
            echo "usable=true" >> "$GITHUB_OUTPUT"
          else
            echo "::warning title=The Metal kernels were not tested::${why//$'\n'/ }"
            echo "The Metal kernels were not tested. $why" >> "$GITHUB_STEP_SUMMARY"
          fi
      - if: steps.probe.outputs.usable
        run: python -m kvcache check
      - if: steps.probe.outputs.usable
        run: python -m pytest
