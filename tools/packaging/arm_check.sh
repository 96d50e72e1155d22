#!/usr/bin/env bash
# Cross-compiles the NEON kernels, and runs the recorded vectors on them under qemu-user.
# On Debian 12 it needs the packages qemu-user, g++-aarch64-linux-gnu and mmdebstrap.
# Its arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
for program in qemu-aarch64 aarch64-linux-gnu-g++ mmdebstrap; do
  command -v "$program" >/dev/null || { echo "This check needs $program." >&2; exit 1; }
done
export PATH="$PWD/.venv/bin:$PATH"
work="$PWD/build/arm"
root="$work/root" packages="$work/packages" tree="$work/tree"
mkdir -p "$work"

if [ ! -x "$work/python" ]; then
  echo "Fetching Python and JAX for Arm."
  rm -rf "$root" "$packages"
  mmdebstrap --quiet --variant=extract --architectures=arm64 \
    --include=python3,libpython3-dev,libstdc++6 bookworm "$root"
  python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --target "$packages" \
    --python-version 3.11 --only-binary :all: --platform manylinux2014_aarch64 \
    --platform manylinux_2_27_aarch64 --platform manylinux_2_28_aarch64 \
    jax==0.10.2 nanobind pytest
  printf '#!/bin/sh\nPYTHONPATH="%s" exec qemu-aarch64 -L "%s" "%s" "$@"\n' \
    "$packages" "$root" "$root/usr/bin/python3.11" >"$work/python"
  chmod +x "$work/python"
fi

# Debian keeps Python's pyconfig.h in a folder for each architecture, under usr/include.
cmake -S . -B "$work/build" -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $root/usr/include" \
  -DCMAKE_CROSSCOMPILING_EMULATOR=env -DPython_EXECUTABLE="$work/python" \
  -DPython_INCLUDE_DIR="$root/usr/include/python3.11" -DJAX_OPS_CUDA=OFF -DJAX_OPS_WERROR=ON
cmake --build "$work/build"

rm -rf "$tree" && mkdir "$tree"
cp -r jax_ops benchmarks tests tools pyproject.toml "$tree"
cmake --install "$work/build" --prefix "$tree" >/dev/null
cd "$tree"
own_tests=$(python -c 'from tests.support import registry as r; print(*r.own_tests(r.NAMES))')
# shellcheck disable=SC2086  # It is a list of paths without spaces.
"$work/python" -m pytest -q $own_tests tests/octree/test_octree.py \
  -k "(recorded or pinned) and not xla" "$@"
