"""The rows that a layer multiplies by its kernel, from all its calls on all batches."""

import collections
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._core.checks import Checks
from jax_ops.nnx._quantization.replay.layouts import Layout
from jax_ops.nnx._quantization.replay.program import Member, Site, Value
from jax_ops.nnx._quantization.replay.streams import Pair, Streams
from jax_ops.nnx._quantization.replay.tracing import Batch, is_finite

# Beyond these, rows are drawn at random. A wide layer may pass the second for enough of them.
_MOST_ROWS, _MOST_ELEMENTS, _ENOUGH_ROWS_FOR_A_FEATURE = 2**16, 2**26, 4
# For an input that has no layout: its elements, one by one.
_LOOSE_ELEMENTS = Layout((1, 1), (1, 1), (0, 1), 1, 1, input_axes=())


class Use(NamedTuple):
    member: Member
    layout: Layout | None


class Samples(NamedTuple):
    """Each array is `(groups, rows, ...)`."""

    exact: jax.Array  # The float model's input.
    rounded: jax.Array  # The quantised model's, before this layer rounds it.
    is_real: jax.Array  # `(1, rows, 1)`. False for padding.
    # By how much the value that the layer's result is added to falls short of the float model's.
    shortfall: jax.Array | None


class Sampler:
    """`addends` has, for some sites of inputs, the value that the layer's result is added to."""

    def __init__(
        self,
        check: Checks,
        batches: Sequence[Batch],
        variables: Sequence[Any],
        sites: Collection[Site],
        addends: Mapping[Site, Value] | None = None,
    ) -> None:
        self._check, self._addends = check, addends or {}
        self.streams = Streams(batches, variables, {site: self._wanted(site) for site in sites})
        counts = collections.Counter(batch.program for batch in batches)
        self._repeats = {
            site: count for program, count in counts.items() for site in program.sites.values()
        }

    def _wanted(self, site: Site) -> list[Value]:
        choices = [choice for choice, _ in site.branches]
        addends = [self._addends[site]] if site in self._addends else []
        return [*choices, site.array, *site.more, *addends]

    def draw(self, sites: Collection[Site]) -> dict[Use, Samples]:
        """A use that no batch reaches has no entry."""
        totals: dict[Use, int] = collections.Counter()
        for site in sites:
            totals[_use_of(site)] += _count_rows(site) * self._repeats[site]
        parts, finite = collections.defaultdict(list), {}
        rng = np.random.default_rng(0)
        for batch, site, values in self.streams.visit(sites):
            use, count = _use_of(site), _count_rows(site)
            choices, (x, *more) = values[: len(site.branches)], values[len(site.branches) :]
            taken = (int(pair.exact) for pair in choices)
            if not count or list(taken) != [number for _, number in site.branches]:
                continue
            layout = use.layout or _LOOSE_ELEMENTS
            addend = more.pop() if site in self._addends else None
            chosen = min(math.ceil(count * _most_rows(layout, addend) / totals[use]), count)
            rows = np.sort(rng.choice(count, chosen, replace=False)).astype(np.int32)
            table = more[0].exact if more else None
            parts[use].append(_samples(x, table, addend, rows, layout, site.mark.input_rows))
            finite[batch, site] = is_finite(x.exact)
        for (batch, site), flag in finite.items():
            if not flag:
                expected = f"give the layer {site.member.path!r} finite inputs"
                self._check.refuse("batches", expected, f"NaN or infinity from batch {batch}")
        return {use: join(parts.pop(use)) for use in list(parts)}


def _use_of(site: Site) -> Use:
    return Use(site.member, site.mark.layout)


def _count_rows(site: Site) -> int:
    channels = (site.mark.layout or _LOOSE_ELEMENTS).channels_of(site.array)
    examples = math.prod(site.array.shape) // max(channels * site.mark.input_rows, 1)
    return examples * (site.more[0].shape[-2] if site.more else 1)


def _most_rows(layout: Layout, addend: Pair | None) -> int:
    width = layout.groups * max(layout.features, layout.outputs if addend else 0)
    return max(
        min(_MOST_ROWS, _MOST_ELEMENTS // width), _ENOUGH_ROWS_FOR_A_FEATURE * layout.features
    )


def _samples(
    x: Pair, table: Any, addend: Pair | None, rows: np.ndarray, layout: Layout, input_rows: int
) -> Samples:
    exact, is_real = _patches(x.exact, table, rows, layout, input_rows)
    rounded = exact
    if x.rounded is not x.exact:
        rounded, _ = _patches(x.rounded, table, rows, layout, input_rows)
    differs = addend is not None and addend.exact is not addend.rounded
    return Samples(exact, rounded, is_real, _shortfall(addend, rows, layout) if differs else None)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _patches(
    x: jax.Array, table: jax.Array | None, rows: jax.Array, layout: Layout, input_rows: int
) -> tuple[jax.Array, jax.Array]:
    last_axes = range(-len(layout.input_axes), 0)
    flat = jnp.moveaxis(whole(x), layout.input_axes, last_axes).reshape(-1, layout.channels_of(x))
    if table is None:
        patches, is_real = flat[rows][:, None], jnp.ones(len(rows), bool)
    else:
        # Under `vmap` there may be several tables, each for an equal share of the examples.
        tables = whole(table).reshape(-1, *table.shape[-2:])
        example, place = jnp.divmod(rows, tables.shape[1])
        taps = tables[example // (len(flat) // input_rows // len(tables)), place]
        sources = example[:, None] * input_rows + jnp.maximum(taps, 0)
        patches, is_real = jnp.where(taps[..., None] >= 0, flat[sources], 0), (taps >= 0).any(1)
    grouped = jnp.moveaxis(patches.reshape(*patches.shape[:2], layout.groups, -1), 2, 0)
    return grouped.reshape(layout.groups, len(rows), -1).astype(np.float32), is_real[None, :, None]


@functools.partial(jax.jit, static_argnums=2)
def _shortfall(addend: Pair, rows: jax.Array, layout: Layout) -> jax.Array:
    exact, rounded = (
        whole(own).reshape(-1, layout.groups, layout.outputs)[rows].astype(np.float32)
        for own in addend
    )
    # The other term of a sum may hold anything, such as the minus infinity of a mask.
    return jnp.nan_to_num(exact - rounded, posinf=0, neginf=0).swapaxes(0, 1)


def whole(array: jax.Array) -> jax.Array:
    """On an explicit mesh, JAX gathers and solves only with arrays that every device has whole."""
    sharding = jax.typeof(array).sharding
    return (
        jax.reshard(array, sharding.update(spec=jax.P())) if sharding.mesh.explicit_axes else array
    )


def join(parts: list[Samples]) -> Samples:
    if len(parts) == 1:
        return parts[0]
    exact = rounded = jnp.concatenate([part.exact for part in parts], 1)
    if any(part.rounded is not part.exact for part in parts):
        rounded = jnp.concatenate([part.rounded for part in parts], 1)
    is_real, shortfall = jnp.concatenate([part.is_real for part in parts], 1), None
    if shapes := [part.shortfall.shape for part in parts if part.shortfall is not None]:
        shortfalls = [
            jnp.zeros((*part.exact.shape[:2], shapes[0][2]), np.float32)
            if part.shortfall is None
            else part.shortfall
            for part in parts
        ]
        shortfall = jnp.concatenate(shortfalls, 1)
    return Samples(exact, rounded, is_real, shortfall)
