"""Convolution through a table of neighbours, and its transpose."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import (
    ArrayOrList,
    Checks,
    Implementation,
    allows_fast_products,
    wide_dtype,
)
from jax_ops._core.row_moves import as_int32, gather, is_present, scatter_add
from jax_ops._core.xla_tricks import straight_through


@dataclasses.dataclass(frozen=True)
class Options(ffi.Options):
    precision: jax.lax.PrecisionLike
    x_rows: int  # The rows that the table points into.
    transposed: bool = False
    # Whether table[i, k] = j exactly when table[j, -1 - k] = i, which saves reversing it.
    symmetric: bool = False
    groups: int = 1
    has_bias: bool = False
    # Whether a wide weight is rounded to the features' dtype, for a GPU's half-precision products.
    # Its gradient stays wide.
    rounds_weight: bool = False

    def attributes(self) -> dict[str, int]:
        exact = not allows_fast_products(self.precision)
        return {"symmetric": self.symmetric, "has_bias": self.has_bias, "exact": exact}


def sparse_conv(
    x: ArrayLike,
    weight: ArrayLike,
    neighbors: ArrayOrList,
    *,
    bias: ArrayOrList | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """`y[i] = sum over k of x[neighbors[i, k]] @ weight[k]`, without a gathered copy of `x`.

    Args:
        x: `(N, Cin)` features.
        weight: `(K, Cin, Cout)`.
        neighbors: `(M, K)` integers, which may repeat. An entry outside `[0, N)` adds nothing.
        bias: `(Cout,)`, which every row gets.
        precision: As in `jax.lax.dot`. On a GPU, float32 uses TF32 by default.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(M, Cout)`, in the dtype of `x`.

    Examples:
        >>> x, weight = jnp.array([[1.0], [10.0]]), jnp.array([[[1.0]], [[2.0]]])
        >>> jax_ops.sparse_conv(x, weight, [[0, 1], [1, -1]]).tolist()
        [[21.0], [10.0]]
    """
    check = Checks("sparse_conv")
    x, weight = check.floats("x", x), check.floats("weight", weight)
    table = check.array("neighbors", neighbors)
    if not jnp.issubdtype(table.dtype, jnp.integer):
        check.refuse("neighbors", "have an integer dtype", table.dtype, TypeError)
    check.shape("x", x, "N", "Cin")
    check.shape("neighbors", table, "M", "K")
    why = f"for x {x.shape} and neighbors {table.shape}"
    check.shape("weight", weight, table.shape[1], x.shape[1], "Cout", why=why)
    offset = None if bias is None else check.reals("bias", bias)
    if offset is not None:
        check.shape("bias", offset, weight.shape[2], why=f"for the weight {weight.shape}")
    options = Options(check.implementation(implementation), check.precision(precision), x.shape[0])
    return _sparse_conv(x, weight, as_int32(table), offset, options=options)


@ffi.jit_op(keeps_sharding_of="no axes")
def _sparse_conv(x: Any, weight: Any, table: Any, bias: Any, options: Options) -> jax.Array:
    every_row = None if bias is None else jnp.ones_like(table, bool, shape=table.shape[:1])
    return convolve(x, weight, table, bias, every_row, options)


def convolve(
    x: jax.Array,
    weight: jax.Array,
    table: Any,
    bias: jax.Array | None,
    biased: Any,
    options: Options,
) -> jax.Array:
    """The convolution or its transpose. The rows where `biased` is True get `bias`."""
    wide = wide_dtype(x.dtype)
    weight = weight if weight.dtype == x.dtype else weight.astype(wide)
    if options.rounds_weight and weight.dtype != x.dtype:
        weight = straight_through(weight.astype(x.dtype).astype(wide), slope_of=weight)
    bias = None if bias is None else bias.astype(wide)
    options = dataclasses.replace(options, has_bias=bias is not None)

    def run(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        function = _plain if options.implementation == "xla" else _native
        return function(x, weight, table, () if bias is None else (bias, biased), options)

    groups = options.groups
    if groups == 1:
        return run(x, weight, bias)

    def grouped(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)

    x, weight, bias = jax.tree.map(grouped, (x, weight, bias))
    if options.implementation == "xla" or not _is_narrow(groups, weight.shape[1], weight.shape[3]):
        return jax.lax.collapse(jax.vmap(run, (1, 2, 0), 1)(x, weight, bias), 1)

    def to_planes(array: jax.Array) -> jax.Array:
        return jnp.pad(array.swapaxes(-1, -2), [(0, 0)] * (array.ndim - 1) + [(0, -groups % 8)])

    y = run(*jax.tree.map(to_planes, (x, weight.astype(wide), bias)))
    return jax.lax.collapse(y[..., :groups].swapaxes(1, 2), 1)


def _is_narrow(groups: int, *widths: int) -> bool:
    """Whether vectors are better filled across groups than within one."""
    return min(widths) < 16 and groups >= min(max(widths), 8)


# The plain-JAX definition. A row that the table does not use may hold NaN, hence the selections.


def _used_rows(y: jax.Array, table: jax.Array, options: Options) -> jax.Array:
    return jnp.where(is_present(table, options.x_rows).any(1, keepdims=True), y, 0)


def _plain(
    features: jax.Array, weight: jax.Array, table: jax.Array, extra: Any, options: Options
) -> jax.Array:
    # Widening first makes the gradients' sums wide too.
    wide = wide_dtype(features.dtype)
    source, weight = features.astype(wide), weight.astype(wide)
    if options.transposed:
        source = _used_rows(source, table, options)
        parts = jnp.einsum("io,kco->ikc", source, weight, precision=options.precision)
        result = scatter_add(parts, table, options.x_rows, implementation="xla")
    else:
        columns = gather(source, table, implementation="xla")
        result = jnp.einsum("ikc,kco->io", columns, weight, precision=options.precision)
        result = _used_rows(result, table, options)
    if extra:
        bias, biased = extra
        result += jnp.where(biased[:, None], bias[None], 0)
    return result.astype(features.dtype)


def _plain_weight_gradient(
    x: jax.Array, y: jax.Array, table: jax.Array, _: Any, options: Options
) -> jax.Array:
    wide = wide_dtype(x.dtype)
    columns, y = (
        gather(x.astype(wide), table, implementation="xla"),
        _used_rows(y, table, options).astype(wide),
    )
    return jnp.einsum("ikc,io->kco", columns, y, precision=options.precision)


# The kernels. Each takes two of x, weight and y, in that order, and gives the third. For narrow
# groups, those and the bias have a further last axis, over the groups.


class _Kernels(NamedTuple):
    forward: ffi.Kernel
    transposed: ffi.Kernel
    weight_gradient: ffi.Kernel


def _each_group(function: Callable[..., jax.Array]) -> Callable[..., tuple[jax.Array]]:
    """A twin for both forms, from `function(first, second, table, extra, options)`."""

    def twin(first: jax.Array, second: jax.Array, table: jax.Array, *rest: Any) -> tuple[jax.Array]:
        *extra, options = rest

        def run(first: jax.Array, second: jax.Array, *bias: jax.Array) -> jax.Array:
            return function(first, second, table, (*bias, *extra[1:]), options)

        narrow = min(first.ndim, second.ndim) > 2
        return ((jax.vmap(run, -1, -1) if narrow else run)(first, second, *extra[:1]),)

    return twin


def _declare(prefix: str) -> _Kernels:
    return _Kernels(
        ffi.Kernel(
            f"{prefix}_forward",
            twin=_each_group(_plain),
            results=lambda x, weight, table, *_: [((table.shape[0], *weight.shape[2:]), x.dtype)],
        ),
        ffi.Kernel(
            f"{prefix}_transposed",
            twin=_each_group(lambda weight, y, *rest: _plain(y, weight, *rest)),
            results=lambda weight, y, *rest: [
                ((rest[-1].x_rows, weight.shape[1], *y.shape[2:]), y.dtype)
            ],
        ),
        ffi.Kernel(
            f"{prefix}_weight_gradient",
            twin=_each_group(_plain_weight_gradient),
            results=lambda x, y, table, _: [
                ((table.shape[1], x.shape[1], *y.shape[1:]), wide_dtype(x.dtype))
            ],
        ),
    )


# By the rank of the features.
_KERNELS = {2: _declare("sparse_conv"), 3: _declare("narrow_conv")}


def _native_forward(
    features: jax.Array, weight: jax.Array, table: jax.Array, extra: Any, options: Options
) -> tuple[jax.Array, tuple[Any, ...]]:
    kernels = _KERNELS[features.ndim]
    # The kernels for narrow groups take only a wide weight.
    is_rounded = options.rounds_weight and features.ndim == 2
    operand = weight.astype(features.dtype) if is_rounded else weight
    if options.transposed:
        (result,) = kernels.transposed(operand, features, table, *extra, options=options)
    else:
        (result,) = kernels.forward(features, operand, table, *extra, options=options)
    return result, (features, weight, table, extra[1] if extra else None)


def _native_backward(options: Options, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    features, weight, table, biased = saved
    adjoint = dataclasses.replace(options, transposed=not options.transposed, has_bias=False)
    dfeatures, _ = _native_forward(cotangent, weight, table, (), adjoint)
    x, y = (cotangent, features) if options.transposed else (features, cotangent)
    (dweight,) = _KERNELS[x.ndim].weight_gradient(x, y, table, options=options)
    dextra = (_sum_rows(cotangent, biased, options), None) if options.has_bias else ()
    return dfeatures, dweight.astype(weight.dtype), None, dextra


def _sum_rows(rows: jax.Array, chosen: jax.Array, options: ffi.Options) -> jax.Array:
    """A bias's gradient, as that of a weight on a constant 1, which needs no masked copy."""
    one, table = jnp.ones_like(rows, shape=(1, 1)), chosen[:, None].astype(np.int32) - 1
    exact = Options(options.implementation, "highest", x_rows=1)
    (total,) = _KERNELS[2].weight_gradient(one, jax.lax.collapse(rows, 1), table, options=exact)
    return total.reshape(rows.shape[1:])


_native = ffi.differentiable(_native_forward, _native_backward)
