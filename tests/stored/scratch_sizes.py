"""Seeded calls of the CUDA kernels, at the sizes of real models, and the scratch of each.

An exported program holds that size, so a later release may never ask for more.
"""

import copy
import json
import unittest.mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops._core.ffi import backends
from jax_ops._ops import sparse_conv
from jax_ops._ops.batch_norm import op as batch_norm_op
from jax_ops.octree._ops.blend import blend


def _programs(rng):
    """Functions, each with the shapes of its arguments. A table is made of zeros."""

    def size(most):
        count = int(most ** rng.random())
        return count if rng.random() < 0.5 else -(-count // 8) * 8

    rows, width, other, groups = size(10**6), size(600), size(600), size(32)
    taps, axis, bins = int(rng.choice([1, 8, 27])), [None, 0, 1, 2][rng.integers(4)], size(9)
    shape, narrow = (size(500), size(2000), size(2000)), size(16)

    def table():
        return jnp.zeros((rows // 2 + 1, taps), np.int32)

    yield (
        lambda x, step: jax_ops.lsq(x, step, qmin=-8, qmax=7, axis=axis),
        [shape, () if axis is None else (shape[axis],)],
    )
    yield lambda x: jax_ops.dropout(np.uint32([0, 0]), x, 0.1), [shape]
    yield (
        lambda x, scale: jax_ops.group_norm_silu(x, scale, scale, num_groups=groups),
        [(size(64), size(10**5), groups * narrow), (groups * narrow,)],
    )
    yield (
        lambda x, boxes: jax_ops.prroi_pool(x, boxes.astype(np.float32), bins),
        [(size(32), size(200), size(200), width), (size(2000), 5)],
    )
    yield lambda x, w: jax_ops.sparse_conv(x, w, table()), [(rows, width), (taps, width, other)]
    grouped = sparse_conv.Options("auto", None, rows, groups=groups)
    yield (
        lambda x, w: sparse_conv.convolve(x, w, table(), w[0, 0], table()[:, 0] == 0, grouped),
        [(rows, groups * narrow), (taps, narrow, groups * narrow)],
    )
    yield (
        lambda x, w: blend(x, w.astype(np.float32), table(), implementation="auto"),
        [(rows, width), (rows // 2 + 1, taps)],
    )
    norm = batch_norm_op.Options("auto", None, relu=True, has_residual=True)
    yield (
        lambda x, v: batch_norm_op.batch_norm(x, x[:, 0] > 0, v, v, x, None, 1e-5, options=norm)[0],
        [(rows, width), (width,)],
    )
    along, block = axis or 0, size(256)
    yield (
        lambda x, step: jax_ops.lsq(x, step, qmin=-8, qmax=7, axis=along, block_size=block),
        [shape, [-(-n // block) if index == along else n for index, n in enumerate(shape)]],
    )

    def block(x, scale, kernel):
        norm, conv = {"scale": scale, "bias": scale}, {"kernel": kernel}
        params = {"norm1": norm, "conv1": conv, "norm2": norm, "conv2": conv}
        dropping = {"dropout_rate": 0.1, "key": np.uint32([0, 0])}
        return jax_ops.resblock(x, params, epsilon=1e-5, num_groups=groups, **dropping)

    channels = groups * narrow
    yield (
        block,
        [(size(64), size(300), size(300), channels), (channels,), (3, 3, channels, channels)],
    )
    images, down, across = size(32), size(100), size(100)
    yield (
        lambda fine, coarse, boxes: jax_ops.prroi_pool_pyramid(
            [fine, coarse], boxes.astype(np.float32), bins, (1, 0.5)
        ),
        [(images, 2 * down, 2 * across, width), (images, down, across, width), (size(2000), 5)],
    )


def record():
    module, calls, rng = backends.BACKENDS["cuda"].module, [], np.random.default_rng(0)
    measure = module.scratch_bytes

    def note(*call):
        calls.append([*copy.deepcopy(call), measure(*call)])
        return calls[-1][-1]

    with unittest.mock.patch.object(module, "scratch_bytes", note):
        for dtype in ["float32", "bfloat16", "float16"] * 40:
            for function, shapes in _programs(rng):

                def step(*args, function=function):
                    y, vjp = jax.vjp(function, *args)
                    return y, vjp(y)

                if rng.random() < 0.25:  # Members of a vmap that share all but the data.
                    step = jax.vmap(step, (0, *[None] * len(shapes[1:])))
                    shapes[0] = 3, *shapes[0]
                traced = jax.jit(step).trace(*(jax.ShapeDtypeStruct(s, dtype) for s in shapes))
                traced.lower(lowering_platforms=("cuda",))
    return {"calls": np.frombuffer(json.dumps(calls).encode(), np.uint8)}
