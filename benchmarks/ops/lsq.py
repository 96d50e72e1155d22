"""Four-bit LSQ of activations and of weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks.harness import peers
from benchmarks.harness.workload import (
    Peers,
    Workload,
    check_close,
    counting_passes,
    memory_bound,
    normal,
    scaled,
    training_steps,
)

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
    shared = [axis for axis in range(x.ndim) if scale.shape[axis] == 1]
    return jnp.where(inside, dy, 0), (dy * error).sum(shared, keepdims=True)


_by_hand.defvjp(lambda x, scale: (_by_hand(x, scale), (x, scale)), _by_hand_backward)


def in_blocks(dtype: str, shape: tuple[int, int], axis: int, block_size: int) -> Workload:
    """The rivals reshape x, which needs whole blocks."""
    x = normal(0, shape, dtype)
    grid: Any = {"qmin": LOW, "qmax": HIGH, "axis": axis, "block_size": block_size}
    scale = jax_ops.lsq_init(x, **grid, method="lsq")
    grouped = *shape[:axis], -1, block_size, *shape[axis + 1 :]

    def reshaping(function: Any) -> Any:
        return lambda x, scale: function(
            x.reshape(grouped), jnp.expand_dims(scale, axis + 1)
        ).reshape(shape)

    plain = {"stop_gradient": reshaping(_straight_through), "custom_vjp": reshaping(_by_hand)}
    op = functools.partial(jax_ops.lsq, **grid)
    steps = training_steps(op, {} if shape[axis] % block_size else plain, (x, scale))
    return memory_bound(f"x {shape}, 4 bits, blocks of {block_size} along axis {axis}", steps)


def workload(dtype: str, shape: tuple[int, ...], axis: int | None) -> Workload:
    x = normal(0, shape, dtype)
    scale = jax_ops.lsq_init(x, qmin=LOW, qmax=HIGH, axis=axis, method="lsq")
    spread = [extent if index == axis else 1 for index, extent in enumerate(shape)]
    op = functools.partial(jax_ops.lsq, qmin=LOW, qmax=HIGH, axis=axis)
    plain: Any = {
        "stop_gradient": lambda x, scale: _straight_through(x, scale.reshape(spread)),
        "custom_vjp": lambda x, scale: _by_hand(x, scale.reshape(spread)),
    }
    steps = training_steps(op, plain, (x, scale))

    def in_torch(torch: Any) -> Peers:
        zero = peers.tensor(jnp.zeros(scale.size))

        def built_in(x: Any, scale: Any) -> Any:
            if axis is None:
                return torch._fake_quantize_learnable_per_tensor_affine(
                    x, scale[None], zero, LOW, HIGH
                )
            return torch._fake_quantize_learnable_per_channel_affine(
                x, scale, zero, axis, LOW, HIGH
            )

        def straight_through(x: Any, scale: Any) -> Any:
            position = (x / scale.reshape(spread)).clamp(LOW, HIGH)
            rounded = position + (position.round() - position).detach()
            return (rounded * scale.reshape(spread)).to(x.dtype)

        def check_built_in(found: Any, ours: Any) -> None:
            """It clips after rounding, as we do when asked."""
            y, vjp = jax.vjp(functools.partial(op, convention="torch"), x, scale)
            check_close(found, (y, *vjp(dy)))

        dy = steps[0].arguments[0]
        tensors = peers.tensor(dy), [peers.tensor(x), peers.tensor(scale)]
        return [
            peers.torch_step("torch, fake_quantize", built_in, *tensors, check=check_built_in),
            peers.torch_step("torch, detach", straight_through, *tensors),
            peers.torch_step("torch.compile", straight_through, *tensors, compiled=True),
        ]

    about = f"x {shape}, 4 bits, {'per tensor' if axis is None else f'along axis {axis}'}"
    return memory_bound(about, steps, lambda: peers.using("torch", in_torch))


def _for_a_gpu(dtype: str, size: float, shape: tuple[int, ...], axis: int | None) -> Workload:
    """The backward pass reads x again."""
    resized = scaled(shape[0], size), *shape[1:]
    return counting_passes(workload(dtype, resized, axis), (1, 1), (3, 2))


STANDARD = {
    "lsq-activations": lambda dtype: workload(dtype, (32, 56, 56, 64), None),
    "lsq-weights": lambda dtype: workload(dtype, (1024, 4096), 1),
}
NEIGHBOURS = {
    "lsq-first-axis": lambda dtype: workload(dtype, (4096, 1024), 0),
    "lsq-3": lambda dtype: workload(dtype, (32, 224, 224, 3), 3),
    "lsq-48": lambda dtype: workload(dtype, (32, 56, 56, 48), 3),
    "lsq-nchw": lambda dtype: workload(dtype, (64, 96, 28, 28), 1),
    "lsq-nchw-7": lambda dtype: workload(dtype, (128, 512, 7, 7), 1),
    "lsq-short-rows": lambda dtype: workload(dtype, (65536, 3, 3), 0),
    **{
        f"lsq-blocks-{size}-axis-{axis}": functools.partial(
            in_blocks, shape=(2048, 4096), axis=axis, block_size=size
        )
        for size in (32, 64, 128)
        for axis in (0, 1)
    },
    "lsq-blocks-short-axis-0": lambda dtype: in_blocks(dtype, (2000, 4096), 0, 64),
    "lsq-blocks-short-axis-1": lambda dtype: in_blocks(dtype, (2048, 4001), 1, 64),
}
SWEEP = {"lsq": lambda dtype, size: workload(dtype, (scaled(100352, size), 64), None)}
GPU = {
    "lsq-activations": functools.partial(_for_a_gpu, shape=(320, 56, 56, 64), axis=None),
    "lsq-weights": functools.partial(_for_a_gpu, shape=(4096, 14336), axis=1),
    "lsq-blocks": lambda dtype, size: counting_passes(
        in_blocks(dtype, (scaled(14336, size), 4096), 1, 64), (1, 1), (3, 2)
    ),
}
