"""The product of rows in floating point and a packed weight."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import Checks, Implementation, wide_dtype
from jax_ops._core.ffi import backends
from jax_ops._ops.quantized_matmul.packing import (
    PANEL,
    PackedWeight,
    Packing,
    values_of,
    without_panels,
)

# With more, a card is no longer bound by its memory, and XLA's matrix product takes over.
_MOST_ROWS_ON_CUDA = 16


@dataclasses.dataclass(frozen=True)
class Options(ffi.Options):
    packing: Packing

    def attributes(self) -> Mapping[str, int]:
        own = self.packing
        return {"bits": own.stored_bits, "features": own.features, "block_size": own.block_size}


def quantized_matmul(
    x: ArrayLike, weight: PackedWeight, *, implementation: Implementation = "auto"
) -> jax.Array:
    """`x @ weight.unpack()`, straight from the packed codes.

    `x` is never rounded, and the sums are in float32, or float64 for such an `x`. It is
    differentiable in `x`, so adapters can be trained around a frozen weight.

    Args:
        x: `(..., K)`.
        weight: A `(K, N)` matrix from `pack_weight`.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(..., N)`, in the dtype of `x`.

    Examples:
        >>> weight = jax_ops.pack_weight(jnp.array([[1, -8], [7, 0]]), 0.5, bits=4)
        >>> jax_ops.quantized_matmul(jnp.array([2.0, 1.0]), weight).tolist()
        [4.5, -8.0]
    """
    check = Checks("quantized_matmul")
    rows = check.floats("x", x)
    if not isinstance(weight, PackedWeight):
        check.refuse("weight", "come from pack_weight", type(weight).__name__, TypeError)
    _check_arrays(check, weight)
    features, columns = weight.shape
    if rows.shape[-1:] != (features,):
        check.refuse("x", f"have shape (..., {features}), to suit the weight", rows.shape)
    options = Options(
        check.implementation(implementation), weight.packing._replace(columns=columns)
    )
    return _quantized_matmul(rows, weight.words, weight.steps, options=options)


def _check_arrays(check: Checks, weight: PackedWeight) -> None:
    """A `tree.map` may have cast or stacked them."""
    words, steps, packing = weight.words, weight.steps, weight.packing
    why = "(take one of a stack with vmap or scan)" if words.ndim > 3 else ""
    check.shape("weight.words", words, "panels", packing.words, PANEL, why=why)
    check.shape("weight.steps", steps, len(words), packing.blocks, PANEL)
    if words.dtype != jnp.uint32:
        check.refuse("weight.words", "have dtype uint32", words.dtype, TypeError)
    check.floats("weight.steps", steps)


def _sharding_of_result(x: jax.Array, words: jax.Array, steps: jax.Array, options: Options) -> Any:
    """The rows' and the columns'. Where both are on one axis of the mesh, the rows keep it."""
    rows, columns = jax.typeof(x).sharding.spec[:-1], jax.typeof(words).sharding.spec[0]
    is_shared = set(jax.tree.leaves(rows)) & set(jax.tree.leaves(columns))
    return *rows, None if is_shared or options.packing.columns % PANEL else columns


@ffi.jit_op(keeps_sharding_of=_sharding_of_result)
def _quantized_matmul(x: jax.Array, words: jax.Array, steps: jax.Array, options: Options) -> Any:
    """The kernels' batch axes are those of the rows, and then the panels."""
    leading, packing = x.shape[:-1], options.packing
    if not packing.features or not packing.columns:
        return jnp.zeros_like(x, shape=(*leading, packing.columns))
    x = ffi.batched_with(x, words, steps, implementation=options.implementation)
    shared = (jax.lax.expand_dims(own, range(len(leading))) for own in (words, jnp.float32(steps)))
    (y,) = _forward(x[..., None, :], *shared, options=options, split=x.ndim)
    return y.reshape(*leading, packing.panels * PANEL)[..., : packing.columns]


def _product(equation: str, x: jax.Array, words: Any, steps: Any, options: Options) -> jax.Array:
    wide = wide_dtype(x.dtype)
    columns = words.shape[-3] * PANEL
    words, steps = (without_panels(own.reshape(own.shape[-3:]), columns) for own in (words, steps))
    matrix = values_of(words, steps, options.packing, wide)
    # By default, a GPU or a TPU would round the inputs.
    product = jnp.einsum(equation, x.astype(wide), matrix, precision=jax.lax.Precision.HIGHEST)
    return product.astype(x.dtype)


def _forward_twin(x: jax.Array, words: Any, steps: Any, options: Options) -> tuple[jax.Array]:
    y = _product("...k,kn->...n", x[..., 0, :], words, steps, options)
    return (y.reshape(*x.shape[:-2], words.shape[-3], PANEL),)


def _backward_twin(dy: jax.Array, words: Any, steps: Any, options: Options) -> tuple[jax.Array]:
    rows = dy.reshape(*dy.shape[:-2], dy.shape[-2] * PANEL)
    return (_product("...n,kn->...k", rows, words, steps, options)[..., None, :],)


def _has_few_rows_on_cuda(platform: str, x: Any, words: Any, steps: Any) -> bool:
    """The rows are all that shares a weight, also along the axes of a `vmap`."""
    sizes = zip(x.shape[:-2], words.shape, steps.shape, strict=False)
    rows = math.prod(size for size, *of_weight in sizes if of_weight == [1, 1])
    return platform != "cuda" or jax.export.is_symbolic_dim(rows) or rows <= _MOST_ROWS_ON_CUDA


_forward = ffi.Kernel(
    "quantized_matmul_forward",
    twin=_forward_twin,
    results=lambda x, words, *_: [((*x.shape[:-2], words.shape[-3], PANEL), x.dtype)],
    suits=_has_few_rows_on_cuda,
)
_backward: ffi.Kernel = ffi.Kernel(
    "quantized_matmul_backward",
    twin=_backward_twin,
    results=lambda dy, *rest: [((*dy.shape[:-2], 1, rest[-1].packing.features), dy.dtype)],
    platforms=["cpu"],
    # When the tests emulate CUDA, the CPU's back end holds the CUDA kernels, which lack this one.
    suits=lambda *_: _backward.name in backends.BACKENDS["cpu"].module.handlers,
)
_forward.make_linear(transpose=_backward)
_backward.make_linear(transpose=_forward)
