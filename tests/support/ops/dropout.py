"""Dropout, with Philox in NumPy."""

import math

import jax
import numpy as np

from jax_ops import dropout, dropout_with_mask
from tests.support import stored_inputs as stored
from tests.support.arrays import f64, normal, wide
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.kernels import WIDE_LOAD, WIDE_STORE
from tests.support.sharding import Layout
from tests.support.stored_inputs import values

UPSCALE, DOWNSCALE = "upscale_in_train", "downscale_in_infer"
KEY = np.uint32([3, 5])


def philox(counter, key):
    """On uint64 arrays of 32-bit words."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        p0, p1 = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = p1 >> 32 ^ c1 ^ k0, p1 & 0xFFFFFFFF, p0 >> 32 ^ c3 ^ k1, p0 & 0xFFFFFFFF
        k0, k1 = (k0 + 0x9E3779B9) & 0xFFFFFFFF, (k1 + 0xBB67AE85) & 0xFFFFFFFF
    return c0, c1, c2, c3


def reference_mask(key, shape, rate, axis=None, first=0):
    own = shape if axis is None else [n if i in axis else 1 for i, n in enumerate(shape)]
    index = np.arange(first, first + math.prod(own), dtype=np.uint64)
    k0, k1, k2, k3 = ([*map(int, key), 0, 0, 0])[:4]
    words = philox([index >> 3 & 0xFFFFFFFF, index >> 35, index * 0 + k2, index * 0 + k3], [k0, k1])
    draws = np.choose((index & 7).astype(int) >> 1, words) >> (index & 1) * 16 & 0xFFFF
    return np.broadcast_to((draws >= np.rint(65536 * np.float32(rate))).reshape(own), shape)


def make_case(shape, axis=None, mode=UPSCALE):
    def make(rng, dtype):
        rate = np.asarray(rng.uniform(0.1, 0.6), wide(dtype))
        return normal(rng, shape, dtype), rng.integers(2**32, size=2, dtype=np.uint32), rate

    def reference(x, key, rate):
        factor = reference_mask(key, shape, rate, axis) / (1 - f64(rate) * (mode == UPSCALE))
        return f64(x) * factor, lambda dy: (dy * factor, np.zeros(()))

    def op(x, key, rate, implementation):
        return dropout(key, x, rate, axis=axis, mode=mode, implementation=implementation)

    # XLA draws a repeating mask once, if both passes are in one program.
    kernels = ("dropout",) * 2 if axis is None else ("dropout_mask",)
    free = {"dropout_mask": {(3, index - len(shape)) for index in range(len(shape))}}
    repeating = () if axis is None else tuple(i for i in range(len(shape)) if i not in axis)
    return Case(
        op,
        make,
        reference,
        (0, 2),
        kernels,
        len(shape),
        free_axes=free,
        symbolic=repeating,
        repeats_a_result=True,
    )


def make_layout(axis):
    def make(rng, i, j):
        return make_case((i, 3, j)).make(rng, np.dtype(np.float32))

    return Layout(make_case((), axis).op, make, "i.j,,->i.j", 0, local=True)


PTX = [
    ("DropI[^b]", 4, [WIDE_LOAD, WIDE_STORE]),
]


CASES = {"dense": make_case((4, 5, 14)), "channels": make_case((6, 3, 8), axis=(0, 2))}
EDGES = {
    "scalar": make_case(()),
    "empty": make_case((3, 0)),
    "empty-with-axis": make_case((3, 0), axis=(0,)),
    "seven": make_case((7,)),
    "many-tasks": make_case((3, 100_003), mode=DOWNSCALE),
    "whole-packets": make_case((3, 20_008)),
    "one-draw": make_case((3, 5), axis=()),
    "long-mask": make_case((2, 3, 1031), axis=(1, 2), mode=DOWNSCALE),
}
LAYOUTS = {"dense": make_layout(None), "repeating": make_layout((1, 2))}
LARGES = {"dense": make_case((9, 1025, 3071))}

PLANS = {"dense": make_case((3, 70_001))}


def random_case(draw):
    shape = draw.shape(1)
    axis = draw.some_of(range(len(shape))) if draw.flag() else None
    return make_case(shape, axis, draw.one_of(UPSCALE, DOWNSCALE))


def programs():
    return {
        "dropout": (lambda x: dropout(stored.KEY, x, 0.3), values(8, 5, 6)),
        "dropout_by_axis": (lambda x: dropout(stored.KEY, x, 0.3, axis=(0, 2)), values(8, 5, 6)),
    }


def long_sums(rng):
    """The gradient of an array that many keys or masks share."""
    keys, masks = jax.random.split(jax.random.key(0), 256), rng.random((256, 320)) < 0.5

    def by_keys(x):
        return jax.vmap(lambda key: dropout(key, x, 0.5))(keys)

    def by_masks(x):
        return jax.vmap(lambda mask: dropout_with_mask(x, mask, 0.3))(masks)

    return {"keys": (by_keys, normal(rng, 320)), "masks": (by_masks, normal(rng, 320))}


ENTRY = Entry(
    sources=["jax_ops/_ops/dropout", "csrc/dropout"],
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
