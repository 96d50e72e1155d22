"""GroupNorm + SiLU in a diffusion UNet and in a VAE."""

import functools

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks import harness

GROUPS, EPSILON = 32, 1e-5


def plain(x: jax.Array, scale: jax.Array, bias: jax.Array, by_channel: bool = False) -> jax.Array:
    """Over groups, as Flax does it; or first over positions, which XLA vectorises better."""
    rows = x.reshape(len(x), -1, x.shape[-1]).astype(jnp.float32)

    def mean(values: jax.Array) -> jax.Array:
        values = values.mean(1, keepdims=True) if by_channel else values
        means = values.reshape(*values.shape[:2], GROUPS, -1).mean((1, 3))
        return jnp.repeat(means, x.shape[-1] // GROUPS, 1)[:, None]

    centre = mean(rows)
    factor = jax.lax.rsqrt(mean(rows * rows) - centre * centre + EPSILON) * scale
    return jax.nn.silu((rows - centre) * factor + bias).astype(x.dtype).reshape(x.shape)


def workload(dtype: str, shape: tuple[int, ...]) -> harness.Workload:
    steps = harness.training_steps(
        functools.partial(jax_ops.group_norm_silu, num_groups=GROUPS, epsilon=EPSILON),
        {"by group": plain, "by channel": functools.partial(plain, by_channel=True)},
        (
            harness.normal(0, shape, dtype),
            *(harness.normal(s, shape[-1:], "float32") for s in (1, 2)),
        ),
    )
    return harness.Workload(f"x {shape}, {GROUPS} groups", [*steps, harness.memory_floor(steps[0])])


WORKLOADS = {
    "groupnorm-unet": lambda dtype: workload(dtype, (2, 64, 64, 320)),
    "groupnorm-vae": lambda dtype: workload(dtype, (1, 256, 256, 256)),
}
SMALL = [lambda dtype: workload(dtype, (2, 4, 4, 64))]
