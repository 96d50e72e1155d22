"""One device's part of a kernel's call, once XLA has chosen how to shard the batch axes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.ffi.custom_call import CustomCall, Origin
from jax_ops._core.unpromised import Primitive, Shape, ir, mlir, stablehlo


@dataclasses.dataclass(frozen=True)
class Tiling:
    """How a call is cut. A buffer of size 1 on a batch axis is not cut along it."""

    batch: Shape
    # The devices, by their shard on each batch axis. Along its last axis they do the same work.
    grid: np.ndarray
    # The devices that XLA may use, for each manual shard. `grid` numbers those of one group.
    groups: list[list[int]]

    def cut_axes(self, shape: Shape) -> list[int]:
        return [axis for axis in range(len(self.batch)) if self.grid.shape[axis] > 1 < shape[axis]]

    def uncut_axes(self, shape: Shape) -> list[int]:
        """The sharded axes along which an operand is shared, or a result is summed."""
        return [axis for axis in self.cut_axes(self.batch) if shape[axis] == 1]

    def grid_for(self, shape: Shape) -> np.ndarray:
        """The devices by their shard on each axis of a buffer, with its replicas last."""
        cut = self.cut_axes(shape)
        tiles = [self.grid.shape[axis] if axis in cut else 1 for axis in range(len(shape))]
        return np.moveaxis(self.grid, cut, range(len(cut))).reshape(*tiles, -1)

    def shard_type(self, buffer: Any) -> jax.ShapeDtypeStruct:
        """XLA rounds a shard's size up, and fills the last shards with arbitrary values."""
        tiles = self.grid_for(buffer.shape).shape
        shape = [-(-extent // count) for extent, count in zip(buffer.shape, tiles, strict=False)]
        return jax.ShapeDtypeStruct(shape, buffer.dtype)


def run_shard(
    call: CustomCall,
    tiling: Tiling,
    whole_operands: Sequence[Any],
    whole_results: Sequence[Any],
    *shards: jax.Array,
) -> list[jax.Array]:
    """`shards` are those of the operands, and then this device's row-major position in the grid."""
    *operands, position = shards
    places = jnp.unravel_index(position[0], tiling.grid.shape)
    summed = {axis for result in whole_results for axis in tiling.uncut_axes(result.shape)}
    for index, whole in enumerate(whole_operands):
        for axis in sorted(summed.intersection(tiling.cut_axes(whole.shape))):
            if whole.shape[axis] % tiling.grid.shape[axis]:
                operands[index] = _clear_padding(
                    operands[index], axis, places[axis], whole.shape[axis]
                )
    origin = Origin(tiling.batch, {axis: places[axis] for axis in tiling.cut_axes(tiling.batch)})
    types = [tiling.shard_type(result) for result in whole_results]
    parts = call.run(*operands, results=types, origin=origin)
    return [
        _sum_over_shards(part, whole.shape, tiling, places)
        for part, whole in zip(parts, whole_results, strict=True)
    ]


def _clear_padding(shard: jax.Array, axis: int, place: jax.Array, whole_extent: int) -> jax.Array:
    """Zeros add nothing to a kernel's sums."""
    extent = shard.shape[axis]
    real = whole_extent - place.astype(np.int64) * extent
    is_real = jax.lax.broadcasted_iota(np.int64, shard.shape, axis) < real
    return jnp.where(is_real, shard, np.zeros((), shard.dtype))


def _sum_over_shards(
    part: jax.Array, whole_shape: Shape, tiling: Tiling, places: Sequence[jax.Array]
) -> jax.Array:
    axes = tiling.uncut_axes(whole_shape)
    if not axes:
        return part
    if len(tiling.groups) == 1:
        size = math.prod(tiling.grid.shape[axis] for axis in axes)
        groups = np.moveaxis(tiling.grid, axes, range(-len(axes), 0)).reshape(-1, size)
        return all_reduce(part, groups.tolist())
    # Under a partly manual shard_map, XLA does not tell which device of a group has which number.
    # So the whole group adds, with a slot for each shard of the result, and replicas add zeros.
    cut = tiling.cut_axes(whole_shape)
    slot = tuple(places[axis] for axis in cut)
    slots = jnp.zeros((*(tiling.grid.shape[axis] for axis in cut), *part.shape), part.dtype)
    slots = slots.at[slot].set(jnp.where(places[-1] == 0, part, 0))
    return all_reduce(slots, tiling.groups)[slot]


def all_reduce(x: jax.Array, groups: list[list[int]]) -> jax.Array:
    return _all_reduce_p.bind(x, groups=tuple(map(tuple, groups)))


def _lower_all_reduce(ctx: mlir.LoweringRuleContext, x: Any, groups: Any) -> Any:
    # XLA gives the operation a channel of its own as it takes this shard's program in.
    op = stablehlo.AllReduceOp(
        [x.type],
        [x],
        replica_groups=ir.DenseIntElementsAttr.get(np.array(groups, np.int64)),
        channel_handle=stablehlo.ChannelHandle.get(1, 1),
        use_global_device_ids=ir.BoolAttr.get(True),
    )
    scalar = ir.RankedTensorType.get((), x.type.element_type)
    body = op.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(body):
        stablehlo.return_([stablehlo.add(*body.arguments)])
    return op.results


# JAX's own psum needs a mesh, and the shard's program has none.
_all_reduce_p = Primitive("jax_ops_all_reduce")
_all_reduce_p.def_abstract_eval(lambda x, groups: x)
mlir.register_lowering(_all_reduce_p, _lower_all_reduce, inline=True)
