"""Which elements of an array share a step, and the first step that suits them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks, wide_dtype

Method = Literal["lsq", "minmax", "mse"]
METHODS = get_args(Method)
Init = Literal["auto", "lsq", "minmax", "mse"]
INITS = get_args(Init)
# The step of an array of zeros.
LEAST_STEP = 1e-8

# The search for the least error tries these shares of the full range, and then these factors on
# the best of them. Low bits and heavy tails can call for a small share.
_COARSE_SHARES = [1 - index / 16 for index in range(8)] + [2 ** (-n / 2) for n in range(2, 16)]
_FINE_FACTORS = [2**-0.25, 2**0.25, 2**-0.125, 2**0.125]
_FINE_FACTORS += [1 + sign * size for size in (0.04, 0.02, 0.01) for sign in (-1, 1)]


def lsq_init(
    x: ArrayLike,
    *,
    qmin: int,
    qmax: int,
    axis: int | None = None,
    block_size: int | None = None,
    method: Init = "auto",
) -> jax.Array:
    """A first step size for `x`, with a zero point of 0. It is at least 1e-8.

    Values that are not finite do not count.

    Args:
        x: A floating-point array.
        qmin: The lowest code.
        qmax: The highest code, at least 1.
        axis: For a step at each index along it. None gives one step.
        block_size: For a step in each block of so many elements along `axis`, as in `lsq`.
        method: "lsq" is the paper's `2 * mean(|x|) / sqrt(qmax)`. "minmax" is the least step that
            clips nothing, and "mse" searches for the least squared error. "auto" is "mse" for
            up to 7 bits, and "minmax" for more.

    Returns:
        Float32, in the shape that `lsq` takes with the same `axis` and `block_size`.

    Examples:
        >>> x = jnp.array([1.0, -4.0, 0.5, 1.5])
        >>> jax_ops.lsq_init(x, qmin=-4, qmax=3, axis=0, block_size=2, method="minmax").tolist()
        [1.0, 0.5]
    """
    check = Checks("lsq_init")
    x = jnp.asarray(check.floats("x", x))
    qmin, qmax = parse_range(check, qmin, qmax)
    check.integer("qmax", qmax, 1)
    sharing = Sharing.parse(check, x.shape, axis, block_size)
    codes = Codes(qmin, qmax)
    chosen = codes.method_for(check.choice("method", method, INITS))
    if chosen == "lsq":
        return papers_step(x, sharing, qmax)
    return fit(x, sharing, codes, chosen).step


def parse_range(check: Checks, qmin: Any, qmax: Any) -> tuple[int, int]:
    qmin = check.integer("qmin", qmin, -(2**31), 2**32 - 2)
    qmax = check.integer("qmax", qmax, -(2**31), 2**31 - 1 if qmin < 0 else 2**32 - 1)
    if qmax <= qmin:
        check.refuse("qmax", f"be above qmin = {qmin}", qmax)
    return qmin, qmax


@dataclasses.dataclass(frozen=True)
class Sharing:
    """One step for an array of this shape, or one for each channel, or one for each block."""

    shape: tuple[int, ...]
    axis: int | None
    block_size: int | None

    @classmethod
    def parse(cls, check: Checks, shape: tuple[int, ...], axis: Any, block_size: Any) -> "Sharing":
        axis = None if axis is None else check.axis("axis", axis, shape)
        if block_size is not None:
            block_size = check.integer("block_size", block_size, 1)
            if axis is None:
                check.refuse("axis", "be given with block_size", None)
            check.static("block_size", shape)
            block_size = min(block_size, max(shape[axis], 1))
        return cls(shape, axis, block_size)

    @property
    def steps(self) -> tuple[int, ...]:
        """The shape of the parameters."""
        if self.axis is None:
            return ()
        if self.block_size is None:
            return (self.shape[self.axis],)
        return self._with_axis(-(-self.shape[self.axis] // self.block_size))

    @property
    def has_short_block(self) -> bool:
        if self.axis is None or self.block_size is None:
            return False
        return self.shape[self.axis] % self.block_size != 0

    @property
    def grouped_shape(self) -> tuple[int, ...]:
        """The array's shape with an axis for the blocks, and one within them."""
        if self.axis is None or self.block_size is None:
            return self.shape
        return self._with_axis(self.steps[self.axis], self.block_size)

    @property
    def shared_axes(self) -> tuple[int, ...]:
        """The axes of `grouped_shape` along which the step stays the same."""
        if self.axis is None or self.block_size is None:
            return tuple(axis for axis in range(len(self.shape)) if axis != self.axis)
        return (self.axis + 1,)

    def group(self, x: jax.Array) -> jax.Array:
        """`x` in `grouped_shape`. Zeros fill a short block."""
        if self.axis is None or self.block_size is None:
            return x
        if (sharding := jax.typeof(x).sharding).mesh.explicit_axes:  # A block may span shards.
            spec = jax.P(*sharding.spec[: self.axis], None, *sharding.spec[self.axis + 1 :])
            x = jax.reshard(x, sharding.update(spec=spec))
        if self.has_short_block:
            margins = [(0, 0)] * x.ndim
            margins[self.axis] = 0, -self.shape[self.axis] % self.block_size
            x = jnp.pad(x, margins)
        return x.reshape(self.grouped_shape)

    def align(self, parameter: jax.Array) -> jax.Array:
        """A parameter, with the unit axes that broadcast it to `grouped_shape`."""
        return jax.lax.expand_dims(parameter, self.shared_axes)

    def spread(self, parameter: jax.Array) -> jax.Array:
        """A parameter, repeated for each element."""
        repeated = jnp.broadcast_to(self.align(parameter), self.grouped_shape)
        if self.axis is None or self.block_size is None:
            return repeated
        padded = repeated.reshape(self._with_axis(self.steps[self.axis] * self.block_size))
        return jax.lax.slice_in_dim(padded, 0, self.shape[self.axis], axis=self.axis)

    def _with_axis(self, *extents: int) -> tuple[int, ...]:
        assert self.axis is not None
        return *self.shape[: self.axis], *extents, *self.shape[self.axis + 1 :]


class Grid(NamedTuple):
    step: jax.Array
    zero_point: jax.Array


@dataclasses.dataclass(frozen=True)
class Codes:
    """A range of integers. Unless the zero point is free, it is 0."""

    qmin: int
    qmax: int
    free_zero_point: bool = False

    def method_for(self, init: Init) -> Method:
        """From 8 bits on, weights lose more by clipping than they gain.

        Inputs, which have a zero point, have longer tails, and gain at 8 bits too.
        """
        if init != "auto":
            return init
        bits = (self.qmax - self.qmin).bit_length()
        return "mse" if bits <= (8 if self.free_zero_point else 7) else "minmax"

    def covering(self, low: jax.Array, high: jax.Array, share: ArrayLike = 1.0) -> Grid:
        """The finest grid for values from `low` <= 0 to `high` >= 0, or for a share of them."""
        if not self.free_zero_point:
            step = high / float(self.qmax)
            if self.qmin < 0:
                step = jnp.maximum(step, low / float(self.qmin))
            return Grid(jnp.maximum(step * share, LEAST_STEP), jnp.zeros_like(step))
        # The longer side is cut first, so that GELU's short negative side stays whole.
        limit = share * jnp.maximum(high, -low)
        below, above = jnp.minimum(-low, limit), jnp.minimum(high, limit)
        intervals = self.qmax - self.qmin
        step = jnp.maximum(below / intervals + above / intervals, LEAST_STEP)
        return Grid(step, self.qmin + jnp.round(below / step))

    def squared_errors(self, x: jax.Array, grid: Grid) -> jax.Array:
        lowest, highest = float(self.qmin) - grid.zero_point, float(self.qmax) - grid.zero_point
        return jnp.square(jnp.clip(jnp.round(x / grid.step), lowest, highest) * grid.step - x)

    def of_least_error(
        self,
        low: jax.Array,
        high: jax.Array,
        error_of: Callable[[Grid], jax.Array],
        wanted: ArrayLike = True,
    ) -> Grid:
        """Searches among the grids that cover a share of the range. The first covers it all."""
        factors = jnp.asarray(_COARSE_SHARES + _FINE_FACTORS, low.dtype)

        def attempt(index: jax.Array, best: tuple[jax.Array, jax.Array]) -> Any:
            best_share, least_error = best
            share = factors[index] * jnp.where(index < len(_COARSE_SHARES), 1, best_share)
            error = error_of(self.covering(low, high, share))
            better = error < least_error
            return jnp.where(better, share, best_share), jnp.where(better, error, least_error)

        # A loop of no rounds costs nothing under `vmap` too, where a `cond` would run.
        rounds = jnp.where(wanted, len(factors), 0)
        start = jnp.ones_like(low), jnp.full_like(low, jnp.inf)
        return self.covering(low, high, jax.lax.fori_loop(0, rounds, attempt, start)[0])


def papers_step(x: jax.Array, sharing: Sharing, qmax: int) -> jax.Array:
    is_finite, wide = jnp.isfinite(x), wide_dtype(x.dtype)
    count = sharing.group(is_finite.astype(wide)).sum(sharing.shared_axes, keepdims=True)
    sizes = sharing.group(jnp.where(is_finite, jnp.abs(x), 0)).astype(wide)
    # Scaled before the sum, which could overflow.
    terms = sizes * (2 / (jnp.maximum(count, 1) * math.sqrt(qmax)))
    return jnp.maximum(terms.sum(sharing.shared_axes), LEAST_STEP).astype(jnp.float32)


@functools.partial(jax.jit, static_argnames=("sharing", "codes", "method", "mapped_axes"))
def fit(
    x: jax.Array,
    sharing: Sharing,
    codes: Codes,
    method: Method,
    mapped_axes: tuple[Any, ...] = (),
    wanted: ArrayLike = True,
) -> Grid:
    """The "minmax" or "mse" grid of `x`, together with its parts along `mapped_axes`.

    The caller may ignore the steps that are not `wanted`, so those alone start no search.
    """
    x, axes = jax.lax.stop_gradient(x), sharing.shared_axes

    def values() -> jax.Array:
        """Made where they are used, so that XLA keeps no copy of `x`."""
        return sharing.group(jnp.where(jnp.isfinite(x), x, 0)).astype(wide_dtype(x.dtype))

    def across_members(collective: Callable[..., jax.Array], own: jax.Array) -> jax.Array:
        """Under `shard_map`, JAX refuses a minimum over no axes."""
        return collective(own, mapped_axes) if mapped_axes else own

    low = across_members(jax.lax.pmin, values().min(axes, initial=0))
    high = across_members(jax.lax.pmax, values().max(axes, initial=0))
    # Errors are measured in units of the range, since their squares could overflow or vanish.
    unit = sharing.align(jnp.maximum(jnp.maximum(high, -low), LEAST_STEP))

    def error_of(grid: Grid) -> jax.Array:
        scaled = Grid(sharing.align(grid.step) / unit, sharing.align(grid.zero_point))
        return across_members(jax.lax.psum, codes.squared_errors(values() / unit, scaled).sum(axes))

    if method == "mse":
        grid = codes.of_least_error(low, high, error_of, (wanted & (low < high)).any())
    else:
        grid = codes.covering(low, high)
    return Grid(*(array.astype(jnp.float32) for array in grid))
