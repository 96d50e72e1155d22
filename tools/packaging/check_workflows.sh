#!/usr/bin/env bash
# Checks the hosted workflows without running them. It needs micromamba, to fetch the linters.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools="$PWD/build/workflow-check"

if [ ! -x "$tools/bin/actionlint" ]; then
  micromamba create --quiet --yes --prefix "$tools" --channel conda-forge \
    actionlint=1.7 shellcheck=0.11 python=3.12 pip
fi
export PATH="$tools/bin:$PATH"
python -m pip install --quiet --disable-pip-version-check --root-user-action=ignore \
  --requirement tools/packaging/requirements.txt

actionlint .github/workflows/*.yml # It gives each step's script to shellcheck too.
shellcheck tools/packaging/*.sh

# Fails unless cibuildwheel takes its settings, and would run each Python for just that tag.
expect_builds() {
  local platform=$1 architecture=$2 tag=$3
  python -m cibuildwheel --config-file tools/packaging/cibuildwheel.toml \
    --platform "$platform" --archs "$architecture" --print-build-identifiers |
    diff - <(printf "%s-$tag\n" cp311 cp312 cp313 cp314)
}
expect_builds linux x86_64 manylinux_x86_64
expect_builds linux aarch64 manylinux_aarch64
expect_builds macos arm64 macosx_arm64
echo "The workflows and cibuildwheel's settings are in order."
