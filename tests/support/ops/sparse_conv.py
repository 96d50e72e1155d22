"""Convolution by a table of neighbours."""

import functools

import jax
import numpy as np

from jax_ops import sparse_conv
from tests.support.arrays import f64, normal
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.kernels import GATHER
from tests.support.sharding import Layout
from tests.support.stored_inputs import four_of, values

KERNELS = "sparse_conv_forward", "sparse_conv_transposed", "sparse_conv_weight_gradient"
# The rows of x: an entry beyond them is absent.
FREE_AXES = dict(zip(KERNELS, ({(0, -2)}, {(3, -2)}, {(0, -2)}), strict=True))


def reference(x, weight, table):
    x, weight = f64(x), f64(weight)
    rows = [np.flatnonzero((column >= 0) & (column < len(x))) for column in table.T]
    y = np.zeros((len(table), weight.shape[2]))
    for tap, used in enumerate(rows):
        y[used] += x[table[used, tap]] @ weight[tap]

    def vjp(dy):
        dx, dweight = np.zeros_like(x), np.zeros_like(weight)
        for tap, used in enumerate(rows):
            np.add.at(dx, table[used, tap], dy[used] @ weight[tap].T)
            dweight[tap] = x[table[used, tap]].T @ dy[used]
        return dx, dweight

    return y, vjp


def make_case(x_rows, y_rows, taps, x_channels, y_channels, weight_dtype=None):
    def make(rng, dtype):
        table = rng.integers(-x_rows // 2 - 1, x_rows * 3 // 2 + 1, (y_rows, taps), np.int32)
        own = weight_dtype if weight_dtype and dtype.itemsize == 2 else dtype
        weight = normal(rng, (taps, x_channels, y_channels), own)
        return normal(rng, (x_rows, x_channels), dtype), weight, table

    op = functools.partial(sparse_conv, precision="highest")
    return Case(op, make, reference, (0, 1), KERNELS, free_axes=FREE_AXES, symbolic=(0, 1))


def make_stack(rng, members, _):
    table = rng.integers(-5, 12, (members, 8, 4), np.int32)
    return normal(rng, (members, 10, 6)), normal(rng, (4, 6, 2)), table


def convolve_stack(*arrays, implementation):
    op = functools.partial(sparse_conv, precision="highest", implementation=implementation)
    return jax.vmap(op, (0, None, 0))(*arrays)


PTX = [
    ("Convolve|SumWeightGradient", 24, [GATHER]),
    (r"Convolve\w*8BFloat16", 3, [r"mma\S*m16n8k16\S*\.bf16\.bf16", "ldmatrix"]),
    (r"Convolve\w*7Float16", 3, [r"mma\S*m16n8k16\S*\.f16\.f16", "ldmatrix"]),
    (r"Convolve\w*IfLb0E", 3, [r"mma\S*m16n8k8\S*\.tf32\.tf32", "ldmatrix"]),
    (r"SumWeightGradient\w*Float16", 6, [r"mma\S*m16n8k16", r"ldmatrix\S*\.trans"]),
    (r"SumWeightGradient\w*IfLb0E", 3, [r"mma\S*m16n8k8\S*\.tf32\.tf32"]),
]


CASES = {"table": make_case(22, 31, 5, 6, 7, np.float32)}
EDGES = {
    "more-blocks-than-outputs": make_case(1500, 3, 40, 9, 11),
    "few-rows": make_case(30, 3, 700, 2, 19, np.float32),
    "few-rows-in-parts": make_case(30, 3, 3100, 2, 19, np.float32),
    "few-rows-and-one-channel-out": make_case(7, 5, 2100, 19, 1),
    "few-rows-and-two-channels-out": make_case(7, 100, 1030, 2, 2),
    "few-rows-and-four-channels-out": make_case(30_000, 6, 9, 3, 4),
    "few-rows-beside-those-of-x": make_case(9000, 40, 3, 3, 2),
    "one-channel": make_case(50, 40, 3, 1, 1),
    "many-blocks": make_case(1500, 2700, 27, 3, 17),
    "many-repeats": make_case(2, 700, 2, 17, 3, np.float32),
    "whole-panels": make_case(300, 300, 10, 64, 64),
    "wide": make_case(90, 70, 2, 261, 137),
    "short-rows": make_case(60, 130, 3, 12, 150),
    "many-splits": make_case(40, 4500, 1, 5, 3),
    "many-taps": make_case(300, 520, 37, 8, 40),
    "many-tiles": make_case(9000, 9001, 1, 4, 2),
    "no-x-rows": make_case(0, 5, 3, 4, 4),
    "no-y-rows": make_case(5, 0, 3, 4, 4),
    "no-taps": make_case(5, 6, 0, 4, 4),
    "no-x-channels": make_case(5, 6, 3, 0, 4),
    "no-y-channels": make_case(5, 6, 3, 4, 0),
    # On the CPU, small cases of up to 32 rows have kernels of their own.
    "many-rows-and-no-x-rows": make_case(0, 40, 3, 4, 4),
    "many-rows-and-no-taps": make_case(5, 40, 0, 4, 4),
    "many-rows-and-no-x-channels": make_case(5, 40, 3, 0, 4),
    "many-rows-and-no-y-channels": make_case(5, 40, 3, 4, 0),
}
LAYOUTS = {"stack": Layout(convolve_stack, make_stack, "i,,i->i", shared_gradients=1)}
LARGES = {
    "narrow": make_case(100_000, 90_001, 27, 32, 32),
    "wide": make_case(9_000, 9_001, 27, 256, 192),
}

PLANS = {
    "split-taps": make_case(700, 601, 27, 16, 24),
    "split-rows": make_case(9000, 9001, 1, 8, 8),
    "wide": make_case(1500, 1301, 2, 72, 136),
}


def random_case(draw):
    sizes = [draw.size(most) for most in (600, 600, 30, 70, 150)]
    return make_case(*sizes, weight_dtype=draw.one_of(None, np.float32))


def programs():
    def convolve(x, weight):
        return sparse_conv(x, weight, np.int32(6 * values(7, 3)), precision="highest")

    return {"sparse_conv": four_of(convolve, values(5, 3), values(3, 3, 2))}


def long_sums(rng):
    table = rng.integers(-1, 9, (8, 20_000), np.int32)
    convolve = jax.vmap(lambda x, weight: sparse_conv(x, weight, table), (0, None))
    return {"many-taps": (convolve, normal(rng, (3, 9, 2)), normal(rng, (20_000, 2, 3)))}


ENTRY = Entry(
    sources=["jax_ops/_ops/sparse_conv.py", "jax_ops/_core/row_moves.py", "csrc/sparse_conv"],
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
