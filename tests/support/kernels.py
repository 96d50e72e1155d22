"""Which kernels a program calls, and which build of them runs."""

import functools
import os
import re

import jax
import pytest

from jax_ops._core.ffi import backends
from tests.support.builds import BUILD, import_built
from tests.support.quick_jax import XLA_FLAGS

# Patterns of PTX instructions.
SIXTEEN_BYTES = r"\.global\S*\.(v4\.[buf]32|v2\.[buf]64)"
WIDE_LOAD, WIDE_STORE = "ld" + SIXTEEN_BYTES, "st" + SIXTEEN_BYTES
GATHER = r"cp\.async\.cg\.shared\.global"


@functools.cache
def register_emulator(name="_emulator"):
    return backends.register("emulator", import_built(name), "cpu", prefix="jax_ops_emulated_")


SANITIZER_PRELOAD = BUILD / "tests" / "asan_preload.txt"


def sanitizer_environment():
    if not SANITIZER_PRELOAD.exists():
        pytest.skip("the sanitizers' builds need GCC on Linux")
    return {
        "LD_PRELOAD": SANITIZER_PRELOAD.read_text().strip(),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2",
    }


def compile_as_users_do(lowered):
    """With XLA's default flags, where the other tests use those that compile fastest."""
    options = {name: default for name, (_, default) in XLA_FLAGS.items()}
    quick = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        return lowered.compile(options if jax.default_backend() == "cpu" else {})
    finally:
        jax.config.update("jax_disable_most_optimizations", quick)


def runs_cuda_kernels():
    return jax.default_backend() == "gpu" or backends.BACKENDS["cpu"].name == "emulator"


def has_tf32():
    """sm_75 lacks it, and takes the exact path."""
    if jax.default_backend() == "gpu":
        return float(jax.devices()[0].compute_capability) >= 8
    return runs_cuda_kernels() and os.environ.get("JAX_OPS_EMULATOR_SM") != "75"


def kernel_calls(text):
    """The kernels that a compiled or lowered program calls, sorted, with repeats."""
    return sorted(
        re.findall(r'(?:custom_call_target="|custom_call @)jax_ops_(?:emulated_)?(\w+)', text)
    )


def own_kernels(text):
    """Without the ordered sums, whose number depends on which arguments are shared."""
    return [name for name in kernel_calls(text) if name != "ordered_sum"]
