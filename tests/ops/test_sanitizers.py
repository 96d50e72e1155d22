"""Runs the CPU kernels and the octree builder under ASan and UBSan, and threads under TSan."""

import subprocess

import pytest

from tests.support.builds import BUILD
from tests.support.helpers import NUMERICS, run_pytest, run_python, sanitizer_environment
from tools.gpu.check import KERNELS_ONLY, OPS


def sanitized():
    variables = {"JAX_OPS_SANITIZE": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return variables | sanitizer_environment()


def test_the_properties_and_the_builder():
    files = "tests/test_properties.py", "tests/test_octree.py", "tests/test_ordered_sum.py"
    run_pytest("-s", *files, "-k", "not as_parameter", **sanitized())


def test_unusual_values_and_mismatched_buffers():
    files = (f"tests/test_{op}.py" for op in (*OPS, "prroi_pyramid"))
    # The properties cover the contract's shapes and dtypes.
    chosen = f"{KERNELS_ONLY} and (mismatched or not TestContract) and not recorded"
    run_pytest("-s", *files, "-m", NUMERICS, "-k", chosen, **sanitized())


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
from jax_ops._core.ffi import backends
print(backends.BACKENDS["cpu"].module.__name__, flush=True)
x = {points}
{BUILDER}
"""
    result = run_python("-c", program, check=False, PYTHONPATH="tests", **sanitized())
    assert result.returncode and report in result.stderr and "_cpu_sanitized" in result.stdout


@pytest.mark.parametrize("planted", [False, True], ids=["as-it-is", "planted-race"])
def test_the_thread_loop_under_thread_sanitizer(planted):
    sanitizer_environment()  # Skips the test where the sanitizers are not built.
    arguments = ["race"] if planted else []
    result = subprocess.run(
        [BUILD / "tests" / "thread_loop", *arguments], capture_output=True, text=True
    )
    assert ("data race" in result.stderr) == bool(result.returncode) == planted, result.stderr
