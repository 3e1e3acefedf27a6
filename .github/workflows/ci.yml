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

  apple-silicon:
    runs-on: macos-15
    env:
      # Both make a fallback to `ops`, or a runner without Metal, an error.
      KVCACHE_TARGET: metal
      KVCACHE_TEST_REQUIRE: metal
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -e ".[test]"
      - run: python -m kvcache check
      - run: python -m pytest
