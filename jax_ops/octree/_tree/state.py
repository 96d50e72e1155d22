"""Reads and checks the state in an octree's pickle."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import Checks
from jax_ops._stored.octrees import with_unsplit_nodes
from jax_ops.octree._tree.capacity import MAX_BATCH_SIZE, all_rows, parse_depths
from jax_ops.octree._tree.levels import Leaves, Level

# Format 2 is format 1 with None for each level's "neighbors". Only light trees use it.
_FORMATS = 1, 2
_KEYS = "depth", "full_depth", "batch_size", "counts", "levels", "leaves"


def read_state(state: Any) -> dict[str, Any]:
    """The fields of an `Octree`, from the state in its pickle."""
    version = state.get("format") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > _FORMATS[-1]:
        raise ValueError(
            f"Octree: this pickle has format {version}, and this release of jax_ops "
            f"reads formats up to {_FORMATS[-1]}. Upgrade jax_ops."
        )
    try:
        return _parse_state(Checks("Octree: this pickle is damaged, so build it again"), state)
    except TypeError as error:  # The fault is in the data, and not in an argument's type.
        raise ValueError(str(error)) from None


def _parse_state(check: Checks, state: Any) -> dict[str, Any]:
    _check_keys(check, "the state", state, ("format", *_KEYS))
    is_light = check.integer("format", state["format"], _FORMATS[0]) == 2
    depth, full_depth = parse_depths(check, state["depth"], state["full_depth"])
    batch_size = check.integer("batch_size", state["batch_size"], 0, MAX_BATCH_SIZE)
    counts = state["counts"]
    stacked = tuple(getattr(counts, "shape", ()))[:-2]
    _check_array(check, "counts", counts, np.int32, *stacked, depth + 1, 2)

    levels = state["levels"]
    if not isinstance(levels, list | tuple) or len(levels) != depth + 1:
        got = f"one of {len(levels)}" if isinstance(levels, list | tuple) else type(levels).__name__
        check.refuse("levels", f"be a list of depth + 1 = {depth + 1}", got)
    for index, level in enumerate(levels):
        _check_keys(check, f"levels[{index}]", level, Level._fields)
        name = f"levels[{index}]['nonempty_rows']"
        _check_array(check, name, level["nonempty_rows"], np.int32, *stacked, "rows")
    nonempty = [level["nonempty_rows"].shape[-1] for level in levels]
    rows = all_rows(full_depth, batch_size, nonempty)
    for index, level in enumerate(levels):
        shapes = Level.shapes(rows[index], nonempty[index])
        for field, shape in zip(Level._fields, shapes, strict=True):
            name = f"levels[{index}][{field!r}]"
            if not (is_light and field == "neighbors"):
                _check_array(check, name, level[field], np.int32, *stacked, *shape)
            elif level[field] is not None:
                check.refuse(name, "be None in format 2", type(level[field]).__name__)

    leaves = state["leaves"]
    _check_keys(check, "leaves", leaves, Leaves._fields)
    channels: dict[str, int | str] = {"offsets": 3, "normals": 3, "features": "C"}
    for field in Leaves._fields:
        if field == "offsets" or leaves[field] is not None:
            extents = *stacked, nonempty[-1], channels[field]
            _check_array(check, f"leaves[{field!r}]", leaves[field], jnp.floating, *extents)

    fields = {
        "depth": depth,
        "full_depth": full_depth,
        "batch_size": batch_size,
        "_counts": counts,
        "_levels": tuple(Level(*(level[field] for field in Level._fields)) for level in levels),
        "_leaves": Leaves(*(leaves[field] for field in Leaves._fields)),
        "_growing": check.flag("growing", state.get("growing", False)),
        "_borrowed": check.integer("borrowed", state.get("borrowed", 0), 0, depth),
    }
    # Reading a device's array would make the caller wait, and a tracer has no values.
    if isinstance(counts, np.ndarray):
        limits = np.column_stack([rows, rows if fields["_growing"] else nonempty])
        if ((counts < 0) | (counts > limits)).any():
            check.refuse("counts", f"be from 0 to the rows, {limits.tolist()}", counts.tolist())
    return fields if "growing" in state else with_unsplit_nodes(fields)


def _check_keys(check: Checks, name: str, value: Any, keys: Sequence[str]) -> None:
    if not isinstance(value, Mapping):
        check.refuse(name, "be a dict", type(value).__name__)
    if missing := [key for key in keys if key not in value]:
        check.refuse(name, f"have the key {missing[0]!r}", f"only {list(value)}")


def _check_array(check: Checks, name: str, value: Any, dtype: Any, *extents: int | str) -> None:
    if not (hasattr(value, "shape") and isinstance(getattr(value, "dtype", None), np.dtype)):
        check.refuse(name, "be an array", type(value).__name__)
    if not jnp.issubdtype(value.dtype, dtype):
        check.refuse(name, f"have a dtype that is {dtype.__name__}", value.dtype)
    check.shape(name, value, *extents)
