"""Converts a model with jax2onnx, and gives the fastest form of it that passes the check."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx
import onnx_ir as ir
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.onnx import (
    dequantizing,
    free_axes,
    freezing,
    graphs,
    output_grids,
    probes,
    products,
    stand_ins,
)
from jax_ops.nnx._quantization.onnx.checking import Comparison, Reference
from jax_ops.nnx._quantization.onnx.free_axes import FreeAxis
from jax_ops.nnx._quantization.onnx.graphs import Batch
from jax_ops.nnx._quantization.progress import stage

_OPSET = 23
_check = Checks("to_onnx")


def convert(model: nnx.Module, example_inputs: tuple[Any, ...], axes: Any) -> onnx.ModelProto:
    paths.check_model(_check, model, may_be_integer=True)
    examples = [np.asarray(jnp.asarray(_check.array("example_inputs", x))) for x in example_inputs]
    if not examples or not all(x.size for x in examples):
        got = [x.shape for x in examples] or "none"
        _check.refuse("example_inputs", "be the arrays of one call, and not empty", got)
    if any(x.dtype == np.float64 for x in examples):
        _check.refuse("example_inputs", "be cast to float32, in which the file computes", "float64")
    with _quiet():
        model = freezing.in_evaluation(model)
        return _convert(model, examples, free_axes.find(_check, model, examples, axes))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The libraries log their own workings. What goes wrong is raised, or found by the check."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            yield
    finally:
        logging.disable(before)


def _convert(model: nnx.Module, examples: Batch, free: list[FreeAxis]) -> onnx.ModelProto:
    batches: list[Batch] = [examples, probes.like(examples, free, model)]
    with _explaining(free), stage("Running the model"):
        reference = Reference(model, batches)
    frozen = freezing.frozen(model)
    rounds_activations, unrounded = bool(freezing.activation_quantizers(model)), None
    for form in _forms(_trace(frozen, examples, free), batches):
        with stage("Checking the file"):
            comparison = Comparison(form.proto, reference)
        if not comparison.beyond_rounding(allow_for_sensitivity=not rounds_activations):
            return form.proto
        if rounds_activations:
            unrounded = unrounded or _checked_without_rounding(model, frozen, batches, free)
            if not comparison.beyond_noise(unrounded, form.has_added_grids):
                return form.proto
    # The last form has no integer operators, so only the model's sensitivity can excuse it.
    if fault := comparison.beyond_rounding():
        _refuse(fault)
    return form.proto


def _checked_without_rounding(
    model: nnx.Module, frozen: nnx.Module, batches: list[Batch], free: list[FreeAxis]
) -> Reference:
    """Rounding noise could hide an operation that is converted wrongly, so this looks without."""
    with stage("Running the model without rounding"):
        reference = Reference(freezing.unrounded(model), batches)
    proto = _in_floating_point(_trace(freezing.unrounded(frozen), batches[0], free))
    if fault := Comparison(proto, reference).beyond_rounding():
        _refuse(fault)
    return reference


def _refuse(fault: str) -> NoReturn:
    raise ValueError(
        f"to_onnx: in onnxruntime, {fault}. Some operation of the model is not converted "
        "faithfully. Convert its submodules one by one to find it, and write it in another way."
    )


def _trace(
    model: Any, examples: Batch, free: list[FreeAxis], limits: tuple[str, ...] = ()
) -> onnx.ModelProto:
    symbols = jax.export.symbolic_shape(", ".join(own.name for own in free), constraints=limits)
    lengths = {
        (index, own.axis): symbol
        for own, symbol in zip(free, symbols, strict=True)
        for index in own.examples
    }
    inputs = free_axes.shapes(examples, lengths)

    def call(*arrays: jax.Array) -> Any:
        with stand_ins.in_place():
            # A clone, since a module may be changed only within the trace that made it.
            return nnx.clone(model)(*arrays)

    try:
        with _explaining(free), stage("Converting"):
            traced = jax2onnx.to_onnx(call, inputs, opset=_OPSET, return_mode="ir")
    except NotImplementedError as error:
        raise ValueError(
            f"to_onnx: the model has an operation that jax2onnx cannot convert: {error}"
        ) from error
    except (TypeError, ValueError) as error:
        # A slice of a table of positions, `table[:length]`, fits only up to the table's length.
        found = re.search(r"min\((\d+), (axis_\w+)\)", str(error))
        if not found or (limit := f"{found[2]} <= {found[1]}") in limits:
            raise
        return _trace(model, examples, free, (*limits, limit))
    return graphs.tidy(traced)


@contextlib.contextmanager
def _explaining(free: list[FreeAxis]) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
        if free and not str(error).startswith("to_onnx"):
            lengths = {own.axis: own.length for own in free}
            axes = " and ".join(f"axis {axis} of length {size}" for axis, size in lengths.items())
            error.add_note(
                f"to_onnx frees {axes} in every example, as free_axes asks. It calls the model "
                "with other lengths there, one of them symbolic."
            )
        raise


class _Form(NamedTuple):
    proto: onnx.ModelProto
    has_added_grids: bool


def _forms(traced: onnx.ModelProto, batches: list[Batch]) -> Iterator[_Form]:
    """From the fastest to the most faithful."""
    model = ir.from_proto(traced)
    if products.find(model.graph):
        if grids := output_grids.measured(model, _integer_convolutions(model), batches):
            yield _Form(_on_integers(model, grids), has_added_grids=True)
        yield _Form(_on_integers(ir.from_proto(traced), {}), has_added_grids=False)
    yield _Form(_in_floating_point(traced), has_added_grids=False)


def _integer_convolutions(model: ir.Model) -> list[ir.Node]:
    return [node for node in products.find(model.graph) if node.op_type == "Conv"]


def _on_integers(model: ir.Model, added_grids: dict[ir.Node, output_grids.Grid]) -> onnx.ModelProto:
    grids = output_grids.exact(_integer_convolutions(model)) | added_grids
    chosen = [
        node for node in products.find(model.graph) if node.op_type != "Conv" or node in grids
    ]
    products.make_integer(chosen)
    added = [node for item in grids.items() for node in output_grids.apply(*item)]
    operands = [value.producer() for node in chosen for value in node.inputs if value]
    dequantizing.spell_out(model, but={*operands, *added})
    return graphs.finish(model)


def _in_floating_point(traced: onnx.ModelProto) -> onnx.ModelProto:
    model = ir.from_proto(traced)
    dequantizing.spell_out(model)
    return graphs.finish(model)
