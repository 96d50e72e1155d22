# Builds and tests the wheels, and keeps them as artifacts of the run. It publishes nothing.
name: Wheels

on:
  push:
    branches: [main]
    tags: ["*"]
  pull_request:
    paths:
      - .github/workflows/wheels.yml
      - CMakeLists.txt
      - pyproject.toml
      - tools/packaging/**
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  wheels:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: linux-x86_64, runner: ubuntu-24.04, cuda: true }
          - { platform: linux-arm64, runner: ubuntu-24.04-arm, cuda: false }
          - { platform: macos-arm64, runner: macos-15, cuda: false }
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: matrix.cuda
        uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      # The last CUDA 12 knows the most cards, and its code still runs on the first one's driver.
      - if: matrix.cuda
        name: Fetch nvcc
        run: >-
          micromamba create --quiet --yes --prefix "$PWD/build/nvcc" --channel conda-forge
          cuda-version=12.9 cuda-nvcc-impl cuda-cudart-static
      - run: python -m pip install --requirement tools/packaging/requirements.txt
      - run: python -m cibuildwheel --config-file tools/packaging/cibuildwheel.toml --output-dir dist
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.platform }}
          path: dist/*.whl
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
