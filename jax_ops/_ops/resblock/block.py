"""What the residual block computes. It is written once, over the steps that carry it out."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core import ffi
from jax_ops._core.checks import wide_dtype
from jax_ops._ops.dropout.op import Dropping, dropout
from jax_ops._ops.group_norm import op as group_norm_op
from jax_ops._ops.resblock import image_conv, norm_conv
from jax_ops._ops.resblock.params import Params

# By the name of a convolution or of the time projection, what is first done to its input.
Hooks = Mapping[str, Callable[[jax.Array], jax.Array]]


@dataclasses.dataclass(frozen=True)
class Options(ffi.Options):
    half: norm_conv.Options
    scale_shift: bool
    output_scale_factor: float


class _Steps(NamedTuple):
    """One way to compute the block's parts. The first three take a layer's name first."""

    half: Callable[..., jax.Array]  # A norm, SiLU, dropout and a convolution, as in `norm_conv`.
    convolve: Callable[[str, jax.Array, jax.Array], jax.Array]
    project: Callable[[str, jax.Array, jax.Array], jax.Array]  # (N, T) by (T, C).
    for_each_sample: Callable[[jax.Array], jax.Array]  # Readies a (1, C) row to meet (N, C).


def _block(
    x: jax.Array, params: Params, temb: Any, dropping: Any, options: Options, steps: _Steps
) -> jax.Array:
    """`dropping` is None, or whatever `steps.half` draws the second half's mask from."""
    wide = wide_dtype(x.dtype)

    def norm(layer: str, shift: jax.Array | None) -> norm_conv.Norm:
        own = params[layer]
        return norm_conv.Norm(*group_norm_op.align(x, own["scale"], own["bias"], shift))

    def bias(layer: str) -> jax.Array:
        own = params[layer]
        return own.get("bias", jnp.zeros(own["kernel"].shape[-1], wide)).astype(wide)[None]

    # The second norm adds the first convolution's bias, and takes in the time embedding.
    second = norm("norm2", bias("conv1"))
    if temb is not None:
        kernel = params["time_emb_proj"]["kernel"].astype(wide)
        time = steps.project("time_emb_proj", jax.nn.silu(temb.astype(wide)), kernel)
        if options.scale_shift:
            time += steps.for_each_sample(bias("time_emb_proj"))
            time_scale, time_shift = jnp.split(time, 2, axis=1)
            second = second._replace(
                scale=steps.for_each_sample(second.scale) * (1 + time_scale),
                bias=steps.for_each_sample(second.bias) * (1 + time_scale) + time_shift,
            )
        else:
            shift = steps.for_each_sample(second.shift + bias("time_emb_proj")) + time
            second = second._replace(shift=shift)

    hidden = steps.half("conv1", x, norm("norm1", None), params["conv1"]["kernel"], None, None)
    addends = norm_conv.Addends(bias("conv2"), x)
    if "conv_shortcut" in params:
        shortcut = steps.convolve("conv_shortcut", x, params["conv_shortcut"]["kernel"])
        addends = norm_conv.Addends(addends.offset + bias("conv_shortcut"), shortcut)
    y = steps.half("conv2", hidden, second, params["conv2"]["kernel"], addends, dropping)
    return y if options.output_scale_factor == 1 else y / options.output_scale_factor


def _resblock(
    x: jax.Array, params: Params, temb: Any, key: Any, rate: Any, options: Options
) -> Any:
    dropping = None if key is None else Dropping.of(key, rate, x.dtype)
    run = _in_halves if options.implementation == "xla" else _native
    return run(x, params, temb, dropping, options)


# The block as one op, which saves two activations for its gradient.
fused = ffi.jit_op(keeps_sharding_of="the batch")(_resblock)


def _in_halves(x: jax.Array, params: Params, temb: Any, dropping: Any, options: Options) -> Any:
    is_twin = options.implementation == "xla"
    half: Callable[..., jax.Array] = norm_conv.plain if is_twin else norm_conv.native
    convolve = image_conv.twin if is_twin else image_conv.ordered

    def project(_: str, rows: jax.Array, kernel: jax.Array) -> jax.Array:
        """As images of one pixel, whose convolution's sums keep their order."""
        return convolve(rows[:, None, None], kernel[None, None], options.half.precision)[:, 0, 0]

    steps = _Steps(
        half=lambda _, *arrays: half(*arrays, options.half),
        convolve=lambda _, images, kernel: convolve(images, kernel, options.half.precision),
        project=project,
        # A broadcast's gradient would be a sum in XLA's order, which depends on the threads.
        for_each_sample=lambda row: ffi.repeat(row[0], x.shape[0], options.implementation),
    )
    return _block(x, params, temb, dropping, options, steps)


def _forward(
    x: jax.Array, params: Params, temb: Any, dropping: Any, options: Options
) -> tuple[Any, Any]:
    """As one op, so that every parameter that a `vmap` shares gets an ordered sum."""
    run = functools.partial(_in_halves, dropping=dropping, options=options)
    return jax.vjp(run, x, params, temb)


_native = ffi.differentiable(_forward, lambda _, pull_back, dy: (*pull_back(dy), None))


def unfused(
    x: Any, params: Params, temb: Any, key: Any, rate: Any, options: Options, hooks: Hooks
) -> jax.Array:
    """The block with each layer's input in memory. It is not jitted, so a hook may keep state."""

    def hooked(layer: str, inputs: jax.Array) -> jax.Array:
        return hooks[layer](inputs) if layer in hooks else inputs

    def convolve(layer: str, images: jax.Array, kernel: jax.Array) -> jax.Array:
        return image_conv.twin(hooked(layer, images), kernel, options.half.precision)

    def project(layer: str, rows: jax.Array, kernel: jax.Array) -> jax.Array:
        return jnp.dot(hooked(layer, rows), kernel, precision=options.half.precision)

    def half(
        layer: str, x: jax.Array, norm: norm_conv.Norm, kernel: Any, addends: Any, key: Any
    ) -> jax.Array:
        activated = group_norm_op.unchecked(x, *norm, options.half)
        if key is not None:
            activated = dropout(key, activated, rate, implementation=options.implementation)
        return norm_conv.add(convolve(layer, activated, kernel), addends)

    steps = _Steps(half, convolve, project, for_each_sample=lambda row: row)
    return _block(x, params, temb, key, options, steps)
