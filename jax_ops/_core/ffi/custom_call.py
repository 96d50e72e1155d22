"""Emits the custom call of a kernel on one device's buffers.

Exported programs hold these calls, so a target's operands, results and attributes never change. A
new layout needs a new name.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.ffi import backends
from jax_ops._core.unpromised import Primitive, Shape, ShapedArray, mlir

Type = tuple[Shape, np.dtype]

# In the attribute "varies", which otherwise has a bit for each batch axis that a buffer follows.
_NO_BATCH_AXES = -1


class Origin(NamedTuple):
    """Where a shard lies in the whole call."""

    whole_batch: Shape
    places: dict[int, jax.Array]  # For each sharded batch axis, the number of the shard along it.


@dataclasses.dataclass(frozen=True)
class CustomCall:
    """One use of a kernel. `Kernel` explains `mapped`, `split` and `indexed`."""

    platform: str
    kernel: str
    attributes: dict[str, int | float]
    mapped: int
    split: int
    indexed: bool

    @property
    def batch_rank(self) -> int:
        return self.mapped + self.split

    def batch_shape(self, buffers: Sequence[Any]) -> Shape:
        return jax.lax.broadcast_shapes(*(buffer.shape[: self.batch_rank] for buffer in buffers))

    def run(
        self, *operands: jax.Array, results: Sequence[Any], origin: Origin | None = None
    ) -> list[jax.Array]:
        """`results` have a shape and a dtype. Without `origin`, these are the whole arrays."""
        backend, batch = backends.BACKENDS[self.platform], self.batch_shape([*operands, *results])
        attributes: dict[str, Any] = {**self.attributes, "batch_rank": len(batch), "moved_first": 0}
        buffers, varies = [], []
        for operand in operands:
            is_shared = all(extent == 1 for extent in operand.shape[: len(batch)])
            buffers.append(operand.reshape(operand.shape[len(batch) :]) if is_shared else operand)
            varies.append(_NO_BATCH_AXES if is_shared else self._varies(operand.shape))
        if self.indexed:
            places, strides = self._locate(batch, origin or Origin(batch, {}))
            buffers.append(places)
            varies.append(_NO_BATCH_AXES)
            attributes |= strides
        attributes["varies"] = (*varies, *(self._varies(result.shape) for result in results))
        types = [(result.shape, result.dtype) for result in results]
        if hasattr(backend.module, "scratch_bytes"):
            types.append(self._scratch(backend, buffers, results, attributes))
            attributes["varies"] += (_NO_BATCH_AXES,)
        outputs = _custom_call_p.bind(
            *buffers,
            target=backend.prefix + self.kernel,
            results=tuple(types),
            attributes=tuple(attributes.items()),
        )
        return outputs[: len(results)]

    def _varies(self, shape: Shape) -> int:
        return sum(1 << axis for axis in range(self.batch_rank) if shape[axis] != 1)

    def _locate(self, batch: Shape, origin: Origin) -> tuple[jax.Array, dict[str, Shape]]:
        """The operand and attributes from which a kernel finds each element's row-major index."""
        strides = [
            0 if axis < self.mapped else math.prod(origin.whole_batch[axis + 1 :])
            for axis in range(len(batch))
        ]
        # An attribute cannot be an empty array, hence the zeros.
        places = [place.astype(np.uint32) for place in origin.places.values()] or [jnp.uint32(0)]
        steps = tuple(batch[axis] * strides[axis] for axis in origin.places) or (0,)
        return jnp.stack(places), {"index_strides": (*strides, 0), "origin_strides": steps}

    def _scratch(
        self,
        backend: backends.Backend,
        operands: Sequence[Any],
        results: Sequence[Any],
        attributes: dict[str, Any],
    ) -> Type:
        """A CUDA kernel may not allocate, so its working memory is a last result."""
        inputs = [(operand.shape, operand.dtype.name) for operand in operands]
        outputs = [(result.shape, result.dtype.name) for result in results]
        size = backend.module.scratch_bytes(self.kernel, inputs, outputs, attributes)
        return (max(size, 1),), np.dtype(np.uint8)


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    target: str,
    results: Sequence[Type],
    attributes: Sequence[tuple[str, Any]],
) -> Any:
    # With no batch axes to slice, XLA replicates this call if it meets it on several devices.
    extra = {"mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "0"})}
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
