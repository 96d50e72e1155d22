"""Converts a model with jax2onnx, and gives the fastest form of it that passes the check."""

import contextlib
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
    freezing,
    graphs,
    output_grids,
    probes,
    products,
    stand_ins,
)
from jax_ops.nnx._quantization.onnx.checking import Comparison, Reference
from jax_ops.nnx._quantization.onnx.graphs import Batch

_OPSET = 23
_check = Checks("to_onnx")


def convert(model: nnx.Module, example_inputs: tuple[Any, ...]) -> onnx.ModelProto:
    paths.check_model(_check, model)
    examples = [np.asarray(jnp.asarray(_check.array("example_inputs", x))) for x in example_inputs]
    if not examples or not all(x.size for x in examples):
        got = [x.shape for x in examples] or "none"
        _check.refuse("example_inputs", "be the arrays of one call, and not empty", got)
    if any(x.dtype == np.float64 for x in examples):
        _check.refuse("example_inputs", "be cast to float32, in which the file computes", "float64")
    model = freezing.in_evaluation(model)
    batches: list[Batch] = [examples, probes.like(examples, model)]
    with _explaining_the_batch(examples):
        reference = Reference(model, batches)
    frozen = freezing.frozen(model)
    rounds_activations, unrounded = bool(freezing.activation_quantizers(model)), None
    for form in _forms(_trace(frozen, examples), batches):
        comparison = Comparison(form.proto, reference)
        if not comparison.beyond_rounding(allow_for_sensitivity=not rounds_activations):
            return form.proto
        if rounds_activations:
            unrounded = unrounded or _checked_without_rounding(model, frozen, batches)
            if not comparison.beyond_noise(unrounded, form.has_added_grids):
                return form.proto
    # The last form has no integer operators, so only the model's sensitivity can excuse it.
    if fault := comparison.beyond_rounding():
        _refuse(fault)
    return form.proto


def _checked_without_rounding(
    model: nnx.Module, frozen: nnx.Module, batches: list[Batch]
) -> Reference:
    """Rounding noise could hide an operation that is converted wrongly, so this looks without."""
    reference = Reference(freezing.unrounded(model), batches)
    proto = _in_floating_point(_trace(freezing.unrounded(frozen), batches[0]))
    if fault := Comparison(proto, reference).beyond_rounding():
        _refuse(fault)
    return reference


def _refuse(fault: str) -> NoReturn:
    raise ValueError(
        f"to_onnx: in onnxruntime, {fault}. Some operation of the model is not converted "
        "faithfully. Convert its submodules one by one to find it, and write it in another way."
    )


def _trace(model: Any, examples: Batch) -> onnx.ModelProto:
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = [
        (batch, *x.shape[1:]) if probes.is_batched(x, examples) else x.shape for x in examples
    ]
    inputs = [
        jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, examples, strict=True)
    ]

    def call(*arrays: jax.Array) -> Any:
        with stand_ins.in_place():
            # A clone, since a module may be changed only within the trace that made it.
            return nnx.clone(model)(*arrays)

    try:
        with _explaining_the_batch(examples):
            traced = jax2onnx.to_onnx(call, inputs, opset=_OPSET, return_mode="ir")
    except NotImplementedError as error:
        raise ValueError(
            f"to_onnx: the model has an operation that jax2onnx cannot convert: {error}"
        ) from error
    return graphs.tidy(traced)


@contextlib.contextmanager
def _explaining_the_batch(examples: Batch) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
        if not str(error).startswith("to_onnx"):
            error.add_note(
                "to_onnx takes the first axis of every example of length "
                f"{probes.batch_size(examples)} for the batch, and calls the model with other "
                "lengths there, one of them symbolic."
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
