"""Building an octree, and interpolating in it."""

import functools
import warnings
from typing import Any

import jax
import numpy as np

import jax_ops
from benchmarks import peers, scans
from benchmarks.results import Work
from benchmarks.scans import DEPTH
from benchmarks.workload import (
    Contestant,
    Disagreement,
    Peers,
    Role,
    Workload,
    memory_bound,
    normal,
    training_steps,
)


def _check_tables(theirs: Any, ours: jax_ops.Octree) -> None:
    for depth in range(1, DEPTH + 1):
        if not np.array_equal(theirs.neighs[depth], ours.neighbors(depth)):
            raise Disagreement(f"its table at depth {depth} is another")


def building(scan: str = "kinect_bottles", size: float = 1) -> Workload:
    name, points = scans.load(scan)
    clouds = scans.resized(points, size)
    ours = Contestant("jax_ops", Role.OURS, (clouds, DEPTH), jax_ops.build_octree, jit=False)

    def in_ocnn(_: Any) -> Peers:
        peer = functools.partial(Contestant, check=_check_tables, jit=False)
        return [peer("ocnn", Role.PEER, (clouds, DEPTH), peers.ocnn_octree)]

    count = sum(map(len, clouds))
    about = f"{name}, {count} points, depth {DEPTH}, with all neighbour tables, on the host"
    work = Work("point", count, count)
    return Workload(about, [ours], 12 * count, work, lambda: peers.using("ocnn", in_ocnn))


def interpolation(dtype: str, channels: int, size: float = 1) -> Workload:
    name, points = scans.load()
    clouds = scans.resized(points, size)
    tree = jax_ops.build_octree(clouds, DEPTH)
    queries = scans.queries(*clouds)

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
    "octree-interpolate": lambda dtype: interpolation(dtype, 64),
}
SWEEP = {"octree-build": lambda dtype, size: building(size=size)}
GPU = {"octree-interpolate": lambda dtype, size: interpolation(dtype, 64, 16 * size)}
