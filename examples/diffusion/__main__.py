"""Draws samples from google/ddpm-cifar10-32 on jax_ops' blocks, and fine-tunes it with dropout.

With --size, or the weights of a VAE, it times that VAE's first blocks beside plain Flax instead.
"""

import argparse
import pathlib
import time

import numpy as np
import safetensors
import safetensors.numpy
from matplotlib.figure import Figure

from examples import command
from examples.diffusion import ddpm, unet, vae_blocks

_DROPOUT_RATE = 0.1  # As the model was trained.
_COLUMNS = 8


def parse_options() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = command.parser(__doc__, "diffusion")
    add = parser.add_argument
    about = "a diffusion_pytorch_model.safetensors, of this UNet or of an AutoencoderKL"
    add("--weights", type=pathlib.Path, help=about)
    add("--samples", type=command.count, default=16, help="images to draw (default: 16)")
    add("--sampling-steps", type=command.count, default=40, help="(default: 40)")
    add("--steps", type=command.count, default=20, help="of fine-tuning (default: 20)")
    add("--batch-size", type=command.count, default=8, help="of fine-tuning (default: 8)")
    add("--size", type=command.count, help="the side of the VAE's photograph (default: 128)")
    return parser, parser.parse_args()


def download(parser: argparse.ArgumentParser) -> str:
    try:
        import huggingface_hub  # Here, since nothing else in this example needs it.

        return huggingface_hub.hf_hub_download(
            unet.REPOSITORY, "diffusion_pytorch_model.safetensors"
        )
    except (ImportError, OSError) as error:
        parser.error(f"cannot download {unet.REPOSITORY}, so give --weights: {error}")


def run_ddpm(model: unet.UNet, options: argparse.Namespace) -> Figure:
    start = time.perf_counter()
    images = ddpm.sample(model, options.samples, options.sampling_steps)
    print(f"Drew {len(images)} samples in {time.perf_counter() - start:.0f} s")
    before, after = ddpm.fine_tune(model, options.steps, options.batch_size)
    print(f"Fine-tuned for {options.steps} steps: held-out loss {before:.5f} -> {after:.5f}")

    rows = -(-len(images) // _COLUMNS)
    figure = Figure((1.2 * _COLUMNS, 1.2 * rows + 0.4), layout="constrained")
    for index, image in enumerate(images):
        axes = figure.add_subplot(rows, _COLUMNS, index + 1)
        axes.imshow(np.clip(image / 2 + 0.5, 0, 1))
        axes.set_axis_off()
    figure.suptitle(f"Samples of {options.weights or unet.REPOSITORY}")
    return figure


def main() -> None:
    parser, options = parse_options()
    path = options.weights or (None if options.size else download(parser))
    try:
        weights = safetensors.numpy.load_file(path) if path else vae_blocks.random_weights()
        is_vae = options.size or "encoder.conv_in.weight" in weights
        stacks = vae_blocks.load_both(weights) if is_vae else {}
        model = None if is_vae else unet.load(weights, dropout_rate=_DROPOUT_RATE)
    except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
        parser.error(f"cannot load {path}: {error}")
    figure = run_ddpm(model, options) if model else vae_blocks.compare(stacks, options.size or 128)
    command.save(figure, options.out)


if __name__ == "__main__":
    main()
