"""Fits one kernel, with the steps of its layers' inputs and their biases."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import Checks
from jax_ops._flax.quantizer import PACE, Quantizer, Variables, fit_kernel
from jax_ops._ops.lsq.grid import LEAST_STEP
from jax_ops._ops.lsq.op import lsq
from jax_ops.nnx._layers.lsq import LSQ
from jax_ops.nnx._quantization import histograms
from jax_ops.nnx._quantization.fitting import codes, least_squares
from jax_ops.nnx._quantization.kernel_steps import FITTED
from jax_ops.nnx._quantization.replay.layouts import Layout
from jax_ops.nnx._quantization.replay.program import Member, Slot
from jax_ops.nnx._quantization.replay.samples import Sampler, Samples, Use, join, whole
from jax_ops.nnx._quantization.replay.survey import Kernel, Survey

_MOST_ELEMENTS_FOR_A_STEP = 2**24
# A wrapper that rewrites the kernel in each call must leave so many of the chosen codes alone.
_LEAST_SHARE_OF_CODES_KEPT = 0.9


class KernelFitter:
    """It writes to the survey's variables, and takes the sampler's quantised model along."""

    def __init__(self, check: Checks, survey: Survey, sampler: Sampler) -> None:
        self._check, self._survey, self._sampler = check, survey, sampler
        self._streams = sampler.streams
        self._input_steps: dict[Member, float] = {}
        self._streams.unfitted = {member for own in survey.kernels for member in own.members}

    def fit(self, kernel: Kernel) -> None:
        samples = self._sampler.draw(kernel.inputs)
        reached = {use.member for use in samples}
        for member in kernel.members:
            layer = self._survey.layers[member.path]
            # Its calls may all lie in branches that no batch takes.
            if member not in reached and any(site.member == member for site in kernel.inputs):
                refuse_unused(self._check, [member.path])
            if member in reached and layer.input_quantizer is not None:
                self._fit_input(kernel, member, layer.input_quantizer, samples)
        layouts = {use.layout for use in samples}
        layout = layouts.pop() if len(layouts) == 1 else None
        if not (layout and self._is_free(kernel) and self._choose_codes(kernel, layout, samples)):
            self._round_to_nearest(kernel)
        self._streams.unfitted -= set(kernel.members)

    def _is_free(self, kernel: Kernel) -> bool:
        """Codes that suit one use of a kernel would harm any other."""
        layers = [self._survey.layers[member.path] for member in kernel.members]
        masks = [own.mask for own in layers if getattr(own, "mask", None) is not None]
        return (
            len({layer.weight_quantizer._quantizer for layer in layers}) == 1
            and (not masks or (len(layers) == 1 and bool(np.isin(masks[0], (0, 1)).all())))
            and not any(site.array.is_of_batch for site in kernel.reads)
            and self._survey.is_private(kernel.slot, kernel.members)
        )

    def _fit_input(
        self, kernel: Kernel, member: Member, quantizer: LSQ, samples: dict[Use, Samples]
    ) -> None:
        own, weights = quantizer._quantizer, self._survey.as_used(kernel)
        uses = [use for use in samples if use.member == member]
        summaries = (_summarise(samples[use].rounded, weights, use.layout, own) for use in uses)
        summary = functools.reduce(histograms.merge, jax.device_get(list(summaries)))
        found = {
            name: array[0] for name, array in histograms.statistics(summary, own, "mse").items()
        }
        self._store(member, quantizer, own.to_stored(found))
        self._input_steps[member] = float(found["scale"])
        rounding = functools.partial(lsq, scale=found["scale"], zero_point=found["zero_point"])
        rounding = self._streams.roundings["input", member] = functools.partial(
            rounding, **own.arguments
        )
        for use in uses:
            samples[use] = samples[use]._replace(rounded=rounding(samples[use].rounded))

    def _choose_codes(self, kernel: Kernel, layout: Layout, by_use: dict[Use, Samples]) -> bool:
        """Whether it could. It empties `by_use`, to free the samples as soon as it can."""
        survey, member = self._survey, kernel.members[0]
        layer, stored = survey.layers[member.path], survey.read(kernel.slot)
        own, mask = layer.weight_quantizer._quantizer, getattr(layer, "mask", None)
        weights = self._survey.as_used(kernel).astype(np.float32)
        if mask is not None:
            mask = jnp.asarray(mask, np.float32)
            weights *= mask
        bias = survey.bias_of(member) if len(kernel.members) == 1 and layout.is_plain else None
        bias = bias if bias and survey.is_private(bias, [member]) else None
        samples = join([by_use.pop(use) for use in list(by_use)])
        with jax.default_matmul_precision("highest"):
            problem, means = least_squares.pose(
                samples,
                layout.to_matrices(weights),
                self._input_steps.get(member, 0.0),
                has_bias=bias is not None,
                is_looked_up=len(kernel.reads) > len(kernel.inputs),
                refits=samples.rounded is not samples.exact or samples.shortfall is not None,
            )
            del samples, weights
            chosen, steps = codes.solve(problem, mask, layout, own.sharing_for(stored), own.codes)
        if not jnp.isfinite(chosen).all():
            expected = f"give the layer {member.path!r} values that float32 can multiply"
            self._check.refuse("batches", expected, "an overflow")
        self._write(kernel.slot, chosen)
        if kernel.reads[0].array.slot != kernel.slot:
            chosen, steps, share = _after_rewriting(
                chosen, steps, self._survey.as_used(kernel), own
            )
            if share < _LEAST_SHARE_OF_CODES_KEPT:
                self._write(kernel.slot, stored)
                return False
        self._store_steps(kernel.members, steps, FITTED)
        if bias:
            with jax.default_matmul_precision("highest"):
                change = means.bias_change(layout.to_matrices(chosen))
            old = whole(survey.read(bias))
            self._write(bias, old + change.reshape(old.shape))
        return True

    def _round_to_nearest(self, kernel: Kernel) -> None:
        """As `calibrate` does. The float kernel stays."""
        for member in kernel.members:
            layer = self._survey.layers[member.path]
            own, rank = layer.weight_quantizer._quantizer, layer._axes.rank
            self._store_steps(
                [member], fit_kernel(self._survey.as_used(kernel), own, rank)["scale"], 0
            )

    def _store_steps(self, members: list[Member], steps: jax.Array, parameter: float) -> None:
        for member in members:
            quantizer = self._survey.layers[member.path].weight_quantizer
            own = quantizer._quantizer
            self._store(member, quantizer, _stored_steps(steps, own, parameter))
            rounding = functools.partial(lsq, scale=steps, **own.arguments)
            self._streams.roundings["kernel", member] = rounding

    def _store(self, member: Member, quantizer: LSQ, values: Variables) -> None:
        for name, value in values.items():
            self._survey.write(self._survey.slot_of(getattr(quantizer, name), member), value)

    def _write(self, slot: Slot, value: jax.Array) -> None:
        self._survey.write(slot, value)
        pair = self._streams.variables[slot.variable]
        new = self._survey.variables[slot.variable].get_raw_value()
        self._streams.variables[slot.variable] = pair._replace(rounded=new)


def refuse_unused(check: Checks, paths: list[str]) -> None:
    expected = "reach every quantised layer (give the others to `quantize_model` in skip)"
    check.refuse("batches", expected, f"no input for these, which were never called: {paths}")


@functools.partial(jax.jit, static_argnums=(2, 3))
def _summarise(
    x: jax.Array, kernel: jax.Array, layout: Layout | None, own: Quantizer
) -> histograms.Summary:
    """A feature's errors count by the size of the weights that they meet."""
    weights: Any = 1.0
    if layout:
        matrices = layout.to_matrices(kernel.astype(np.float32))
        weights = jnp.square(matrices / jnp.maximum(jnp.abs(matrices).max(), 1e-30)).sum(2)[:, None]
    if (rows := max(_MOST_ELEMENTS_FOR_A_STEP // x[:, 0].size, 1)) < x.shape[1]:
        x = x[:, np.sort(np.random.default_rng(0).choice(x.shape[1], rows, replace=False))]
    return histograms.summarise(x, own.sharing_for(x), histograms.bins_for(own, "mse", 1), weights)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _stored_steps(steps: jax.Array, own: Quantizer, parameter: float) -> Variables:
    stored = own.to_stored({"scale": steps * np.float32(np.exp(-PACE * parameter))})
    return {**stored, "log_scale": parameter * stored["fitted"], "trained_error": 0 * steps}


@functools.partial(jax.jit, static_argnums=3)
def _after_rewriting(
    chosen: jax.Array, steps: jax.Array, used: jax.Array, own: Quantizer
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The rounded kernel and its steps after a wrapper, and the share of codes that stay.

    The usual wrappers only scale the kernel or its channels, which the steps can follow.
    """
    sharing, used = own.sharing_for(chosen), used.astype(np.float32)
    along, energy = (sharing.group(chosen * x).sum(sharing.shared_axes) for x in (used, chosen))
    new_steps = jnp.maximum(steps * jnp.where(energy > 0, along / energy, 1), LEAST_STEP)
    rounded = lsq(used, new_steps, **own.arguments)
    change = rounded / sharing.spread(new_steps) - chosen / sharing.spread(steps)
    return rounded, new_steps, (jnp.abs(change) < 0.5).mean()
