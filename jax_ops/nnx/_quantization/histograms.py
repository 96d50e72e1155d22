"""What calibration remembers of a quantiser's inputs, in a size that does not grow with them."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._flax.quantizer import Quantizer, Variables
from jax_ops._ops.lsq.grid import LEAST_STEP, Grid, Method, Sharing

_MOST_BINS = 8192
_MOST_BINS_IN_ALL = 2**22
_LEAST_BINS_FOR_A_CODE = 8


class Summary(NamedTuple):
    """Each array has a row for each step.

    The bins of `counts` divide the range from `-2**exponent` to `2**exponent` evenly. So a wider
    histogram's bins hold whole bins of a narrower one, and the order of batches does not matter.
    """

    low: Any
    high: Any
    magnitude: Any  # The sum of the values' sizes.
    elements: Any
    exponent: Any
    counts: Any


def bins_for(quantizer: Quantizer, method: Method, steps: int) -> int:
    """Zero where no histogram is needed, or where one that fits would not resolve the codes."""
    bins = min(_MOST_BINS, _MOST_BINS_IN_ALL >> (steps - 1).bit_length())
    return bins if method == "mse" and bins >= _LEAST_BINS_FOR_A_CODE * 2**quantizer.bits else 0


def empty(steps: int, bins: int) -> Summary:
    exponent = np.full(steps, np.frexp(LEAST_STEP)[1], np.int32)
    low, high, magnitude, elements = np.zeros((4, steps))
    return Summary(low, high, magnitude, elements, exponent, np.zeros((steps, bins)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def summarise(x: jax.Array, sharing: Sharing, bins: int, weights: Any = 1) -> Summary:
    """Values that are not finite become zeros, which every grid holds, and which get no bin.

    Each value counts in its bin with its weight.
    """
    axes = sharing.shared_axes
    elements = sharing.group(jnp.isfinite(x).astype(jnp.float32)).sum(axes)
    x = sharing.group(jnp.where(jnp.isfinite(x), x, 0)).astype(jnp.float32)
    low, high = x.min(axes, initial=0), x.max(axes, initial=0)
    _, exponent = jnp.frexp(jnp.maximum(jnp.maximum(high, -low), LEAST_STEP))
    counts = jnp.zeros((low.size, bins), jnp.result_type(weights))
    if bins:
        bins_in_one = jnp.ldexp(jnp.full_like(low, bins / 2), -exponent)
        places = jnp.floor(x * sharing.align(bins_in_one)).astype(jnp.int32) + bins // 2
        rows = sharing.align(jnp.arange(low.size, dtype=jnp.int32).reshape(low.shape))
        counts = counts.at[rows, places].add(jnp.where(x != 0, weights, 0))
    columns = low, high, jnp.abs(x).sum(axes), elements, exponent
    return Summary(*(column.ravel() for column in columns), counts)  # type: ignore[call-arg]


def merge(first: Summary, second: Summary) -> Summary:
    exponent = np.maximum(first.exponent, second.exponent)
    counts = np.zeros(first.counts.shape)
    rows, middle = np.arange(len(counts))[:, None], counts.shape[1] // 2
    for part in (first, second):
        doublings = np.minimum(exponent - part.exponent, 31)[:, None]
        places = (np.arange(-middle, middle) >> doublings) + middle
        np.add.at(counts, (rows, places), part.counts)
    return Summary(
        np.minimum(first.low, second.low),
        np.maximum(first.high, second.high),
        first.magnitude + second.magnitude,
        first.elements + second.elements,
        exponent,
        counts,
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def statistics(summary: Summary, quantizer: Quantizer, method: Method) -> Variables:
    """What `Quantizer.statistics` would give for all the values at once."""
    low, high, magnitude, elements, exponent, counts = (jnp.float32(array) for array in summary)
    if method == "lsq":
        twice_mean = jnp.maximum(2 * magnitude / jnp.maximum(elements, 1), LEAST_STEP)
        return quantizer.by_the_papers_rule(twice_mean, low < 0)
    codes, middle = quantizer.codes, counts.shape[1] // 2
    if not middle:
        return quantizer.named(*codes.covering(low, high))
    centres = (jnp.arange(-middle, middle, dtype=jnp.float32)[None] + 0.5) / middle

    def error_of(grid: Grid) -> jax.Array:
        scaled = Grid((grid.step * jnp.exp2(-exponent))[:, None], grid.zero_point[:, None])
        return (codes.squared_errors(centres, scaled) * counts).sum(1)

    return quantizer.named(*codes.of_least_error(low, high, error_of))
