"""Integer codes, packed into words. Files and exported programs hold this layout.

Columns come in panels of 16. In a panel, each column has a 32-bit word for every few features, with
the first one's code in its lowest bits, in two's complement. Each block of features starts a new
word. Places to spare, in a word or in the last panel, hold zero.
"""

import dataclasses
import functools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_ops._core.checks import ArrayOrList, Checks, wide_dtype
from jax_ops._core.refusal import refuse_if

PANEL = 16
LEAST_BITS, MOST_BITS = 2, 8


class Packing(NamedTuple):
    """All that is static in a packed weight."""

    features: int
    columns: int
    bits: int
    block_size: int  # From 1 to the number of features.

    @property
    def stored_bits(self) -> int:
        return next(bits for bits in (2, 4, 8) if bits >= self.bits)

    @property
    def codes_per_word(self) -> int:
        return 32 // self.stored_bits

    @property
    def blocks(self) -> int:
        return -(-self.features // self.block_size)

    @property
    def words_per_block(self) -> int:
        return -(-self.block_size // self.codes_per_word)

    @property
    def words(self) -> int:
        """In each column."""
        whole_blocks, rest = divmod(self.features, self.block_size)
        return whole_blocks * self.words_per_block + -(-rest // self.codes_per_word)

    @property
    def panels(self) -> int:
        return -(-self.columns // PANEL)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedWeight:
    """A `(K, N)` matrix of small integers times their steps, from `pack_weight`. It is a pytree.

    The first axis of both arrays follows the output features, in panels of 16. Shard that one.

    Attributes:
        words: The codes, as `(ceil(N / 16), words, 16)` of uint32.
        steps: `(ceil(N / 16), blocks, 16)` of float32.
        packing: Its `features` (K), `columns` (N), `bits` and `block_size`.
    """

    words: jax.Array
    steps: jax.Array
    packing: Packing

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `unpack()`. A stack of weights has leading axes, and a shard fewer columns."""
        *stack, panels, _, _ = self.words.shape
        features, columns = self.packing.features, self.packing.columns
        if panels != self.packing.panels:
            if columns % PANEL:
                expected = f"have a multiple of {PANEL} columns to be cut along them"
                Checks("PackedWeight").refuse("the weight", expected, columns)
            columns = panels * PANEL
        return *stack, features, columns

    @property
    def nbytes(self) -> int:
        """The size of the codes and the steps."""
        return sum(array.size * array.dtype.itemsize for array in (self.words, self.steps))

    def unpack(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The matrix of codes times steps."""
        return _unpack(self, np.dtype(dtype))

    def __repr__(self) -> str:
        return f"PackedWeight({self.packing})"


jax.tree_util.register_dataclass(PackedWeight, ["words", "steps"], ["packing"])
jax.export.register_pytree_node_serialization(
    PackedWeight,
    serialized_name="jax_ops.PackedWeight",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: (Packing(*json.loads(text)[0]),),
    from_children=lambda static, arrays: PackedWeight(*arrays, *static),  # type: ignore[call-arg]
)


def pack_weight(
    codes: ArrayLike, step: ArrayOrList, *, bits: int, block_size: int | None = None
) -> PackedWeight:
    """Packs the matrix `codes * step`, for `quantized_matmul`.

    Args:
        codes: `(K, N)` signed integers, as from `lsq_quantize`. One that does not fit is an error.
        step: A scalar, `(N,)`, or `(ceil(K / block_size), N)`. It is kept in float32.
        bits: From 2 to 8. Codes take 2, 4 or 8 bits of memory, whichever is the least that fits.
        block_size: How many consecutive input features share a step. None means all.

    Examples:
        >>> weight = jax_ops.pack_weight(jnp.array([[1, -8], [7, 0]]), [0.5, 2.0], bits=4)
        >>> weight.unpack().tolist()
        [[0.5, -16.0], [3.5, 0.0]]
    """
    check = Checks("pack_weight")
    values, steps = check.array("codes", codes), check.reals("step", step)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        check.refuse("codes", "have an integer dtype", values.dtype, TypeError)
    check.shape("codes", values, "K", "N")
    check.static("codes", values.shape)
    bits = check.integer("bits", bits, LEAST_BITS, MOST_BITS)
    features, columns = values.shape
    size = features if block_size is None else check.integer("block_size", block_size, 1)
    size = max(min(size, features) if steps.ndim == 2 else features, 1)
    packing = Packing(features, columns, bits, size)
    if steps.shape not in [(), (columns,), (packing.blocks, columns)]:
        expected = f"have shape (), ({columns},) or ({packing.blocks}, {columns})"
        check.refuse("step", f"{expected} with block_size={block_size}", steps.shape)
    return pack(_in_range(values, bits), steps, packing)


def _in_range(codes: Any, bits: int) -> Any:
    """It looks before JAX takes the codes, which would wrap a large int64 on its way in."""
    if not codes.size:
        return codes
    if jnp.iinfo(codes.dtype).bits < 8:
        codes = codes.astype(np.int8)
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    least, most = codes.min().astype(np.float32), codes.max().astype(np.float32)
    message = f"pack_weight: codes must be from {low} to {high} for {bits} bits, got others"
    return refuse_if({message: (least < low) | (most > high)}, codes)


@functools.partial(jax.jit, static_argnums=2)
def pack(codes: jax.Array, steps: jax.Array, packing: Packing) -> PackedWeight:
    """Without any checks."""

    def in_panels(matrix: jax.Array) -> jax.Array:
        padded = _resize(matrix, 1, packing.panels * PANEL)
        return padded.reshape(len(matrix), packing.panels, PANEL).swapaxes(0, 1)

    blocks, columns, per_word = packing.blocks, packing.columns, packing.codes_per_word
    codes = _resize(_whole_features(codes), 0, blocks * packing.block_size)
    codes = codes.reshape(blocks, packing.block_size, columns)
    slots = _resize(codes, 1, packing.words_per_block * per_word)
    slots = slots.reshape(blocks * packing.words_per_block, per_word, columns)[: packing.words]
    fields = slots.astype(np.int32).astype(np.uint32) & np.uint32(2**packing.stored_bits - 1)
    shifts = np.arange(0, 32, packing.stored_bits, dtype=np.uint32)[None, :, None]
    words = (fields << shifts).sum(1, dtype=np.uint32)
    steps = jnp.broadcast_to(_whole_features(steps).astype(np.float32), (blocks, columns))
    return PackedWeight(in_panels(words), in_panels(steps), packing)


def _whole_features(matrix: jax.Array) -> jax.Array:
    """A word or a block may span the shards of an explicitly sharded matrix."""
    sharding = jax.typeof(matrix).sharding
    if matrix.ndim < 2 or not sharding.mesh.explicit_axes:
        return matrix
    return jax.reshard(matrix, sharding.update(spec=jax.P(None, sharding.spec[1])))


def codes_of(words: jax.Array, packing: Packing) -> jax.Array:
    """From `(..., words, columns)` to `(..., blocks, block_size, columns)` of int32."""
    (*leading, _, columns), bits = words.shape, packing.stored_bits
    words = _resize(words, -2, packing.blocks * packing.words_per_block)
    to_top = np.arange(32 - bits, -1, -bits, dtype=np.uint32).reshape(
        *[1] * (words.ndim - 1), -1, 1
    )
    codes = (words[..., None, :] << to_top).astype(np.int32) >> (32 - bits)
    slots = packing.words_per_block * packing.codes_per_word
    return codes.reshape(*leading, packing.blocks, slots, columns)[..., : packing.block_size, :]


def values_of(words: jax.Array, steps: jax.Array, packing: Packing, dtype: DTypeLike) -> jax.Array:
    """From `(..., words, columns)` and `(..., blocks, columns)` to `(..., features, columns)`."""
    values = codes_of(words, packing).astype(dtype) * steps[..., None, :].astype(dtype)
    padded = *words.shape[:-2], packing.blocks * packing.block_size, words.shape[-1]
    return values.reshape(padded)[..., : packing.features, :]


def without_panels(array: jax.Array, columns: int) -> jax.Array:
    """From `(..., panels, rows, 16)` to `(..., rows, columns)`."""
    *stack, panels, rows, _ = array.shape
    return array.swapaxes(-3, -2).reshape(*stack, rows, panels * PANEL)[..., :columns]


@functools.partial(jax.jit, static_argnums=1)
def _unpack(weight: PackedWeight, dtype: np.dtype) -> jax.Array:
    words, steps = (without_panels(own, weight.shape[-1]) for own in (weight.words, weight.steps))
    return values_of(words, steps, weight.packing, wide_dtype(dtype)).astype(dtype)


def _resize(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Appends zeros."""
    margins = [(0, 0)] * array.ndim
    margins[axis] = 0, size - array.shape[axis]
    return array if size == array.shape[axis] else jnp.pad(array, margins)
