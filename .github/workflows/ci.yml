name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      CCACHE_DIR: ${{ github.workspace }}/build-ccache
      CCACHE_MAXSIZE: 2G
      PIP_NO_CACHE_DIR: "1" # torch and its CUDA libraries would be on the disk twice
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: build-ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      - run: .ci/run
