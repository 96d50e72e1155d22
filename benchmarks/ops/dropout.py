"""Dropout in a transformer's MLP."""

import functools

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks import harness

RATE = 0.1


def _ours(x: jax.Array, key: jax.Array, implementation: str = "auto") -> jax.Array:
    return jax_ops.dropout(key, x, RATE, implementation=implementation)


def _bernoulli(x: jax.Array, key: jax.Array, generator: str) -> jax.Array:
    """As Flax does it."""
    key = jax.random.key(jax.random.key_data(key)[1], impl=generator)
    return jnp.where(jax.random.bernoulli(key, 1 - RATE, x.shape), x / (1 - RATE), 0)


def workload(dtype: str, shape: tuple[int, ...]) -> harness.Workload:
    steps = harness.training_steps(
        _ours,
        {
            f"bernoulli, {name}": functools.partial(_bernoulli, generator=name)
            for name in ("threefry2x32", "rbg")
        },
        (harness.normal(0, shape, dtype),),
        (jax.random.key(1),),
        same_result=False,
    )
    return harness.Workload(f"x {shape}, rate {RATE}", [*steps, harness.memory_floor(steps[0])])


WORKLOADS = {"dropout-mlp": lambda dtype: workload(dtype, (4, 512, 3072))}
SMALL = [lambda dtype: workload(dtype, (4, 8))]
