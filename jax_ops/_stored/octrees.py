"""Completes octrees that were pickled or exported before they had today's fields."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def with_unsplit_nodes(fields: dict[str, Any]) -> dict[str, Any]:
    """A pickle without "growing" calls only those unsplit nodes non-empty that have such a row.

    They are known by having no children, so those of the finest depth stay as they are.
    """
    if not isinstance(fields["_counts"], np.ndarray | jax.Array):
        return fields
    counts, levels = np.array(fields["_counts"]), list(fields["_levels"])
    unsplit = (counts[..., :-1, 1] > 0) & (counts[..., 1:, 0] == 0)
    if not unsplit.any():
        return fields
    for depth, level in enumerate(levels[:-1]):
        is_new = unsplit[..., depth, None] & (np.asarray(level.cells)[..., 3] >= 0)
        children = np.where(is_new, np.arange(is_new.shape[-1], dtype=np.int32), level.children)
        levels[depth] = level._replace(children=children)
        counts[..., depth, 1] = (children >= 0).sum(-1)
    return fields | {"_counts": counts, "_levels": tuple(levels), "_growing": True}


class _Unstated:
    """A static field that an exported program did not store. It matches any value, and reads 0."""

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0

    def __int__(self) -> int:
        return 0

    def __bool__(self) -> bool:
        return False


def write_static_fields(fields: Sequence[Any]) -> bytes:
    return json.dumps([field for field in fields if not isinstance(field, _Unstated)]).encode()


def read_static_fields(stored: bytes) -> tuple[Any, ...]:
    return all_static_fields(json.loads(stored))


def all_static_fields(fields: Sequence[Any]) -> tuple[Any, ...]:
    """The five of an `Octree`, of which older programs and pickled treedefs hold three."""
    return (*fields, *[_Unstated()] * (5 - len(fields)))
