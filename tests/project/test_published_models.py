"""The examples on published models, which are downloaded from Hugging Face."""

import functools
import importlib

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from examples.diffusion import unet
from examples.pretrained.task import predict
from jax_ops.nnx import calibrate, quantize_model
from tests.project.running import numbers, run_example
from tests.support.arrays import normal
from tests.support.outside import peer, published

DDPM_WEIGHTS = "diffusion_pytorch_model.safetensors"


def downloaded(module, *files):
    """The example's module for one model, once its files are here."""
    pytest.importorskip("jax2onnx", reason="the extra onnx is not installed")
    pytest.importorskip("tokenizers", reason="the extra pretrained is not installed")
    task = importlib.import_module(f"examples.pretrained.{module}")
    for file in ("model.safetensors", *files):
        published(task.REPOSITORY, file)
    return task


def run_pretrained(folder, model):
    """Its output, and its scores: in float32, at 8 bits, at 4 bits, and then fine-tuned."""
    arguments = "--model", model, "--small", "--steps", "3"
    output = run_example(folder, "pretrained", *arguments, optimised=False)
    assert "100.0% of the weights are quantised" in output
    return output, numbers(r"^(?:float32|\d bits, \S+) +(\S+)$", output)


def test_resnet18_keeps_its_logits_at_8_bits_and_runs_on_integers(tmp_path):
    downloaded("resnet")
    output, (exact, at_8_bits, at_4_bits, fine_tuned) = run_pretrained(tmp_path, "resnet18")
    # A model that was not quantised at all would have no error.
    assert exact == 0 and 0.05 < at_8_bits < 0.17
    assert at_8_bits < fine_tuned < at_4_bits < 1.3
    ((size, convolutions, error, against_jax),) = numbers(
        r"^8_bits +(\S+) MB +(\d+) +\d+ +\d+ ms +(\S+) +(\S+)", output
    )
    assert abs(error - at_8_bits) < 0.03 and against_jax < 0.12
    assert size < 13 and convolutions == 20


def test_distilgpt2_keeps_its_perplexity_in_jax_and_in_onnxruntime(tmp_path):
    downloaded("gpt2", "tokenizer.json")
    output, (exact, at_8_bits, at_4_bits, fine_tuned) = run_pretrained(tmp_path, "distilgpt2")
    assert exact < 150 and exact < at_8_bits < 1.06 * exact
    assert exact < at_4_bits < 1.2 * exact and fine_tuned < at_4_bits
    ((size, deployed, against_jax),) = numbers(r"^4_bits +(\S+) MB .* ms +(\S+) +(\S+)", output)
    assert size < 65 and abs(deployed - fine_tuned) < 0.01 and against_jax < 1e-5


def test_distilgpt2s_linear_layers_keep_its_perplexity_at_8_bits(
    standard_promotion, quick_compiles
):
    own, rng = downloaded("gpt2", "tokenizer.json").task(small=True), np.random.default_rng(0)
    quantized = quantize_model(own.model, weight_bits=8, input_bits=8, kinds="linear")
    calibrate(quantized, [own.draw_to_calibrate(rng) for _ in range(2)])
    exact, rounded = (own.score(functools.partial(predict, m)) for m in (own.model, quantized))
    assert 0 < abs(rounded - exact) < 0.03 * exact


def test_the_published_ddpm_samples_and_fine_tunes(tmp_path):
    published(unet.REPOSITORY, DDPM_WEIGHTS)
    small = "--samples=2", "--sampling-steps=2", "--steps=6", "--batch-size=2"
    output = run_example(tmp_path, "diffusion", *small, optimised=False)
    ((before, after),) = numbers(r"loss (\S+) -> (\S+)", output)
    assert after < before < 0.03  # Predicting no noise would give 1.


@pytest.mark.filterwarnings("ignore:The `local_dir_use_symlinks`")  # diffusers still passes it.
def test_the_published_ddpm_matches_diffusers(standard_promotion, quick_compiles, rng):
    published(unet.REPOSITORY, "config.json")
    weights = safetensors.numpy.load_file(published(unet.REPOSITORY, DDPM_WEIGHTS))
    torch = peer("torch")
    theirs = peer("diffusers").UNet2DModel.from_pretrained(unet.REPOSITORY, low_cpu_mem_usage=False)
    x, times = normal(rng, (2, 32, 32, 3)), np.int32([7, 850])
    with torch.no_grad():
        expected = theirs(torch.tensor(x).movedim(3, 1), torch.tensor(times)).sample.movedim(1, 3)
    with jax.default_matmul_precision("highest" if jax.default_backend() == "gpu" else None):
        found = nnx.jit(unet.UNet.__call__)(unet.load(weights), x, times)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
