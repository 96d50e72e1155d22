"""Convolution and deconvolution on an octree: each picks a table for the sparse convolution."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from jax_ops._core import ffi
from jax_ops._core.checks import ArrayOrList, Checks, Implementation
from jax_ops._core.row_moves import gather
from jax_ops._ops import sparse_conv
from jax_ops.octree._ops.features import Place, check_depths, check_rows
from jax_ops.octree._tree.tables import parse_kernel
from jax_ops.octree._tree.tree import Octree, parse_octree, refuse_stack


def octree_conv(
    x: ArrayLike,
    weight: ArrayLike,
    octree: Octree,
    depth: int,
    *,
    kernel_size: int | Sequence[int] = 3,
    stride: int = 1,
    nonempty: bool = False,
    bias: ArrayOrList | None = None,
    groups: int = 1,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """Convolves the features of one depth of an octree, as ocnn's `OctreeConv` does.

    Args:
        x: `(octree.num_rows(depth, nonempty), Cin)`. Padding rows are ignored.
        weight: `(K, Cin / groups, Cout)`, where K is the kernel's volume.
        octree: From `build_octree`.
        depth: The depth of `x`.
        kernel_size: The x, y and z extents, each 1, 2, 3, 5 or 7, or one int for all.
        stride: 1, or 2 for a result at `depth - 1`.
        nonempty: Whether features have rows for the non-empty nodes only.
        bias: `(Cout,)`.
        groups: The number of independent convolutions on adjacent channels.
        precision: As in `jax.lax.dot`. On a GPU, float32 uses TF32 by default.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(rows, Cout)` in the dtype of `x`, with zeros on padding. With stride 2, empty nodes have
        zeros too.

    Examples:
        >>> tree = jax_ops.build_octree([[0.1, 0.2, 0.3], [0.9, 0.9, 0.9]], depth=3)
        >>> x = tree.input_features("LP", nonempty=True)
        >>> jax_ops.octree_conv(x, jnp.ones((27, 6, 16)), tree, 3, nonempty=True).shape
        (2, 16)
    """
    arguments = kernel_size, stride, nonempty, bias, groups, precision, implementation
    return convolve(False, x, weight, octree, depth, *arguments)


def octree_deconv(
    x: ArrayLike,
    weight: ArrayLike,
    octree: Octree,
    depth: int,
    *,
    kernel_size: int | Sequence[int] = 3,
    stride: int = 1,
    nonempty: bool = False,
    bias: ArrayOrList | None = None,
    groups: int = 1,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = "auto",
) -> jax.Array:
    """The adjoint of `octree_conv`, as ocnn's `OctreeDeconv`.

    With T the table of neighbours, each row i of `x` adds `weight[k] @ x[i]` to row `T[i, k]`.

    Args:
        x: `(octree.num_rows(depth, nonempty), Cin)`. Padding rows are ignored.
        weight: `(K, Cout / groups, Cin)`, where K is the kernel's volume.
        octree: From `build_octree`.
        depth: The depth of `x`.
        kernel_size: The x, y and z extents, each 1, 2, 3, 5 or 7, or one int for all.
        stride: 1, or 2 for a result at `depth + 1`.
        nonempty: Whether features have rows for the non-empty nodes only.
        bias: `(Cout,)`. Every real row of the result gets it.
        groups: The number of independent convolutions on adjacent channels.
        precision: As in `jax.lax.dot`. On a GPU, float32 uses TF32 by default.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(rows, Cout)` in the dtype of `x`, with zeros on padding.
    """
    arguments = kernel_size, stride, nonempty, bias, groups, precision, implementation
    return convolve(True, x, weight, octree, depth, *arguments)


def convolve(
    transposed: bool,
    x: Any,
    weight: Any,
    octree: Any,
    depth: Any,
    kernel_size: Any,
    stride: Any,
    nonempty: Any,
    bias: Any,
    groups: Any,
    precision: Any,
    implementation: Any,
    rounds_weight: bool = False,
) -> jax.Array:
    check = Checks("octree_deconv" if transposed else "octree_conv")
    x, weight = check.floats("x", x), check.floats("weight", weight)
    octree, nonempty = parse_octree(check, "octree", octree), check.flag("nonempty", nonempty)
    refuse_stack(check, octree)
    extents, stride = parse_kernel(check, kernel_size, stride)
    depth = check.integer("depth", depth, 0, octree.depth)
    # The table's entries are rows of the fine depth, and its own rows those of the coarse one.
    step = 1 if stride == 2 else 0
    fine = depth + step if transposed else depth
    coarse = fine - step
    if coarse < 0 or fine > octree.depth:
        limit = f"below the octree's, {octree.depth}," if transposed else "at least 1"
        check.refuse("depth", f"be {limit} for stride 2", depth)
    place = Place(depth, nonempty)
    check_depths(check, octree, place, fine if transposed else coarse)
    check_rows(check, x, octree, place, "Cin")
    groups = check.integer("groups", groups, 1)
    out_channels = _check_weight(check, weight, extents, x.shape[1], groups, transposed)

    if bias is not None:
        bias = check.reals("bias", bias)
        check.shape("bias", bias, out_channels, why=f"for weight {weight.shape}")
    sparse = sparse_conv.Options(
        check.implementation(implementation),
        check.precision(precision),
        x_rows=octree.num_rows(fine, nonempty),
        transposed=transposed,
        symmetric=stride == 1 and 2 not in extents,
        groups=groups,
        rounds_weight=rounds_weight,
    )
    options = _Options(sparse, fine, extents, stride, nonempty)
    return _octree_conv(x, weight, bias, octree, options=options)


@dataclasses.dataclass(frozen=True)
class _Options:
    sparse: sparse_conv.Options
    fine: int
    extents: tuple[int, ...]
    stride: int
    nonempty: bool


@ffi.jit_op(keeps_sharding_of="no axes")
def _octree_conv(
    x: jax.Array, weight: jax.Array, bias: jax.Array | None, octree: Octree, options: _Options
) -> jax.Array:
    fine, nonempty, transposed = options.fine, options.nonempty, options.sparse.transposed
    coarse = fine - (options.stride - 1)
    table = octree.neighbors(fine, options.extents, options.stride, nonempty)
    biased = octree.mask(fine if transposed else coarse, nonempty)
    if options.stride == 2 and not nonempty:
        # Spreading the table over all nodes saves padding, or depadding, the features.
        table = gather(table, octree.children(coarse), fill=-1)
        biased = biased if transposed else octree.children(coarse) >= 0
    return sparse_conv.convolve(x, weight, table, bias, biased, options.sparse)


def _check_weight(
    check: Checks,
    weight: Any,
    extents: tuple[int, ...],
    in_channels: int,
    groups: int,
    transposed: bool,
) -> int:
    """Returns the number of output channels."""
    if in_channels % groups:
        check.refuse("groups", f"divide the {in_channels} channels of x", groups)
    taps = math.prod(extents)
    why = f"for kernel_size {extents}, {in_channels} input channels and groups={groups}"
    if transposed:
        check.shape("weight", weight, taps, "Cout / groups", in_channels, why=why)
        return weight.shape[1] * groups
    check.shape("weight", weight, taps, in_channels // groups, "Cout", why=why)
    if weight.shape[2] % groups:
        check.refuse("groups", f"divide the {weight.shape[2]} output channels", groups)
    return weight.shape[2]
