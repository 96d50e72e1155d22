"""Moves a layer's few huge input features into its weights, where that lowers the rounding noise.

One step for such an input leaves the other features no codes. This is SmoothQuant's cure (Xiao et
al., 2023). The factors are powers of two, so the float model's results stay exactly as they were.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ops._core.checks import Checks
from jax_ops.nnx._quantization.fitting import scalings
from jax_ops.nnx._quantization.fitting.row_weights import weigh_rows
from jax_ops.nnx._quantization.fitting.scalings import Scaling, layout_of
from jax_ops.nnx._quantization.progress import progress
from jax_ops.nnx._quantization.replay.layouts import Layout
from jax_ops.nnx._quantization.replay.program import Slot
from jax_ops.nnx._quantization.replay.samples import Sampler, Samples, whole
from jax_ops.nnx._quantization.replay.survey import Kernel, Survey
from jax_ops.nnx._quantization.replay.tracing import Batch

# A feature's factor is one of these powers of its peak over the typical peak.
_POWERS = 0, 0.25, 0.375, 0.5, 0.625, 0.75, 1
# A model's inner values change only where the noise falls to this share.
_NOISE_WORTH_A_CHANGE = 0.5
# A smaller feature must not vanish in float16.
_LARGEST_FACTOR = 2**8


class _Channels(NamedTuple):
    """Of a layer's input."""

    low: jax.Array
    high: jax.Array
    energy: jax.Array


def move_into_weights(check: Checks, survey: Survey, batches: Sequence[Batch]) -> None:
    """Changes the survey's variables."""
    found = [own for own in scalings.find(survey) if any(_bits(survey, k)[1] for k in own.readers)]
    readers = {id(kernel) for own in found for kernel in own.readers}
    kernels = [kernel for kernel in survey.kernels if id(kernel) in readers]
    sites = [site for kernel in kernels for site in kernel.inputs]
    sampler, channels = Sampler(check, batches, survey.values(), sites), {}
    for kernel in progress(kernels, "Measuring inputs"):
        for samples in sampler.draw(kernel.inputs).values():
            count = layout_of(kernel).channels_of(kernel.inputs[0].array)
            channels[kernel.slot] = _measure(samples, count)
    del sampler
    for scaling in found:
        if all(kernel.slot in channels for kernel in scaling.readers):
            own = [channels.pop(kernel.slot) for kernel in scaling.readers]
            if (factors := _choose(survey, scaling, own)) is not None:
                _apply(survey, scaling, factors)


def _bits(survey: Survey, kernel: Kernel) -> tuple[int, int | None]:
    layer = survey.layers[kernel.members[0].path]
    return layer.weight_bits, layer.input_bits


@functools.partial(jax.jit, static_argnums=1)
def _measure(samples: Samples, channels: int) -> _Channels:
    groups, rows, _ = samples.exact.shape
    x = samples.exact.reshape(groups, rows, -1, channels // groups)
    energy = (jnp.square(x).mean(2) * weigh_rows(samples)[0][None]).sum(1)
    low, high = x.min((1, 2), initial=0), x.max((1, 2), initial=0)
    return _Channels(low.ravel(), high.ravel(), energy.ravel())


def _choose(survey: Survey, scaling: Scaling, channels: list[_Channels]) -> jax.Array | None:
    candidates = _candidates(channels[0])
    noise: Any = sum(
        _noise(own, candidates, survey.read(kernel.slot), layout_of(kernel), *_bits(survey, kernel))
        for kernel, own in zip(scaling.readers, channels, strict=True)
    )
    best = jnp.argmin(noise)
    return candidates[best] if noise[best] < _NOISE_WORTH_A_CHANGE * noise[0] else None


@jax.jit
def _candidates(channels: _Channels) -> jax.Array:
    peak = jnp.maximum(channels.high, -channels.low)
    # Between few features, the lower of the two in the middle is the typical one.
    typical = jnp.nanquantile(jnp.where(peak > 0, peak, jnp.nan), 0.5, method="lower")
    excess = jnp.log2(jnp.fmax(peak / typical, 1))
    exponents = jnp.round(jnp.outer(jnp.asarray(_POWERS), excess)).astype(jnp.int32)
    return jnp.minimum(jnp.ldexp(jnp.ones_like(peak)[None], exponents), _LARGEST_FACTOR)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _noise(
    channels: _Channels,
    candidates: jax.Array,
    kernel: jax.Array,
    layout: Layout,
    weight_bits: int,
    input_bits: int | None,
) -> jax.Array:
    """What rounding would add to the energy of the layer's results, as a share of it."""
    matrices = layout.to_matrices(whole(kernel).astype(jnp.float32))
    energy = _by_feature(channels.energy, layout)
    gains = jnp.square(matrices).sum(2, keepdims=True)

    def with_factors(factors: jax.Array) -> jax.Array:
        by_feature = _by_feature(factors, layout)
        steps = jnp.abs(matrices * by_feature).max(1, keepdims=True) / 2 ** (weight_bits - 1)
        noise = (jnp.square(steps).sum(2) * (energy / jnp.square(by_feature)).sum(1)).sum() / 12
        if input_bits is None:
            return noise
        span = (channels.high / factors).max() - (channels.low / factors).min()
        # A feature can lose no more than all of itself.
        lost = jnp.minimum(jnp.square(span / 2**input_bits * by_feature) / 12, energy)
        return noise + (lost * gains).sum()

    return jax.lax.map(with_factors, candidates) / (energy * gains).sum()


def _by_feature(by_channel: jax.Array, layout: Layout) -> jax.Array:
    """`(groups, features, 1)`. A convolution has each channel once for each tap."""
    grouped = by_channel.reshape(layout.groups, -1, 1)
    return jnp.tile(grouped, (1, layout.features // grouped.shape[1], 1))


def _apply(survey: Survey, scaling: Scaling, factors: jax.Array) -> None:
    def multiply(slot: Slot, by: Any) -> None:
        old = survey.read(slot)
        survey.write(slot, old * by.reshape(old.shape).astype(old.dtype))

    def multiply_matrices(kernel: Kernel, by: jax.Array) -> None:
        layout = layout_of(kernel)
        shape = layout.groups, layout.features, layout.outputs
        multiply(kernel.slot, layout.to_kernel(jnp.broadcast_to(by, shape)))

    for kernel in scaling.readers:
        multiply_matrices(kernel, _by_feature(factors, layout_of(kernel)))
    for slot in scaling.vectors:
        multiply(slot, 1 / factors)
    if maker := scaling.maker:
        multiply_matrices(maker, 1 / factors.reshape(layout_of(maker).groups, 1, -1))
        if bias := survey.bias_of(maker.members[0]):
            multiply(bias, 1 / factors)
