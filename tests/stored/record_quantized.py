"""Records a file of `save_quantized`, with its model's outputs.

`python -m tests.stored.record_quantized FOLDER` writes them. test_stored.py loads them.
"""

import pathlib
import sys

import numpy as np
from flax import nnx

import jax_ops.nnx
from tests.support.stored_inputs import TREE, rows, values


class EveryKind(nnx.Module):
    """Stored files hold this structure, so it never changes."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(20, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.einsum = nnx.Einsum("btd,fd->btf", (8, 8), (8,), rngs=rngs)
        self.stack = nnx.vmap(lambda own: nnx.Linear(8, 8, rngs=own))(rngs.split(2))
        self.first, self.tied = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.tied.kernel = self.first.kernel
        self.conv = nnx.Conv(3, 8, (3, 3), rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.block = jax_ops.nnx.ResBlock(8, 4, epsilon=1e-5, num_groups=2, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 2, (2, 2), (2, 2), rngs=rngs)
        self.octree = jax_ops.nnx.OctreeConv(3, 5, rngs=rngs)

    def __call__(self):
        x = self.einsum(self.attention(self.embed(np.arange(10).reshape(2, 5) * 2)))
        x = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.stack)
        image = self.dropout(self.norm(self.conv(values(2, 4, 4, 3))))
        return {
            "text": self.embed.attend(self.tied(self.first(x))),
            "image": self.up(self.block(image)),
            "cloud": self.octree(rows(3, 3), TREE, 3),
        }


def main(folder):
    model = EveryKind(nnx.Rngs(0))
    model()  # It moves the batch statistics.
    overrides = {
        "attention": {"weight_bits": 3, "block_size": 3},
        "stack": {"weight_bits": 2},
        "conv": {"weight_bits": 8, "input_bits": 6},
        "up": {"per_channel": False},
    }
    quantized = jax_ops.nnx.quantize_model(model, weight_bits=4, overrides=overrides)
    jax_ops.nnx.calibrate(quantized, [None], call=lambda own, _: own())
    quantized.eval()
    path = pathlib.Path(folder, "quantized", "every_kind.npz")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:  # What a release stored is never recorded again.
        np.savez_compressed(file, **quantized())
    jax_ops.nnx.save_quantized(quantized, path.with_suffix(".safetensors"))


if __name__ == "__main__":
    main(*sys.argv[1:])
