"""Sets JAX up for the tests, and has the fixtures that all folders share."""

import itertools
import os
import sys

import jax
import numpy as np
import pytest

pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.sampling", "tests.support.skips"]

from tests.support import quick_jax, skips  # noqa: E402  After the rewriting is registered.
from tests.support.builds import import_built  # noqa: E402

quick_jax.configure()
jax.config.update("jax_num_cpu_devices", int(os.environ.get("JAX_NUM_CPU_DEVICES", 4)))
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_configure():
    """JAX_OPS_SANITIZE swaps in the sanitizers' builds, and JAX_OPS_EMULATE names an emulator."""
    if os.environ.get("JAX_OPS_SANITIZE"):
        assert "jax_ops" not in sys.modules, "a conftest.py imported it, with the usual modules"
        os.environ["JAX_OPS_CPU_ISA"] = "baseline"
        sys.modules["jax_ops._host"] = import_built("_host_sanitized")
        sys.modules["jax_ops._cpu_baseline"] = import_built("_cpu_sanitized")
    if name := os.environ.get("JAX_OPS_EMULATE"):
        from jax_ops._core.ffi import backends
        from tests.support.kernels import register_emulator

        backends.BACKENDS["cpu"] = register_emulator(name)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda_module"):
        from jax_ops._core.ffi import backends

        if "cuda" not in backends.BACKENDS:
            pytest.skip("built without nvcc")


@pytest.fixture(params=["ffi", "xla"])
def implementation(request):
    return request.param


@pytest.fixture(params=["float32", "bfloat16", "float16", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jax.numpy.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def quick_compiles():
    """Most of a small test's time is LLVM's. XLA's own passes still run."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def standard_promotion():
    """Flax's own layers and Optax do not keep to the strict rules."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def external_data():
    """The folder of data that cannot be kept in the repository."""
    if not os.path.isdir(folder := os.environ.get("JAX_OPS_DATA", "")):
        pytest.skip(skips.NO_EXTERNAL_DATA)
    return folder


_finished_tests = itertools.count(1)


@pytest.fixture(autouse=True)
def _free_compiled_programs():
    """Thousands of them would exhaust a process's memory maps, which are slow to count."""
    yield
    if next(_finished_tests) % 20 == 0 and os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as maps:
            if sum(1 for _ in maps) > 20_000:
                jax.clear_caches()
