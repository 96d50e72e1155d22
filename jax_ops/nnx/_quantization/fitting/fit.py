"""Works through a model's kernels in the order of their use."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.parameters import assign, read_parameters
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization import calibration, paths
from jax_ops.nnx._quantization.fitting import outliers
from jax_ops.nnx._quantization.fitting.kernels import KernelFitter, refuse_unused
from jax_ops.nnx._quantization.progress import progress
from jax_ops.nnx._quantization.replay import marks, tracing
from jax_ops.nnx._quantization.replay.samples import Sampler
from jax_ops.nnx._quantization.replay.survey import Survey
from jax_ops.nnx._quantization.replay.tracing import Batch, Call

_check = Checks("fit_rounding")


def fit_rounding(model: nnx.Module, batches: Iterable[Any], *, call: Call | None = None) -> None:
    """Chooses codes, steps and biases that keep the model's outputs near the float model's.

    It needs no labels, and takes the place of `calibrate`. The layers are fitted in the order of
    their use, in evaluation mode, and each makes up for the errors of those before it. The kernels
    then hold their rounded values, from which fine-tuning can start. After an error or an
    interruption, the model is as it was.

    With `input_bits`, a huge feature may be scaled down in the norm or layer that makes it, and up
    in the kernels that read it. What `call` or a method of the model returns is never rescaled.

    Args:
        model: From `quantize_model`, and not yet trained or fitted. It is changed in place.
        batches: A few hundred images, or some thousands of tokens. Any iterable, which is read
            once. All are held in memory, with their activations at one depth of the model.
        call: `call(model, batch)` runs one batch, and is traced as by `jit`. The default is
            `model(batch)`.

    Examples:
        >>> x = jax.random.normal(jax.random.key(0), (500, 32)).cumsum(1)
        >>> model = nnx.Linear(32, 8, rngs=nnx.Rngs(0))
        >>> nearest, fitted = (jax_ops.nnx.quantize_model(model, weight_bits=3) for _ in range(2))
        >>> jax_ops.nnx.fit_rounding(fitted, [x])
        >>> bool((fitted(x) - model(x)).std() < (nearest(x) - model(x)).std() / 2)
        True
    """
    _check_model(model)
    held, call = tracing.read_batches(_check, batches), call or tracing.call_on_batch
    # Everything happens in copies, which share the model's arrays until they replace them.
    copy = nnx.clone(model)
    survey, traced = _trace(copy, held, call, with_loose_quantizers=False)
    if not survey.kernels:
        expected = "call the layers of the model that it is given as its first argument"
        _check.refuse("call", expected, "one in which they were never called")
    if unused := survey.unused():
        refuse_unused(_check, unused)
    if any(layer.input_bits for layer in survey.layers.values()):
        outliers.move_into_weights(_check, survey, traced)
    if loose := marks.loose_quantizers(copy):
        _adopt(copy, survey.model)
        _calibrate_loose(copy, loose, held, call)
        survey, traced = _trace(copy, held, call, with_loose_quantizers=True)
    del held
    sites = [site for kernel in survey.kernels for site in kernel.inputs]
    sampler = Sampler(_check, traced, survey.values(), sites, survey.addends())
    del traced
    for lsq in paths.modules(survey.model, marks.SwitchedLSQ).values():
        number = survey.number_of(lsq.switch)
        off = sampler.streams.variables[number]
        sampler.streams.variables[number] = off._replace(rounded=jnp.ones_like(off.exact))
    fitter = KernelFitter(_check, survey, sampler)
    for kernel in progress(survey.kernels, "Fitting layers"):
        fitter.fit(kernel)
    _adopt(model, survey.model)


def _check_model(model: nnx.Module) -> None:
    paths.check_model(_check, model)
    if not (layers := paths.modules(model, Quantized)):
        _check.refuse("model", "have a quantised layer (see quantize_model)", "none")
    if jax.process_count() > 1:
        _check.refuse("model", "be fitted in one process", f"{jax.process_count()} processes")
    calibration.refuse_failed_arrays(_check, model)
    for path, lsq in paths.modules(model, LSQ).items():
        if any(parameter.any() for parameter in read_parameters(lsq).values()):
            expected = (
                "still hold its float weights (quantise the float model again, or discard the "
                "learned steps by `calibrate` with overwrite=True)"
            )
            _check.refuse("model", expected, f"a step that was trained or fitted in {path!r}")
    for path, layer in layers.items():
        if not all(map(tracing.is_finite, (layer._weights[...], *read_parameters(layer).values()))):
            _check.refuse(f"the layer {path!r}", "have finite weights", "NaN or infinity")


def _trace(
    model: nnx.Module, batches: list[Any], call: Call, with_loose_quantizers: bool
) -> tuple[Survey, list[Batch]]:
    marked = marks.marked(model, with_loose_quantizers)
    traced = tracing.trace(_check, marked, batches, call)
    return Survey(marked, traced), traced


def _calibrate_loose(
    model: nnx.Module, loose: dict[str, LSQ], batches: list[Any], call: Call
) -> None:
    """Nothing says what a user's own `LSQ` feeds, so it gets the steps that `calibrate` gives."""
    calibrated = nnx.clone(model)
    calibration.calibrate(calibrated, batches, call=call)
    for path, lsq in marks.loose_quantizers(calibrated).items():
        _adopt(loose[path], lsq)


def _adopt(model: nnx.Module, source: nnx.Module) -> None:
    """Takes over the source's changed arrays: all of them or, if it is interrupted, none."""
    theirs = {path: node for path, node in nnx.iter_graph(source) if isinstance(node, nnx.Variable)}
    changes = []
    for path, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Variable):
            old, new = variable.get_raw_value(), theirs[path].get_raw_value()
            if isinstance(new, jax.Array) and new is not old:
                changes.append((variable, old, jax.block_until_ready(new)))
    try:
        for variable, _, new in changes:
            assign(variable, new)
    except BaseException:
        for variable, old, _ in changes:
            variable.set_raw_value(old)
        raise
