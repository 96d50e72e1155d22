"""What is quantised in a model, and what that costs its weights."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops._flax.quantizer import squared_norms
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.export import for_each_in_stack
from jax_ops.nnx._quantization.kinds import Weights, count, weights_of
from jax_ops.nnx._quantization.wrappers import with_kernels_as_used


class Row(NamedTuple):
    path: str
    bits: int | None
    input_bits: int | None
    weights: int
    error: float


@dataclasses.dataclass(frozen=True, repr=False)
class QuantizationReport:
    """The result of `quantization_report`. It prints as a table.

    Attributes:
        layers: For each kernel and embedding, its `path`, `bits` and `input_bits` (None in floating
            point), number of `weights`, and `error`: the norm of what rounding changes in it, over
            its own norm.
        share: The part of those weights that is quantised, from 0 to 1.
    """

    layers: tuple[Row, ...]
    share: float

    def __repr__(self) -> str:
        table = [("layer", "bits", "input bits", "weights", "error")]
        for row in self.layers:
            bits = (str(own or "float") for own in (row.bits, row.input_bits))
            error = f"{row.error:.2%}" if row.bits else ""
            table.append((row.path or "(the model)", *bits, f"{row.weights:,}", error))  # type: ignore[arg-type]
        width = max(len(cells[0]) for cells in table)
        lines = ["{:<{}}{:>7}{:>12}{:>15}{:>9}".format(path, width, *rest) for path, *rest in table]
        return "\n".join(
            [*map(str.rstrip, lines), f"{self.share:.1%} of the weights are quantised."]
        )


def quantization_report(model: nnx.Module) -> QuantizationReport:
    """Each layer's bits, weights and rounding error, and the share of weights that is quantised.

    It changes nothing. A step that is not set yet counts as the weights would set it now.

    Args:
        model: An NNX module, quantised or not.

    Examples:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(4, 6, rngs=rngs), nnx.Linear(6, 12, rngs=rngs))
        >>> quantized = jax_ops.nnx.quantize_model(model, weight_bits=4, skip=["layers.0"])
        >>> jax_ops.nnx.quantization_report(quantized).share
        0.75
    """
    paths.check_model(Checks("quantization_report"), model)
    weights = weights_of(with_kernels_as_used(model))
    rows = tuple(map(_row, weights))
    quantized = [own for own, row in zip(weights, rows, strict=True) if row.bits]
    return QuantizationReport(rows, count(quantized) / max(count(weights), 1))


def _row(own: Weights) -> Row:
    layer, size = own.layer, math.prod(own.variable.shape)
    if not (own.kind and isinstance(layer, Quantized)):
        return Row(own.path, None, None, size, 0.0)
    change, total = (float(array.sum()) for array in for_each_in_stack(_squared_norms, layer))
    error = math.sqrt(change / total) if total else 0.0
    return Row(own.path, layer.weight_bits, layer.input_bits, size, error)


def _squared_norms(layer: Quantized) -> tuple[jax.Array, jax.Array]:
    kernel = layer._weights[...].astype(jnp.float32)
    return squared_norms(kernel, layer.weight_quantizer(kernel, deterministic=True))
