"""Checks point clouds and hands them to the native octree builder."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._checks import ArrayOrList, Checks, is_sequence
from jax_ops._ffi.backends import host
from jax_ops.octree import _capacity, _points
from jax_ops.octree._capacity import Capacity, CapacityError
from jax_ops.octree._tree import Leaves, Level, Octree, freeze, refuse_stack

_check = Checks("build_octree")


def build_octree(
    points: ArrayOrList,
    depth: int,
    full_depth: int = 2,
    *,
    normals: ArrayOrList | None = None,
    features: ArrayOrList | None = None,
    batch_id: ArrayOrList | None = None,
    batch_size: int | None = None,
    capacity: Capacity | None = None,
) -> Octree:
    """Builds the octree of a batch of clouds on the host, without the GIL or a JAX backend.

    Args:
        points: `(P, 3)` in [-1, 1], or a list of such clouds. See `normalize_points`.
        depth: The finest depth, from 1 to 16. It has `2**depth` cells a side.
        full_depth: Down to this depth, every cell has a node.
        normals: `(P, 3)`, or a list as for `points`.
        features: `(P, C)`, or a list as for `points`.
        batch_id: `(P,)`, the cloud of each point, in any order. Not with a list.
        batch_size: The number of clouds. Defaults to what `capacity`, the list or the ids imply.
        capacity: Pads the rows to fixed counts, so that a jitted function compiles once.

    Raises:
        CapacityError: If the batch does not fit `capacity`.
    """
    depth, full_depth = _capacity.parse_depths(_check, depth, full_depth)
    cloud, lengths = _join_clouds(points)
    normals = _join_values("normals", normals, lengths, len(cloud), 3)
    features = _join_values("features", features, lengths, len(cloud), "C")
    ids, implied = _parse_ids(batch_id, lengths, len(cloud))
    batch_size = _parse_batch_size(batch_size, implied, capacity, depth, full_depth)
    _capacity.check_row_limit(_check, [batch_size * 8**level for level in range(full_depth + 1)])
    _check_inside_cube(cloud)

    builder = host.OctreeBuilder(cloud, ids, depth, full_depth, batch_size)
    counts = [(builder.nodes(level), builder.nonempty_nodes(level)) for level in range(depth + 1)]
    needed = [nonempty for _, nonempty in counts]
    nonempty = needed if capacity is None else _within_capacity(needed, capacity)
    rows = _capacity.all_rows(full_depth, batch_size, nonempty)
    _capacity.check_row_limit(_check, rows)
    _check_memory(rows, nonempty)

    levels = tuple(
        Level(*(np.empty(shape, np.int32) for shape in ((n, 4), (n,), (n, 27), (m,), (m, 27))))
        for n, m in zip(rows, nonempty, strict=True)
    )
    builder.fill(levels)

    def mean(values: np.ndarray | None, normalise: bool) -> np.ndarray | None:
        if values is None:
            return None
        means = np.empty((nonempty[-1], values.shape[1]), np.float32)
        builder.mean_values(values, values.shape[1], normalise, means)
        return means

    offsets = np.empty((nonempty[-1], 3), np.float32)
    builder.mean_offsets(offsets)
    leaves = Leaves(offsets, mean(normals, True), mean(features, False))
    return freeze(Octree(depth, full_depth, batch_size, np.array(counts, np.int32), levels, leaves))


def rebuild(octree: Octree, capacity: Capacity | None) -> Octree:
    """The leaves' centres make the same nodes, and their data carries over."""
    check, depth = Checks("Octree.with_capacity"), octree.depth
    refuse_stack(check, octree)
    _points.refuse_tracer(check, "the octree", octree.children(0))
    octree = jax.device_get(octree)
    count = int(octree.num_nodes(depth, True))
    try:
        # A larger capacity brings further, empty clouds.
        size = max(octree.batch_size, getattr(capacity, "batch_size", 0))
        tree = build_octree(
            (octree.coords(depth, True)[:count] + 0.5) * 2.0 ** (1 - depth) - 1,
            depth,
            octree.full_depth,
            batch_id=octree.batch_id(depth, True)[:count],
            batch_size=size,
            capacity=capacity,
        )
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace(_check.op, check.op, 1)) from None
    margins = (0, tree.num_rows(depth, True) - count), (0, 0)
    leaves = jax.tree.map(lambda values: np.pad(values[:count], margins), octree._leaves)
    return freeze(dataclasses.replace(tree, _leaves=leaves))


def _join_clouds(points: Any) -> tuple[np.ndarray, list[int] | None]:
    """All points, and each cloud's count if they came as a list of clouds."""

    def is_cloud(item: Any) -> bool:
        return is_sequence(item) and (len(item) == 0 or is_sequence(item[0]))

    if not isinstance(points, list | tuple) or (points and not is_cloud(points[0])):
        return _points.parse_cloud(_check, "points", points, np.float32), None
    clouds = [
        _points.parse_cloud(_check, f"points[{index}]", cloud, np.float32)
        for index, cloud in enumerate(points)
    ]
    return np.concatenate([np.empty((0, 3), np.float32), *clouds]), list(map(len, clouds))


def _join_values(
    name: str, values: Any, lengths: list[int] | None, total: int, channels: int | str
) -> np.ndarray | None:
    if values is None:
        return None
    if lengths is None:
        parts = {name: (values, total)}
    elif isinstance(values, list | tuple) and len(values) == len(lengths):
        parts = {f"{name}[{i}]": part for i, part in enumerate(zip(values, lengths, strict=True))}
    else:
        got = f"{len(values)} arrays" if isinstance(values, list | tuple) else type(values).__name__
        _check.refuse(name, f"be a list of {len(lengths)} arrays, like points", got)
    arrays = []
    for label, (part, length) in parts.items():
        array = _points.host_array(_check, label, part, np.float32)
        if length or array.shape != (0,):  # An empty list tells no channel count.
            _check.shape(label, array, length, channels, why="to match the points")
            channels = array.shape[1]
            arrays.append(array)
    if not arrays:
        return np.empty((0, channels if isinstance(channels, int) else 0), np.float32)
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _parse_ids(batch_id: Any, lengths: list[int] | None, total: int) -> tuple[np.ndarray, int]:
    """Each point's cloud, and the batch size that this implies."""
    if lengths is not None:
        if batch_id is not None:
            _check.refuse("batch_id", "be None when points is a list", type(batch_id).__name__)
        return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths), len(lengths)
    if batch_id is None:
        return np.zeros(total, np.int32), 1
    _points.refuse_tracer(_check, "batch_id", batch_id)
    ids = np.asarray(_check.array("batch_id", batch_id))
    _check.shape("batch_id", ids, total, why="to match the points")
    if total and not jnp.issubdtype(ids.dtype, jnp.integer):
        _check.refuse("batch_id", "have an integer dtype", ids.dtype, TypeError)
    low, high = int(ids.min(initial=0)), int(ids.max(initial=0))
    if low < 0 or high >= _capacity.MAX_BATCH_SIZE:
        expected = f"be from 0 to {_capacity.MAX_BATCH_SIZE - 1}"
        _check.refuse("batch_id", expected, low if low < 0 else high)
    return np.ascontiguousarray(ids, np.int32), high + 1 if total else 0


def _parse_batch_size(
    batch_size: Any, implied: int, capacity: Any, depth: int, full_depth: int
) -> int:
    given = max(implied, 1) if batch_size is None else batch_size
    size = _check.integer("batch_size", given, 0, _capacity.MAX_BATCH_SIZE)
    if size < implied:
        _check.refuse("batch_size", f"be at least {implied}, to hold every cloud", size)
    if capacity is None:
        return size
    if not isinstance(capacity, Capacity):
        _check.refuse("capacity", "be a Capacity", type(capacity).__name__, TypeError)
    if (capacity.depth, capacity.full_depth) != (depth, full_depth):
        expected = f"have depth {depth} and full_depth {full_depth}"
        _check.refuse("capacity", expected, f"{capacity.depth} and {capacity.full_depth}")
    if size > capacity.batch_size:
        raise CapacityError(
            f"build_octree: depth 0 needs {size} clouds, but the capacity is {capacity.batch_size}"
        )
    if batch_size is not None and size != capacity.batch_size:
        _check.refuse("batch_size", f"be the capacity's, {capacity.batch_size}", size)
    return capacity.batch_size


def _check_inside_cube(cloud: np.ndarray) -> None:
    if not (cloud.min(initial=0) >= -1 and cloud.max(initial=0) <= 1):
        bad = np.count_nonzero(~(np.abs(cloud) <= 1).all(1))
        expected = "be finite and in [-1, 1] (see jax_ops.octree.normalize_points)"
        _check.refuse("points", expected, f"{bad} of {len(cloud)} that are not")


def _within_capacity(needed: Sequence[int], capacity: Capacity) -> Sequence[int]:
    for level, (need, room) in enumerate(zip(needed, capacity.nonempty, strict=True)):
        if need > room:
            raise CapacityError(
                f"build_octree: depth {level} needs {need} non-empty rows, "
                f"but the capacity is {room}"
            )
    return capacity.nonempty


def _check_memory(rows: Sequence[int], nonempty: Sequence[int]) -> None:
    # The system may grant more than it has, and then kill the process that fills it.
    needed = 4 * (32 * sum(rows) + 28 * sum(nonempty))
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        expected = f"give an octree that fits in the machine's {present / 1e9:.0f} GB"
        _check.refuse("depth, full_depth and capacity", expected, f"one of {needed / 1e9:.0f} GB")
