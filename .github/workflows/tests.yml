# Runs everything that can be checked without a GPU.
name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0 # since the package is also installed from this clone's git URL
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v3
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq ccache
      - run: .ci/run
