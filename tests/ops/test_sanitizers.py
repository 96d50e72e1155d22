"""Runs the CPU kernels and the octree builder under ASan and UBSan, and threads under TSan."""

import subprocess

import pytest

from tests.support import registry, sampling
from tests.support.builds import BUILD
from tests.support.kernels import sanitizer_environment
from tests.support.processes import run_pytest, run_python


def sanitized():
    variables = {"JAX_OPS_SANITIZE": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    # The combinations that the sample leaves out would only repeat the same accesses.
    if sampling.EXHAUSTIVE != "all":
        variables["JAX_OPS_EXHAUSTIVE"] = "none"
    return variables | sanitizer_environment()


def test_the_properties_and_the_builder():
    files = "tests/ops/test_properties.py", registry.SHARED_KERNELS_TESTS
    builder = "tests/octree/test_octree.py", "tests/octree/test_random_trees.py"
    run_pytest("-s", *files, *builder, "-k", "not as_parameter", **sanitized())


def test_unusual_values_and_mismatched_buffers():
    # The properties cover the contract's shapes and dtypes.
    chosen = f"{registry.KERNELS_ONLY} and (mismatched or not contract) and not recorded"
    files = registry.pytest_arguments(registry.NAMES)
    run_pytest("-s", *files, "-m", registry.NUMERICS, "-k", chosen, **sanitized())


SHORT = "np.lib.stride_tricks.as_strided(np.zeros(64, np.float32), (4096, 3), (12, 4))"
ODD = "np.zeros(121, np.uint8)[1:].view(np.float32).reshape(10, 3)"
BUILDER = "backends.host.OctreeBuilder(x, np.zeros(len(x), np.int32), 3, 1, 1)"


@pytest.mark.parametrize(
    ("points", "report"), [(SHORT, "heap-buffer-overflow"), (ODD, "misaligned address")]
)
def test_a_planted_fault_is_caught(points, report):
    program = f"""
import numpy as np
from tests import conftest
conftest.pytest_configure()
from jax_ops._core.ffi import backends
print(backends.BACKENDS["cpu"].module.__name__, flush=True)
x = {points}
{BUILDER}
"""
    result = run_python("-c", program, check=False, **sanitized())
    assert result.returncode and report in result.stderr and "_cpu_sanitized" in result.stdout


@pytest.mark.parametrize("planted", [False, True], ids=["as-it-is", "planted-race"])
def test_the_thread_loop_under_thread_sanitizer(planted):
    sanitizer_environment()  # Skips the test where the sanitizers are not built.
    arguments = ["race"] if planted else []
    result = subprocess.run(
        [BUILD / "tests" / "thread_loop", *arguments], capture_output=True, text=True
    )
    assert ("data race" in result.stderr) == bool(result.returncode) == planted, result.stderr
