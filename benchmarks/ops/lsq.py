"""Four-bit LSQ of activations and of weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks import harness

LOW, HIGH = -8, 7


def _straight_through(x: jax.Array, scale: jax.Array) -> jax.Array:
    position = jnp.clip(x / scale, LOW, HIGH)
    rounded = position + jax.lax.stop_gradient(jnp.round(position) - position)
    return (rounded * scale).astype(x.dtype)


@jax.custom_vjp
def _by_hand(x: jax.Array, scale: jax.Array) -> jax.Array:
    return (jnp.round(jnp.clip(x / scale, LOW, HIGH)) * scale).astype(x.dtype)


def _by_hand_backward(saved: Any, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, scale = saved
    ratio = x / scale
    inside = (ratio >= LOW) & (ratio <= HIGH)
    error = jnp.round(jnp.clip(ratio, LOW, HIGH)) - jnp.where(inside, ratio, 0)
    return jnp.where(inside, dy, 0), (dy * error).sum(range(x.ndim - scale.ndim))


_by_hand.defvjp(lambda x, scale: (_by_hand(x, scale), (x, scale)), _by_hand_backward)


def workload(dtype: str, shape: tuple[int, ...], axis: int | None) -> harness.Workload:
    x = harness.normal(0, shape, dtype)
    steps = harness.training_steps(
        functools.partial(jax_ops.lsq, qmin=LOW, qmax=HIGH, axis=axis),
        {"stop_gradient": _straight_through, "custom_vjp": _by_hand},
        (x, jax_ops.lsq_init(x, qmin=LOW, qmax=HIGH, axis=axis)),
    )
    description = f"x {shape}, 4 bits, {'per tensor' if axis is None else 'along the last axis'}"
    return harness.Workload(description, [*steps, harness.memory_floor(steps[0])])


WORKLOADS = {
    "lsq-activations": lambda dtype: workload(dtype, (32, 56, 56, 64), None),
    "lsq-weights": lambda dtype: workload(dtype, (1024, 4096), -1),
}
SMALL = [lambda dtype: workload(dtype, (64, 8), None)]
