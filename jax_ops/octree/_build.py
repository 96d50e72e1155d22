"""`build_octree`: checks point clouds, in each form that users have them, and joins them."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ops._checks import ArrayOrList, Checks, is_sequence
from jax_ops.octree import _capacity, _points
from jax_ops.octree._capacity import Capacity
from jax_ops.octree._levels import Clouds, build_arrays
from jax_ops.octree._tree import Octree, freeze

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

    Examples:
        >>> tree = jax_ops.build_octree([[0.1, 0.2, 0.3], [0.9, 0.9, 0.9]], depth=3)
        >>> tree.num_rows(3), tree.coords(3, nonempty=True).tolist()
        (16, [[4, 4, 5], [7, 7, 7]])
    """
    depth, full_depth = _capacity.parse_depths(_check, depth, full_depth)
    cloud, lengths = _join_clouds(points)
    normals = _join_values("normals", normals, lengths, len(cloud), 3)
    features = _join_values("features", features, lengths, len(cloud), "C")
    ids, implied = _parse_ids(batch_id, lengths, len(cloud))
    batch_size = _capacity.parse_batch_size(
        _check, batch_size, implied, capacity, depth, full_depth
    )
    _check_inside_cube(cloud)
    clouds = Clouds(cloud, ids, batch_size, normals, features)
    arrays = build_arrays(_check, clouds, depth, full_depth, capacity)
    return freeze(Octree(depth, full_depth, batch_size, *arrays))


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


def _check_inside_cube(cloud: np.ndarray) -> None:
    if not (cloud.min(initial=0) >= -1 and cloud.max(initial=0) <= 1):
        bad = np.count_nonzero(~(np.abs(cloud) <= 1).all(1))
        expected = "be finite and in [-1, 1] (see jax_ops.octree.normalize_points)"
        _check.refuse("points", expected, f"{bad} of {len(cloud)} that are not")
