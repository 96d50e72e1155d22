"""The codes and steps that cost least in a `Problem`.

The features are rounded one by one, the loudest first, and each rounding moves those still to come
so as to cancel its error. That is GPTQ (Frantar et al., 2022). Steps and codes are then improved in
turn. It is all one compiled program, so a GPU never waits for the host.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._ops.lsq.grid import LEAST_STEP, Codes, Grid, Sharing
from jax_ops.nnx._quantization.fitting.least_squares import Problem, each_group
from jax_ops.nnx._quantization.replay.layouts import Layout

# Cancelling errors spreads the weights, so the best step for plain rounding is only a start.
_FACTORS_ON_STEPS = 0.95, 1.0, 1.06, 1.15
_MOST_CODES_FOR_A_SEARCH = 64
_ROUNDS_OF_POLISH, _ROUNDS_FOR_STEPS = 2, 3
# The features of one block share a matrix product with all the others.
_BLOCK = 32


@functools.partial(jax.jit, static_argnames=("layout", "sharing", "codes"))
def solve(
    problem: Problem, mask: jax.Array | None, layout: Layout, sharing: Sharing, codes: Codes
) -> tuple[jax.Array, jax.Array]:
    """The rounded kernel, and its steps. Where `mask` is 0, so is the kernel."""
    search = _Search(problem, 1.0 if mask is None else mask, layout, sharing, codes)
    steps = search.plain_steps()
    if codes.qmax - codes.qmin < _MOST_CODES_FOR_A_SEARCH:
        factors = jnp.asarray(_FACTORS_ON_STEPS, steps.dtype)
        costs = jax.lax.map(lambda factor: search.cost_by_step(steps * factor), factors)
        steps = jnp.maximum(steps * factors[costs.argmin(0)], LEAST_STEP)
    errors = search.round_in_turn(steps)
    if mask is not None:  # Errors may have been left to a weight that cannot move.
        plain = _nearest(problem.target, search.spread(steps), codes) - problem.target
        errors = jnp.where(search.cost(plain) < search.cost(errors), plain, errors)

    def polish(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        steps, errors = search.best_steps(*state)
        return steps, search.round_again(steps, errors)

    steps, errors = jax.lax.fori_loop(0, _ROUNDS_OF_POLISH, polish, (steps, errors))
    return search.to_kernel(_nearest(problem.target + errors, search.spread(steps), codes)), steps


@dataclasses.dataclass(frozen=True)
class _Search:
    """Errors are the rounded matrices less the target, with their features in its order."""

    problem: Problem
    mask: Any
    layout: Layout
    sharing: Sharing
    codes: Codes

    def to_kernel(self, matrices: jax.Array) -> jax.Array:
        matrices = jnp.broadcast_to(matrices, self.problem.target.shape)
        return self.layout.to_kernel(_take_rows(matrices, jnp.argsort(self.problem.order)))

    def spread(self, steps: jax.Array) -> jax.Array:
        """Each weight's step, or 0 where it is masked."""
        kernel = self.sharing.spread(steps) * self.mask
        return _take_rows(self.layout.to_matrices(kernel), self.problem.order)

    def sum_by_step(self, matrices: jax.Array) -> jax.Array:
        return self.sharing.group(self.to_kernel(matrices)).sum(self.sharing.shared_axes)

    def slope(self, errors: jax.Array) -> jax.Array:
        """Half the gradient of the cost."""
        return each_group(jnp.matmul, self.problem.gram, errors)

    def cost(self, errors: jax.Array) -> jax.Array:
        """Of each output."""
        return (errors * self.slope(errors)).sum(1, keepdims=True)

    def cost_by_step(self, steps: jax.Array) -> jax.Array:
        return self.sum_by_step(self.cost(self.round_in_turn(steps)))

    def plain_steps(self) -> jax.Array:
        """Those of least error, where a weight counts by what the others cannot make up for."""
        group, axes = self.sharing.group, self.sharing.shared_axes
        values = group(self.to_kernel(self.problem.target) * self.mask)
        importance = group(self.to_kernel(jnp.square(_diagonal(self.problem.factor))))

        def error_of(grid: Grid) -> jax.Array:
            aligned = Grid(*map(self.sharing.align, grid))
            return (importance * self.codes.squared_errors(values, aligned)).sum(axes)

        low, high = values.min(axes, initial=0), values.max(axes, initial=0)
        return self.codes.of_least_error(low, high, error_of).step

    def round_in_turn(self, steps: jax.Array) -> jax.Array:
        """With the triangular factor, a feature cancels the errors of those before it."""
        upper = self.problem.factor.swapaxes(1, 2)
        return self._sweep(upper, steps, jnp.zeros_like(self.problem.target))

    def round_again(self, steps: jax.Array, errors: jax.Array) -> jax.Array:
        """With the whole matrix, a feature takes its best code beside all the others'."""
        return self._sweep(self.problem.gram, steps, errors)

    def best_steps(self, steps: jax.Array, errors: jax.Array) -> tuple[jax.Array, jax.Array]:
        """With the codes fixed, the cost is a quadratic in the steps."""
        target = self.problem.target
        codes = _codes_of(target + errors, self.spread(steps))
        curvature = self.sum_by_step(jnp.square(codes) * _diagonal(self.problem.gram))
        change, _ = jax.scipy.sparse.linalg.cg(
            lambda change: self.sum_by_step(codes * self.slope(codes * self.spread(change))),
            -self.sum_by_step(codes * self.slope(errors)),
            M=lambda slope: slope / jnp.where(curvature > 0, curvature, 1),
            maxiter=_ROUNDS_FOR_STEPS,
        )
        bounded = jnp.clip(steps + jnp.nan_to_num(change), steps / 2, steps * 2)
        steps = jnp.maximum(bounded, LEAST_STEP)
        return steps, codes * self.spread(steps) - target

    def _sweep(self, matrices: jax.Array, steps: jax.Array, errors: jax.Array) -> jax.Array:
        identity = jnp.eye(self.layout.features, dtype=steps.dtype)[None]
        coupling = matrices / _diagonal(matrices) - identity
        arrays = coupling, self.problem.target, self.spread(steps), errors
        return each_group(functools.partial(_sweep, self.codes), *arrays)


def _sweep(
    codes: Codes, coupling: jax.Array, target: jax.Array, steps: jax.Array, errors: jax.Array
) -> jax.Array:
    """From the last feature to the first, rounds `target - coupling @ errors`."""
    features = len(target)
    size = min(_BLOCK, features)
    padding = -features % size
    coupling = jnp.pad(coupling, (0, padding))
    target, steps, errors = (
        jnp.pad(own, ((0, padding), (0, 0))) for own in (target, steps, errors)
    )

    def round_block(number: jax.Array, errors: jax.Array) -> jax.Array:
        start = len(target) - (number + 1) * size
        cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        rows, own_steps, old_errors = cut(coupling), cut(steps), cut(errors)
        wanted, old_weights = cut(target) - rows @ errors, cut(target) + old_errors
        within = cut(rows, axis=1)

        def round_feature(number: jax.Array, changes: jax.Array) -> jax.Array:
            row = size - 1 - number
            rounded = _nearest(wanted[row] - within[row] @ changes, own_steps[row], codes)
            return changes.at[row].set(rounded - old_weights[row])

        changes = jax.lax.fori_loop(0, size, round_feature, jnp.zeros_like(old_errors))
        return jax.lax.dynamic_update_slice_in_dim(errors, old_errors + changes, start, 0)

    return jax.lax.fori_loop(0, len(target) // size, round_block, errors)[:features]


def _codes_of(values: jax.Array, steps: jax.Array) -> jax.Array:
    return jnp.where(steps > 0, jnp.round(values / steps), 0)


def _nearest(values: jax.Array, steps: jax.Array, codes: Codes) -> jax.Array:
    return jnp.clip(_codes_of(values, steps), codes.qmin, codes.qmax) * steps


def _diagonal(matrices: jax.Array) -> jax.Array:
    """As a column."""
    return jnp.diagonal(matrices, axis1=1, axis2=2)[..., None]


def _take_rows(matrices: jax.Array, rows: jax.Array) -> jax.Array:
    return each_group(lambda matrix, own: matrix[own], matrices, rows)
