"""Lays a kernel's buffers out for XLA's batch partitioner, and emits the custom call.

That partitioner slices every buffer of rank `num_batch_dims` or more along all batch axes, pads
uneven shards, and replicates buffers of lower rank. So, where it has several devices to use:

- The first operand, whose sharding the call takes, is one that has batch axes.
- An operand that the whole batch shares goes without batch axes, and is replicated.
- An operand shared along some axes is repeated along them, so that each shard has a copy.
- A result summed over an axis has a slot there for each shard. The kernel writes its first slot and
  clears the rest, and XLA adds them up. If the devices do not divide the axis it has a slot for
  each element, so that no kernel ever sums padding.
- A CUDA kernel's scratch is a last result, sliced in the same way, and large enough however XLA
  shards the call.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_ops._ffi import backends

Shape = tuple[int, ...]
Type = tuple[Shape, np.dtype]

# In the attribute "varies", which otherwise has a bit for each batch axis that a buffer follows.
_NO_BATCH_AXES = -1


def automatic_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices XLA may yet spread this call over."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return math.prod(size for name, size in sizes if name not in context.manual_axes)
    return getattr(context, "num_devices", 1)


@dataclasses.dataclass(frozen=True)
class CustomCall:
    """One use of a kernel. `Kernel` explains `mapped`, `split` and `indexed`."""

    backend: backends.Backend
    kernel: str
    attributes: tuple[tuple[str, int | float], ...]
    mapped: int
    split: int
    indexed: bool
    devices: int

    def run(self, *operands: jax.Array, results: Sequence[ShapedArray]) -> list[jax.Array]:
        rank = self.mapped + self.split
        shapes = [x.shape for x in operands] + [aval.shape for aval in results]
        if symbolic := [s for s in shapes if any(map(jax.export.is_symbolic_dim, s))]:
            raise ValueError(f"jax_ops: {self.kernel} needs static shapes, got {symbolic[0]}")
        batch = jax.lax.broadcast_shapes(*(shape[:rank] for shape in shapes))
        sharded = self.devices > 1 and math.prod(batch) > 1 and all(map(math.prod, shapes))
        shared_ranks = [x.ndim - rank for x in operands if _is_shared(x.shape[:rank])]
        layout = _Layout(
            batch,
            devices=self.devices if sharded else 1,
            # Unit axes in front put the wholly shared operands below the partitioner's rank.
            lead=max(0, max(shared_ranks, default=0) + 1 - rank) if sharded else 0,
        )
        buffers = [layout.place_operand(operand) for operand in operands]
        varies = [
            _NO_BATCH_AXES if _is_shared(x.shape[:rank]) else layout.varies(x.shape)
            for x in operands
        ]
        attributes: dict[str, Any] = dict(self.attributes)
        if self.indexed:
            own = batch[self.mapped :]
            strides = (0,) * self.mapped + tuple(math.prod(own[i + 1 :]) for i in range(len(own)))
            origin, origin_strides = layout.origin(strides)
            buffers.append(origin)
            varies.append(0 if sharded else _NO_BATCH_AXES)
            # An attribute cannot be an empty array, hence the last entry.
            attributes["index_strides"] = (0,) * layout.lead + strides + (0,)
            attributes["origin_strides"] = origin_strides
        varies += [layout.varies(result.shape) for result in results]
        first = next(i for i, bits in enumerate(varies) if bits != _NO_BATCH_AXES) if sharded else 0
        buffers.insert(0, buffers.pop(first))
        attributes.update(batch_rank=layout.lead + rank, varies=tuple(varies), moved_first=first)
        types = [(layout.result_shape(aval.shape), aval.dtype) for aval in results]
        if hasattr(self.backend.module, "scratch_bytes"):
            inputs = [(buffer.shape, buffer.dtype) for buffer in buffers]
            types.append(
                (self._scratch_shape(layout, inputs, types, attributes), np.dtype("uint8"))
            )
            attributes["varies"] += (_NO_BATCH_AXES,)
        outputs = _custom_call_p.bind(
            *buffers,
            target=self.backend.prefix + self.kernel,
            results=tuple(types),
            attributes=tuple(attributes.items()),
            sharded_extents=(1,) * layout.lead + batch if sharded else (),
        )
        return [layout.collect(y, aval.shape) for y, aval in zip(outputs, results, strict=False)]

    def _scratch_shape(
        self,
        layout: "_Layout",
        operands: Sequence[Type],
        results: Sequence[Type],
        attributes: dict[str, Any],
    ) -> Shape:
        def bytes_in_slot(shards: Shape) -> int:
            local = (
                [(_shard(shape, shards), dtype.name) for shape, dtype in types]
                for types in (operands, results)
            )
            needed = self.backend.module.scratch_bytes(self.kernel, *local, attributes)
            return -(-needed // math.prod(_shard(slots, shards)))

        if layout.devices == 1:
            slots: Shape = ()
        else:
            slots = (1,) * layout.lead + layout.copies()
        return (*slots, max(1, *map(bytes_in_slot, _ways_to_shard(slots, layout.devices))))


def _ways_to_shard(extents: Shape, devices: int) -> Iterator[Shape]:
    """The numbers of shards that the axes could have together."""
    if not extents:
        yield ()
        return
    for count in range(1, devices + 1):
        if devices % count == 0:
            yield from ((count, *rest) for rest in _ways_to_shard(extents[1:], devices // count))
        if extents[0] == 1:  # Its one shard is as large however many there are.
            return


def _shard(shape: Shape, shards: Shape) -> Shape:
    if len(shape) < len(shards):
        return shape
    return (
        *(-(-n // count) for n, count in zip(shape, shards, strict=False)),
        *shape[len(shards) :],
    )


def _is_shared(batch_shape: Shape) -> bool:
    return all(extent == 1 for extent in batch_shape)


@dataclasses.dataclass(frozen=True)
class _Layout:
    batch: Shape
    devices: int
    lead: int

    def varies(self, shape: Shape) -> int:
        return sum(1 << (self.lead + axis) for axis in range(len(self.batch)) if shape[axis] != 1)

    def copies(self) -> Shape:
        """Along each axis, as many as there can be shards."""
        return tuple(min(n or 1, self.devices) for n in self.batch)

    def _slots(self) -> Shape:
        if self.devices == 1:
            return (1,) * len(self.batch)
        return tuple(n if n % self.devices else self.devices for n in self.batch)

    def _with_slots(self, shape: Shape, slots: Shape) -> Shape:
        extents = (slot if n == 1 else n for n, slot in zip(shape, slots, strict=False))
        # The partitioner of jax 0.10 needs an axis after the batch axes.
        member = shape[len(slots) :] or (1,) * (self.devices > 1)
        return (*(1,) * self.lead, *extents, *member)

    def place_operand(self, operand: jax.Array) -> jax.Array:
        rank = len(self.batch)
        if _is_shared(operand.shape[:rank]):
            return operand.reshape(operand.shape[rank:])
        axes = range(self.lead, self.lead + operand.ndim)
        return jax.lax.broadcast_in_dim(
            operand, self._with_slots(operand.shape, self.copies()), axes
        )

    def result_shape(self, shape: Shape) -> Shape:
        return self._with_slots(shape, self._slots())

    def collect(self, result: jax.Array, shape: Shape) -> jax.Array:
        slots = [self.lead + i for i, n in enumerate(self._slots()) if shape[i] == 1 and n > 1]
        return (result.sum(slots) if slots else result).reshape(shape)

    def origin(self, strides: Shape) -> tuple[jax.Array, Shape]:
        """Each slot's place on each axis, and how far one step there moves the row-major index."""
        if self.devices == 1:
            return jnp.zeros(1, jnp.uint32), (0,)
        slots = self._slots()
        axes = [axis for axis, count in enumerate(slots) if count > 1]
        shape = (1,) * self.lead + slots
        places = [jax.lax.broadcasted_iota(jnp.uint32, shape, self.lead + axis) for axis in axes]
        return jnp.stack(places, -1), tuple(self.batch[i] // slots[i] * strides[i] for i in axes)


def _sharding_rule(extents: Shape, operands: Sequence[Shape], results: Sequence[Shape]) -> str:
    """Shardy's rule: the batch axes go together, and every other axis stays whole."""
    sizes = list(extents)

    def name(factor: int) -> str:
        return chr(ord("i") + factor) if factor < 18 else f"z_{factor - 17}"

    def factors(shape: Shape) -> str:
        batch_rank = len(extents) if len(shape) >= len(extents) else 0
        own = range(len(sizes), len(sizes) + len(shape) - batch_rank)
        sizes.extend(shape[batch_rank:])
        return f"[{', '.join(map(name, (*range(batch_rank), *own)))}]"

    mapping = f"({', '.join(map(factors, operands))})->({', '.join(map(factors, results))})"
    legend = ", ".join(f"{name(factor)}={size}" for factor, size in enumerate(sizes))
    return f"#sdy.op_sharding_rule<{mapping} {{{legend}}}, custom>"


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    target: str,
    results: Sequence[Type],
    attributes: Sequence[tuple[str, Any]],
    sharded_extents: Shape,
) -> Any:
    frontend = {"num_batch_dims": str(len(sharded_extents))}
    extra = {"mhlo.frontend_attributes": mlir.ir_attribute(frontend)}
    if sharded_extents and jax.config.values.get("jax_use_shardy_partitioner", True):
        shapes = [tuple(operand.type.shape) for operand in operands]
        rule = _sharding_rule(sharded_extents, shapes, [shape for shape, _ in results])
        extra["sdy.sharding_rule"] = mlir.ir.Attribute.parse(rule)
    values = {
        name: np.float64(value) if isinstance(value, float) else np.asarray(value, np.int64)[()]
        for name, value in attributes
    }
    return jax.ffi.ffi_lowering(target, extra_attributes=extra)(ctx, *operands, **values)


# Exists only inside a kernel's lowering, so it needs no other rule.
_custom_call_p = Primitive("jax_ops_custom_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_abstract_eval(
    lambda *operands, results, **_: [ShapedArray(shape, dtype) for shape, dtype in results]
)
mlir.register_lowering(_custom_call_p, _lower)
