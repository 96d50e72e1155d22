"""Building on the host: checks points or voxels, in each form that users have, and joins them."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ops.octree._tree.points import host_array, parse_cloud, refuse_tracer
from jax_ops.octree._tree.capacity import MAX_BATCH_SIZE, MAX_DEPTH, parse_batch_size, parse_capacity, parse_depths
from jax_ops._core.checks import ArrayOrList, Checks, is_sequence
from jax_ops.octree._tree.capacity import Capacity
from jax_ops.octree._tree.levels import Clouds, build_arrays
from jax_ops.octree._tree.tree import Octree, freeze, refuse_borrowed_cube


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

    Examples:
        >>> tree = jax_ops.build_octree([[0.1, 0.2, 0.3], [0.9, 0.9, 0.9]], depth=3)
        >>> tree.num_rows(3), tree.coords(3, nonempty=True).tolist()
        (16, [[4, 4, 5], [7, 7, 7]])
    """
    check = Checks("build_octree")
    depths = parse_depths(check, depth, full_depth)
    cloud, lengths = _join_clouds(check, "points", points)
    _check_inside_cube(check, cloud)
    return _build(check, cloud, lengths, depths, normals, features, batch_id, batch_size, capacity)


def build_from_voxels(
    coords: ArrayOrList,
    depth: int | None = None,
    full_depth: int | None = None,
    *,
    features: ArrayOrList | None = None,
    batch_id: ArrayOrList | None = None,
    batch_size: int | None = None,
    capacity: Capacity | None = None,
) -> Octree:
    """Builds the octree whose finest cells are these voxels, unscaled, on the host.

    The octree sorts them: `search` finds each one's row, and `input_features("F")` has their
    features in that order. Those of a repeated voxel are averaged.

    Args:
        coords: `(P, 3)` whole numbers from 0 to `2**depth - 1`, or a list of such clouds.
        depth: The finest depth. Defaults to the capacity's, or else to the least that holds the
            voxels and is no less than `full_depth`. Counted from `octree.depth`, a cloud's results
            are the same in any batch; what a larger batch mate would change asks for `depth`.
        full_depth: Down to this depth, every cell has a node. Defaults to the capacity's, or else
            to 0, where only occupied cells are non-empty, as in spconv.
        features: `(P, C)`, or a list as for `coords`.
        batch_id: `(P,)`, the cloud of each voxel, in any order. Not with a list.
        batch_size: The number of clouds. Defaults to what `capacity`, the list or the ids imply.
        capacity: Pads the rows to fixed counts, so that a jitted function compiles once.

    Raises:
        CapacityError: If the batch does not fit `capacity`.

    Examples:
        >>> tree = jax_ops.octree.build_from_voxels([[20, 0, 3], [1, 2, 3]])
        >>> tree.depth, tree.coords(5, nonempty=True).tolist()
        (5, [[1, 2, 3], [20, 0, 3]])
    """
    check = Checks("build_from_voxels")
    cells, lengths = _join_clouds(check, "coords", coords)
    if not _are_voxels(cells):
        expected = "be whole numbers, none below 0 (subtract the least, or see build_octree)"
        check.refuse("coords", expected, f"values from {cells.min()} to {cells.max()}")
    highest = int(cells.max(initial=0))
    if capacity is not None:
        capacity = parse_capacity(check, capacity)
        depth = capacity.depth if depth is None else depth
    if full_depth is None:
        full_depth = 0 if capacity is None else capacity.full_depth
    follows_voxels = depth is None
    if follows_voxels:
        least = max(highest.bit_length(), check.integer("full_depth", full_depth, 0), 1)
        depth = min(least, MAX_DEPTH)
    depths = parse_depths(check, depth, full_depth)
    if highest >= 2 ** depths[0]:
        check.refuse("coords", f"be below {2 ** depths[0]} at depth {depth}", highest)
    centres = (cells + 0.5) * 2.0 ** (1 - depths[0]) - 1  # These are exact in float32.
    tree = _build(check, centres, lengths, depths, None, features, batch_id, batch_size, capacity)
    if follows_voxels:
        tree = dataclasses.replace(tree, _borrowed=tree.depth - _least_own_depth(tree))
        if tree.full_depth:
            refuse_borrowed_cube(check, tree, f"the cells of full_depth={tree.full_depth}")
    return tree


def _least_own_depth(tree: Octree) -> int:
    """The depth that the smallest cloud with any voxels would get by itself."""
    highest = np.full(tree.batch_size, -1, np.int32)
    np.maximum.at(highest, tree.batch_id(tree.depth, True), tree.coords(tree.depth, True).max(1))
    smallest = int(highest[highest >= 0].min(initial=2**tree.depth - 1))
    return max(smallest.bit_length(), tree.full_depth, 1)


def _build(
    check: Checks,
    cloud: np.ndarray,
    lengths: list[int] | None,
    depths: tuple[int, int],
    normals: Any,
    features: Any,
    batch_id: Any,
    batch_size: Any,
    capacity: Any,
) -> Octree:
    normals = _join_values(check, "normals", normals, lengths, len(cloud), 3)
    features = _join_values(check, "features", features, lengths, len(cloud), "C")
    ids, implied = _parse_ids(check, batch_id, lengths, len(cloud))
    batch_size = parse_batch_size(check, batch_size, implied, capacity, *depths)
    clouds = Clouds(cloud, ids, batch_size, normals, features)
    counts, levels, leaves = build_arrays(check, clouds, *depths, capacity)
    return freeze(Octree(*depths, batch_size, counts, levels, leaves))


def _are_voxels(cells: np.ndarray) -> bool:
    return bool((np.isfinite(cells) & (cells >= 0) & (cells == np.floor(cells))).all())


def _join_clouds(check: Checks, name: str, points: Any) -> tuple[np.ndarray, list[int] | None]:
    """All points, and each cloud's count if they came as a list of clouds."""

    def is_cloud(item: Any) -> bool:
        return is_sequence(item) and (len(item) == 0 or is_sequence(item[0]))

    if not isinstance(points, list | tuple) or (points and not is_cloud(points[0])):
        return parse_cloud(check, name, points, np.float32), None
    clouds = [
        parse_cloud(check, f"{name}[{index}]", cloud, np.float32)
        for index, cloud in enumerate(points)
    ]
    return np.concatenate([np.empty((0, 3), np.float32), *clouds]), list(map(len, clouds))


def _join_values(
    check: Checks,
    name: str,
    values: Any,
    lengths: list[int] | None,
    total: int,
    channels: int | str,
) -> np.ndarray | None:
    if values is None:
        return None
    if lengths is None:
        parts = {name: (values, total)}
    elif isinstance(values, list | tuple) and len(values) == len(lengths):
        parts = {f"{name}[{i}]": part for i, part in enumerate(zip(values, lengths, strict=True))}
    else:
        got = f"{len(values)} arrays" if isinstance(values, list | tuple) else type(values).__name__
        check.refuse(name, f"be a list of {len(lengths)} arrays, like points", got)
    arrays = []
    for label, (part, length) in parts.items():
        array = host_array(check, label, part, np.float32)
        if length or array.shape != (0,):  # An empty list tells no channel count.
            check.shape(label, array, length, channels, why="to match the points")
            channels = array.shape[1]
            arrays.append(array)
    if not arrays:
        return np.empty((0, channels if isinstance(channels, int) else 0), np.float32)
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _parse_ids(
    check: Checks, batch_id: Any, lengths: list[int] | None, total: int
) -> tuple[np.ndarray, int]:
    """Each point's cloud, and the batch size that this implies."""
    if lengths is not None:
        if batch_id is not None:
            check.refuse("batch_id", "be None when points is a list", type(batch_id).__name__)
        return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths), len(lengths)
    if batch_id is None:
        return np.zeros(total, np.int32), 1
    refuse_tracer(check, "batch_id", batch_id)
    ids = np.asarray(check.array("batch_id", batch_id))
    check.shape("batch_id", ids, total, why="to match the points")
    if total and not jnp.issubdtype(ids.dtype, jnp.integer):
        check.refuse("batch_id", "have an integer dtype", ids.dtype, TypeError)
    low, high = int(ids.min(initial=0)), int(ids.max(initial=0))
    if low < 0 or high >= MAX_BATCH_SIZE:
        expected = f"be from 0 to {MAX_BATCH_SIZE - 1}"
        check.refuse("batch_id", expected, low if low < 0 else high)
    return np.ascontiguousarray(ids, np.int32), high + 1 if total else 0


def _check_inside_cube(check: Checks, cloud: np.ndarray) -> None:
    if not (cloud.min(initial=0) >= -1 and cloud.max(initial=0) <= 1):
        bad = np.count_nonzero(~(np.abs(cloud) <= 1).all(1))
        # Scaling voxels into the cube would tear neighbours apart.
        remedy = "build_from_voxels" if _are_voxels(np.abs(cloud)) else "normalize_points"
        expected = f"be finite and in [-1, 1] (see jax_ops.octree.{remedy})"
        check.refuse("points", expected, f"{bad} of {len(cloud)} that are not")
