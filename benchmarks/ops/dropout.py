"""Dropout in a transformer's MLP."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks.harness import peers
from benchmarks.harness.workload import (
    Disagreement,
    Peers,
    Workload,
    check_close,
    memory_bound,
    normal,
    scaled,
    training_steps,
)


def workload(
    dtype: str, shape: tuple[int, ...], rate: float = 0.1, axis: tuple[int, ...] | None = None
) -> Workload:
    x = normal(0, shape, dtype)
    varying = range(len(shape)) if axis is None else axis
    mask_shape = [extent if index in varying else 1 for index, extent in enumerate(shape)]

    def ours(x: jax.Array, key: jax.Array, implementation: Any = "auto") -> jax.Array:
        return jax_ops.dropout(key, x, rate, axis=axis, implementation=implementation)

    def bernoulli(x: jax.Array, key: jax.Array, generator: str) -> jax.Array:
        """As Flax does it."""
        key = jax.random.key(jax.random.key_data(key)[1], impl=generator)
        return jnp.where(jax.random.bernoulli(key, 1 - rate, mask_shape), x / (1 - rate), 0)

    def check(found: Any, ours: Any) -> None:
        """A rival has its own random stream. It must drop as much, and the same in both passes."""
        kept = np.logical_or(*(np.asarray(array) != 0 for array in found))
        deviation = np.sqrt(rate * (1 - rate) / np.prod(mask_shape))
        if abs(1 - kept.mean() - rate) > 6 * deviation:
            raise Disagreement(f"it drops {1 - kept.mean():.3f} of the elements, not {rate}")
        check_close(found, [(kept * np.float32(a) / (1 - rate)).astype(x.dtype) for a in (x, dy)])

    def in_torch(torch: Any) -> Peers:
        def drop(x: Any) -> Any:
            if axis is None:
                return torch.nn.functional.dropout(x, rate)
            return x * torch.nn.functional.dropout(x.new_ones(mask_shape), rate)

        tensors = peers.tensor(dy), [peers.tensor(x)]
        return [
            peers.torch_step("torch", drop, *tensors, check=check),
            peers.torch_step("torch.compile", drop, *tensors, check=check, compiled=True),
        ]

    plain: Any = {
        f"bernoulli, {name}": functools.partial(bernoulli, generator=name)
        for name in ("threefry2x32", "rbg")
    }
    steps = training_steps(ours, plain, [x], [jax.random.key(1)], check)
    dy = steps[0].arguments[0]
    about = f"x {shape}, rate {rate}" + (f", a mask along axes {axis}" if axis else "")
    return memory_bound(about, steps, lambda: peers.using("torch", in_torch))


STANDARD = {"dropout-mlp": lambda dtype: workload(dtype, (4, 512, 3072))}
NEIGHBOURS = {
    "dropout-odd": lambda dtype: workload(dtype, (7, 197, 197, 13), 0.5),
    "dropout-channels": lambda dtype: workload(dtype, (32, 56, 56, 64), axis=(0, 3)),
    "dropout-tokens": lambda dtype: workload(dtype, (4, 512, 3072), axis=(0, 1)),
}
SWEEP = {"dropout": lambda dtype, size: workload(dtype, (scaled(8192, size), 768))}
GPU = {"dropout-mlp": lambda dtype, size: workload(dtype, (8, scaled(2048, size), 4096))}
