name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  PIP_NO_CACHE_DIR: "1" # A runner starts afresh each time, and has little disk.

jobs:
  linux-x86_64:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      # Warnings are errors, and another version of GCC has other warnings.
      CXX: g++-12
      CUDAHOSTCXX: g++-12
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Make room for torch, which brings CUDA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Leave GCC's sanitizers the addresses that they need
        run: sudo sysctl -w vm.mmap_rnd_bits=28
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      # The kernels' budgets of instructions and registers are those of this version.
      - name: Fetch nvcc
        run: |
          micromamba create --quiet --yes --prefix "$RUNNER_TEMP/cuda" --channel conda-forge \
            cuda-version=13.0 cuda-nvcc-impl cuda-cudart-static
          echo "$RUNNER_TEMP/cuda/bin" >>"$GITHUB_PATH"
      - run: .ci/run

  # Without nvcc and the peers, whose tests are skipped. The CUDA kernels run in the emulator.
  arm:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: linux-arm64, runner: ubuntu-24.04-arm, workers: 4 }
          - { platform: macos-arm64, runner: macos-15, workers: 2 } # It has 7 GB of memory.
    env:
      PYTEST_XDIST_AUTO_NUM_WORKERS: ${{ matrix.workers }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: runner.os == 'Linux'
        name: Leave GCC's sanitizers the addresses that they need
        run: sudo sysctl -w vm.mmap_rnd_bits=28
      - run: make test
