"""From a float model to a quantised one, and from that to integers."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops._checks import Checks
from jax_ops._lsq import lsq_quantize
from jax_ops.nnx._parameters import children_of, read_parameters
from jax_ops.nnx._quantized import LSQ, QuantConv, Quantized, QuantLinear

Model = TypeVar("Model", bound=nnx.Module)

_QUANTIZED_CLASSES = {nnx.Linear: QuantLinear, nnx.Conv: QuantConv}


def quantize_model(
    model: Model,
    *,
    weight_bits: int,
    input_bits: int | None = None,
    skip: Iterable[str | Sequence[str | int] | nnx.Module] = (),
    per_channel: bool = True,
    axis_name: Hashable | None = None,
) -> Model:
    """A copy of `model` in which every `Linear` and `Conv` is quantised, with its weights kept.

    Args:
        model: An NNX module.
        weight_bits: The bits of each kernel's codes.
        input_bits: The bits of each layer's input. None leaves the inputs as they are.
        skip: Submodules to leave as they are, with all that is in them: each a path such as
            "blocks.0.conv" or `("blocks", 0, "conv")`, or the module itself.
        per_channel: Whether each kernel has a step for each output channel.
        axis_name: A mapped axis whose members share the inputs' steps.

    Examples:
        >>> model = nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)))
        >>> quantized = jax_ops.nnx.quantize_model(model, weight_bits=4)
        >>> jax_ops.nnx.export_quantized(quantized)["layers.0"]["codes"].dtype
        dtype('int8')
    """
    check = Checks("quantize_model")
    skipped = {id(inner) for outer in _resolve(check, model, skip) for _, inner in _modules(outer)}
    copy = nnx.clone(model)
    chosen = [
        (path, layer)
        for (path, original), (_, layer) in zip(_modules(model), _modules(copy), strict=True)
        if isinstance(layer, nnx.Linear | nnx.Conv) and id(original) not in skipped
    ]
    if not chosen:
        check.refuse("model", "have a Linear or Conv that is not skipped", "none")
    for path, layer in chosen:
        if type(layer) not in _QUANTIZED_CLASSES:
            expected = "be in skip, since it is not a plain Linear or Conv"
            check.refuse(repr(path), expected, type(layer).__name__, TypeError)
        # In place, so that a layer which is used twice stays one layer.
        object.__setattr__(layer, "__class__", _QUANTIZED_CLASSES[type(layer)])
        assert isinstance(layer, Quantized)
        layer._quantize(weight_bits, input_bits, per_channel, axis_name, "lsq", "auto")
        for variable in _variables(layer.weight_quantizer, layer.input_quantizer):
            variable.set_value(jnp.zeros(_stacked_axes(layer) + variable.shape, variable.dtype))
    return copy


def export_quantized(model: nnx.Module) -> dict[str, dict[str, np.ndarray]]:
    """The integers of each quantised layer, by its path, as NumPy arrays.

    The kernel is `(codes - zero_point) * step`. A layer may also have a float `bias` and, if it
    quantises its input, `input_step`, `input_zero_point` and `input_bits`.

    Args:
        model: An NNX module with quantised layers, as from `quantize_model`.
    """
    check = Checks("export_quantized")
    _check_model(check, model)
    exported = {}
    for path, layer in _modules(model):
        if isinstance(layer, Quantized):
            export = _export_layer
            for _ in _stacked_axes(layer):
                export = nnx.vmap(export)
            exported[path] = jax.device_get(export(layer))
            _check_layer(check, path, layer, exported[path])
    if not exported:
        check.refuse("model", "have a quantised layer (see quantize_model)", "none")
    return exported


def _export_layer(layer: Any) -> dict[str, jax.Array]:
    def grid(lsq: LSQ, initial: Any) -> tuple[jax.Array, jax.Array]:
        step, zero_point = lsq._quantizer.grid(initial, read_parameters(lsq))
        return step, zero_point.astype(jnp.int32)

    kernel, lsq = layer.kernel[...], layer.weight_quantizer
    own = lsq._quantizer
    step, zero_point = grid(lsq, own.observe(kernel, lsq._initial))
    options = {"qmin": own.qmin, "qmax": own.qmax, "axis": own.axis, "convention": own.convention}
    codes = lsq_quantize(kernel, step, zero_point, **options)
    if getattr(layer, "mask", None) is not None:
        codes = jnp.where(layer.mask != 0, codes, 0)
    arrays = {"codes": codes, "step": step, "zero_point": zero_point}
    if layer.bias is not None:
        arrays["bias"] = layer.bias[...]
    if (lsq := layer.input_quantizer) is not None:
        arrays["input_step"], arrays["input_zero_point"] = grid(lsq, lsq._initial)
        arrays["input_bits"] = jnp.int32(lsq.bits)
    return arrays


def _check_layer(check: Checks, path: str, layer: Any, arrays: dict[str, np.ndarray]) -> None:
    """Refuses a layer whose integers would not reproduce it."""
    name, lsq = f"the layer {path!r}", layer.input_quantizer
    if lsq is not None and not lsq._quantizer.is_set(lsq._initial).all():
        check.refuse(name, "have seen a training batch, which sets its input's step", "none")
    if getattr(layer, "mask", None) is not None and not np.isin(layer.mask, (0, 1)).all():
        check.refuse(name, "have a mask of zeros and ones", "other values")
    if not all(np.isfinite(array).all() for array in (layer.kernel[...], *arrays.values())):
        check.refuse(name, "have finite weights and steps", "some that are not")


def _stacked_axes(layer: Any) -> tuple[int, ...]:
    """The leading axes that a layer has if it was made under `nnx.vmap`."""
    return layer.kernel.shape[: -1 - layer._example_rank]


def _variables(*modules: nnx.Module | None) -> Iterator[nnx.Variable[jax.Array]]:
    for module in filter(None, modules):
        yield from (value for value in vars(module).values() if isinstance(value, nnx.Variable))


def _modules(model: nnx.Module) -> Iterator[tuple[str, nnx.Module]]:
    return ((".".join(map(str, path)), module) for path, module in nnx.iter_modules(model))


def _check_model(check: Checks, model: Any) -> None:
    if not isinstance(model, nnx.Module):
        check.refuse("model", "be an nnx.Module", type(model).__name__, TypeError)


def _resolve(check: Checks, model: nnx.Module, skip: Any) -> Iterator[nnx.Module]:
    _check_model(check, model)
    modules = dict(_modules(model))
    for entry in [skip] if isinstance(skip, str | nnx.Module) else skip:
        found = entry if isinstance(entry, nnx.Module) else _follow(model, entry)
        if not any(found is module for module in modules.values()):
            paths = ", ".join(repr(own) for own in list(modules)[:12] if own)
            got = type(entry).__name__ if isinstance(entry, nnx.Module) else repr(entry)
            check.refuse("skip", f"name submodules of the model, such as {paths}", got)
        yield found


def _follow(node: Any, path: Any) -> Any:
    """What lies at a path, or None. A tied layer has more paths than `iter_modules` gives."""
    for name in map(str, path if isinstance(path, tuple | list) else str(path).split(".")):
        node = children_of(node).get(name)
    return node
