"""Runs diffusers' `ResnetBlock2D` with its options, in float64.

`python -m tests.layers.diffusers_blocks` writes the recordings in tests/data/resblock_options/.
"""

import numpy as np

from benchmarks.harness import peers
from jax_ops import dropout_mask
from tests.support.data import DATA

KEY = np.uint32([5, 6])
# By name, the widths and the keywords of our layers.
BLOCKS = {
    "scale_shift": (8, 12, {"time_embedding_norm": "scale_shift", "output_scale_factor": 1.5}),
    "dropout": (8, 8, {"dropout_rate": 0.25, "use_shortcut": True, "use_shortcut_bias": False}),
    "no_biases": (
        12,
        8,
        {"use_bias": False, "time_embedding_norm": "scale_shift", "dropout_rate": 0.5},
    ),
}
SHARED = {"epsilon": 1e-5, "num_groups": 2}
TIME_FEATURES = 5


def run(name, seed=0, size=(2, 5, 6)):
    """Inputs, results and gradients, in torch's layouts."""
    torch, (first, last, options) = peers.load("torch"), BLOCKS[name]
    block = (
        peers.load("diffusers.models.resnet")
        .ResnetBlock2D(
            in_channels=first,
            out_channels=last,
            temb_channels=TIME_FEATURES,
            groups=SHARED["num_groups"],
            eps=SHARED["epsilon"],
            time_embedding_norm=options.get("time_embedding_norm", "default"),
            output_scale_factor=options.get("output_scale_factor", 1.0),
            use_in_shortcut=options.get("use_shortcut"),
            conv_shortcut_bias=options.get("use_shortcut_bias", options.get("use_bias", True)),
        )
        .double()
    )
    if not options.get("use_bias", True):
        block.conv1.bias = block.conv2.bias = None
    rate, rng = options.get("dropout_rate", 0.0), np.random.default_rng(seed)
    mask = np.moveaxis(np.array(dropout_mask(KEY, (*size, last), rate)), 3, 1)
    block.dropout.forward = lambda h: h * torch.tensor(mask) / (1 - rate)

    def draw(*shape):
        return torch.tensor(np.float64(rng.standard_normal(shape, np.float32)))

    for parameter in block.parameters():
        parameter.data = draw(*parameter.shape) / 4
    x = draw(size[0], first, *size[1:]).requires_grad_()
    temb = draw(size[0], TIME_FEATURES).requires_grad_()
    y = block(x, temb)
    y.backward(dy := draw(*y.shape))
    arrays = {
        "x": x,
        "temb": temb,
        "out": y,
        "grad_out": dy,
        "grad_x": x.grad,
        "grad_temb": temb.grad,
    }
    for key, parameter in block.named_parameters():
        arrays |= {f"param:{key}": parameter, f"grad:{key}": parameter.grad}
    return {key: peers.to_numpy(value) for key, value in arrays.items()}


if __name__ == "__main__":
    (DATA / "resblock_options").mkdir(exist_ok=True)
    for name in BLOCKS:
        np.savez_compressed(DATA / "resblock_options" / name, **run(name))
