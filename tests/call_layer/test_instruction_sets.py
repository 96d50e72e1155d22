"""The choice of instruction set, and the kernels of those that this process did not choose."""

import pytest

from jax_ops._core.ffi import backends
from tests.support import registry, skips
from tests.support.processes import run_pytest, run_python

AVAILABLE = backends.host.instruction_sets()
REPORT = "from jax_ops._core.ffi.backends import BACKENDS; print(BACKENDS['cpu'].module.__name__)"


@pytest.mark.op(*registry.NAMES)
def test_numerics_on_the_other_instruction_sets(chosen_ops):
    if not (others := [name for name in AVAILABLE if name != backends.BACKENDS["cpu"].name]):
        pytest.skip(skips.NO_OTHER_INSTRUCTION_SET)
    files = registry.kernels_tests(chosen_ops)
    # The checks of buffers are the same in every set.
    chosen = "-m", registry.NUMERICS, "-k", f"{registry.KERNELS_ONLY} and not mismatched"
    for name in others:
        loaded = run_python("-c", REPORT, JAX_OPS_CPU_ISA=name).stdout.strip()
        assert loaded == f"jax_ops._cpu_{name}"
        run_pytest(*files, *chosen, JAX_OPS_CPU_ISA=name)


def test_streaming_stores_on_the_other_instruction_sets():
    without_them_or_in_use = "baseline", backends.BACKENDS["cpu"].name
    if not (others := [name for name in AVAILABLE if name not in without_them_or_in_use]):
        pytest.skip(skips.NO_OTHER_INSTRUCTION_SET)
    for name in others:
        run_pytest("tests/ops/test_streaming.py", JAX_OPS_CPU_ISA=name)


def test_the_variable_lowers_the_instruction_set_and_never_raises_it():
    choose = backends.choose_instruction_set
    assert choose(["baseline", "avx2"], None) == choose(["baseline", "avx2"], "avx512") == "avx2"
    assert choose(["baseline", "avx2", "avx512"], "avx2") == "avx2"
    with pytest.raises(ValueError, match=r"JAX_OPS_CPU_ISA must be one of baseline, .*got 'sse'"):
        choose(AVAILABLE, "sse")
    with pytest.raises(
        ImportError, match=r"no kernels .* within JAX_OPS_CPU_ISA=baseline.*SETS=all"
    ):
        choose(["avx2"], "baseline")
