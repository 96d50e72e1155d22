"""A float copy of a model, which records what each of its quantisers is given.

The records are on the host, so that a call within any transformation can add to them.
"""

import dataclasses
import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.typing import ArrayLike

from jax_ops._core.refusal import is_known
from jax_ops._flax import quantizer
from jax_ops._flax.quantizer import Quantizer, Variables, fit_kernel
from jax_ops._ops.lsq.grid import Method
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.parameters import assign
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization import histograms, paths
from jax_ops.nnx._quantization.histograms import Summary
from jax_ops.nnx._quantization.wrappers import with_kernels_as_used


class InputRecord:
    """A summary of all the values."""

    def __init__(self, own: Quantizer, steps: int) -> None:
        self.quantizer, self.was_called = own, False
        self.bins = histograms.bins_for(own, own.method, steps)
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

    def statistics(self) -> Variables | None:
        if not self.was_called:
            return None
        return histograms.statistics(self.summary, self.quantizer, self.quantizer.method)


class KernelRecord:
    """A layer's kernel, and what a wrapper has made of it, for each member of a stack."""

    def __init__(self, own: Quantizer, layer: Quantized) -> None:
        self.quantizer, self.was_called = own, False
        self.kernel, self.rank = layer._weights[...], layer._axes.rank
        # The steps of the rewritten kernels, and 0 for the others.
        self.rewritten_steps = np.zeros(layer.weight_quantizer.fitted.size, np.float32)
        self._rewritten: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def add(self, rows: ArrayLike, kernel: ArrayLike, is_rewritten: ArrayLike) -> None:
        """Under `vmap`, it is called for the members that are not rewritten too."""
        rows = np.ravel(rows)
        if is_rewritten and rows[0] not in self._rewritten:
            self._rewritten[rows[0]] = rows, np.array(kernel)

    def join_processes(self) -> None:
        self._fit_rewritten()
        self.rewritten_steps = multihost_utils.process_allgather(self.rewritten_steps).max(0)

    def statistics(self) -> Variables:
        self._fit_rewritten()
        steps = fit_kernel(self.kernel, self.quantizer, self.rank)["scale"]
        if not self.rewritten_steps.any():
            return {"scale": steps}
        rewritten = self.rewritten_steps.reshape(steps.shape)
        return {"scale": jnp.where(rewritten > 0, rewritten, steps)}

    def _fit_rewritten(self) -> None:
        while self._rewritten:
            _, (rows, kernel) = self._rewritten.popitem()
            steps = fit_kernel(kernel, self.quantizer, self.rank)["scale"]
            self.rewritten_steps[rows] = np.ravel(steps)


Record = InputRecord | KernelRecord


class _InputObserver(LSQ):
    """Stands in for an `LSQ`: it sends a summary of its input to the host, and rounds nothing."""

    record: InputRecord
    rows: nnx.BatchStat[jax.Array]

    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        record, rows = self.record, self.rows[...]
        x = record.quantizer.check_input(quantizer.cast_input(self, x), rows.shape)
        summary = histograms.summarise(x, record.quantizer.sharing_for(x), record.bins)
        jax.debug.callback(record.add, rows, summary)
        return x


class _KernelObserver(LSQ):
    """The same for a kernel, which goes to the host only if it is not the layer's own."""

    record: KernelRecord
    rows: nnx.BatchStat[jax.Array]
    original: nnx.BatchStat[jax.Array]

    def __call__(self, x: ArrayLike, *, deterministic: bool | None = None) -> jax.Array:
        record, rows, original = self.record, self.rows[...], self.original[...]
        x = record.quantizer.check_input(x, rows.shape)
        record.was_called = True
        if x is original:
            return x
        is_rewritten = (x.astype(original.dtype) != original).any()
        send = functools.partial(jax.debug.callback, record.add, rows, x, is_rewritten)
        if not is_known(is_rewritten):
            jax.lax.cond(is_rewritten, send, lambda: None)
        elif is_rewritten:
            send()
        return x


def attach(model: nnx.Module, method: Method | None) -> tuple[nnx.Module, dict[str, Record]]:
    """The copy, in evaluation mode, and the records by the paths of the quantisers."""
    copy = nnx.clone(model)
    copy.eval()
    layers = paths.modules(copy, Quantized)
    layer_paths = {id(layer.weight_quantizer): path for path, layer in layers.items()}
    # These serve where no batch reaches a wrapper.
    as_used = paths.modules(with_kernels_as_used(model), Quantized)
    records: dict[str, Record] = {}
    for path, lsq in paths.modules(copy, LSQ).items():
        own = dataclasses.replace(lsq._quantizer, init_method=method or lsq.init_method)
        _number_steps(lsq)
        if id(lsq) in layer_paths:
            layer = layer_paths[id(lsq)]
            paths.change_class(lsq, _KernelObserver)
            lsq.original = statistic_like(layers[layer]._weights)
            records[path] = KernelRecord(own, as_used[layer])
        else:
            paths.change_class(lsq, _InputObserver)
            records[path] = InputRecord(own, lsq.rows.size)
        lsq.record = records[path]
    return copy, records


def _number_steps(lsq: Any) -> None:
    """Adds `rows`, which gives each step its row in the record.

    Under `nnx.scan`, one traced call serves a whole stack of layers. But the scan slices `rows` as
    it does every variable, so each turn still tells the record whose values it brings.
    """
    steps = lsq._stored["fitted"]
    lsq.rows = statistic_like(lsq.fitted)
    assign(lsq.rows, np.arange(steps.size, dtype=np.int32).reshape(steps.shape))


def statistic_like(variable: nnx.Variable[jax.Array]) -> nnx.BatchStat[jax.Array]:
    """With its value and its sharding, but not a parameter, which a wrapper might rewrite."""
    return nnx.BatchStat(variable[...], **variable.get_metadata() | {"eager_sharding": False})
