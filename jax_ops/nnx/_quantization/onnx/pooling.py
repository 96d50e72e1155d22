"""Flax's `max_pool`. That of jax2onnx 0.17 takes only keywords, and no explicit padding."""

from typing import Any

import jax
import onnx_ir as ir
from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_primitive

from jax_ops._core.unpromised import Primitive, ShapedArray


def _pooled_type(x: Any, kernel_shape: Any, strides: Any, pads: Any) -> ShapedArray:
    ends = zip(x.shape[2:], pads, pads[len(strides) :], kernel_shape, strides, strict=False)
    extents = [(n + before + after - size) // stride + 1 for n, before, after, size, stride in ends]
    return ShapedArray((*x.shape[:2], *extents), x.dtype)


# ONNX's MaxPool, with the channels first.
_max_pool_p = Primitive("jax_ops_max_pool_for_onnx")
_max_pool_p.def_abstract_eval(_pooled_type)


@register_primitive(jaxpr_primitive=_max_pool_p.name)
class _MaxPool(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        x, (result,) = ctx.get_value_for_var(eqn.invars[0]), eqn.outvars
        y = ctx.builder.MaxPool(x, _outputs=[ctx.fresh_name("MaxPool")], **eqn.params)
        y.type, y.shape = x.type, ir.Shape([x.shape[0], *result.aval.shape[1:]])
        ctx.bind_value_for_var(result, y)


def max_pool(inputs: Any, window_shape: Any, strides: Any = None, padding: Any = "VALID") -> Any:
    rank = len(window_shape)
    strides, extents = tuple(strides or (1,) * rank), inputs.shape[-1 - rank : -1]
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(extents, window_shape, strides, padding)
    pads = tuple(int(pair[end]) for end in (0, 1) for pair in padding)
    x = inputs if inputs.ndim == rank + 2 else inputs.reshape(-1, *inputs.shape[-1 - rank :])
    x = jax.lax.transpose(x, (0, rank + 1, *range(1, rank + 1)))
    y = _max_pool_p.bind(x, kernel_shape=tuple(window_shape), strides=strides, pads=pads)
    y = jax.lax.transpose(y, (0, *range(2, rank + 2), 1))
    return y if inputs.ndim == rank + 2 else y.reshape(*inputs.shape[: -1 - rank], *y.shape[1:])
