"""Sets a model's steps from its weights, and from its float activations over many batches."""

import dataclasses
import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.typing import ArrayLike
from tqdm.auto import tqdm

from jax_ops._checks import Checks
from jax_ops._layers import quantizer
from jax_ops._layers.quantizer import Quantizer, Variables
from jax_ops._lsq_grid import METHODS, Method
from jax_ops.nnx._parameters import assign
from jax_ops.nnx._quantization import histograms, paths
from jax_ops.nnx._quantization.histograms import Summary
from jax_ops.nnx._quantization.kinds import QuantEmbed
from jax_ops.nnx._quantized import LSQ, Quantized

_SECONDS_BEFORE_PROGRESS = 2
_check = Checks("calibrate")


def calibrate(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    call: Callable[[Any, Any], Any] | None = None,
    method: Method | None = None,
) -> None:
    """Sets every step and zero point, from the weights and from all the batches.

    What they were, or had learned, is forgotten. The batches run through a float copy of the model
    in its present mode, so call `model.eval()` first. No other variable changes, and memory does
    not grow with the batches. It warns of quantised layers that were never called.

    Args:
        model: An NNX module with quantised layers or `LSQ`s. It is changed in place.
        batches: Any iterable, which is read once. It may be empty if only weights are quantised.
        call: `call(model, batch)` runs one batch. The default is `model(batch)`.
        method: "minmax", "mse" or "lsq", as in `LSQ`. None follows each layer's `init`.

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
    if hasattr(batches, "shape") or isinstance(batches, Mapping) or not _can_iterate(batches):
        expected = "be an iterable of batches, such as [x] for a single one"
        _check.refuse("batches", expected, type(batches).__name__, TypeError)
    if not (quantizers := paths.modules(model, LSQ)):
        _check.refuse("model", "have a quantised layer (see quantize_model)", "none")
    layers = paths.modules(model, Quantized).values()
    kernels = {id(layer.weight_quantizer): layer._weights[...] for layer in layers}
    records = {
        path: _Record(lsq, method, is_of_kernel=id(lsq) in kernels)
        for path, lsq in quantizers.items()
    }
    if _observe(model, records, batches, call or (lambda model, batch: model(batch))):
        _warn_of_unused(model, records)
    elif len(kernels) < len(quantizers):
        _check.refuse("batches", "hold a batch, since inputs are quantised", "none")

    ranks = {id(layer.weight_quantizer): layer._axes.rank for layer in layers}
    for path, lsq in _progress(quantizers.items(), "Fitting steps"):
        record = records[path]
        if id(lsq) in kernels:
            _store(lsq, _fit_kernel(kernels[id(lsq)], record.quantizer, ranks[id(lsq)]))
        elif record.was_called:
            _store(
                lsq,
                histograms.statistics(record.summary, record.quantizer, record.quantizer.method),
            )


class _Record:
    """All that one quantiser has been given. It is on the host, so any transformation can add."""

    def __init__(self, lsq: LSQ, method: Method | None, is_of_kernel: bool) -> None:
        self.quantizer = dataclasses.replace(lsq._quantizer, init_method=method or lsq.init_method)
        self.is_of_kernel, self.was_called = is_of_kernel, False
        steps = 0 if is_of_kernel else lsq._initial["scale"].size
        self.bins = histograms.bins_for(self.quantizer, self.quantizer.method, steps)
        self.summary = histograms.empty(steps, self.bins)
        self._lock = threading.Lock()

    def add(self, rows: ArrayLike, summary: Summary) -> None:
        rows, summary = np.ravel(rows), Summary(*map(np.asarray, summary))
        with self._lock:
            # Tracing proves nothing, since it also enters the branches that are never taken.
            self.was_called = True
            merged = histograms.merge(Summary(*(array[rows] for array in self.summary)), summary)
            for array, values in zip(self.summary, merged, strict=True):
                array[rows] = values

    def join_processes(self) -> None:
        """Each process has seen only its own batches or shards."""
        called, parts = multihost_utils.process_allgather((self.was_called, self.summary))
        self.was_called = bool(called.any())
        self.summary = functools.reduce(
            histograms.merge, map(Summary._make, zip(*parts, strict=True))
        )


class _Observer(LSQ):
    """Stands in for an `LSQ`, and lets its input pass.

    Its statistic holds the numbers of its rows in the record. So a layer that `nnx.scan` takes from
    a stack knows which one it is.
    """

    record: _Record

    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        record, rows = self.record, self._initial["scale"]
        x = record.quantizer.check_input(quantizer.cast_input(self, x), rows.shape)
        if record.is_of_kernel:
            record.was_called = True
        else:
            summary = histograms.summarise(x, record.quantizer.sharing_for(x), record.bins)
            jax.debug.callback(record.add, rows, summary)
        return x


def _observe(
    model: nnx.Module, records: dict[str, _Record], batches: Any, call: Callable[[Any, Any], Any]
) -> int:
    """Returns the number of batches."""
    copy = nnx.clone(model)
    for path, lsq in paths.modules(copy, LSQ).items():
        paths.change_class(lsq, _Observer)
        lsq.record, variable = records[path], lsq.initial_scale
        assign(variable, np.arange(variable.size, dtype=np.int32).reshape(variable.shape))
    count = 0
    for batch in _progress(batches, "Calibrating"):
        jax.block_until_ready(call(copy, batch))
        jax.effects_barrier()
        count += 1
    if jax.process_count() > 1:
        for record in records.values():
            record.join_processes()
    return count


def _can_iterate(batches: Any) -> bool:
    return isinstance(batches, Iterable) or hasattr(batches, "__getitem__")


def _progress(items: Any, title: str) -> Any:
    return tqdm(items, title, leave=False, delay=_SECONDS_BEFORE_PROGRESS)


def _warn_of_unused(model: nnx.Module, records: dict[str, _Record]) -> None:
    unused = {path for path, record in records.items() if not record.was_called}
    # An embedding that only looks rows up has no input to round.
    unused -= {f"{path}.input_quantizer".lstrip(".") for path in paths.modules(model, QuantEmbed)}
    layers = {re.sub(r"\.?(input|weight)_quantizer$", "", path) for path in unused}
    if layers:
        warnings.warn(
            f"calibrate: no input reached these layers, which were never called: {sorted(layers)}",
            stacklevel=3,
        )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _fit_kernel(kernel: jax.Array, quantizer: Quantizer, rank: int) -> Variables:
    fit: Callable[[jax.Array], Variables] = quantizer.statistics
    for _ in range(kernel.ndim - rank):
        fit = jax.vmap(fit)
    return fit(kernel)


def _store(lsq: LSQ, statistics: Variables) -> None:
    for name, value in statistics.items():
        initial, learned = getattr(lsq, f"initial_{name}"), getattr(lsq, name)
        assign(initial, jnp.reshape(value, initial.shape).astype(initial.dtype))
        assign(learned, np.zeros(learned.shape, learned.dtype))
