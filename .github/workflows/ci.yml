name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          # `cargo xtask outside` has cargo fetch from this checkout, which must not be shallow.
          fetch-depth: 0
      - run: .ci/run
