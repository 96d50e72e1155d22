"""Compares a file with the model, channel by channel, in a default onnxruntime session."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from flax import nnx

from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.onnx import graphs
from jax_ops.nnx._quantization.onnx.graphs import Batch

Results = list[list[np.ndarray]]  # The outputs for each batch.

# For each precision, the share of a channel's size by which rounding may change it, and the share
# by which inputs and parameters are shaken to see whether the model is more sensitive than that.
_ROUNDING = {"f32": (1e-4, 1e-5), "f16": (1e-2, 1e-3), "bf16": (5e-2, 8e-3)}
# onnxruntime computes these to within an absolute error, however small their result is.
_APPROXIMATED = {"Sigmoid", "Tanh", "Erf", "Gelu", "Softplus"}
_ABSOLUTE_ERROR = 5e-7
# A difference may be so many times one that was observed in the model itself.
_MARGIN = 4
# The share of a channel's size by which grids that the model does not have may change it.
_MOST_ADDED_NOISE = 0.04
# So many values tell a channel's size. With fewer, it may be small by chance.
_ENOUGH_VALUES = 64
# The share of labels and flags that a model's own rounding noise is always allowed to change.
_MOST_CHANGED_LABELS = 0.2


class Reference:
    """A model's results on some batches."""

    def __init__(self, model: nnx.Module, batches: Sequence[Batch]) -> None:
        self.model, self.batches = model, batches
        definition, self._state = nnx.split(model)

        @jax.jit
        def call(state: nnx.State, batch: Batch) -> list[jax.Array]:
            # A GPU would otherwise round the operands of float32 products.
            with jax.default_matmul_precision("highest"):
                return jax.tree.leaves(nnx.merge(definition, state, copy=True)(*batch))

        self._call = call
        self.results = self._run(self._state, batches)

    def _run(self, state: nnx.State, batches: Sequence[Batch]) -> Results:
        return [jax.device_get(self._call(state, batch)) for batch in batches]

    @functools.cached_property
    def precision(self) -> str:
        """The lowest in which the model computes."""
        program = str(self._call.trace(self._state, self.batches[0]).jaxpr)
        return next((name for name in ("bf16", "f16") if re.search(rf"\b{name}\[", program)), "f32")

    @functools.cached_property
    def shaken(self) -> list[Results]:
        """The results after a tiny change, and after its opposite. One of them crosses any tie."""
        return [self._shake(sign * _ROUNDING[self.precision][1]) for sign in (1, -1)]

    def _shake(self, share: float) -> Results:
        rng = np.random.default_rng(0)

        def shake(x: Any) -> Any:
            if not hasattr(x, "dtype") or not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            signs = 2 * rng.integers(2, size=x.shape, dtype=np.int8) - 1
            return (np.asarray(x) * (1 + np.float32(share) * signs)).astype(x.dtype)

        # The file holds the model's own codes and steps, so these stay.
        copy = nnx.clone(self.model)
        fixed = {id(layer._weights) for layer in paths.modules(copy, Quantized).values()}
        for lsq in paths.modules(copy, LSQ).values():
            fixed |= {id(variable) for variable in vars(lsq).values()}
        for _, variable in nnx.iter_graph(copy):
            if isinstance(variable, nnx.Param) and id(variable) not in fixed:
                variable.set_value(jax.tree.map(shake, variable.get_value()))
        return self._run(nnx.state(copy), jax.tree.map(shake, list(self.batches)))


class Comparison:
    """Each method describes a channel in which the file is too far from the model, if any is."""

    def __init__(self, proto: onnx.ModelProto, reference: Reference) -> None:
        self._reference, self._found = reference, graphs.run(proto, reference.batches)
        self._is_approximated = any(node.op_type in _APPROXIMATED for node in proto.graph.node)

    def beyond_rounding(self, allow_for_sensitivity: bool = True) -> str | None:
        """For a file that should compute just what the model does."""
        for channels in self._channels():
            allowed = self._rounding(channels)
            if allow_for_sensitivity and channels.fault(allowed):
                changes = map(channels.distance, self._reference.shaken)
                allowed = allowed + _MARGIN * np.maximum(*changes)
            if fault := channels.fault(allowed):
                return fault
        return None

    def beyond_noise(self, unrounded: Reference, has_added_grids: bool) -> str | None:
        """For a model that rounds activations, where a value on a tie may go either way.

        Each such change causes more in the next layers, until the two differ by as much as the
        model does from its `unrounded` form.
        """
        for channels in self._channels():
            noise, size = channels.distance(unrounded.results), channels.size
            if channels.are_labels:
                allowed = np.maximum(_MARGIN * noise, _MOST_CHANGED_LABELS)
            else:
                if channels.count < _ENOUGH_VALUES:
                    noise, size = (np.maximum(x, np.median(x)) for x in (noise, size))
                # The values of one token move together, so its noise too may be small by chance.
                usual_share = np.median(noise / np.maximum(size, np.finfo(np.float32).tiny))
                allowed = _MARGIN * np.maximum(noise, usual_share * size)
                if has_added_grids:
                    # These are coarser than the model's, but must spoil no channel.
                    by_chance = 1 + 3 / np.sqrt(channels.count)
                    allowed = np.minimum(_MARGIN * allowed, _MOST_ADDED_NOISE * by_chance * size)
            if fault := channels.fault(allowed + self._rounding(channels)):
                return fault
        return None

    def _rounding(self, channels: "_Channels") -> np.ndarray:
        if channels.are_labels:
            return np.zeros(())
        share = _ROUNDING[self._reference.precision][0]
        scale = max(channels.size.max(), float(self._is_approximated))
        return share * channels.size + _ABSOLUTE_ERROR * scale

    def _channels(self) -> Iterator["_Channels"]:
        """Any axis but the batch's may hold the channels, so each takes its turn."""
        expected = self._reference.results
        shapes = [
            [[y.shape for y in outputs] for outputs in own] for own in (self._found, expected)
        ]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"to_onnx: for two sizes of batch, the file's outputs have the shapes {shapes[0]}, "
                f"and the model's {shapes[1]}. Write the model so that it treats all sizes alike."
            )
        for output, arrays in enumerate(zip(*expected, strict=True)):
            first, *_, last = (array.shape for array in arrays)
            if 0 in first:
                continue
            is_fixed = len(first) == len(last)
            axes = [a for a in range(len(first)) if is_fixed and first[a] == last[a]]
            if not axes:
                yield _Channels(self._found, expected, output, None)
            for axis in reversed(axes):
                yield _Channels(self._found, expected, output, axis)


class _Channels:
    """Those of one output along one axis, over all batches. With no axis there is one."""

    def __init__(self, found: Results, expected: Results, output: int, axis: int | None) -> None:
        self._output, self._axis = output, axis
        self.are_labels = not jnp.issubdtype(expected[0][output].dtype, jnp.floating)
        self._expected = [outputs[output] for outputs in expected]
        channels = 1 if axis is None else self._expected[0].shape[axis]
        self.count = sum(array.size for array in self._expected) // channels
        finite = (np.where(np.isfinite(array), array, 0) for array in self._expected)
        self.size = np.sqrt(self._mean_square(finite))
        self.error = self.distance(found)

    def _mean_square(self, arrays: Iterable[np.ndarray]) -> np.ndarray:
        sums = []
        for array in arrays:
            others = tuple(axis for axis in range(array.ndim) if axis != self._axis)
            sums.append(np.square(array.astype(np.float64)).sum(others))
        return np.atleast_1d(sum(sums) / self.count)

    def distance(self, results: Results) -> np.ndarray:
        """The root mean square of the difference, or for labels the share that differ."""
        arrays = [outputs[self._output] for outputs in results]
        if self.are_labels:
            return self._mean_square(map(np.not_equal, arrays, self._expected))
        return np.sqrt(self._mean_square(map(_difference, arrays, self._expected)))

    def fault(self, allowed: np.ndarray) -> str | None:
        failed = np.flatnonzero(self.error > allowed)
        if not failed.size:
            return None
        channel = failed[0]
        place = f"output {self._output}"
        if self._axis is not None:
            place = f"channel {channel} along axis {self._axis} of {place}"
        if self.are_labels:
            return f"{self.error[channel]:.0%} of the values in {place} differ from the model's"
        error, size = self.error[channel], self.size[channel]
        return f"{place} differs from the model's by {error:.3g}, where its size is {size:.3g}"


def _difference(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Where the model gives NaN the file may give anything, since integers cannot hold one."""
    found, expected = (array.astype(np.float32, copy=False) for array in (found, expected))
    with np.errstate(invalid="ignore", over="ignore"):
        difference = np.where((found == expected) | np.isnan(expected), 0, found - expected)
    return np.where(np.isnan(difference), np.inf, difference)
