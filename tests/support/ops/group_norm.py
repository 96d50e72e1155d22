"""GroupNorm + SiLU."""

import functools
import math

import jax
import numpy as np

from jax_ops import group_norm_silu
from tests.support.arrays import f64, normal, wide
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.kernels import WIDE_LOAD, WIDE_STORE
from tests.support.sharding import Layout
from tests.support.stored_inputs import values

KERNELS = "group_norm_forward", "group_norm_backward"


def reference(x, scale, bias, shift=None, *, num_groups, epsilon=1e-5):
    shape, channels = x.shape, x.shape[-1]
    grouped = shape[0], math.prod(shape[1:-1]), num_groups, channels // num_groups
    count = max(grouped[1] * grouped[3], 1)

    def mean(values):
        return values.sum((1, 3), keepdims=True) / count

    scale, bias = (f64(p).reshape(grouped[2:]) for p in (scale, bias))
    x = f64(x).reshape(grouped)
    if shift is not None:
        x = x + f64(shift).reshape(shape[0], 1, *grouped[2:])
    deviation = np.sqrt(mean((x - mean(x)) ** 2) + epsilon)
    normalised = (x - mean(x)) / deviation
    z = normalised * scale + bias
    sigmoid = np.exp(-np.logaddexp(0, -z))

    def vjp(dy):
        dz = dy.reshape(grouped) * sigmoid * (1 + z * (1 - sigmoid))
        dn = dz * scale
        dx = (dn - mean(dn) - normalised * mean(dn * normalised)) / deviation
        gradients = dx.reshape(shape), (dz * normalised).sum((0, 1)).ravel(), dz.sum((0, 1)).ravel()
        return gradients if shift is None else (*gradients, dx.sum(1).reshape(shift.shape))

    return (z * sigmoid).reshape(shape), vjp


def make_case(shape, num_groups, shift=True, epsilon=1e-5):
    options = {"num_groups": num_groups, "epsilon": epsilon}

    def make(rng, dtype):
        shapes = [shape[-1:], shape[-1:], (shape[0], shape[-1])][: 2 + shift]
        x = normal(rng, shape, np.float64) * 2 + 1
        return x.astype(dtype), *(normal(rng, own, wide(dtype)) for own in shapes)

    def op(x, scale, bias, shift=None, *, implementation):
        return group_norm_silu(
            x, scale, bias, shift=shift, implementation=implementation, **options
        )

    exact = functools.partial(reference, **options)
    but_channels = tuple(range(len(shape) - 1))
    return Case(
        op, make, exact, tuple(range(3 + shift)), KERNELS, shardable=1, symbolic=but_channels
    )


PTX = [
    ("SweepI", 28, [WIDE_LOAD]),
    (r"SweepI\w*WorkE[13]E", 16, [WIDE_STORE]),
]


CASES = {"shifted": make_case((4, 3, 5, 18), 3), "plain": make_case((2, 7, 6), 2, shift=False)}
EDGES = {
    "no-spatial-axes": make_case((3, 20), 2),
    "volume": make_case((1, 3, 4, 5, 12), 4, epsilon=0.5),
    "one-channel": make_case((2, 1500, 1), 1, shift=False),
    "width-one": make_case((2, 9, 7), 7, shift=False),
    "one-wide-group": make_case((2, 11, 2091), 1),
    "many-chunks": make_case((1, 9001, 40), 4),
    "many-samples": make_case((70, 5, 33), 3, epsilon=1e-12),
    "narrow-rows": make_case((17, 1201, 3), 1),
    "no-samples": make_case((0, 5, 6), 2),
    "no-positions": make_case((2, 0, 6), 2),
    "no-channels": make_case((2, 5, 0), 2),
}
LAYOUTS = {
    "batch": Layout(
        make_case((), 2).op,
        lambda rng, i, _: make_case((i, 3, 5, 6), 2).make(rng, np.float32),
        "i,,,i->i",
        shared_gradients=2,
    )
}
LARGES = {
    "unet": make_case((8, 64, 64, 320), 32),
    "vae": make_case((1, 256, 256, 256), 32, shift=False),
}

PLANS = {"image": make_case((2, 67, 65, 64), 8)}


def random_case(draw):
    (*lead, width), groups = draw.shape(2, last=20), draw.size(9, 1)
    # In a smaller group the gradient is a difference of equal terms, and all rounding error.
    width = width and width + 3
    return make_case((*lead, width * groups), groups, draw.flag(), draw.one_of(1e-6, 1e-5, 0.1))


def programs():
    def norm(x, scale, shift):
        return group_norm_silu(x, scale, -scale, num_groups=2, shift=shift)

    return {"group_norm_silu": (norm, values(4, 3, 3, 8), values(8), values(4, 8))}


def long_sums(rng):
    def norm(x, scale, shift=None):
        return group_norm_silu(x, scale, scale, shift=shift)

    scale, shift = np.abs(normal(rng, 320)) + 0.1, normal(rng, (4, 320))
    return {
        "batch": (norm, normal(rng, (64, 4, 320)), scale),
        "vmap": (jax.vmap(norm, (0, None, None)), normal(rng, (128, 4, 3, 320)), scale, shift),
    }


ENTRY = Entry(
    sources=["jax_ops/_ops/group_norm", "csrc/group_norm", "csrc/dropout"],
    cases=CASES,
    edges=EDGES,
    layouts=LAYOUTS,
    larges=LARGES,
    plans=PLANS,
    random={"shapes": random_case},
    ptx=PTX,
    programs=programs,
    long_sums=long_sums,
)
