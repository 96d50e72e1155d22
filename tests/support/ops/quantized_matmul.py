"""Products with packed weights."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops import PackedWeight, pack_weight, quantized_matmul
from jax_ops._ops.quantized_matmul.packing import Packing
from tests.support.arrays import f64, normal
from tests.support.case import Case
from tests.support.entry import Entry
from tests.support.kernels import WIDE_LOAD
from tests.support.sharding import Layout
from tests.support.stored_inputs import values

FORWARD, BACKWARD = "quantized_matmul_forward", "quantized_matmul_backward"


def places_of(packing):
    """For each feature, its block, its word and its lowest bit, as the docs lay them out."""
    bits = packing.stored_bits
    block, within = np.divmod(np.arange(packing.features), packing.block_size)
    word, place = np.divmod(within, 32 // bits)
    return block, block * -(-packing.block_size * bits // 32) + word, place * bits


def pack_by_hand(codes, steps, packing):
    """The arrays of a `PackedWeight`, from `(K, N)` codes and `(blocks, N)` steps."""
    _, word, shift = places_of(packing)
    words = np.zeros((word.max(initial=-1) + 1, packing.columns), np.uint32)
    np.add.at(words, word, (codes % 2**packing.stored_bits << shift[:, None]).astype(np.uint32))
    padded = (np.pad(own, ((0, 0), (0, -packing.columns % 16))) for own in (words, steps))
    panels = -(-packing.columns // 16)
    return [own.reshape(len(own), panels, 16).swapaxes(0, 1).copy() for own in padded]


def unpack_by_hand(words, steps, packing):
    block, word, shift = places_of(packing)
    panel, lane = np.divmod(np.arange(packing.columns), 16)
    fields = words[panel, word[:, None], lane].astype(np.int64) >> shift[:, None]
    half = 2 ** (packing.stored_bits - 1)
    return ((fields + half) % (2 * half) - half) * f64(steps)[panel, block[:, None], lane]


def random_weight(rng, packing):
    half = 2 ** (packing.bits - 1)
    codes = rng.integers(-half, half, (packing.features, packing.columns))
    steps = rng.uniform(0.5, 2, (packing.blocks, packing.columns)) / half
    return codes, steps.astype(np.float32)


def make_case(shape, columns, bits, block_size=None):
    packing = Packing(shape[-1], columns, bits, max(min(block_size or shape[-1], shape[-1]), 1))

    def make(rng, dtype):
        return normal(rng, shape, dtype), *pack_by_hand(*random_weight(rng, packing), packing)

    def op(x, words, steps, *, implementation):
        weight = PackedWeight(words, steps, packing)
        return quantized_matmul(x, weight, implementation=implementation)

    def reference(x, words, steps):
        matrix = unpack_by_hand(np.asarray(words), steps, packing)
        return f64(x) @ matrix, lambda dy: (dy @ matrix.T,)

    rows = len(shape) - 1
    return Case(
        op,
        make,
        reference,
        (0,),
        (FORWARD,),
        shardable=rows,
        fused_kernels=(FORWARD, BACKWARD),
        symbolic=tuple(range(rows)),
    )


PTX = [("MultiplyPanels", 33, [WIDE_LOAD])]

CASES = {"blocks": make_case((70,), 40, 4, 32), "channels": make_case((2, 38), 48, 8)}
EDGES = {
    "two-bits": make_case((3, 200), 48, 2, 64),
    "full-words": make_case((1, 1096), 20, 4, 64),
    "full-words-two-bits": make_case((5, 208), 33, 2, 32),
    "full-words-eight-bits": make_case((6, 76), 16, 8, 12),
    "three-bits": make_case((2, 3, 65), 17, 3, 16),
    "blocks-that-split-words": make_case((5, 301), 33, 4, 13),
    "blocks-of-one": make_case((2, 9), 5, 6, 1),
    "two-tiles-of-rows": make_case((13, 130), 80, 4, 64),
    "many-rows": make_case((41, 600), 150, 4, 64),
    "many-rows-two-bits": make_case((19, 530), 20, 2, 20),
    "many-rows-eight-bits": make_case((20, 259), 530, 8),
    "several-tasks": make_case((301, 9), 390, 4),
    "long": make_case((1, 4100), 16, 4, 128),
    "one-weight": make_case((4, 1), 1, 2),
    "no-rows": make_case((0, 12), 20, 4),
    "no-features": make_case((3, 0), 20, 4),
    "no-columns": make_case((3, 12), 0, 4),
}


def _on_whole_panels(x, words, steps, *, implementation):
    """It takes any number of panels, as a shard has. The steps are frozen."""
    weight = PackedWeight(words, jax.lax.stop_gradient(steps), Packing(20, 32, 4, 8))
    return quantized_matmul(x, weight, implementation=implementation)


# A panel cannot be cut, so j counts a panel for each of the two shards.
LAYOUTS = {
    "rows-and-columns": Layout(
        _on_whole_panels,
        lambda rng, i, j: make_case((i, 20), 32 * j, 4, 8).make(rng, np.float32),
        "i,j,j->ij",
        shared_gradients=1,
    )
}
LARGES = {"one-row": make_case((1, 4096), 14336, 4, 64), "rows": make_case((7, 8192), 4096, 8)}
PLANS = {"wide": make_case((2, 24), 1100, 4, 8)}


def random_case(draw):
    shape = draw.shape(1, last=300)
    block_size = draw.one_of(None, 8, 32, 64, draw.size(40, 1))
    return make_case(shape, draw.size(100), draw.size(8, 2), block_size)


def programs():
    def product(bits, block_size):
        codes = np.floor(values(20, 18) * (2 ** (bits - 1) - 0.5)).astype(np.int8)
        steps = values(-(-20 // block_size), 18, seed=2)
        weight = pack_weight(codes, steps, bits=bits, block_size=block_size)
        return lambda x: quantized_matmul(x, weight)

    products = product(2, 20), product(4, 6), product(8, 8)
    return {"quantized_matmul": (lambda x: jnp.stack([f(x) for f in products], 1), values(4, 20))}


def long_sums(rng):
    packing = Packing(1500, 700, 4, 64)
    weight = PackedWeight(*pack_by_hand(*random_weight(rng, packing), packing), packing)
    return {
        f"{rows}-rows": (lambda x: quantized_matmul(x, weight), normal(rng, (rows, 1500)))
        for rows in (3, 130)
    }


ENTRY = Entry(
    sources=["jax_ops/_ops/quantized_matmul", "csrc/quantized_matmul"],
    cases=CASES,
    edges=EDGES,
    layouts=LAYOUTS,
    larges=LARGES,
    plans=PLANS,
    random={"shapes": random_case},
    ptx=PTX,
    programs=programs,
    long_sums=long_sums,
)
