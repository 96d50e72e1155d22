"""What the tests share."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.harness import peers
from jax_ops._core.ffi import backends
from tests.support.builds import BUILD, ROOT, import_built
from tests.support.quick_jax import XLA_FLAGS

DATA = ROOT / "tests" / "data"
# Naming a marker replaces the default choice, which leaves out the sizes for a GPU.
NUMERICS = "numerics and not large and not huge"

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
        pytest.skip("the sanitizers' builds need GCC")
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


def peer(name):
    """A library to test against. Without it the test is skipped, but in CI."""
    if (module := peers.load(name)) is None:
        assert not os.environ.get("JAX_OPS_REQUIRE_PEERS"), f"{name} must be installed"
        pytest.skip(f"{name} is not installed; see `make peers`")
    return module


def runs_cuda_kernels():
    return jax.default_backend() == "gpu" or backends.BACKENDS["cpu"].name == "emulator"


def has_tf32():
    """sm_75 lacks it, and takes the exact path."""
    if jax.default_backend() == "gpu":
        return float(jax.devices()[0].compute_capability) >= 8
    return runs_cuda_kernels() and os.environ.get("JAX_OPS_EMULATOR_SM") != "75"


def recorded(folder, pattern="*"):
    """The arguments of `pytest.mark.parametrize` for a folder of recorded vectors."""
    paths = sorted((DATA / folder).glob(f"{pattern}.npz"))
    assert paths
    return {"argnames": "path", "argvalues": paths, "ids": [path.stem for path in paths]}


def load(path):
    with np.load(path) as arrays:
        return dict(arrays)


def wide(dtype):
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def f64(array):
    return np.asarray(array).astype(np.float64)


def normal(rng, shape, dtype=np.float32):
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def assert_close(found, expected, tolerance=None):
    """Within `tolerance` of the largest expected value, beside one rounding to half precision."""
    dtype, found, expected = found.dtype, f64(found), f64(expected)
    assert found.shape == expected.shape
    if tolerance is None:
        tolerance = 1e-12 if dtype == np.float64 else 1e-5
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    absolute, relative = tolerance * largest, 0
    if dtype.itemsize == 2:
        relative = float(jnp.finfo(dtype).eps) / 2
        absolute += float(jnp.finfo(dtype).smallest_subnormal)
    np.testing.assert_allclose(found, expected, rtol=relative, atol=absolute)


def assert_equal(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_array_equal(f64(found), f64(expected))


def refused(message):
    """An error of ours, raised at once or by a compiled program. Read the result in its body."""
    return pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message)


def value_and_vjp(function, cotangent, *args):
    value, vjp = jax.vjp(function, *args)
    return value, *vjp(cotangent)


def kernel_calls(text):
    """The kernels that a compiled or lowered program calls, sorted, with repeats."""
    return sorted(
        re.findall(r'(?:custom_call_target="|custom_call @)jax_ops_(?:emulated_)?(\w+)', text)
    )


def own_kernels(text):
    """Without the ordered sums, whose number depends on which arguments are shared."""
    return [name for name in kernel_calls(text) if name != "ordered_sum"]


def run_python(*args, cwd=ROOT, check=True, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "XLA_FLAGS": os.environ["JAX_OPS_USER_XLA_FLAGS"], **environment},
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result


def run_pytest(*args, **environment):
    """Runs tests in a new process. A skip would go unseen there, so an unusual one is a failure."""
    output = run_python("-m", "pytest", "-q", *args, **environment).stdout
    usual = "it is plain JAX", "JAX_OPS_DATA names no folder", "the sanitizer reserves terabytes"
    reasons = re.findall(r"^SKIPPED \[\d+\] \S+ (.*)", output, re.M)
    assert [reason for reason in reasons if reason not in usual] == []


def run_function(function, *args, default_flags=False, **environment):
    """Calls a function of a test module in a new process, and gives what it prints.

    With `default_flags`, XLA compiles as it does for users, and not as quickly as it can.
    """
    module, name = function.__module__, function.__name__
    program = f"import {module}; {module}.{name}(*{args!r})"
    if not default_flags:
        program = f"import conftest; {program}"
        environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    return run_python("-c", program, PYTHONPATH=str(ROOT / "tests"), **environment).stdout
