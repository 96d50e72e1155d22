"""Teaches jax2onnx the grids, and the ops of this package that ONNX has operators for."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax2onnx.plugins._patching import AssignSpec
from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_primitive

from jax_ops._core.checks import Checks
from jax_ops._core.unpromised import Primitive, ShapedArray
from jax_ops._ops.group_norm import op as group_norm_op
from jax_ops._ops.lsq import op as lsq_op
from jax_ops._ops.lsq.grid import Sharing

_check = Checks("to_onnx")

# These two exist only while jax2onnx traces, so they need no rule but that for their types.
_quantize_p = Primitive("jax_ops_quantize_linear")
_quantize_p.def_abstract_eval(
    lambda x, step, zero_point, **_: ShapedArray(x.shape, zero_point.dtype)
)
_dequantize_p = Primitive("jax_ops_dequantize_linear")
_dequantize_p.def_abstract_eval(lambda codes, step, *_, **__: ShapedArray(codes.shape, step.dtype))


def dtype_of_codes(qmin: int, qmax: int) -> np.dtype:
    for info in map(jnp.iinfo, ("uint8", "uint16") if qmin >= 0 else ("int8", "int16")):
        if info.min <= qmin and qmax <= info.max:
            return np.dtype(info.dtype)
    _check.refuse("every grid", "have at most 16 bits, as in ONNX", f"codes from {qmin} to {qmax}")


def dequantize(
    codes: Any, step: Any, zero_point: Any, axis: int | None, block_size: int | None
) -> jax.Array:
    return _dequantize_p.bind(codes, step, zero_point, **_attributes(codes, axis, block_size))


def round_to_grid(x: Any, step: Any, zero_point: Any, options: Any) -> jax.Array:
    """`options` has the `qmin`, `qmax`, `axis` and `block_size` of `lsq`."""
    axis, block_size = (options.axis, options.block_size) if step.ndim else (None, None)
    attributes = _attributes(x, axis, block_size)
    limits = options.qmin, options.qmax
    codes = _quantize_p.bind(x.astype(np.float32), step, zero_point, limits=limits, **attributes)
    return dequantize(codes, step, zero_point, axis, block_size).astype(x.dtype)


def _attributes(x: Any, axis: int | None, block_size: int | None) -> dict[str, int]:
    if axis is None:
        return {}
    return {"axis": axis % x.ndim} | ({} if block_size is None else {"block_size": block_size})


def _lsq_for_onnx(x: Any, scale: Any, zero_point: Any, grad_scale: Any, options: Any) -> jax.Array:
    """ONNX's zero points are codes, as torch's are. Any other is added to the input instead."""
    dtype, step = dtype_of_codes(options.qmin, options.qmax), jnp.float32(scale)
    zero = jnp.float32(0 if zero_point is None else zero_point)
    sharing = Sharing(x.shape, options.axis, options.block_size)
    if step.ndim or zero.ndim:
        step, zero = (jnp.broadcast_to(array, sharing.steps) for array in (step, zero))
    if options.convention == "torch":
        even = jax.lax.RoundingMethod.TO_NEAREST_EVEN
        zero = jnp.clip(jax.lax.round(zero, even), options.qmin, options.qmax)
        return round_to_grid(x, step, zero.astype(dtype), options)
    no_zero_point = np.zeros(step.shape, dtype)
    if zero_point is None:
        return round_to_grid(x, step, no_zero_point, options)
    offset = _for_each_element(zero * step, sharing)
    return (round_to_grid(x + offset, step, no_zero_point, options) - offset).astype(x.dtype)


def _for_each_element(values: jax.Array, sharing: Sharing) -> jax.Array:
    if sharing.axis is None or not values.ndim:
        return values
    if sharing.block_size is None:
        return sharing.align(values)
    blocks = np.arange(sharing.shape[sharing.axis]) // sharing.block_size
    return jnp.take(values, blocks, axis=sharing.axis)


def _group_norm_silu_for_onnx(x: Any, scale: Any, bias: Any, shift: Any, options: Any) -> jax.Array:
    values = x.astype(np.float32)
    if shift is not None:
        values += jnp.expand_dims(shift, range(1, x.ndim - 1))
    groups = values.reshape(*x.shape[:-1], options.num_groups, x.shape[-1] // options.num_groups)
    axes = *range(1, x.ndim - 1), x.ndim
    centred = groups - groups.mean(axes, keepdims=True)
    variance = jnp.square(centred).mean(axes, keepdims=True)
    normalised = (centred * jax.lax.rsqrt(variance + options.epsilon)).reshape(x.shape)
    scale, bias = (
        jnp.expand_dims(jnp.atleast_2d(own), range(1, x.ndim - 1)) for own in (scale, bias)
    )
    return jax.nn.silu(normalised * scale + bias).astype(x.dtype)


def _emit(ctx: Any, operator: str, inputs: list[Any], like: Any, **attributes: int) -> Any:
    """Adds a node whose result has the type of the JAX variable `like`."""
    result = getattr(ctx.builder, operator)(
        *inputs, _outputs=[ctx.fresh_name(operator)], **attributes
    )
    result.type = ir.TensorType(ir.DataType.from_numpy(like.aval.dtype))
    result.shape = ir.Shape([n if isinstance(n, int) else str(n) for n in like.aval.shape])
    return result


@register_primitive(jaxpr_primitive=_quantize_p.name)
class _QuantizeLinear(PrimitiveLeafPlugin):
    @classmethod
    def binding_specs(cls) -> list[Any]:
        """What jax2onnx puts in place of the compiled ops while it traces."""
        return [
            AssignSpec(lsq_op, "_lsq", _lsq_for_onnx),
            AssignSpec(group_norm_op, "_group_norm_silu", _group_norm_silu_for_onnx),
        ]

    def lower(self, ctx: Any, eqn: Any) -> None:
        (result,), attributes = eqn.outvars, dict(eqn.params)
        limits, info = attributes.pop("limits"), np.iinfo(result.aval.dtype)
        inputs = [ctx.get_value_for_var(variable) for variable in eqn.invars]
        codes = _emit(ctx, "QuantizeLinear", inputs, result, **attributes)
        if limits != (info.min, info.max):
            # ONNX clips only to the range of the type, and has no Clip for 16-bit integers.
            ends = [
                ctx.bind_const_for_var(
                    object(), np.array(end, np.int32 if info.bits > 8 else info.dtype)
                )
                for end in limits
            ]
            if info.bits > 8:
                wide = ctx.builder.Cast(
                    codes, to=ir.DataType.INT32, _outputs=[ctx.fresh_name("Cast")]
                )
                wide = ctx.builder.Clip(wide, *ends, _outputs=[ctx.fresh_name("Clip")])
                codes = _emit(ctx, "Cast", [wide], result, to=codes.dtype)
            else:
                codes = _emit(ctx, "Clip", [codes, *ends], result)
        ctx.bind_value_for_var(result, codes)


@register_primitive(jaxpr_primitive=_dequantize_p.name)
class _DequantizeLinear(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        (result,) = eqn.outvars
        inputs = [ctx.get_value_for_var(variable) for variable in eqn.invars]
        ctx.bind_value_for_var(result, _emit(ctx, "DequantizeLinear", inputs, result, **eqn.params))
