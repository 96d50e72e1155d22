"""What rounding does to each layer's input and output, where the layer gets the float model's."""

import collections
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops._flax.quantizer import Quantizer, Use, Variables, squared_norms
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._quantization.progress import progress
from jax_ops.nnx._quantization.replay import marks, tracing
from jax_ops.nnx._quantization.replay.layouts import Layout
from jax_ops.nnx._quantization.replay.program import Member
from jax_ops.nnx._quantization.replay.samples import Sampler, Samples, whole
from jax_ops.nnx._quantization.replay.survey import Survey

# A head's results are made for only so many elements at once.
_MOST_RESULTS = 2**24


class LayerErrors(NamedTuple):
    input_error: float | None = None
    output_error: float | None = None


def measure(
    check: Checks, model: nnx.Module, batches: Iterable[Any], call: tracing.Call
) -> dict[str, LayerErrors]:
    """By the paths of the layers whose kernels multiplied an input."""
    marked = marks.marked(model, with_loose_quantizers=False)
    traced = tracing.trace(check, marked, tracing.read_batches(check, batches), call)
    survey = Survey(marked, traced)
    sites = [site for kernel in survey.kernels for site in kernel.inputs]
    sampler = Sampler(check, traced, survey.values(), sites)
    sums: dict[str, Any] = collections.defaultdict(lambda: np.zeros((2, 2)))
    for kernel in progress(survey.kernels, "Measuring layers"):
        for (member, layout), samples in sampler.draw(kernel.inputs).items():
            sums[member.path] += _norms(survey, member, layout, samples, survey.as_used(kernel))
    errors = {}
    for path, (of_input, of_output) in sums.items():
        rounds_input = survey.layers[path].input_quantizer is not None
        errors[path] = LayerErrors(
            relative_error(*of_input) if rounds_input else None,
            relative_error(*of_output) if of_output.any() else None,
        )
    return errors


def relative_error(change: float, total: float) -> float:
    """From the squared norms of a change and of the whole."""
    return math.sqrt(change / total) if total else 0.0


def _norms(
    survey: Survey, member: Member, layout: Layout | None, samples: Samples, kernel: jax.Array
) -> np.ndarray:
    """The squared norms of the change and of the whole, for the input and for the output."""

    def rounded(lsq: LSQ, x: jax.Array) -> jax.Array:
        own = lsq._quantizer
        stored, learned = (
            {name: whole(survey.read(survey.slot_of(getattr(lsq, name), member))) for name in names}
            for names in (own.statistic_names, own.parameter_names)
        )
        return _rounded(x, stored, learned, own)

    layer, norms = survey.layers[member.path], np.zeros((2, 2))
    x = rounded_x = samples.exact
    if layer.input_quantizer is not None:
        rounded_x = rounded(layer.input_quantizer, x)
        norms[0] = squared_norms(x, rounded_x)
    if layout is None:
        return norms
    mask, kernel = getattr(layer, "mask", None), kernel.astype(np.float32)
    matrices = [
        layout.to_matrices(own if mask is None else own * jnp.asarray(mask, np.float32))
        for own in (kernel, rounded(layer.weight_quantizer, kernel))
    ]
    bias = jnp.zeros((layout.groups, 1, layout.outputs), np.float32)
    if layout.is_plain and (slot := survey.bias_of(member)):
        bias = whole(survey.read(slot)).reshape(bias.shape).astype(np.float32)
    size = max(_MOST_RESULTS // bias.size, 1)
    for start in range(0, x.shape[1], size):
        rows = (own[:, start : start + size] for own in (x, rounded_x, samples.is_real))
        norms[1] += _output_norms(*rows, *matrices, bias)
    return norms


@functools.partial(jax.jit, static_argnums=3)
def _rounded(x: jax.Array, stored: Variables, learned: Variables, own: Quantizer) -> jax.Array:
    """A step that is not set counts as `x` would set it."""
    return own(x, own.observe(x, stored, learned, Use(True, "", "")), learned)


@jax.jit
def _output_norms(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, rounded_x, is_real, matrices, rounded_matrices, bias = arrays
    bias = jnp.where(is_real, bias, 0)
    multiply = functools.partial(jnp.matmul, precision="highest")
    return squared_norms(multiply(x, matrices) + bias, multiply(rounded_x, rounded_matrices) + bias)
