"""Runs the CPU kernels and the octree builder under AddressSanitizer and UBSan."""

import pytest

from support import run_python, sanitizer_environment
from tools.gpu_check import KERNELS_ONLY, OPS


def run_sanitized(*arguments, **options):
    return run_python(
        *arguments,
        JAX_OPS_SANITIZE="1",
        JAX_DISABLE_MOST_OPTIMIZATIONS="1",
        **sanitizer_environment(),
        **options,
    )


def test_the_properties_and_the_builder():
    run_sanitized("-m", "pytest", "-q", "-s", "tests/test_properties.py", "tests/test_octree.py")


def test_unusual_values_and_mismatched_buffers():
    files = (f"tests/test_{op}.py" for op in OPS)
    # The properties cover the contract's shapes and dtypes.
    chosen = f"{KERNELS_ONLY} and (mismatched or not TestContract) and not recorded"
    run_sanitized("-m", "pytest", "-q", "-s", *files, "-m", "numerics", "-k", chosen)


SHORT = "np.lib.stride_tricks.as_strided(np.zeros(64, np.float32), (4096, 3), (12, 4))"
ODD = "np.zeros(121, np.uint8)[1:].view(np.float32).reshape(10, 3)"
BUILDER = "backends.host.OctreeBuilder(x, np.zeros(len(x), np.int32), 3, 1, 1)"


@pytest.mark.parametrize(
    ("points", "report"), [(SHORT, "heap-buffer-overflow"), (ODD, "misaligned address")]
)
def test_a_planted_fault_is_caught(points, report):
    program = f"""
import conftest, numpy as np
conftest.pytest_configure()
from jax_ops._ffi import backends
print(backends.BACKENDS["cpu"].module.__name__, flush=True)
x = {points}
{BUILDER}
"""
    result = run_sanitized("-c", program, check=False, PYTHONPATH="tests")
    assert result.returncode and report in result.stderr and "_cpu_sanitized" in result.stdout
