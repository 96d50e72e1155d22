"""Calls the kernels of emulator/probes.cu, which exist to test the emulator."""

import jax
import numpy as np

from tests.support.kernels import register_emulator

# In the order of Fault in probes.cu.
FAULTS = [
    "none",
    "missing barrier",
    "missing wait",
    "unwritten result",
    "misaligned load",
    "divergent barrier",
    "divergent shuffle",
    "too much shared memory",
    "shared overrun",
    "global overrun",
    "unlisted kernel",
]
CPU = jax.devices("cpu")[0]
PACKETS = np.arange(1024, dtype=np.float32).reshape(256, 4)


def probe(name, choice, operand, shape, module="_emulator"):
    register_emulator(module)
    results = jax.ShapeDtypeStruct(shape, operand.dtype), jax.ShapeDtypeStruct((1,), np.uint8)
    numbers = {"choice": choice, "batch_rank": 0, "moved_first": 0, "varies": [-1] * 3}
    attributes = {key: np.int64(value) for key, value in numbers.items()}
    call = jax.ffi.ffi_call(f"jax_ops_emulated_probe_{name}", results)
    return np.asarray(call(jax.device_put(operand, CPU), **attributes)[0])


def reverse(fault, module="_emulator"):
    return probe("reverse", FAULTS.index(fault), PACKETS, PACKETS.shape, module)
