"""How much each row of a layer's samples counts."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.nnx._quantization.replay.samples import Samples

# A language model has a few tokens whose inputs are a thousand times the others', and a norm then
# scales their errors away. So no row counts for more than the largest of these: so many typical
# rows, the row at this quantile, and a row of values that are so many steps in size.
# The last two keep the signal's weight where most rows are silence or background.
_TYPICAL_ROWS, _QUANTILE, _STEPS = 2, 0.9, 16


@jax.jit
def weigh_rows(samples: Samples, input_step: float = 0.0) -> tuple[jax.Array, jax.Array]:
    """Weights `(rows, 1)` that sum to 1, and how many independent rows they are worth."""
    unit = unit_of(samples.exact)
    energy = jnp.square(samples.exact / unit).sum((0, 2))
    limits = (
        _TYPICAL_ROWS * typical_of(energy),
        typical_of(energy, _QUANTILE),
        samples.exact[:, 0].size * jnp.square(_STEPS * input_step / unit),
    )
    most = jnp.stack(limits).max()
    # A row that comes again, as a padding token's does, tells nothing new.
    copies = _count_copies(samples.exact)
    weights = most / jnp.maximum(energy, most) * (1 + jnp.log(copies)) / copies
    weights = jnp.where(samples.is_real[0, :, 0], weights, 0)
    weights /= jnp.maximum(weights.sum(), 1e-30)
    worth = 1 / jnp.maximum((jnp.square(weights) * copies).sum(), 1e-30)
    return weights[:, None], worth


def _count_copies(x: jax.Array) -> jax.Array:
    """For each row, how many rows have its hash."""
    bits = jax.lax.bitcast_convert_type(x, np.uint32)
    odd = np.random.default_rng(0).integers(2**31, size=x[:, :1].shape, dtype=np.uint32) * 2 + 1
    hashes = ((bits ^ (bits >> 15)) * odd).sum((0, 2), dtype=np.uint32)
    ordered = jnp.sort(hashes)
    first, last = (jnp.searchsorted(ordered, hashes, side) for side in ("left", "right"))
    return (last - first).astype(x.dtype)


def typical_of(energies: jax.Array, quantile: float = 0.5) -> jax.Array:
    """The median, or another quantile, of those that are not zero, or else 1."""
    found = jnp.nanquantile(jnp.where(energies > 0, energies, jnp.nan), quantile)
    return jnp.nan_to_num(found, nan=1)


def unit_of(x: jax.Array) -> jax.Array:
    """Squares are taken in this unit, since they could overflow or vanish."""
    largest = jnp.abs(x).max()
    return jnp.where(largest > 1e-30, largest, 1)
