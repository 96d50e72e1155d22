"""A copy of a model whose traced program shows where each quantiser acts.

A mark is a primitive that passes an array through. Whoever runs the program decides whether it
rounds.
"""

import copy
import dataclasses
import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from jax_ops._core.unpromised import Primitive, Tracer, ad, batching
from jax_ops._flax import quantizer
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization import observers, paths
from jax_ops.nnx._quantization.replay.layouts import Layout, product_of

Role = Literal["kernel", "bias", "input", "output"]


@dataclasses.dataclass(frozen=True)
class Mark:
    """Its operands are the layer's number in its stack, the array, and perhaps one more.

    That is a convolution's table for an input, and the marked input for an output.
    """

    role: Role
    path: str
    layout: Layout | None = None
    input_rows: int = 1


mark_p = Primitive("jax_ops_mark")
mark_p.def_abstract_eval(lambda member, array, *_, mark: array)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], mark: Mark) -> tuple[Any, int]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    if axes[0] is not None:  # Each member of a stack of layers gets a mark of its own.

        def of_member(index: int) -> jax.Array:
            parts = (
                operand if axis is None else jax.lax.index_in_dim(operand, index, axis, False)
                for operand, axis in pairs
            )
            return mark_p.bind(*parts, mark=mark)

        return jnp.stack([of_member(index) for index in range(size)]), 0

    def to_front(operand: Any, axis: int | None) -> jax.Array:
        if axis is None:
            return jnp.broadcast_to(operand, (size, *operand.shape))
        return jnp.moveaxis(operand, axis, 0)

    # A table that all examples share stays as it is.
    more = [
        own if axis is None and own.ndim == 2 else to_front(own, axis) for own, axis in pairs[2:]
    ]
    return mark_p.bind(operands[0], to_front(*pairs[1]), *more, mark=mark), 0


batching.primitive_batchers[mark_p] = _batch
# A model may take a gradient in its own call, as one of energies does for its forces.
ad.primitive_jvps[mark_p] = lambda primals, tangents, mark: (
    mark_p.bind(*primals, mark=mark),
    tangents[1],
)


class _MarkedLayer(Quantized):
    """It comes just before `Quantized` among a layer's bases, so a subclass's own code runs."""

    _path: str
    _member: nnx.BatchStat[jax.Array]
    _needs_its_input = True

    def _mark(self, role: Role, *operands: Any, **settings: Any) -> jax.Array:
        return mark_p.bind(self._member[...], *operands, mark=Mark(role, self._path, **settings))

    def _quantize_input(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        x = jnp.asarray(inputs)
        if (product := product_of(self, x, *args, **kwargs)) is None:
            return self._mark("input", x)
        tables = [] if product.table is None else [product.table]
        return self._mark("input", x, *tables, layout=product.layout, input_rows=product.input_rows)

    def _stand_in(self) -> Self:
        stand_in = copy.copy(self)
        vars(stand_in)[self._weights_name] = nnx.Param(self._mark("kernel", self._weights[...]))
        if (bias := getattr(self, "bias", None)) is not None:
            vars(stand_in)["bias"] = nnx.Param(self._mark("bias", bias[...]))
        return stand_in

    def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        x = self._quantize_input(inputs, *args, **kwargs)
        y = super(Quantized, self._stand_in()).__call__(x, *args, **kwargs)  # type: ignore[misc]
        return self._mark("output", y, x)


class _IdleLSQ(LSQ):
    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        return jnp.asarray(quantizer.cast_input(self, x))


class SwitchedLSQ(LSQ):
    """It rounds only where its `switch` is on, so one program serves both models."""

    switch: nnx.BatchStat[jax.Array]

    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        rounded = super().__call__(x, deterministic=True)
        return jnp.where(self.switch[...].any(), rounded, quantizer.cast_input(self, x))


@functools.cache
def _marked_class(own: type) -> type:
    return type(own.__name__, (own, _MarkedLayer), {})


@functools.cache
def _class_with_public_results(own: type) -> type:
    """What a model's own methods return must keep its meaning, even if `call` drops it."""

    def showing(method: Any) -> Any:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            results = method(*args, **kwargs)
            for leaf in jax.tree.leaves(results):
                if isinstance(leaf, Tracer) and jnp.issubdtype(leaf.dtype, jnp.floating):
                    jnp.isnan(leaf)  # The program now has a reader of it, which is never run.
            return results

        return call

    methods = {
        name: showing(member)
        for name, member in inspect.getmembers_static(own, inspect.isfunction)
        if name == "__call__" or not (name.startswith("_") or hasattr(nnx.Module, name))
    }
    return type(own.__name__, (own,), methods)


def loose_quantizers(model: nnx.Module) -> dict[str, Any]:
    """The `LSQ`s that are no part of a quantised layer."""
    layers = paths.modules(model, Quantized).values()
    taken = {id(lsq) for own in layers for lsq in (own.weight_quantizer, own.input_quantizer)}
    return {path: lsq for path, lsq in paths.modules(model, LSQ).items() if id(lsq) not in taken}


def marked(model: nnx.Module, with_loose_quantizers: bool) -> nnx.Module:
    """The copy, in evaluation mode."""
    result = nnx.clone(model)
    result.eval()
    for lsq in loose_quantizers(result).values():
        paths.change_class(lsq, SwitchedLSQ if with_loose_quantizers else _IdleLSQ)
        lsq.switch = observers.statistic_like(lsq.fitted)
        lsq.switch.set_value(jnp.zeros_like(lsq.fitted[...]))
    for path, layer in paths.modules(result, Quantized).items():
        stack = layer._stacked_axes
        paths.change_class(layer, _marked_class(layer.__class__))
        layer._path = path
        # A scan slices this as it does every variable, so each turn says whose it is.
        layer._member = observers.statistic_like(layer.weight_quantizer.fitted)
        layer._member.set_value(jnp.arange(math.prod(stack), dtype=np.int32).reshape(stack))
    paths.change_class(result, _class_with_public_results(result.__class__))
    return result
