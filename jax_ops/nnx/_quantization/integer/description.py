"""What a file says of each integer layer, and how a float model is made to match it.

These are the entries of format 1. Nothing in them is trusted, and none decides an allocation.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops._ops.quantized_matmul.packing import LEAST_BITS, MOST_BITS, PANEL
from jax_ops.nnx._layers.lsq import LSQ, Label
from jax_ops.nnx._quantization import inference, paths
from jax_ops.nnx._quantization.integer import conversion
from jax_ops.nnx._quantization.integer.kernels import KernelForm, PackedKernel
from jax_ops.nnx._quantization.integer.layers import Integer

Entry = dict[str, Any]


def describe(model: nnx.Module) -> dict[str, Entry]:
    """By each integer layer's path."""
    entries, owners = {}, dict[int, str]()
    for path, layer in paths.modules(model, Integer).items():
        lsq, names = layer.input_quantizer, ("bits", "convention", "example_rank")
        entries[path] = {
            "kind": _kind_of(type(layer)),
            "stack": layer.packed.stack,
            **dataclasses.asdict(layer.packed.form),
            "owner": owners.setdefault(id(layer.packed), path),
            "input": None if lsq is None else {name: getattr(lsq, name) for name in names},
        }
    return entries


def _kind_of(integer: type) -> str:
    return integer.__name__.removeprefix("Integer")


def restructure(check: Checks, model: nnx.Module, entries: dict[str, Entry]) -> None:
    """Gives a float model its integer layers, with only shapes in place of their arrays."""
    layers, kernels = paths.modules(model), dict[str, PackedKernel]()
    for path, entry in entries.items():
        name, layer = f"the layer {path!r:.200}", layers.get(path)
        integer = conversion.INTEGER_CLASSES.get(type(layer))
        if integer is None or _kind_of(integer) != entry["kind"]:
            found = "no such layer" if layer is None else f"a {type(layer).__name__}"
            check.refuse(name, f"be a {entry['kind']!s:.40} in the model, as in the file", found)
        kernel = getattr(layer, integer._weights_name).get_value()
        saved = f"{entry['dtype']}{[*entry['stack'], *entry['shape']]}"
        if (found := f"{kernel.dtype.name}{list(kernel.shape)}") != saved:
            check.refuse(name, f"have a kernel of {saved:.200} in the model, as in the file", found)
        form = _read_form(check, name, entry)
        stack, packing = tuple(entry["stack"]), form.packing
        words, steps = (
            jax.ShapeDtypeStruct(
                (*stack, packing.panels, rows, PANEL),
                dtype,
                sharding=conversion.sharding_for(kernel, form),
            )
            for rows, dtype in ((packing.words, np.uint32), (packing.blocks, np.float32))
        )
        packed = kernels.setdefault(entry["owner"], PackedKernel(words, steps, form))
        if (packed.form, packed.stack) != (form, stack):
            check.refuse(
                name, f"have the form of {entry['owner']!r:.200}, whose kernel it shares", form
            )
        lsq = None if entry["input"] is None else _input_quantizer(path, entry["input"], stack)
        conversion.replace_kernel(layer, packed, lsq)
    inference.freeze_wrappers(model)


def _read_form(check: Checks, name: str, entry: Entry) -> KernelForm:
    shape, axis, block_size = tuple(entry["shape"]), entry["step_axis"], entry["block_size"]
    bits = check.integer(f"the bits of {name}", entry["bits"], LEAST_BITS, MOST_BITS)
    outputs = tuple(own for own in range(len(shape)) if own in entry["outputs"])
    if axis is not None:
        axis = check.integer(f"the steps' axis of {name}", axis, 0, len(shape) - 1)
    if block_size is not None:
        most = 0 if axis is None or axis in outputs else shape[axis]
        block_size = check.integer(f"the block size of {name}", block_size, 1, most)
    return KernelForm(shape, entry["dtype"], bits, outputs, axis, block_size)


def _input_quantizer(path: str, settings: Entry, stack: tuple[int, ...]) -> LSQ:
    lsq = LSQ(
        settings["bits"],
        signed=False,
        learn_zero_point=True,
        convention=settings["convention"],
        example_rank=settings["example_rank"],
    )
    lsq._label = Label(f"the input of the layer {path!r}")
    for _, variable in nnx.to_flat_state(nnx.state(lsq)):
        variable.set_value(jax.ShapeDtypeStruct(stack, variable.dtype))
    return lsq
