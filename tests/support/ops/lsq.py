"""LSQ: by tensor, by channel and in blocks."""

import dataclasses
import functools

import jax
import numpy as np

from jax_ops import lsq, lsq_quantize
from tests.support.arrays import f64, normal, wide
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.kernels import WIDE_LOAD, WIDE_STORE
from tests.support.sharding import Layout
from tests.support.stored_inputs import values

CONVENTIONS = ["lsq", "megengine", "torch"]


def reference(x, scale, zero_point, grad_scale=1.0, *, qmin, qmax, axis, convention):
    """Chooses the codes in the precision that the op is defined in, and sums in float64."""
    shape = [n if index == axis else 1 for index, n in enumerate(x.shape)]
    s, z = (p.reshape(shape) if p.ndim else p for p in (scale, zero_point))
    x = x.astype(s.dtype)
    if convention == "torch":
        z = np.clip(np.rint(z), qmin, qmax)
        position = np.rint(x * (1 / s)) + z
    else:
        position = x / s + z
    inside = (qmin <= position) & (position <= qmax)
    x, s, z, clipped = f64(x), f64(s), f64(z), np.clip(f64(position), qmin, qmax)
    away = np.sign(clipped) * np.floor(np.abs(clipped) + 0.5)
    code = away if convention == "megengine" else np.rint(clipped)
    error = np.where(inside, code - z - x / s, code if convention == "megengine" else code - z)

    def vjp(dy):
        def total(terms, like):
            axes = tuple(i for i in range(x.ndim) if i != axis or not like.ndim)
            return grad_scale * np.sum(terms, axes)

        return dy * inside, total(dy * error, scale), total(-s * dy * ~inside, zero_point)

    return (code - z) * s, vjp


def make_case(shape, axis=None, convention="lsq", vectors=(True, True), grad_scale=False):
    options = {"qmin": -4, "qmax": 3, "axis": axis, "convention": convention}

    def make(rng, dtype):
        shapes = [(shape[axis],) if axis is not None and vector else () for vector in vectors]
        parameters = [rng.uniform(0.2, 0.5, shapes[0]), rng.uniform(-1.5, 1.5, shapes[1])]
        if (
            np.prod(shape) > 10**7
        ):  # Compared with the twin, whose division on a GPU is approximate.
            parameters[0] = 2 ** np.round(np.log2(parameters[0]))
        parameters += [rng.uniform(0.5, 2)] * grad_scale
        return normal(rng, shape, dtype), *(np.asarray(p, wide(dtype)) for p in parameters)

    def op(x, scale, zero_point, grad_scale=1.0, *, implementation):
        keywords = {"grad_scale": grad_scale, "implementation": implementation}
        return lsq(x, scale, zero_point, **keywords, **options)

    kernels = "lsq_forward", "lsq_backward"
    exact, every_axis = functools.partial(reference, **options), tuple(range(len(shape)))
    return Case(op, make, exact, (0, 1, 2), kernels, len(shape), symbolic=every_axis)


def blocks_reference(x, scale, zero_point, *, axis, block_size, **options):
    """With a step for each element, taken from its block."""
    owners = np.arange(x.shape[axis]) // block_size

    def each(p):
        return (p.take(owners, axis) if p.ndim else np.broadcast_to(p, x.shape)).ravel()

    def total(terms, like):
        if not like.ndim:
            return terms.sum()
        sums = np.zeros(like.shape)
        np.add.at(np.moveaxis(sums, axis, 0), owners, np.moveaxis(terms.reshape(x.shape), axis, 0))
        return sums

    y, flat_vjp = reference(x.ravel(), each(scale), each(zero_point), axis=0, **options)

    def vjp(dy):
        dx, dscale, dzero_point = flat_vjp(dy.ravel())
        return dx.reshape(x.shape), total(dscale, scale), total(dzero_point, zero_point)

    return y.reshape(x.shape), vjp


def make_blocks(shape, axis, block_size, convention="lsq", vectors=(True, True)):
    options = {"qmin": -4, "qmax": 3, "axis": axis, "convention": convention}
    options["block_size"] = block_size

    def make(rng, dtype):
        steps = [-(-n // block_size) if i == axis else n for i, n in enumerate(shape)]
        shapes = [steps if vector else () for vector in vectors]
        parameters = [rng.uniform(0.2, 0.5, shapes[0]), rng.uniform(-1.5, 1.5, shapes[1])]
        if np.prod(shape) > 10**7:  # As in make_case.
            parameters[0] = 2 ** np.round(np.log2(parameters[0]))
        return normal(rng, shape, dtype), *(np.asarray(p, wide(dtype)) for p in parameters)

    is_short = any(vectors) and shape[axis] > block_size and shape[axis] % block_size
    name = "lsq_blocks" if is_short else "lsq"
    op, brute_force = (functools.partial(f, **options) for f in (lsq, blocks_reference))
    return Case(op, make, brute_force, (0, 1, 2), (f"{name}_forward", f"{name}_backward"), axis)


def without_zero_point(case):
    def brute_force(x, scale):
        y, vjp = case.reference(x, scale, np.zeros((), scale.dtype))
        return y, lambda dy: vjp(dy)[:2]

    return dataclasses.replace(
        case,
        op=lambda x, scale, implementation: case.op(x, scale, None, implementation=implementation),
        make=lambda rng, dtype: case.make(rng, dtype)[:2],
        reference=brute_force,
        differentiable=(0, 1),
    )


def make_block_layout(length):
    def make(rng, i, j):
        return make_blocks((i, j, length), 2, 3).make(rng, np.dtype(np.float32))

    return Layout(make_blocks((1, 1, length), 2, 3).op, make, "ij.,ij.,ij.->ij.", 2)


def make_layout(axes, axis):
    data = axes.split(",")[0]

    def make(rng, i, j):
        shape = [{"i": i, "j": j, ".": 4}[name] for name in data]
        return make_case(shape, axis).make(rng, np.dtype(np.float32))

    return Layout(make_case((), axis).op, make, f"{axes}->{data}", 2)


PTX = [
    ("ByRuns", 26, [WIDE_LOAD, WIDE_STORE]),
    ("ByColumns", 26, [WIDE_LOAD, WIDE_STORE]),
]


CASES = {
    "per-tensor": make_case((4, 5, 22), grad_scale=True),
    "per-channel": make_case((8, 6, 7), 1, "torch"),
    "short-last-block": make_blocks((8, 11, 5), 1, 4),
    "no-zero-point": without_zero_point(make_blocks((8, 6, 19), 1, 3)),
}
EDGES = {
    "scalar": make_case(()),
    "one": make_case((1,), 0),
    "empty": make_case((0, 5)),
    "empty-rows": make_case((0, 5), 1),
    "no-channels": make_case((3, 0), 1),
    "many-pieces": make_case((3, 70001), convention="megengine"),
    "first-axis": make_case((5, 4099), 0, "megengine"),
    "middle-axis": make_case((9, 5, 131), 1),
    "short-runs": make_case((37, 3, 3), 0),
    "short-runs-in-rows": make_case((9, 37, 3), 1),
    "three-channels": make_case((301, 131, 3), 2, "torch"),
    "wide-rows": make_case((261, 2053), 1),
    "aligned-runs": make_case((5, 3, 1048), 1),
    "aligned-tensor": make_case((3, 24008), convention="torch"),
    "aligned-columns": make_case((1203, 24), 1, "megengine"),
    "scalar-step": make_case((11, 17), 1, vectors=(False, True)),
    "scalar-zero-point": make_case((11, 17), 1, "megengine", vectors=(True, False)),
    "no-zero-point-for-any-element": without_zero_point(make_case((9001,), 0, "torch")),
    "no-zero-point-for-tiny-rows": without_zero_point(make_case((2061, 3), 0)),
    "no-zero-point-for-tall-columns": without_zero_point(make_case((301, 37), 1)),
    "blocks-in-rows": make_blocks((301, 96), 1, 32),
    "blocks-in-columns": make_blocks((18, 4133), 0, 6, "torch"),
    "short-blocks-in-rows": make_blocks((37, 203), 1, 24, "megengine"),
    "short-blocks-in-columns": make_blocks((3, 70, 40), 1, 32, vectors=(True, False)),
    "long-blocks": make_blocks((2, 2605), 1, 1000, vectors=(False, True)),
    "one-block": make_blocks((5, 3), 0, 8),
    "empty-blocks": make_blocks((7, 0), 0, 2),
}
LAYOUTS = {
    "per-tensor": make_layout("j.i,,", None),
    "sharded-step": make_layout("ij.,j,j", 1),
    "replicated-step": make_layout(".ij,,", 0),
    "no-zero-point": Layout(
        without_zero_point(make_case((), 1)).op,
        lambda rng, i, j: make_layout("ij.,j,j", 1).make(rng, i, j)[:2],
        "ij.,j->ij.",
        shared_gradients=1,
    ),
    "blocks": make_block_layout(6),
    "short-last-block": make_block_layout(7),
}
LARGES = {
    "per-tensor": make_case((64, 56, 56, 129)),
    "first-axis": make_case((4099, 4097), 0),
    "last-axis": make_case((8191, 2048), 1),
    "blocks": make_blocks((4096, 4096), 1, 64),
    "short-last-block": make_blocks((4099, 4096), 0, 128),
}

PLANS = {
    "per-tensor": make_case((601, 1001)),
    "first-axis": make_case((5, 90_001), 0),
    "last-axis": make_case((9001, 64), 1),
    "blocks": make_blocks((601, 1024), 1, 64),
}


def random_case(draw):
    shape = draw.shape(1)
    axis = draw.size(len(shape) - 1) if draw.flag() else None
    convention, vectors = draw.one_of(*CONVENTIONS), (draw.flag(), draw.flag())
    if axis is not None and draw.flag():
        return make_blocks(shape, axis, draw.size(40, 1), convention, vectors)
    return make_case(shape, axis, convention, vectors, grad_scale=draw.flag())


def programs():
    op, steps = functools.partial(lsq, qmin=-4, qmax=3), 0.3 + values(6) / 9
    return {
        "lsq": (op, values(8, 5, 6), steps[0], steps[1]),
        "lsq_per_channel": (
            functools.partial(op, axis=2, convention="torch"),
            values(8, 5, 6),
            steps,
            values(6),
        ),
        "lsq_uneven_shards": (
            lambda x, step: (op(x[:7].swapaxes(0, 1), step, axis=3) ** 2).sum(),
            values(8, 12, 8, 6),
            steps,
        ),
        "lsq_short_last_block": (
            functools.partial(op, axis=1, block_size=3),
            values(8, 5, 6),
            0.3 + values(8, 2, 6) / 9,
            values(8, 2, 6),
        ),
        "lsq_quantize": (
            lambda x, step: x * lsq_quantize(x, step, qmin=-4, qmax=3).astype(x.dtype),
            values(8, 6),
            steps[0],
        ),
    }


def long_sums(rng):
    def op(x, step, zero_point, grad_scale=1.0):
        return lsq(x, step, zero_point, qmin=-4, qmax=3, axis=0, grad_scale=grad_scale)

    steps, by_factor = np.abs(normal(rng, 320)) + 0.1, jax.vmap(op, (None, None, None, 0))
    return {
        "vmap": (jax.vmap(op, (0, None, None)), normal(rng, (512, 320, 3)), steps, steps),
        "scalar-step": (op, normal(rng, (2**19, 2)), steps[0], normal(rng, 2**19)),
        "factors": (by_factor, normal(rng, (320, 3)), steps, steps, normal(rng, 512)),
    }


ENTRY = Entry(
    sources=["jax_ops/_ops/lsq", "csrc/lsq"],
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
