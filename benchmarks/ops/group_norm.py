"""GroupNorm + SiLU in a diffusion UNet and in a VAE."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks.harness import peers
from benchmarks.harness.workload import (
    Peers,
    Workload,
    counting_passes,
    memory_bound,
    normal,
    scaled,
    training_steps,
)

GROUPS, EPSILON = 32, 1e-5


def plain(
    x: jax.Array, scale: jax.Array, bias: jax.Array, by_channel: bool = False, groups: int = GROUPS
) -> jax.Array:
    """Over groups, as Flax does it; or first over positions, which XLA vectorises better."""
    rows = x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32)

    def mean(values: jax.Array) -> jax.Array:
        values = values.mean(1, keepdims=True) if by_channel else values
        means = values.reshape(*values.shape[:2], groups, -1).mean((1, 3))
        return jnp.repeat(means, x.shape[-1] // groups, 1)[:, None]

    centre = mean(rows)
    factor = jax.lax.rsqrt(mean(rows * rows) - centre * centre + EPSILON) * scale
    return jax.nn.silu((rows - centre) * factor + bias).astype(x.dtype).reshape(x.shape)


def workload(dtype: str, shape: tuple[int, ...], groups: int = GROUPS) -> Workload:
    x, scale, bias = normal(0, shape, dtype), *(normal(s, shape[-1:], "float32") for s in (1, 2))
    steps = training_steps(
        functools.partial(jax_ops.group_norm_silu, num_groups=groups, epsilon=EPSILON),
        {
            "by group": functools.partial(plain, groups=groups),
            "by channel": functools.partial(plain, by_channel=True, groups=groups),
        },
        (x, scale, bias),
    )

    def in_torch(torch: Any) -> Peers:
        def norm(x: Any, scale: Any, bias: Any) -> Any:
            if x.is_cuda:  # Only the CPU's kernel takes parameters that are wider than x.
                scale, bias = scale.to(x.dtype), bias.to(x.dtype)
            return torch.nn.functional.silu(torch.group_norm(x, groups, scale, bias, EPSILON))

        return [
            peers.torch_step(
                f"{library}, {'channels last' if last else 'NCHW'}",
                norm,
                peers.images(steps[0].arguments[0], last),
                [peers.images(x, last), peers.tensor(scale), peers.tensor(bias)],
                lambda y, dx, *rest: [np.moveaxis(y, 1, -1), np.moveaxis(dx, 1, -1), *rest],
                compiled=library != "torch",
            )
            for library in ("torch", "torch.compile")
            for last in (False, True)
        ]

    about = f"x {shape}, {groups} groups"
    return memory_bound(about, steps, lambda: peers.using("torch", in_torch))


def _for_a_gpu(dtype: str, size: float) -> Workload:
    """Each direction reads its inputs twice: for the sums, and for the result."""
    return counting_passes(workload(dtype, (4, scaled(256, size), 256, 256)), (2, 1), (5, 3))


STANDARD = {
    "groupnorm-unet": lambda dtype: workload(dtype, (2, 64, 64, 320)),
    "groupnorm-vae": lambda dtype: workload(dtype, (1, 256, 256, 256)),
}
NEIGHBOURS = {
    "groupnorm-3": lambda dtype: workload(dtype, (8, 256, 256, 3), 1),
    "groupnorm-48": lambda dtype: workload(dtype, (16, 64, 64, 48), 8),
    "groupnorm-96": lambda dtype: workload(dtype, (8, 64, 64, 96)),
    "groupnorm-1280": lambda dtype: workload(dtype, (16, 8, 8, 1280)),
}
SWEEP = {"groupnorm": lambda dtype, size: workload(dtype, (2, 2, scaled(2048, size), 320))}
GPU = {"groupnorm-vae": _for_a_gpu}
