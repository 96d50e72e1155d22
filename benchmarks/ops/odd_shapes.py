"""Seeded shapes that no kernel was tuned for, each also ten times as large, to look for cliffs.

A shape's elements are shared out among its axes very unevenly, so most are tall, wide or thin.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks.harness.results import Work
from benchmarks.harness.workload import Workload, normal, training_steps

_SHAPES_OF_A_KIND = 6
Random = np.random.Generator


def _extents(rng: Random, total: float, count: int, size: float) -> list[int]:
    """So many numbers with about that product. The largest is then multiplied by `size`."""
    extents = np.round(total ** rng.dirichlet([0.4] * count)).astype(int).tolist()
    longest = np.argmax(extents)
    extents[longest] = max(round(extents[longest] * size), 1)
    return extents


def _workload(
    about: str, op: Callable[..., jax.Array], parameters: Any, constants: Any = ()
) -> Workload:
    """Its work is the bytes of the arguments and the result."""
    steps = training_steps(op, {}, parameters, constants)
    moved = sum(array.nbytes for array in jax.tree.leaves(steps[0].arguments))
    return Workload(about, steps, parameters[0].nbytes, Work("B", moved, 2 * moved))


def _dropout(dtype: str, rng: Random, size: float) -> Workload:
    shape, key_axis = _extents(rng, 1e6, 2, size), [0, None][rng.integers(2)]
    keys = jax.random.key_data(jax.random.split(jax.random.key(0), shape[0]))

    def op(x: jax.Array, keys: jax.Array, implementation: Any = "auto") -> jax.Array:
        drop = functools.partial(jax_ops.dropout, rate=0.3, implementation=implementation)
        return jax.vmap(drop, (key_axis, 0))(keys, x)

    keying = "a key each" if key_axis == 0 else "one key"
    about = f"vmap over the rows of x {tuple(shape)}, with {keying}"
    return _workload(about, op, [normal(0, shape, dtype)], [keys if key_axis == 0 else keys[0]])


def _lsq(dtype: str, rng: Random, size: float) -> Workload:
    shape, axis = _extents(rng, 1e6, 4, size), [None, 0, 1, 2][rng.integers(4)]
    steps = jnp.full(shape[:1] if axis is None else (shape[0], shape[1 + axis]), 0.25)

    def op(x: jax.Array, steps: jax.Array, implementation: Any = "auto") -> jax.Array:
        options: Any = {"qmin": -8, "qmax": 7, "axis": axis, "implementation": implementation}
        return jax.vmap(lambda x, step: jax_ops.lsq(x, step, **options))(x, steps)

    about = f"vmap over x {tuple(shape)}, with steps along axis {axis} of each member"
    return _workload(about, op, [normal(0, shape, dtype), steps])


def _group_norm(dtype: str, rng: Random, size: float) -> Workload:
    images, pixels, groups, width = _extents(rng, 3e5, 4, size)
    shape = images, pixels + 2, groups * width  # A group of one value has no gradient to compare.
    op = functools.partial(jax_ops.group_norm_silu, num_groups=groups)
    vectors = (normal(seed, shape[-1:], "float32") for seed in (1, 2))
    return _workload(f"x {shape}, {groups} groups", op, [normal(0, shape, dtype), *vectors])


def _sparse_conv(dtype: str, rng: Random, size: float) -> Workload:
    outputs, taps, ins, outs = _extents(rng, 1e6, 4, size)
    rows = max(round(size * (1e6 / ins) ** rng.random()), 1)
    table = jnp.asarray(rng.integers(-rows, rows, (outputs, taps)), np.int32)
    arrays = normal(0, (rows, ins), dtype), normal(1, (taps, ins, outs), dtype)
    about = f"x {(rows, ins)}, a table {table.shape}, {outs} channels out"
    return _workload(about, jax_ops.sparse_conv, arrays, [table])


def _prroi(dtype: str, rng: Random, size: float) -> Workload:
    images, height, width, channels, boxes = _extents(rng, 2e5, 5, size)
    bins = rng.integers(1, 9, 2).tolist()
    layout: Any = ["NHWC", "NCHW"][rng.integers(2)]
    corner = rng.uniform(-0.5, [width - 1, height - 1], (images, boxes, 2))
    rois = np.concatenate([corner, corner + rng.uniform(1, 20, corner.shape)], -1)
    extents = {"N": images, "H": height, "W": width, "C": channels}
    x = normal(0, [extents[axis] for axis in layout], dtype)
    op = functools.partial(jax_ops.prroi_pool, output_size=bins, layout=layout)
    about = f"{layout} {x.shape}, {boxes} boxes an image, {bins[0]}x{bins[1]} bins"
    return _workload(about, op, [x, jnp.asarray(rois, np.float32)])


def _seeded(kind: Callable[..., Workload], seed: int, dtype: str, size: float) -> Workload:
    return kind(dtype, np.random.default_rng(seed), size)


_KINDS = {
    "dropout": _dropout,
    "lsq": _lsq,
    "groupnorm": _group_norm,
    "sparse-conv": _sparse_conv,
    "prroi": _prroi,
}
ODD = {
    f"{name}-{seed}": functools.partial(_seeded, kind, seed)
    for name, kind in _KINDS.items()
    for seed in range(_SHAPES_OF_A_KIND)
}
