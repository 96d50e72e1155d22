"""A stored program holds its scratch's size, and a later version's kernel may need more."""

import jax
import numpy as np
import pytest

import jax_ops
from jax_ops._core.ffi import backends
from tests.support.kernels import register_emulator


def test_a_program_with_too_little_scratch_is_told_to_export_again(monkeypatch):
    emulator = register_emulator()
    monkeypatch.setitem(backends.BACKENDS, "cpu", emulator)
    needed = emulator.module.scratch_bytes
    monkeypatch.setattr(emulator.module, "scratch_bytes", lambda *call: needed(*call) - 1)

    def loss(x, step):
        return jax_ops.lsq(x, step, qmin=0, qmax=3).sum()

    export = jax.export.export(
        jax.jit(jax.grad(loss, 1)), platforms=["cpu"], disabled_checks=jax_ops.export_checks()
    )
    arguments = jax.device_put((np.ones(999, np.float32), np.float32(1)), jax.devices("cpu")[0])
    with pytest.raises((ValueError, RuntimeError), match=r"lsq_backward: .*Export the program"):
        export(*arguments).call(*arguments).block_until_ready()
