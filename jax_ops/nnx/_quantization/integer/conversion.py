"""Replaces a model's float kernels by packed ones."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops._ops.quantized_matmul.packing import MOST_BITS, PANEL
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.parameters import placement_of
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization import inference, paths
from jax_ops.nnx._quantization.export import export_layer
from jax_ops.nnx._quantization.integer.kernels import KernelForm, PackedKernel, pack_kernel
from jax_ops.nnx._quantization.integer.layers import INTEGER_FORMS, Integer
from jax_ops.nnx._quantization.kinds import FORMS
from jax_ops.nnx._quantization.paths import Model
from jax_ops.nnx._quantization.progress import progress
from jax_ops.nnx._quantization.wrappers import with_kernels_as_used

# By a layer's class, be it the float or the quantised one.
INTEGER_CLASSES = INTEGER_FORMS | {
    form.quantized: INTEGER_FORMS[plain] for plain, form in FORMS.items()
}


def to_integer(model: Model) -> Model:
    """A copy for inference, which holds packed codes and no float kernel.

    It is in evaluation mode, and gives the quantised model's results up to rounding in floating
    point. Dense, attention and embedding layers run `quantized_matmul`, and the others unpack their
    kernel in each call. The codes and their steps are no `nnx.Param`, so training keeps them.

    Args:
        model: From `quantize_model`, with at most 8 bits in its weights.

    Examples:
        >>> model = nnx.Linear(256, 256, use_bias=False, rngs=nnx.Rngs(0))
        >>> small = jax_ops.nnx.to_integer(jax_ops.nnx.quantize_model(model, weight_bits=4))
        >>> [sum(x.nbytes for x in jax.tree.leaves(nnx.state(own))) for own in (model, small)]
        [262144, 36864]
    """
    return convert(Checks("to_integer"), model)


def convert(check: Checks, model: Model) -> Model:
    paths.check_model(check, model, may_be_integer=True)
    if not paths.modules(model, Quantized | Integer):
        check.refuse("model", "have a quantised layer (see quantize_model)", "none")
    for place, leaf in jax.tree.leaves_with_path(nnx.state(model)):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            name = jax.tree_util.keystr(place, simple=True, separator=".")
            check.refuse("model", "hold arrays", f"only the shape of {name!r}")
    copy = nnx.clone(with_kernels_as_used(model))
    layers = paths.modules(copy, Quantized)
    # By a float kernel's identity. Layers that share one go on sharing it, if they round it alike.
    kernels = {path: layer._weights for path, layer in layers.items()}
    made: dict[int, list[PackedKernel]] = {id(kernel): [] for kernel in kernels.values()}
    for path, layer in progress(layers.items(), "Packing layers"):
        packed, earlier = _packed(check, path, layer), made[id(kernels[path])]
        packed = next((other for other in earlier if _are_equal(packed, other)), packed)
        earlier.append(packed)
        replace_kernel(layer, packed, layer.input_quantizer)
    inference.freeze_wrappers(copy)
    make_ready(copy)
    return copy


def _packed(check: Checks, path: str, layer: Quantized) -> PackedKernel:
    name, own = f"the layer {path!r}", layer.weight_quantizer._quantizer
    if type(layer) not in INTEGER_CLASSES:
        check.refuse(name, "be a plain quantised layer", type(layer).__name__, TypeError)
    if own.bits > MOST_BITS:
        check.refuse(name, f"have at most {MOST_BITS} bits in its weights", own.bits)
    arrays, rank = export_layer(check, path, layer), layer._axes.rank
    sharing = own.sharing_for(np.broadcast_to(0, layer._weights.shape[-rank:]))
    outputs = {axis % rank for axis in layer._axes.outputs}
    if sharing.block_size is not None:
        outputs.discard(sharing.axis)  # type: ignore[arg-type]
    dtype, axes = layer._weights.dtype.name, tuple(sorted(outputs))
    form = KernelForm(sharing.shape, dtype, own.bits, axes, sharing.axis, sharing.block_size)
    steps = arrays["step"].reshape(layer.weight_quantizer.fitted.shape)
    weight = pack_kernel(arrays["codes"], steps, form)
    sharding = sharding_for(layer._weights.get_value(), form)
    words, steps = jax.device_put((weight.words, weight.steps), sharding)
    return PackedKernel(words, steps, form, own.implementation)


def _are_equal(first: PackedKernel, second: PackedKernel) -> bool:
    pairs = ((first.words, second.words), (first.steps, second.steps))
    return first.form == second.form and all(jnp.array_equal(a[...], b[...]) for a, b in pairs)


def sharding_for(kernel: Any, form: KernelForm) -> jax.sharding.Sharding | None:
    """The kernel's along a stack and, if each shard is whole panels, its first output axis."""
    if not isinstance(sharding := placement_of(kernel), jax.NamedSharding):
        return sharding
    spec, stack = (*sharding.spec, *[None] * kernel.ndim), kernel.ndim - len(form.shape)
    columns = spec[stack + form.outputs[0]] if form.outputs else None
    shards = math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(columns))
    is_cut_evenly = form.packing.columns % (shards * PANEL) == 0
    return sharding.update(spec=jax.P(*spec[:stack], columns if is_cut_evenly else None))


def replace_kernel(layer: Any, packed: PackedKernel, input_quantizer: LSQ | None) -> None:
    """Turns a float or a quantised layer into an integer one."""
    integer = INTEGER_CLASSES[type(layer)]
    for name in {integer._weights_name, "weight_quantizer"} & vars(layer).keys():
        delattr(layer, name)
    if getattr(layer, "mask", None) is not None:
        layer.mask = nnx.data(None)  # It is in the codes.
    paths.change_class(layer, integer)
    layer.packed, layer.input_quantizer = packed, nnx.data(input_quantizer)


def make_ready(model: nnx.Module) -> None:
    model.eval()
    for lsq in paths.modules(model, LSQ).values():
        inference.settle_if_set(lsq)
