"""The masked batch norm."""

import functools

import numpy as np

from jax_ops._ops.batch_norm import op as batch_norm_op
from tests.support.arrays import f64, normal, wide
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.kernels import WIDE_LOAD, WIDE_STORE
from tests.support.sharding import Layout
from tests.support.stored_inputs import values

MOMENTS = ("batch_norm_moments",) * 2
KERNELS = "batch_norm_forward", "batch_norm_gradient_sums", "batch_norm_backward"
EPSILON = 1e-3


def batch_norm(x, mask, vectors, residual=None, *, relu, implementation, axis_name=None):
    """`vectors` has the scale and the bias, and for evaluation the mean and the variance."""
    options = batch_norm_op.Options(implementation, axis_name, relu, residual is not None)
    scale, bias, *given = vectors
    given = batch_norm_op.Statistics(*given) if given else None
    y, _, _ = batch_norm_op.batch_norm(
        x, mask, scale, bias, residual, given, EPSILON, options=options
    )
    return y


def reference(x, mask, vectors, residual=None, *, relu):
    scale, bias, *given = f64(vectors)
    rows, count = f64(x)[mask], max(mask.sum(), 1)
    mean = given[0] if given else rows.sum(0) / count
    deviation = np.sqrt((given[1] if given else ((rows - mean) ** 2).sum(0) / count) + EPSILON)
    normalised = (rows - mean) / deviation
    z = normalised * scale + bias + (0 if residual is None else f64(residual)[mask])

    def spread(values):
        whole = np.zeros(x.shape)
        whole[mask] = values
        return whole

    def vjp(dy):
        dz = dy[mask] * (z > 0 if relu else 1)
        dscale, dbias, gain = (dz * normalised).sum(0), dz.sum(0), scale / deviation
        dx = gain * (dz if given else dz - (dbias + normalised * dscale) / count)
        of_given = [-gain * dbias, -gain * dscale / (2 * deviation)] if given else []
        gradients = spread(dx), np.stack([dscale, dbias, *of_given])
        return gradients if residual is None else (*gradients, spread(dz))

    return spread(np.maximum(z, 0) if relu else z), vjp


def make_case(shape, residual=True, relu=True, train=True, real=0.7):
    def make(rng, dtype):
        x, mask = normal(rng, shape, np.float64) * 2 + 1, rng.random(shape[:-1]) < real
        vectors = normal(rng, (2 if train else 4, shape[-1]), wide(dtype))
        vectors[3:] = 0.5 + vectors[3:] ** 2
        return x.astype(dtype), mask, vectors, *[normal(rng, shape, dtype)] * residual

    return Case(
        functools.partial(batch_norm, relu=relu),
        make,
        functools.partial(reference, relu=relu),
        (0, 2, 3)[: 2 + residual],
        MOMENTS * train + KERNELS,
        shardable=len(shape) - 1,
        unpack={2: list},
        symbolic=tuple(range(len(shape))),
    )


def for_a_layout(rng, i, j):
    x, mask, vectors, residual = make_case((i, j, 5), train=False).make(rng, np.float32)
    return x, mask, list(vectors), residual


PTX = [("NormaliseRowsI", 16, [WIDE_LOAD]), (r"NormaliseRowsI\w*PassE[13]E", 8, [WIDE_STORE])]


CASES = {
    "block": make_case((22, 19)),
    "evaluation": make_case((14, 8), residual=False, train=False),
}
EDGES = {
    "bare": make_case((37, 16), residual=False, relu=False),
    "residual": make_case((3, 4, 5, 96), relu=False),
    "one-channel": make_case((1500, 1)),
    "many-chunks": make_case((9001, 24), residual=False),
    "wide": make_case((11, 2091)),
    "one-row": make_case((1, 6), train=False, real=1),
    "no-real-rows": make_case((9, 6), real=0),
    "no-rows": make_case((0, 6)),
}
# In evaluation, since a layout may have no collective. The batch's statistics are tested below.
LAYOUTS = {"rows": Layout(make_case(()).op, for_a_layout, "ij,ij,,ij->ij", shared_gradients=4)}
LARGES = {"scan": make_case((400_000, 64), relu=False)}

PLANS = {"rows": make_case((9001, 64), relu=False)}


def random_case(draw):
    # With fewer rows the gradient is a difference of equal terms, and all rounding error.
    shape = draw.size(300, 20), draw.size(150, 1)
    return make_case(shape, residual=draw.flag(), relu=draw.flag(), train=draw.flag())


def with_a_fixed_mask(x, scale, residual):
    options = batch_norm_op.Options("ffi", None, relu=True, has_residual=True)
    mask = values(*x.shape[:-1]) > -0.5
    y, _, _ = batch_norm_op.batch_norm(
        x, mask, scale, -scale, residual, None, 1e-5, options=options
    )
    return y


def programs():
    arguments = values(12, 5), values(5, seed=2), values(12, 5, seed=3)
    return {"batch_norm": (with_a_fixed_mask, *arguments)}


def long_sums(rng):
    x, residual = normal(rng, (2, 40_000, 24))
    return {"rows": (with_a_fixed_mask, x, np.abs(normal(rng, 24)) + 0.1, residual)}


ENTRY = Entry(
    sources=["jax_ops/_ops/batch_norm", "csrc/batch_norm"],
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
