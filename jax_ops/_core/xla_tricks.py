"""Ways round what XLA and JAX would otherwise do. Each says why, and where that was seen.

When the oldest supported JAX moves on, try removing each: a test fails if it is still needed.
"""

from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core import unpromised
from jax_ops._core.unpromised import Primitive, ad, batching, ir, mlir, stablehlo


def divide_exactly(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """A true division by a broadcast array.

    In jax 0.10.2, XLA multiplies by the reciprocal instead, which moves near-ties. A divisor that
    seems to depend on `x` prevents that and, unlike a barrier, still fuses.
    """
    return x / jnp.where(jnp.isnan(x), x, divisor)


def computed_once(y: jax.Array) -> jax.Array:
    """The identity, but too costly for XLA to repeat in each consumer.

    In jax 0.10.2, XLA on the CPU repeats a sum wherever it is used, barrier or not. In a chain of
    residual blocks, that keeps the terms of every earlier block in memory.
    """
    return straight_through(divide_exactly(y, jnp.ones((), y.dtype)), slope_of=y)


def not_folded(operand: jax.Array) -> jax.Array:
    """The identity, but a transposition that made it is not folded into a matrix product.

    In jax 0.10.2, the CPU cuts a product with a transposed left operand by the number of threads.
    """
    return jax.lax.optimization_barrier(operand)


def keep_whole(x: jax.Array, axes: Container[int], beside: Any = ()) -> jax.Array:
    """Stops XLA from sharding `x` along these axes.

    In jax 0.10.2, XLA miscompiles some sharded convolutions, gathers and scatters. JAX's own
    constraint needs the mesh, which `jit(in_shardings=...)` does not show while it traces.
    """
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(array).sharding.mesh for array in jax.tree.leaves((x, beside))]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:
        return _keep_whole_p.bind(x, is_whole=tuple(axis in axes for axis in range(x.ndim)))
    if not mesh.auto_axes:
        return x
    spec = jax.P(*(None if axis in axes else jax.P.UNCONSTRAINED for axis in range(x.ndim)))
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))


def _batch_keep_whole(
    operands: Sequence[Any], axes: Sequence[int], is_whole: tuple[bool, ...]
) -> tuple[Any, int]:
    (axis,) = axes
    return _keep_whole_p.bind(*operands, is_whole=(*is_whole[:axis], False, *is_whole[axis:])), axis


def _lower_keep_whole(ctx: mlir.LoweringRuleContext, x: Any, is_whole: tuple[bool, ...]) -> Any:
    uses_shardy = jax.config.values.get("jax_use_shardy_partitioner", True)
    # A program that is exported for one device may yet be called on several. If that is under a
    # partly manual shard_map, GSPMD aborts on its annotation.
    may_be_sharded_later = uses_shardy and unpromised.is_exporting(ctx)
    if len(unpromised.automatic_groups(ctx)[0]) == 1 and not may_be_sharded_later:
        return [x]
    if uses_shardy:
        # To Shardy, an empty mesh stands for whichever mesh reaches the array.
        axes = ", ".join("{}" if whole else "{?}" for whole in is_whole)
        sharding = ir.Attribute.parse(f"#sdy.sharding<mesh<[]>, [{axes}]>")
        return ir.Operation.create(
            "sdy.sharding_constraint", [x.type], [x], {"sharding": sharding}
        ).results
    free = ",".join(str(axis) for axis, whole in enumerate(is_whole) if not whole)
    config = ir.StringAttr.get(f"unspecified_dims=[{free}]" if free else "")
    annotation = stablehlo.CustomCallOp([x.type], [x], "Sharding", backend_config=config)
    annotation.attributes["mhlo.sharding"] = ir.StringAttr.get("{replicated}")
    return annotation.results


_keep_whole_p = Primitive("jax_ops_keep_whole")
_keep_whole_p.def_impl(lambda x, is_whole: x)
_keep_whole_p.def_abstract_eval(lambda x, is_whole: x)
ad.deflinear2(_keep_whole_p, lambda dy, x, **params: [_keep_whole_p.bind(dy, **params)])
batching.primitive_batchers[_keep_whole_p] = _batch_keep_whole
mlir.register_lowering(_keep_whole_p, _lower_keep_whole)


def multiply_wide(word: jax.Array, constant: int) -> tuple[jax.Array, jax.Array]:
    """The high and the low word of a product of 32-bit words.

    It works in halves, because jax 0.10.2 cannot compile `lax.mulhi` for several devices.
    """
    upper, lower = word >> 16, word & 0xFFFF
    by_upper, by_lower = map(np.uint32, divmod(constant, 2**16))
    middle = upper * by_lower + ((lower * by_lower) >> 16)
    carried = ((middle & 0xFFFF) + lower * by_upper) >> 16
    return upper * by_upper + (middle >> 16) + carried, word * np.uint32(constant)


def straight_through(value: jax.Array, *, slope_of: jax.Array) -> jax.Array:
    """Exactly `value`, with the derivative of another array.

    The usual `value + (y - stop_gradient(y))` is NaN where y is infinite. In jax 0.10.2 a
    `custom_jvp` loses its rule in a second derivative through `scan`, so this is a primitive.
    """
    value, slope_of = jnp.broadcast_arrays(jax.lax.stop_gradient(value), slope_of)
    return _straight_through_p.bind(value, slope_of)


def _straight_through_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return _straight_through_p.bind(*primals), tangents[1]


def _batch_straight_through(operands: Sequence[Any], axes: Sequence[Any]) -> tuple[Any, int]:
    both_mapped = jax.vmap(lambda *both: both, tuple(axes))(*operands)
    return _straight_through_p.bind(*both_mapped), 0


_straight_through_p = Primitive("jax_ops_straight_through")
_straight_through_p.def_impl(lambda value, slope_of: value)
_straight_through_p.def_abstract_eval(lambda value, slope_of: slope_of)
ad.primitive_jvps[_straight_through_p] = _straight_through_jvp
batching.primitive_batchers[_straight_through_p] = _batch_straight_through
mlir.register_lowering(_straight_through_p, lambda ctx, value, slope_of: [value])
