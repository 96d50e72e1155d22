#!/usr/bin/env bash
# Compiles every C++ source in csrc/ for macOS on Arm, with warnings as errors. It runs nothing.
# Zig's wheel holds clang, libc++ and the headers of macOS's C library, so it needs no Mac.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=.venv/bin/python
work=build/macos-check
# This version has LLVM 19, on which the clang of the hosted Macs is built.
zig_version=0.14.1
zig="$work/zig-$zig_version"

if [ ! -d "$zig" ]; then
  "$python" -m pip install --quiet --disable-pip-version-check --target "$zig" "ziglang==$zig_version"
fi

packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
python_headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
flags=(
  -target aarch64-macos.11.0 -std=c++20 -Wall -Wextra -Werror
  -O0 -g0 -fno-sanitize=undefined # The quickest way to an object.
  -DJAX_OPS_MODULE=_module -Icsrc
  -isystem "$packages/jaxlib/include" -isystem "$packages/nanobind/include"
  -isystem "$python_headers"
)

# With this cache, a second run compiles only what has changed.
export ZIG_GLOBAL_CACHE_DIR="$work/cache" ZIG_LOCAL_CACHE_DIR="$work/cache"
status=0
for source in csrc/*/*.cc csrc/common/*/*.cc; do
  "$zig/ziglang/zig" c++ "${flags[@]}" -c "$source" -o "$work/last.o" || status=1
done
if [ "$status" = 0 ]; then echo "Every source compiles for macOS on Arm."; fi
exit "$status"
