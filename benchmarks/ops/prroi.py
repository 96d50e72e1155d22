"""Precise RoI pooling, as a tracker and as a detector use it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks import harness


def _weights(low: jax.Array, high: jax.Array, bins: int, size: int) -> jax.Array:
    width = ((high - low) / bins)[..., None, None]
    offsets = low[..., None, None] + width * np.arange(bins + 1)[:, None] - np.arange(size)[None]
    t = jnp.clip(offsets, -1, 1)
    return jnp.diff(t - t * jnp.abs(t) / 2, axis=-2) / width


def _einsums(x: jax.Array, rois: jax.Array, bins: int, first: str) -> jax.Array:
    down = _weights(rois[..., 1], rois[..., 3], bins, x.shape[1]).astype(x.dtype)
    across = _weights(rois[..., 0], rois[..., 2], bins, x.shape[2]).astype(x.dtype)
    if first == "rows":
        return jnp.einsum("nrqw,nrpwc->nrpqc", across, jnp.einsum("nrph,nhwc->nrpwc", down, x))
    # One dense product with the bins' two-dimensional weights.
    return jnp.einsum("nrpqhw,nhwc->nrpqc", jnp.einsum("nrph,nrqw->nrpqhw", down, across), x)


def workload(
    dtype: str, shape: tuple[int, int, int, int], boxes: int, sides: tuple[int, int], bins: int
) -> harness.Workload:
    rng = np.random.default_rng(0)
    extent = rng.uniform(*sides, (shape[0], boxes, 2))
    corner = rng.uniform(0, np.array([shape[2], shape[1]]) - 1 - extent)
    rois = jnp.asarray(np.concatenate([corner, corner + extent], -1), jnp.float32)
    plain = {
        name: functools.partial(_einsums, bins=bins, first=first)
        for name, first in (("two einsums", "rows"), ("one dense product", "weights"))
    }
    op = functools.partial(jax_ops.prroi_pool, output_size=bins)
    steps = harness.training_steps(op, dict(plain), (harness.normal(0, shape, dtype), rois))
    return harness.Workload(
        f"x {shape}, {boxes} boxes an image of {sides[0]}-{sides[1]} cells, {bins}x{bins} bins",
        [*steps, harness.memory_floor(steps[0])],
    )


WORKLOADS = {
    "prroi-tracker": lambda dtype: workload(dtype, (30, 36, 36, 256), 16, (5, 20), 5),
    "prroi-detector": lambda dtype: workload(dtype, (1, 100, 168, 256), 512, (7, 28), 7),
}
SMALL = [lambda dtype: workload(dtype, (2, 12, 12, 4), 3, (2, 6), 2)]
