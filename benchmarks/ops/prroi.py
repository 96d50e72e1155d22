"""Precise RoI pooling, as a tracker and as a detector use it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks.workload import Workload, memory_bound, normal, scaled, training_steps


def _weights(low: jax.Array, high: jax.Array, bins: int, size: int) -> jax.Array:
    width = ((high - low) / bins)[..., None, None]
    offsets = low[..., None, None] + width * np.arange(bins + 1)[:, None] - np.arange(size)[None]
    t = jnp.clip(offsets, -1, 1)
    return jnp.diff(t - t * jnp.abs(t) / 2, axis=-2) / width


def _einsums(x: jax.Array, rois: jax.Array, bins: int, layout: str, dense: bool) -> jax.Array:
    image, pooled = ("nhwc", "nrpqc") if layout == "NHWC" else ("nchw", "nrcpq")
    height, width = (x.shape[image.index(axis)] for axis in "hw")
    down = _weights(rois[..., 1], rois[..., 3], bins, height).astype(x.dtype)
    across = _weights(rois[..., 0], rois[..., 2], bins, width).astype(x.dtype)
    if dense:  # One product with the bins' two-dimensional weights.
        weights = jnp.einsum("nrph,nrqw->nrpqhw", down, across)
        return jnp.einsum(f"nrpqhw,{image}->{pooled}", weights, x)
    return jnp.einsum(f"nrqw,nrpwc->{pooled}", across, jnp.einsum(f"nrph,{image}->nrpwc", down, x))


def workload(
    dtype: str,
    shape: tuple[int, int, int, int],
    boxes: int,
    sides: tuple[int, int],
    bins: int,
    layout: str = "NHWC",
) -> Workload:
    rng = np.random.default_rng(0)
    extent = rng.uniform(*sides, (shape[0], boxes, 2))
    corner = rng.uniform(0, np.array([shape[layout.index(axis)] for axis in "WH"]) - 1 - extent)
    rois = jnp.asarray(np.concatenate([corner, corner + extent], -1), jnp.float32)
    plain = {
        name: functools.partial(_einsums, bins=bins, layout=layout, dense=dense)
        for name, dense in (("two einsums", False), ("one dense product", True))
    }
    op = functools.partial(jax_ops.prroi_pool, output_size=bins, layout=layout)
    return memory_bound(
        f"x {shape}, {boxes} boxes an image of {sides[0]}-{sides[1]} cells, {bins}x{bins} bins",
        training_steps(op, dict(plain), (normal(0, shape, dtype), rois)),
    )


def _swept(dtype: str, size: float) -> Workload:
    """Below one image, the channels shrink too."""
    channels = min(scaled(30 * 256, size), 256)
    return workload(dtype, (scaled(30, size), 36, 36, channels), 16, (5, 20), 5)


STANDARD = {
    "prroi-tracker": lambda dtype: workload(dtype, (30, 36, 36, 256), 16, (5, 20), 5),
    "prroi-detector": lambda dtype: workload(dtype, (1, 100, 168, 256), 512, (7, 28), 7),
}
NEIGHBOURS = {
    "prroi-tracker-3": lambda dtype: workload(dtype, (30, 36, 36, 3), 16, (5, 20), 5),
    "prroi-tracker-48": lambda dtype: workload(dtype, (30, 36, 36, 48), 16, (5, 20), 5),
    "prroi-tracker-96": lambda dtype: workload(dtype, (30, 36, 36, 96), 16, (5, 20), 5),
    "prroi-tracker-nchw": lambda dtype: workload(dtype, (30, 256, 36, 36), 16, (5, 20), 5, "NCHW"),
    "prroi-detector-96": lambda dtype: workload(dtype, (1, 100, 168, 96), 512, (7, 28), 7),
    "prroi-detector-nchw": lambda dtype: workload(
        dtype, (1, 256, 100, 168), 512, (7, 28), 7, "NCHW"
    ),
}
SWEEP = {"prroi": _swept}
