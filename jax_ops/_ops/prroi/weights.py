"""Each pixel's weight in each bin of a box's side, as `(boxes, bins, pixels)`, in plain JAX.

csrc/prroi/integral.h and samples.h have the same formulas.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.xla_tricks import computed_once, divide_exactly, straight_through

# A sample that lies exactly a pixel outside the map counts, however its place was rounded.
_SLACK = 2.0**-20


def rounded_once(value: jax.Array) -> jax.Array:
    """XLA neither fuses its last product into a later sum, nor computes it anew for each use."""
    return jax.lax.optimization_barrier(computed_once(value))


def _weights_and_slopes(
    low: jax.Array, high: jax.Array, bins: int, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each pixel's weight in each bin, and its derivatives by both edges; each (R, bins, size)."""
    low, high = low[:, None, None], high[:, None, None]
    places = np.linspace(0, 1, bins + 1, dtype=low.dtype)[None, :, None]
    pixels = np.arange(-1, size + 1, dtype=low.dtype)[None, None, :]
    # Relative to each pixel. Going by way of a nearby one keeps a tiny box's digits.
    anchor = jnp.round(jnp.clip(low, 0, size))
    from_anchor = (low - anchor) * (1 - places) + (high - anchor) * places
    edges = from_anchor - (pixels - anchor)
    starts, stops, width = edges[:, :-1], edges[:, 1:], (high - low) / bins

    # The part of each bin between two neighbouring pixels, where the map is linear.
    start = starts[..., :-1]
    length = jnp.clip(jnp.minimum(stops[..., :-1], -starts[..., 1:]), 0, jnp.minimum(width, 1))
    # For second derivatives each edge moves in one cell only, even if it lies on a pixel.
    moving = jnp.where(jnp.floor(from_anchor) == pixels - anchor, edges, 0)[..., :-1]
    length = straight_through(length, slope_of=moving[:, 1:] - moving[:, :-1])
    share = length / width
    centre = straight_through(jnp.clip(start, 0, 1), slope_of=moving[:, :-1]) + length / 2
    weights = (share * centre)[..., :-1] + (share * (1 - centre))[..., 1:]

    # Moving an edge moves each point of the box in proportion, along the map's slope there.
    within_bin = jnp.minimum(jnp.maximum(-start, 0) + length / 2, width)
    within_bin = straight_through(within_bin, slope_of=moving[:, :-1] - start + length / 2) / width
    place = places[:, :-1] + within_bin / bins
    narrow = [-jnp.diff(share * moved) for moved in (1 - place, place)]
    # Leibniz's rule cancels in narrow bins, as the form above does in wide ones.
    tent = jnp.maximum(1 - jnp.abs(edges[..., 1:-1]), 0)
    tent = straight_through(tent, slope_of=-jnp.diff(moving))
    by_start, by_stop = (weights - tent[:, :-1]) / width, (tent[:, 1:] - weights) / width
    wide = [by_start * moved[:, :-1] + by_stop * moved[:, 1:] for moved in (1 - places, places)]
    return (
        weights,
        jnp.where(width < 1, narrow[0], wide[0]),
        jnp.where(width < 1, narrow[1], wide[1]),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def of_integrals(low: jax.Array, high: jax.Array, bins: int, size: int) -> jax.Array:
    return _weights_and_slopes(low, high, bins, size)[0]


@of_integrals.defjvp
def _of_integrals_jvp(bins: int, size: int, edges: Any, moves: Any) -> tuple[jax.Array, jax.Array]:
    low, high = edges
    _, by_low, by_high = _weights_and_slopes(low, high, bins, size)
    change = by_low * moves[0][:, None, None] + by_high * moves[1][:, None, None]
    return of_integrals(low, high, bins, size), change


def of_samples(
    start: jax.Array, length: jax.Array, bins: int, size: int, own_sizes: jax.Array, ratio: int
) -> jax.Array:
    """RoIAlign's. A length may be negative, and each box's own map may have fewer pixels."""
    start, length, last = (own[:, None, None] for own in (start, length, own_sizes - 1))
    numbers = np.arange(bins, dtype=start.dtype)[None, :, None]
    pixels = np.arange(-1, size, dtype=start.dtype)[None, None, :]
    width = divide_exactly(length, jnp.array(bins, length.dtype))
    count = jnp.full_like(width, ratio) if ratio else jnp.ceil(jax.lax.stop_gradient(width))
    # A bin's samples from the lowest up, relative to each pixel, by way of a nearby one.
    step, anchor = jnp.where(width < 0, -width, width) / count, jnp.round(jnp.clip(start, 0, size))
    from_anchor = start - anchor + (numbers + (width < 0).astype(width.dtype)) * width + step / 2
    # Two cells that rounded this differently would both lose a sample that lies between them.
    lowest = rounded_once(from_anchor) - (pixels - anchor)

    # The samples from one pixel to the next count as one at their centre.
    fixed, fixed_step = jax.lax.stop_gradient((lowest, step))

    def count_before(place: Any) -> jax.Array:
        return jnp.clip(
            jnp.where(fixed < place, jnp.ceil((place - fixed) / fixed_step), 0), 0, count
        )

    before = count_before(np.where(pixels < 0, -_SLACK, 0).astype(pixels.dtype))
    end = jnp.where(pixels == last, count_before(1 + _SLACK), jnp.roll(before, -1, axis=2))
    share = jnp.where(pixels <= last, (end - before) / count, 0)
    centre = lowest + (before + end - 1) / 2 * step
    centre = straight_through(jnp.clip(centre, 0, 1), slope_of=centre)
    # Within a pixel outside the map, a sample takes the nearest pixel's value.
    centre = jnp.where(pixels < 0, 1, jnp.where(pixels == last, 0, centre))
    return (share * centre)[..., :-1] + (share * (1 - centre))[..., 1:]
