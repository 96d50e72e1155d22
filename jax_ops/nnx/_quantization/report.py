"""What is quantised in a model, and what that costs each layer."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops._flax.quantizer import squared_norms
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization import layer_errors, paths
from jax_ops.nnx._quantization.export import for_each_in_stack
from jax_ops.nnx._quantization.kernel_steps import is_fitted
from jax_ops.nnx._quantization.kinds import Weights, count, weights_of
from jax_ops.nnx._quantization.layer_errors import LayerErrors, relative_error
from jax_ops.nnx._quantization.progress import progress
from jax_ops.nnx._quantization.replay.tracing import Call, call_on_batch
from jax_ops.nnx._quantization.wrappers import with_kernels_as_used

_check = Checks("quantization_report")


class Row(NamedTuple):
    path: str
    bits: int | None
    input_bits: int | None
    weights: int
    error: float
    input_error: float | None = None
    output_error: float | None = None
    is_fitted: bool = False


@dataclasses.dataclass(frozen=True, repr=False)
class QuantizationReport:
    """The result of `quantization_report`. It prints as a table.

    Attributes:
        layers: For each kernel and embedding, its `path`, `bits` and `input_bits` (None in floating
            point), number of `weights`, and `error`: the norm of what rounding changes in it, over
            its own norm. `input_error` and `output_error` are the same for the layer's input and
            output, or None where none was measured. `is_fitted` says that the kernel holds the
            rounded values of `fit_rounding`, so that the errors no longer include its own.
        share: The part of those weights that is quantised, from 0 to 1.
    """

    layers: tuple[Row, ...]
    share: float

    def __repr__(self) -> str:
        titles = ["layer", "bits", "input bits", "weights", "error", "input error", "output error"]
        table = [titles, *map(_cells, self.layers)]
        columns = len(titles) if any(cells[-2] or cells[-1] for cells in table[1:]) else -2
        width = max(len(cells[0]) for cells in table)
        formats = [f"<{width}", ">7", ">12", ">15", ">9", ">13", ">14"][:columns]
        lines = ["".join(map(format, cells, formats)).rstrip() for cells in table]
        lines.append(f"{self.share:.1%} of the weights are quantised.")
        if any(row.is_fitted for row in self.layers):
            lines.append("A fitted kernel is stored rounded. Report before the fit for its errors.")
        return "\n".join(lines)


def _cells(row: Row) -> list[str]:
    def percent(error: float | None) -> str:
        return f"{error:.2%}" if row.bits and error is not None else ""

    errors = [percent(error) for error in (row.error, row.input_error, row.output_error)]
    if row.is_fitted:
        errors[0], errors[2] = "fitted", errors[2] if row.input_bits else ""
    bits = (str(own or "float") for own in (row.bits, row.input_bits))
    return [row.path or "(the model)", *bits, f"{row.weights:,}", *errors]


def quantization_report(
    model: nnx.Module, batches: Iterable[Any] | None = None, *, call: Call | None = None
) -> QuantizationReport:
    """Each layer's bits, weights and rounding error, and the share of weights that is quantised.

    With batches, it also gives what rounding does to each layer's input and output. Every layer
    gets the float model's input for that, so the one that hurts stands out from those after it.

    It changes nothing. A step that is not set yet counts as the weights or batches would set it.

    Args:
        model: An NNX module, quantised or not.
        batches: Any iterable, which is read once. A few are enough.
        call: `call(model, batch)` runs one batch, as in `fit_rounding`.

    Examples:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 12, rngs=rngs))
        >>> quantized = jax_ops.nnx.quantize_model(model, weight_bits=4, skip=["layers.0"])
        >>> jax_ops.nnx.quantization_report(quantized).share
        0.75
    """
    paths.check_model(_check, model)
    measured = {}
    if batches is not None:
        measured = layer_errors.measure(_check, model, batches, call or call_on_batch)
    elif call is not None:
        _check.refuse("batches", "be given with call", None)
    weights = weights_of(with_kernels_as_used(model))
    rows = tuple(
        _row(own, measured.get(own.path, LayerErrors()))
        for own in progress(weights, "Rounding kernels")
    )
    quantized = [own for own, row in zip(weights, rows, strict=True) if row.bits]
    return QuantizationReport(rows, count(quantized) / max(count(weights), 1))


def _row(own: Weights, measured: LayerErrors) -> Row:
    layer, size = own.layer, math.prod(own.variable.shape)
    if not (own.kind and isinstance(layer, Quantized)):
        return Row(own.path, None, None, size, 0.0)
    change, total = (float(array.sum()) for array in for_each_in_stack(_squared_norms, layer))
    errors = relative_error(change, total), *measured
    return Row(own.path, layer.weight_bits, layer.input_bits, size, *errors, is_fitted(layer))


def _squared_norms(layer: Quantized) -> tuple[jax.Array, jax.Array]:
    kernel = layer._weights[...].astype(jnp.float32)
    return squared_norms(kernel, layer.weight_quantizer(kernel, deterministic=True))
