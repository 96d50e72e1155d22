"""The emulator catches each kind of fault, and stands in for the CUDA module."""

import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ops
from jax_ops._core.ffi import backends
from tests.cuda.probes import CPU, PACKETS, probe, reverse
from tests.support.arrays import assert_equal, normal
from tests.support.builds import import_built
from tests.support.kernels import register_emulator, sanitizer_environment
from tests.support.processes import run_function, run_python


def test_the_emulator_stands_in_when_asked():
    program = """
from tests import conftest
import jax, jax_ops
conftest.pytest_configure()
print(jax.jit(lambda x: jax_ops.lsq(x, 1, qmin=0, qmax=3)).lower(1.0).as_text())
"""
    output = run_python("-c", program, JAX_OPS_EMULATE="_emulator").stdout
    assert "@jax_ops_emulated_lsq_forward" in output


@pytest.mark.parametrize("fault", ["missing barrier", "missing wait", "unwritten result"])
def test_a_planted_race_or_gap_shows_as_poison(fault, monkeypatch):
    patterns = set()
    for seed in range(4):
        monkeypatch.setenv("JAX_OPS_EMULATOR_SEED", str(seed))
        assert_equal(reverse("none"), PACKETS[::-1])
        poisoned = np.isnan(reverse(fault))
        assert poisoned.any()
        patterns.add(poisoned.tobytes())
    assert fault != "missing barrier" or len(patterns) > 1  # The seed changes the schedule.


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("misaligned load", "a misaligned access in block 0, thread 255"),
        ("divergent barrier", "a barrier that only some threads reach"),
        ("divergent shuffle", "a warp operation that only some lanes reach"),
        ("too much shared memory", "a launch beyond the device's limits"),
        ("unlisted kernel", "a kernel that was not loaded beforehand"),
    ],
)
def test_a_planted_fault_is_an_error(fault, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        reverse(fault)


@pytest.mark.parametrize("fault", ["none", "shared overrun", "global overrun"])
def test_address_sanitizer_finds_a_planted_overrun(fault):
    program = f"from tests.cuda.probes import reverse; reverse({fault!r}, '_emulator_asan')"
    result = run_python("-c", program, check=False, **sanitizer_environment())
    planted = fault != "none"
    assert ("heap-buffer-overflow" in result.stderr) == bool(result.returncode) == planted


def run_stored_program(path, stages):
    """Registers those stages of each handler, and prints the result or the error."""
    for kernel, handlers in import_built("_emulator").handlers.items():
        chosen = {stage: handlers[stage] for stage in stages}
        jax.ffi.register_ffi_target(f"jax_ops_emulated_{kernel}", chosen)
    program = jax.export.deserialize(bytearray(pathlib.Path(path).read_bytes()))
    try:
        print(program.call(jax.device_put(np.float32([1.2, 7]), CPU)))
    except (ValueError, RuntimeError) as error:
        print(error)


def test_a_program_that_was_lowered_elsewhere_loads_the_kernels_before_it_runs(
    tmp_path, monkeypatch
):
    monkeypatch.setitem(backends.BACKENDS, "cpu", register_emulator())
    function = jax.jit(lambda x: jax_ops.lsq(x, 1, qmin=0, qmax=3))
    export = jax.export.export(function, platforms=["cpu"], disabled_checks=jax_ops.export_checks())
    path = tmp_path / "program"
    path.write_bytes(export(np.zeros(2, np.float32)).serialize())
    assert "not loaded beforehand" in run_function(run_stored_program, str(path), ["execute"])
    # This process finds the compiled program in the cache.
    assert run_function(run_stored_program, str(path), ["instantiate", "execute"]) == "[1. 3.]\n"


def take_bank_counts(stride=0):
    """The phases of shared accesses since the last time, and the passes that conflicts added."""
    return probe("banks", stride, np.zeros(1, np.uint32), (2,)).tolist()


@pytest.mark.parametrize(
    ("stride", "extra"), [(1, 0), (3, 0), (2, 1 + 4), (8, 7 + 28), (32, 31 + 28)]
)
def test_planted_bank_conflicts_are_counted(stride, extra, monkeypatch):
    """A warp's words are one phase, and its packets four."""
    monkeypatch.setenv("JAX_OPS_EMULATOR_BANKS", "1")
    take_bank_counts()
    assert take_bank_counts(stride) == [5, extra]


@pytest.mark.parametrize("dtype_name", ["bfloat16", "float32"])
@pytest.mark.parametrize("channels", [32, 64, 128])
def test_the_kernels_have_no_bank_conflicts(channels, dtype_name, monkeypatch, rng):
    monkeypatch.setenv("JAX_OPS_EMULATOR_BANKS", "1")
    monkeypatch.setitem(backends.BACKENDS, "cpu", register_emulator())
    table, ones = rng.integers(-1, 520, (520, 2), np.int32), np.ones(channels, np.float32)

    def loss(x, weight):
        x = jax_ops.sparse_conv(jax_ops.lsq(x, 0.1, qmin=-8, qmax=7), weight, table)
        return jax_ops.group_norm_silu(x[None], ones, ones).sum()

    shapes = (520, channels), (2, channels, channels)
    arrays = [normal(rng, shape, jnp.dtype(dtype_name)) for shape in shapes]
    take_bank_counts()
    jax.block_until_ready(jax.jit(jax.grad(loss, (0, 1)))(*jax.device_put(arrays, CPU)))
    phases, extra_passes = take_bank_counts()
    assert phases > 1000 and extra_passes == 0
