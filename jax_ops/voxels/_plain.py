"""The tables in plain JAX, which defines the kernels and serves on a GPU.

Both sort the voxels by their cells' numbers, so their cost never follows the grid's volume. A
number takes as few int32 words as it can, and usually one.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.voxels._geometry import Geometry

_AFTER_ALL = np.int32(2**31 - 1)  # The words of no cell.
Words = list[jax.Array]


def _columns_of_words(extents: Sequence[int]) -> list[list[int]]:
    words: list[list[int]] = [[]]
    for column, extent in enumerate(extents):
        if words[-1] and math.prod(extents[own] for own in words[-1]) * extent >= _AFTER_ALL:
            words.append([])
        words[-1].append(column)
    return words


def _encode(columns: Sequence[jax.Array], extents: Sequence[int]) -> Words:
    """The columns broadcast together. A row that lies outside the extents has no cell."""
    pairs = zip(columns, extents, strict=True)
    is_inside = functools.reduce(jnp.logical_and, ((own >= 0) & (own < n) for own, n in pairs))
    words = []
    for first, *rest in _columns_of_words(extents):
        word = columns[first]
        for column in rest:
            word = word * extents[column] + columns[column]
        words.append(jnp.where(is_inside, word, _AFTER_ALL))
    return words


def _decode(words: Words, extents: Sequence[int]) -> jax.Array:
    columns = {}
    for word, own in zip(words, _columns_of_words(extents), strict=True):
        for column in reversed(own):
            word, columns[column] = jnp.divmod(word, extents[column])
    rows = jnp.stack([columns[column] for column in range(len(extents))], axis=1)
    return jnp.where(words[0][:, None] == _AFTER_ALL, -1, rows)


def _is_before(first: Words, second: Words) -> jax.Array:
    before = first[-1] < second[-1]
    for ours, theirs in zip(first[-2::-1], second[-2::-1], strict=True):
        before = (ours < theirs) | ((ours == theirs) & before)
    return before


def _are_equal(first: Words, second: Words) -> jax.Array:
    return functools.reduce(jnp.logical_and, map(jnp.equal, first, second))


def _reached(rows: jax.Array, geometry: Geometry, from_fine: bool) -> list[jax.Array]:
    """For each axis, `(rows, taps)` places in the other grid. Absent ones are negative."""
    own, other = (geometry.fine, geometry.coarse)[:: 1 if from_fine else -1]
    places = []
    for axis, (taps, stride, padding, dilation) in enumerate(zip(*geometry.window, strict=True)):
        place = rows[:, axis + 1, None]
        offsets = (np.arange(taps, dtype=np.int32) * dilation - padding)[None]
        if from_fine:
            reached = jnp.where((place - offsets) % stride == 0, (place - offsets) // stride, -1)
        else:
            reached = place * stride + offsets
        exists = (place >= 0) & (place < own[axis]) & (reached < other[axis])
        places.append(jnp.where(exists, reached, -1))
    return places


def _combinations(rows: jax.Array, places: Sequence[jax.Array], extents: Sequence[int]) -> Words:
    """The cells of every z, y and x among each row's places, as `(rows, cells)`."""
    z, y, x = places
    columns = (
        rows[:, 0, None, None, None],
        z[:, :, None, None],
        y[:, None, :, None],
        x[:, None, None],
    )
    count = math.prod(own.shape[1] for own in places)
    return [word.reshape(len(rows), count) for word in _encode(columns, extents)]


def _take(words: Words, places: jax.Array) -> Words:
    return [word.at[places].get(mode="clip", wrap_negative_indices=False) for word in words]


def _count_earlier(ordered: Words, wanted: Words) -> jax.Array:
    """By binary search, how many of the ordered cells come before each wanted one."""
    count = len(ordered[0])
    last_turn = np.int32(count.bit_length() - 1)

    def halve(turn: jax.Array, places: jax.Array) -> jax.Array:
        further = jnp.minimum(places + (np.int32(1) << (last_turn - turn)), count)
        return jnp.where(_is_before(_take(ordered, further - 1), wanted), further, places)

    return jax.lax.fori_loop(np.int32(0), last_turn + 1, halve, jnp.zeros_like(wanted[0]))


def neighbors(source: jax.Array, target: jax.Array, geometry: Geometry, inverse: bool) -> jax.Array:
    extents, count = (
        (geometry.clouds, *(geometry.coarse if inverse else geometry.fine)),
        len(source),
    )
    wanted = _combinations(target, _reached(target, geometry, from_fine=inverse), extents)
    if count == 0:
        return jnp.full_like(wanted[0], -1)
    cells = _encode(jnp.unstack(source, axis=1), extents)
    *cells, rows = jax.lax.sort([*cells, jnp.arange(count, dtype=np.int32)], num_keys=len(cells))

    places = _count_earlier(cells, wanted)
    is_found = _are_equal(_take(cells, places), wanted) & (wanted[0] != _AFTER_ALL)
    return jnp.where(is_found, _take([rows], places)[0], -1)


def downsample(fine: jax.Array, geometry: Geometry, capacity: int) -> tuple[jax.Array, jax.Array]:
    """The first cells of the coarse grid, and the number of all."""
    # With a stride, most taps reach no output, and leaving those out shortens the long sort.
    reached = zip(
        _reached(fine, geometry, from_fine=True), geometry.window.most_outputs, strict=True
    )
    extents = geometry.clouds, *geometry.coarse
    words = _combinations(
        fine, [jnp.sort(own, axis=1)[:, -most:] for own, most in reached], extents
    )
    # One more, so that there is a last one without a cell.
    words = [jnp.append(word.ravel(), _AFTER_ALL) for word in words]
    words = list(jax.lax.sort(words, num_keys=len(words), is_stable=False))
    is_new = ~_are_equal(words, [jnp.roll(word, 1) for word in words]) & (words[0] != _AFTER_ALL)
    counts = jnp.cumsum(is_new, dtype=np.int32)
    ranks = jnp.arange(1, capacity + 1, dtype=np.int32) + jnp.zeros_like(counts[0])
    firsts = _count_earlier([counts], [ranks])
    return _decode(_take(words, firsts), extents), counts[-1]
