"""What it costs to change a layer's weights, and which float weights would cost least.

Those give the float layer's results from the quantised model's inputs. So each layer makes up for
what it can of the errors before it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops.nnx._quantization.fitting.row_weights import typical_of, unit_of, weigh_rows
from jax_ops.nnx._quantization.replay.samples import Samples

# Damping holds the weights near their float values, against the chance in the samples. These are
# shares of a feature's energy: the least, and what is added for each feature per row.
_LEAST_DAMPING, _DAMPING_FOR_FEW_ROWS, _DAMPING_OF_TRIAL = 0.002, 3, 0.1
# Most of it follows the typical feature, since one that is quiet in the samples may be loud later.
_SHARE_OF_OWN_ENERGY = 0.2
# Making up for earlier errors learns more of that chance than rounding does.
_DAMPING_OF_REFIT = 5
# The rows of an embedding are also looked up, where every feature counts alike.
_DAMPING_FOR_LOOKUPS = 0.1
# A bias that is fitted to so many rows moves half way.
_ROWS_FOR_HALF_A_BIAS = 4
_ROWS_AT_ONCE, _WIDEST_PANEL = 4096, 768


class Problem(NamedTuple):
    """In each group, matrices `q` cost `trace((q - target).T @ gram @ (q - target))`.

    The features are in `order`, that of their rising energy.
    """

    order: jax.Array
    gram: jax.Array
    factor: jax.Array  # Cholesky's lower factor of `gram`.
    target: jax.Array


class Means(NamedTuple):
    inputs: jax.Array
    results: jax.Array  # What the layer should give, without its bias.
    trust: jax.Array

    def bias_change(self, matrices: jax.Array) -> jax.Array:
        missing = self.results - jnp.einsum("gk,gko->go", self.inputs, matrices)
        return self.trust[:, None] * missing


def each_group(function: Callable[..., Any], *arrays: Any) -> Any:
    """Like `vmap`, under which XLA's loops and products are slower even for a single group."""
    if len(jax.tree.leaves(arrays)[0]) > 1:
        return jax.vmap(function)(*arrays)
    results = function(*jax.tree.map(lambda array: array[0], arrays))
    return jax.tree.map(lambda array: array[None], results)


@functools.partial(jax.jit, static_argnames=("has_bias", "is_looked_up", "refits"))
def pose(
    samples: Samples,
    matrices: jax.Array,
    input_step: float,
    *,
    has_bias: bool,
    is_looked_up: bool,
    refits: bool,
) -> tuple[Problem, Means]:
    """`samples.rounded` is what the kernel meets, after the input's quantiser."""
    (weights, rows), unit = weigh_rows(samples, input_step), unit_of(samples.exact)

    def of_group(exact: jax.Array, x: jax.Array, shortfall: Any, matrix: jax.Array) -> Any:
        mean, results = weights[:, 0] @ x, weights[:, 0] @ exact @ matrix
        if shortfall is not None:
            results += weights[:, 0] @ shortfall
        # A bias takes care of the means, so the kernel need not.
        offsets = (mean[None], (results - mean @ matrix)[None]) if has_bias else (0, 0)
        gram, pull = _moments((weights, exact, x, shortfall), matrix, offsets, unit, refits)
        # The variance of a constant feature is rounding noise, and must not set the scale.
        least_energy = 1e-6 * jnp.square(mean / unit).mean()
        order = jnp.argsort(jnp.diag(gram))
        typical = jnp.maximum(typical_of(jnp.diag(gram)), least_energy)
        gram, target = gram[order][:, order] / typical, matrix[order]
        damping = _damping(gram, rows) + is_looked_up * _DAMPING_FOR_LOOKUPS
        if refits:
            factor = _factorise(gram + jnp.diag(_DAMPING_OF_REFIT * damping))
            target += jax.scipy.linalg.cho_solve((factor, True), pull[order] / typical)
        gram += jnp.diag(damping)
        trust = rows / (rows + _ROWS_FOR_HALF_A_BIAS)
        return Problem(order, gram, _factorise(gram), target), Means(mean, results, trust)

    return each_group(of_group, samples.exact, samples.rounded, samples.shortfall, matrices)


def _moments(
    columns: tuple[Any, ...], matrix: jax.Array, offsets: Any, unit: jax.Array, refits: bool
) -> tuple[jax.Array, jax.Array]:
    """The inputs' products with themselves, and with what the layer's results then lack."""

    def of_rows(weights: jax.Array, exact: jax.Array, x: jax.Array, shortfall: Any) -> Any:
        root = jnp.sqrt(weights) / unit
        centred = root * (x - offsets[0])
        if not refits:
            return _lower_gram(centred), 0.0
        if shortfall is None:
            # A head may have so many outputs that its results are best never made.
            pull = jnp.linalg.multi_dot([centred.T, root * (exact - x), matrix])
        else:
            pull = centred.T @ (root * ((exact - x) @ matrix + shortfall))
        return _lower_gram(centred), pull - (centred * root).sum(0)[:, None] * offsets[1]

    count = len(columns[0])
    size = min(count, _ROWS_AT_ONCE)

    def add(number: jax.Array, sums: Any) -> Any:
        # The last part overlaps the one before it, and those rows get no weight.
        start = jnp.minimum(number * size, count - size)
        cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        weights, *others = jax.tree.map(cut, columns)
        is_new = start + jnp.arange(size)[:, None] >= number * size
        return jax.tree.map(jnp.add, sums, of_rows(jnp.where(is_new, weights, 0), *others))

    zeros = jnp.zeros((len(matrix),) * 2, matrix.dtype), jnp.zeros_like(matrix)
    lower, pull = jax.lax.fori_loop(0, -(-count // size), add, zeros)
    return jnp.tril(lower) + jnp.tril(lower, -1).T, pull


def _lower_gram(x: jax.Array) -> jax.Array:
    """`x.T @ x`, without most of its upper half."""
    features, turned = x.shape[1], x.T
    width = -(-features // -(-features // _WIDEST_PANEL))
    panels = [
        jnp.pad(turned[start:] @ x[:, start : start + width], ((start, 0), (0, 0)))
        for start in range(0, features, width)
    ]
    return jnp.concatenate(panels, 1)


def _damping(gram: jax.Array, rows: jax.Array) -> jax.Array:
    """Chance is in proportion to the part of a feature's energy that the others do not explain."""
    energy = _SHARE_OF_OWN_ENERGY * jnp.diag(gram) + (1 - _SHARE_OF_OWN_ENERGY)
    scarcity = len(gram) / rows
    trial = gram + jnp.diag((_LEAST_DAMPING + _DAMPING_OF_TRIAL * scarcity) * energy)
    unexplained = jnp.median(jnp.square(jnp.diag(_factorise(trial))) / jnp.diag(trial))
    return (_LEAST_DAMPING + _DAMPING_FOR_FEW_ROWS * scarcity * unexplained) * energy


def _factorise(matrix: jax.Array) -> jax.Array:
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
