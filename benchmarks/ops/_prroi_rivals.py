"""Precise RoI pooling and RoIAlign as a careful user would write it in plain JAX.

Each function takes NHWC images, `(N, R, 4)` boxes that lie inside them, and the number of bins.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _weights(low: jax.Array, high: jax.Array, bins: int, size: int) -> jax.Array:
    """The weight of each of `size` pixels in each bin."""
    width = ((high - low) / bins)[..., None, None]
    offsets = low[..., None, None] + width * np.arange(bins + 1)[:, None] - np.arange(size)[None]
    t = jnp.clip(offsets, -1, 1)
    return jnp.diff(t - t * jnp.abs(t) / 2, axis=-2) / width


def _places_of_samples(low: jax.Array, high: jax.Array, bins: int) -> jax.Array:
    """Two in each bin."""
    places = (np.arange(2 * bins, dtype=np.float32) + 0.5) / (2 * bins)
    return low[:, None] + (high - low)[:, None] * places[None]


def weights_of_samples(low: jax.Array, high: jax.Array, bins: int, size: int) -> jax.Array:
    """RoIAlign's, for `by_windows`."""
    places = _places_of_samples(low, high, bins).reshape(-1, bins, 2, 1)
    pixels = np.arange(size, dtype=np.float32)[None, None, None]
    return jnp.maximum(1 - jnp.abs(places - pixels), 0).mean(2)


def by_samples(x: jax.Array, rois: jax.Array, bins: int) -> jax.Array:
    """RoIAlign. It visits the boxes in turn, and gathers the four pixels of each sample."""
    images, height, width, channels = x.shape
    x1, y1, x2, y2 = rois.reshape(-1, 4).T

    def taps(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
        first, part = jnp.divmod(_places_of_samples(low, high, bins), 1)
        pixels, weights = jnp.stack([first, first + 1], -1), jnp.stack([1 - part, part], -1) / 2
        return pixels.astype(np.int32).reshape(-1, bins, 4), weights.reshape(-1, bins, 4)

    (rows, down), (columns, across) = taps(y1, y2), taps(x1, x2)
    rows += np.repeat(np.arange(images, dtype=np.int32) * height, rois.shape[1])[:, None, None]
    of_rows, of_columns, shape = (
        np.s_[:, :, None, :, None],
        np.s_[:, None, :, None],
        (-1, bins**2, 16),
    )
    pixels = (rows[of_rows] * width + columns[of_columns]).reshape(shape)
    weights = (down[of_rows] * across[of_columns]).reshape(shape).astype(x.dtype)

    @jax.custom_gradient
    def gather(table: jax.Array) -> Any:
        def pool(box: Any) -> jax.Array:
            return (box[1][:, None] @ table.at[box[0]].get(mode="promise_in_bounds"))[:, 0]

        def spread(total: jax.Array, box: Any) -> tuple[jax.Array, None]:
            parts = box[1][..., None] * box[2][:, None]
            return total.at[box[0]].add(parts, mode="promise_in_bounds"), None

        zeros = jnp.zeros_like(table)
        pooled = jax.lax.map(pool, (pixels, weights))
        return pooled, lambda dy: jax.lax.scan(spread, zeros, (pixels, weights, dy))[0]

    return gather(x.reshape(-1, channels)).reshape(images, -1, bins, bins, channels)


def by_whole_maps(x: jax.Array, rois: jax.Array, bins: int, dense: bool) -> jax.Array:
    """Contracts each box with its whole map, which pays only if maps are small or thin."""
    down = _weights(rois[..., 1], rois[..., 3], bins, x.shape[1]).astype(x.dtype)
    across = _weights(rois[..., 0], rois[..., 2], bins, x.shape[2]).astype(x.dtype)
    if dense:  # One product with the bins' two-dimensional weights.
        return jnp.einsum("nrpqhw,nhwc->nrpqc", jnp.einsum("nrph,nrqw->nrpqhw", down, across), x)
    return jnp.einsum("nrqw,nrpwc->nrpqc", across, jnp.einsum("nrph,nhwc->nrpwc", down, x))


def by_windows(
    x: jax.Array, rois: jax.Array, bins: int, longest: int, weigh: Any = _weights
) -> jax.Array:
    """Visits the boxes in turn, and contracts each with a window that holds the longest side."""
    images, height, width, channels = x.shape
    boxes, side = rois.reshape(-1, 4), min(longest + 2, height, width)
    last = np.array([[width - side, height - side]], np.int32)
    corners = jnp.clip(jnp.floor(boxes[:, :2]).astype(np.int32), 0, last)
    x1, y1, x2, y2 = (boxes - jnp.tile(corners, 2).astype(boxes.dtype)).T
    image = np.repeat(np.arange(images, dtype=np.int32), rois.shape[1])
    starts = jnp.stack([image * height + corners[:, 1], corners[:, 0], 0 * image], 1)
    down, across = (weigh(*ends, bins, side).astype(x.dtype) for ends in ((y1, y2), (x1, x2)))
    pooled = _pool_windows(x.reshape(images * height, width, channels), down, across, starts)
    return pooled.reshape(images, -1, bins, bins, channels)


def _window(x: jax.Array, start: jax.Array, side: int) -> jax.Array:
    return jax.lax.dynamic_slice(x, start, (side, side, x.shape[2]))


def _each(matrix: jax.Array, stack: jax.Array) -> jax.Array:
    """`matrix @ stack`, which XLA runs without a transposition in this form."""
    return jnp.broadcast_to(matrix, (len(stack), *matrix.shape)) @ stack


@jax.custom_vjp
def _pool_windows(x: jax.Array, *per_box: jax.Array) -> jax.Array:
    def pool(box: Any) -> jax.Array:
        down, across, start = box
        return _each(across, jnp.tensordot(down, _window(x, start, down.shape[1]), 1))

    return jax.lax.map(pool, per_box)


def _windows_backward(saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    """JAX's own rule would make a whole map of zeros for each box. This adds in place."""
    x, *per_box = saved
    side = per_box[0].shape[2]

    def spread(dx: jax.Array, box: Any) -> tuple[jax.Array, None]:
        down, across, start, dbins = box
        grown = _window(dx, start, side) + jnp.tensordot(down.T, _each(across.T, dbins), 1)
        return jax.lax.dynamic_update_slice(dx, grown, start), None

    def by_weights(box: Any) -> tuple[jax.Array, jax.Array]:
        down, across, start, dbins = box
        window = _window(x, start, side)
        ddown = jnp.einsum("pqc,hqc->ph", dbins, _each(across, window))
        return ddown, jnp.einsum("pqc,pwc->pqw", dbins, jnp.tensordot(down, window, 1)).sum(0)

    dx, _ = jax.lax.scan(spread, jnp.zeros_like(x), (*per_box, dy))
    return dx, *jax.lax.map(by_weights, (*per_box, dy)), None


_pool_windows.defvjp(lambda *arrays: (_pool_windows(*arrays), arrays), _windows_backward)


def by_summed_areas(x: jax.Array, rois: jax.Array, bins: int) -> jax.Array:
    """Reads the map's integral at the bins' corners, each from nine entries of a table."""
    images, height, width, channels = x.shape
    # Entry i holds the sum of the pixels before pixel i. Products are faster than XLA's cumsum.
    above, left = (jnp.tri(size + 2, size, -1, np.float32) for size in (height, width))
    table = _each(above, x.astype(np.float32).reshape(images, height, -1))
    table = _each(left, table.reshape(-1, width, channels)).reshape(-1, channels)

    def taps(low: jax.Array, high: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        places = np.linspace(0, 1, bins + 1, dtype=np.float32)[None, None]
        edges = low[..., None] + (high - low)[..., None] * places
        part = edges - jnp.floor(edges)
        first, last = (1 - part) ** 2 / 2, part**2 / 2
        return jnp.floor(edges).astype(np.int32), [first, 1 - first - last, last]

    (rows, down), (columns, across) = (taps(rois[..., i], rois[..., i + 2]) for i in (1, 0))
    rows += (height + 2) * np.arange(images, dtype=np.int32)[:, None, None]
    entries = rows[..., None] * (width + 2) + columns[..., None, :]
    integral = sum(
        (down[i][..., None] * across[j][..., None, :])[..., None]
        * table.at[entries + i * (width + 2) + j].get(mode="promise_in_bounds")
        for i, j in itertools.product(range(3), repeat=2)
    )
    areas = (rois[..., 2:] - rois[..., :2]).prod(-1) / bins**2
    means = jnp.diff(jnp.diff(integral, axis=2), axis=3) / areas[..., None, None, None]
    return means.astype(x.dtype)
