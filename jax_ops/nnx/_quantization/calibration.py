"""Sets a model's steps from its weights, and from its float activations over many batches."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ops._core.checks import Checks
from jax_ops._flax.quantizer import Variables
from jax_ops._ops.lsq.grid import METHODS, Method
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.parameters import assign, read_parameters
from jax_ops.nnx._quantization import observers, paths
from jax_ops.nnx._quantization.kinds import QuantEmbed
from jax_ops.nnx._quantization.observers import KernelRecord, Record
from jax_ops.nnx._quantization.progress import progress

_check = Checks("calibrate")


def calibrate(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    call: Callable[[Any, Any], Any] | None = None,
    method: Method | None = None,
    overwrite: bool = False,
) -> None:
    """Sets every step and zero point, from the weights and from all the batches.

    The batches run through a float copy of the model, in evaluation mode. The model's own mode and
    its other variables stay as they are, and memory does not grow with the batches. It warns of
    quantised layers that were never called.

    Args:
        model: An NNX module with quantised layers or `LSQ`s. It is changed in place.
        batches: Any iterable, which is read once. It may be empty if only weights are quantised.
        call: `call(model, batch)` runs one batch. The default is `model(batch)`.
        method: "minmax", "mse" or "lsq", as in `LSQ`. None follows each layer's `init`.
        overwrite: Whether to discard steps that training or `fit_rounding` has found, which is
            otherwise an error.

    Examples:
        >>> model = nnx.Linear(2, 3, rngs=nnx.Rngs(0))
        >>> model = jax_ops.nnx.quantize_model(model, weight_bits=8, input_bits=8)
        >>> batches = [jnp.array([0.0, 255.0]), jnp.array([510.0, 3.0])]
        >>> jax_ops.nnx.calibrate(model, batches, method="minmax")
        >>> float(model.input_quantizer.step)
        2.0
    """
    paths.check_model(_check, model)
    if method is not None:
        _check.choice("method", method, METHODS)
    check_batches(_check, batches)
    if not (quantizers := paths.modules(model, LSQ)):
        _check.refuse("model", "have a quantised layer (see quantize_model)", "none")
    refuse_failed_arrays(_check, model)
    if not _check.flag("overwrite", overwrite):
        _refuse_learned_steps(quantizers)
    copy, records = observers.attach(model, method)
    if _observe(copy, records, batches, call or (lambda model, batch: model(batch))):
        _warn_of_unused(model, records)
    elif not all(isinstance(record, KernelRecord) for record in records.values()):
        _check.refuse("batches", "hold a batch, since inputs are quantised", "none")
    fitted = {path: own.statistics() for path, own in progress(records.items(), "Fitting steps")}
    for path, statistics in fitted.items():
        if statistics is not None:
            _store(quantizers[path], statistics)


def check_batches(check: Checks, batches: Any) -> None:
    can_iterate = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if hasattr(batches, "shape") or isinstance(batches, Mapping) or not can_iterate:
        expected = "be an iterable of batches, such as [x] for a single one"
        check.refuse("batches", expected, type(batches).__name__, TypeError)


def refuse_failed_arrays(check: Checks, model: nnx.Module) -> None:
    """Otherwise the error that asked for calibration would come again from here."""
    try:
        jax.block_until_ready(nnx.state(model))
    except jax.errors.JaxRuntimeError as error:
        raise ValueError(
            f"{check.op}: `nnx.jit` has replaced the model's arrays by those of a call that "
            "failed. Quantise or restore the model again, and calibrate it before you call it."
        ) from error


def _refuse_learned_steps(quantizers: Mapping[str, LSQ]) -> None:
    for path, lsq in quantizers.items():
        if any(parameter.any() for parameter in read_parameters(lsq).values()):
            expected = "be True to replace the steps that training or `fit_rounding` has found"
            _check.refuse("overwrite", expected, f"False, and a learned step in {path!r}")


def _observe(
    copy: nnx.Module, records: Mapping[str, Record], batches: Any, call: Callable[[Any, Any], Any]
) -> int:
    """Returns the number of batches."""
    count = 0
    for batch in progress(batches, "Calibrating"):
        jax.block_until_ready(call(copy, batch))
        jax.effects_barrier()
        count += 1
    if jax.process_count() > 1:
        for record in records.values():
            record.join_processes()
    return count


def _warn_of_unused(model: nnx.Module, records: Mapping[str, Record]) -> None:
    unused = {path for path, record in records.items() if not record.was_called}
    # An embedding that only looks rows up has no input to round.
    unused -= {f"{path}.input_quantizer".lstrip(".") for path in paths.modules(model, QuantEmbed)}
    layers = {re.sub(r"\.?(input|weight)_quantizer$", "", path) for path in unused}
    if layers:
        warnings.warn(
            f"calibrate: no input reached these layers, which were never called: {sorted(layers)}",
            stacklevel=3,
        )


def _store(lsq: LSQ, statistics: Variables) -> None:
    """The other variables, which hold what training has found, go back to 0."""
    stored = lsq._quantizer.to_stored(statistics)
    for (name,), variable in nnx.to_flat_state(nnx.state(lsq)):
        value = stored.get(str(name), np.zeros(variable.shape))
        assign(variable, jnp.asarray(value, variable.dtype).reshape(variable.shape))
