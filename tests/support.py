"""What the tests share."""

import functools
import importlib.machinery
import importlib.util
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._ffi import backends

ROOT = pathlib.Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
BUILD = ROOT / "build" / "test"
EMULATORS = BUILD / "tests" / "emulator"

# Patterns of PTX instructions.
SIXTEEN_BYTES = r"\.global\S*\.(v4\.[buf]32|v2\.[buf]64)"
WIDE_LOAD, WIDE_STORE = "ld" + SIXTEEN_BYTES, "st" + SIXTEEN_BYTES
GATHER = r"cp\.async\.cg\.shared\.global"


@functools.cache
def register_emulator(name="_emulator"):
    spec = importlib.machinery.PathFinder.find_spec(name, [str(EMULATORS)])
    assert spec, f"{name} is not built: run `make test-build`"
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return backends.register("emulator", module, "cpu", prefix="jax_ops_emulated_")


def runs_cuda_kernels():
    return jax.default_backend() == "gpu" or backends.BACKENDS["cpu"].name == "emulator"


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


def value_and_vjp(function, cotangent, *args):
    value, vjp = jax.vjp(function, *args)
    return value, *vjp(cotangent)


def kernel_calls(text):
    """The kernels that a compiled or lowered program calls, sorted, with repeats."""
    return sorted(
        re.findall(r'(?:custom_call_target="|custom_call @)jax_ops_(?:emulated_)?(\w+)', text)
    )


def run_python(*args, cwd=ROOT, check=True, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result
