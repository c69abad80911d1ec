name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", pins: "jax==0.10.0", float64: "0" }
          - { python: "3.12", pins: "", float64: "1" }
          - { python: "3.13", pins: "", float64: "0" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run ${{ matrix.pins }}
        env:
          JAX_ENABLE_X64: ${{ matrix.float64 }}
