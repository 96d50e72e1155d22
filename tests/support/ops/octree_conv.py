"""Convolution and its transpose on an octree."""

import math

import jax
import numpy as np

from jax_ops import build_octree, octree_conv, octree_deconv
from jax_ops.octree import stack
from tests.support import stored_inputs as stored
from tests.support.arrays import f64, normal, wide
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.kernels import WIDE_LOAD
from tests.support.octrees import FULL, PADDED, TREE, clouds, table_from_cells
from tests.support.ops.sparse_conv import FREE_AXES, KERNELS
from tests.support.ops.sparse_conv import reference as sparse_reference
from tests.support.sharding import Layout
from tests.support.stored_inputs import four_of, values


def make_case(transposed, extents, stride, nonempty, groups=1, tree=TREE, fine=3, widths=(3, 2)):
    """`widths` are a group's channels at the fine depth, and at the coarse one."""
    channels = [width * groups for width in widths]
    depth = fine - (stride - 1) * transposed

    def make(rng, dtype):
        x = normal(rng, (tree.num_rows(depth, nonempty), channels[transposed]), dtype)
        x[~tree.mask(depth, nonempty)] = np.nan
        weight = normal(rng, (math.prod(extents), channels[0] // groups, channels[1]), wide(dtype))
        return x, weight, normal(rng, channels[not transposed], wide(dtype))

    def reference(x, weight, bias):
        table, live = table_from_cells(tree, fine, extents, stride, nonempty)
        biased = tree.mask(fine, nonempty) if transposed else live
        blocks = np.kron(np.eye(groups), np.ones(widths))
        dense = np.tile(weight, (1, groups, 1)) * blocks
        if transposed:
            y, _ = sparse_reference(np.zeros((len(biased), channels[0])), dense, table)[1](f64(x))
        else:
            y, _ = sparse_reference(x, dense, table)

        def vjp(dy):
            if transposed:
                dx, back = sparse_reference(dy, dense, table)
                _, ddense = back(f64(x))
            else:
                dx, ddense = sparse_reference(x, dense, table)[1](dy)
            dweight = (ddense * blocks).reshape(len(weight), groups, widths[0], -1).sum(1)
            return dx, dweight, dy[biased].sum(0)

        return y + biased[:, None] * f64(bias), vjp

    def op(x, weight, bias, implementation):
        options = {"kernel_size": extents, "stride": stride, "nonempty": nonempty, "groups": groups}
        options |= {"bias": bias, "precision": "highest", "implementation": implementation}
        return (octree_deconv if transposed else octree_conv)(x, weight, tree, depth, **options)

    prefix = "narrow" if groups >= 8 else "sparse"
    kernels = *(name.replace("sparse", prefix) for name in KERNELS), KERNELS[2]  # For the bias.
    free = FREE_AXES | {
        name.replace("sparse", "narrow"): {(buffer, -3) for buffer, _ in axes}
        for name, axes in FREE_AXES.items()
    }
    return Case(
        op, make, reference, (0, 1, 2), kernels, free_axes=free, symbolic=(1,) * (groups == 1)
    )


def make_layout(function, depth, taps, nonempty, **options):
    def make(rng, members, _):
        trees = stack(build_octree(clouds(n % 4), 3, 1, capacity=PADDED) for n in range(members))
        x = normal(rng, (members, trees.num_rows(depth, nonempty), 4))
        return x, normal(rng, (taps, 4, 4)), normal(rng, 4), trees

    def op(*arrays, implementation):
        def member(x, weight, bias, tree):
            chosen = {"nonempty": nonempty, "implementation": implementation, **options}
            return function(x, weight, tree, depth, bias=bias, precision="highest", **chosen)

        return jax.vmap(member, (0, None, None, 0))(*arrays)

    return Layout(op, make, "i,,,i->i", shared_gradients=2)


PTX = [("GatherNarrow", 4, [WIDE_LOAD]), ("SumNarrow", 4, [WIDE_LOAD])]


CASES = {
    "conv": make_case(False, (3, 3, 3), 1, True),
    "deconv": make_case(True, (2, 2, 2), 2, False),
    "narrow-groups": make_case(False, (3, 1, 2), 2, True, groups=9, widths=(2, 3)),
}
EDGES = {
    "depthwise": make_case(False, (3, 3, 3), 1, False, 168, widths=(1, 1)),
    "depthwise-deconv": make_case(True, (3, 3, 3), 2, False, 5, widths=(1, 1)),
    "narrow-many-rows": make_case(False, (3, 2, 1), 1, False, 24, FULL, widths=(4, 2)),
    "narrow-no-points": make_case(True, (2, 2, 2), 2, True, 8, build_octree([[]], 3, 2)),
    "wide-groups": make_case(False, (3, 1, 1), 1, True, 3, widths=(16, 17)),
    "conv-all-nodes": make_case(False, (3, 1, 3), 1, False),
    "conv-5": make_case(False, (5, 5, 5), 1, True),
    "deconv-7": make_case(True, (7, 7, 7), 1, False, fine=2, widths=(2, 2)),
    "conv-5-7-2-stride-2": make_case(False, (5, 7, 2), 2, True, groups=8, widths=(1, 1)),
    "conv-stride-2": make_case(False, (3, 3, 3), 2, False),
    "conv-groups": make_case(False, (2, 2, 2), 2, True, groups=3),
    "deconv-symmetric": make_case(True, (3, 3, 3), 1, True),
    "deconv-groups": make_case(True, (3, 2, 1), 1, False, groups=2),
    "deconv-stride-2": make_case(True, (3, 3, 3), 2, True),
    "to-the-roots": make_case(False, (2, 2, 2), 2, False, fine=1),
    "deconv-few-rows": make_case(True, (3, 3, 3), 1, True, fine=1),
    "1-to-17-channels": make_case(False, (3, 3, 3), 1, False, widths=(1, 17)),
    "17-to-3-channels": make_case(False, (3, 3, 3), 1, True, widths=(17, 3)),
    "no-points": make_case(False, (3, 3, 3), 1, True, tree=build_octree([[]], 3, 1)),
    "no-points-stride-2": make_case(True, (2, 2, 2), 2, False, tree=build_octree([[]], 3, 2)),
}
LAYOUTS = {
    "conv": make_layout(octree_conv, 3, 27, True, stride=2),
    "deconv": make_layout(octree_deconv, 2, 8, False, kernel_size=2, stride=2),
}
LARGES = {
    "full-grid": make_case(False, (3, 3, 3), 1, False, tree=build_octree([[]], 5, 5), fine=5),
    "depthwise": make_case(False, (3, 3, 3), 1, False, 96, build_octree([[]], 5, 5), 5, (1, 1)),
}
GRID = build_octree([[]], 4, 4)
PLANS = {
    "dense": make_case(False, (3, 1, 3), 1, False, tree=GRID, fine=4),
    "depthwise": make_case(False, (3, 1, 3), 1, False, 40, GRID, 4, (1, 1)),
}


def random_case(draw):
    tree, usual = draw.octree(), draw.flag()
    return make_case(
        transposed=draw.flag(),
        extents=tuple(draw.one_of(1, 2, 3, 3, 5, 7) for _ in range(3)),
        stride=draw.size(2, 1),
        nonempty=draw.flag(),
        groups=draw.one_of(1, 1, 2, 3, 19),
        tree=tree,
        fine=draw.size(tree.depth, 1),
        widths=draw.one_of((1, 1), (1, 2), (4, 4))
        if usual
        else (draw.size(18, 1), draw.size(18, 1)),
    )


def programs():
    def convolve(x, weight, bias):
        return octree_conv(x, weight, stored.TREE, 3, nonempty=True, bias=bias, precision="highest")

    def depthwise(x, weight):
        return octree_deconv(x, weight, stored.TREE, 1, kernel_size=2, stride=2, groups=8)

    return {
        "octree_conv": four_of(convolve, stored.rows(3, 3, True), values(27, 3, 2), values(2)),
        "octree_deconv_depthwise": four_of(depthwise, stored.rows(1, 8), values(8, 1, 8)),
    }


def long_sums(rng):
    tree = build_octree(rng.uniform(-1, 1, (5000, 3)), 4)

    def convolve(x, weight, bias):
        return octree_conv(x, weight, tree, 2, bias=bias)

    arguments = normal(rng, (256, 64, 8)), normal(rng, (27, 8, 8)), normal(rng, 8)
    return {"vmap": (jax.vmap(convolve, (0, None, None)), *arguments)}


ENTRY = Entry(
    sources=[
        "jax_ops/octree/_ops/conv.py",
        "jax_ops/octree/_ops/features.py",
        "jax_ops/octree/_tree/tables.py",
        "jax_ops/_ops/sparse_conv.py",
        "jax_ops/_core/row_moves.py",
        "csrc/sparse_conv",
        "tests/support/ops/sparse_conv.py",
        "tests/support/octrees.py",
    ],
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
