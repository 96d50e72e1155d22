"""Building an octree and its tables, and interpolating in it."""

import functools
import warnings
from typing import Any

import jax
import numpy as np

import jax_ops
from benchmarks.harness import peers
from benchmarks.harness.results import Work
from benchmarks.harness.workload import (
    Contestant,
    Disagreement,
    Peers,
    Role,
    Workload,
    memory_bound,
    normal,
    training_steps,
)
from benchmarks.ops import _scans
from benchmarks.ops._scans import DEPTH


def _check_tables(theirs: Any, ours: jax_ops.Octree) -> None:
    for depth in range(1, DEPTH + 1):
        if not np.array_equal(theirs.neighs[depth], ours.neighbors(depth)[: ours.num_nodes(depth)]):
            raise Disagreement(f"its table at depth {depth} is another")


def building(scan: str = "kinect_bottles", size: float = 1, in_jit: bool = False) -> Workload:
    name, points = _scans.load(scan)
    clouds = _scans.resized(points, size)
    ours = Contestant("jax_ops", Role.OURS, (clouds, DEPTH), jax_ops.build_octree, jit=False)
    count = sum(map(len, clouds))
    if in_jit:
        capacity = jax_ops.octree.plan_capacity([jax_ops.build_octree(clouds, DEPTH)])
        ours = Contestant(
            "jax_ops",
            Role.OURS,
            [jax.device_put(jax_ops.octree.pad_points(clouds, count))],
            lambda points: jax_ops.octree.build_in_jit(points, capacity)[0],
        )

    def in_ocnn(_: Any) -> Peers:
        peer = functools.partial(Contestant, check=_check_tables, jit=False)
        return [peer("ocnn", Role.PEER, (clouds, DEPTH), peers.ocnn_octree)]

    where = "under jit, with the default headroom" if in_jit else "on the host"
    about = f"{name}, {count} points, depth {DEPTH}, with all neighbour tables, {where}"
    work = Work("point", count, count)
    return Workload(about, [ours], 12 * count, work, lambda: peers.using("ocnn", in_ocnn))


def wide_table(dtype: str, channels: int = 32) -> Workload:
    """A tree does not store it, so each call of a 5x5x5 convolution computes it."""
    name, points = _scans.load()
    tree = jax.device_put(jax_ops.build_octree(points, DEPTH))

    def table(tree: jax_ops.Octree) -> Any:
        return tree.neighbors(DEPTH, 5, nonempty=True)

    x = normal(0, (tree.num_rows(DEPTH, True), channels), dtype)
    operands = x, normal(1, (125, channels, channels), dtype), table(tree)
    contestants = [
        Contestant("jax_ops", Role.OURS, [tree], table),
        Contestant("its convolution", Role.VARIANT, operands, jax_ops.sparse_conv, check=None),
    ]
    return Workload(f"{name}, {len(x)} non-empty rows, {channels} channels", contestants, x.nbytes)


def interpolation(dtype: str, channels: int, size: float = 1) -> Workload:
    name, points = _scans.load()
    clouds = _scans.resized(points, size)
    tree = jax_ops.build_octree(clouds, DEPTH)
    queries = _scans.queries(*clouds)

    def op(x: jax.Array, tree: jax_ops.Octree, queries: jax.Array, **options: Any) -> jax.Array:
        return jax_ops.octree.interpolate(x, tree, DEPTH, points=queries, nonempty=True, **options)

    x = normal(0, (tree.num_rows(DEPTH, True), channels), dtype)
    steps = training_steps(op, {}, [x], jax.device_put((tree, queries)))

    def in_ocnn(ocnn: Any) -> Peers:
        theirs, places = (
            peers.ocnn_octree(clouds, DEPTH, on=peers.device()),
            peers.tensor(queries),
        )
        layer = ocnn.nn.OctreeInterp("linear", nempty=True)

        def interpolate(x: Any) -> Any:
            with warnings.catch_warnings(action="ignore"):  # torch's, about sparse matrices.
                return layer(x, theirs, DEPTH, places.clone())  # It scales the points in place.

        dy = peers.tensor(steps[0].arguments[0])
        return [peers.torch_step("ocnn", interpolate, dy, [peers.tensor(x)])]

    about = f"{name}, depth {DEPTH}, {channels} channels, {len(queries)} points"
    return memory_bound(about, steps, lambda: peers.using("ocnn", in_ocnn))


STANDARD = {"octree-build": lambda _: building()}
NEIGHBOURS = {
    "octree-build-room": lambda _: building("room_scan1"),
    "octree-build-in-jit": lambda _: building(in_jit=True),
    "octree-build-in-jit-room": lambda _: building("room_scan1", in_jit=True),
    "octree-table-5": wide_table,
    "octree-interpolate": lambda dtype: interpolation(dtype, 64),
}
SWEEP = {"octree-build": lambda dtype, size: building(size=size)}
GPU = {"octree-interpolate": lambda dtype, size: interpolation(dtype, 64, 16 * size)}
