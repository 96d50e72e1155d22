"""The examples on published models, which are downloaded from Hugging Face."""

import argparse
import functools

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from examples.diffusion import unet
from examples.pretrained.task import logit_error, predict
from jax_ops.nnx import calibrate, fit_rounding, quantize_model, to_onnx
from tests.project.running import numbers, run_example
from tests.support import distilgpt2, sampling
from tests.support.arrays import normal
from tests.support.outside import peer, published

DDPM_WEIGHTS = "diffusion_pytorch_model.safetensors"


def needs_the_extras():
    pytest.importorskip("jax2onnx", reason="the extra onnx is not installed")
    pytest.importorskip("tokenizers", reason="the extra pretrained is not installed")


def run_pretrained(folder, measure, *arguments):
    """On what packages ship. Gives its output, and a measure for each form of the model."""
    output = run_example(folder, "pretrained", "--small", *arguments, JAX_OPS_DATA="")
    assert "100.0% of the weights are quantised" in output
    return output, numbers(rf"{measure}: (\S+)", output)


def test_resnet18_is_fitted_at_4_bits_and_runs_on_integers(tmp_path):
    needs_the_extras()
    published("timm/resnet18.tv_in1k", "model.safetensors")
    arguments = "--model", "resnet18", "--steps", "2", "--onnx"
    output, errors = run_pretrained(tmp_path, "logit error", *arguments)
    exact, calibrated, fitted, fine_tuned, deployed = errors
    # A model that was not quantised at all would have no error.
    assert exact == 0 and 0.05 < fitted < 0.6 * calibrated
    assert fine_tuned < 1.1 * fitted and abs(deployed - fine_tuned) < 0.03
    ((size, convolutions, against_jax),) = numbers(
        r"^W4A8 +(\S+) MB +(\d+) +\d+ +\d+ ms +(\S+)", output
    )
    assert size < 13 and convolutions == 20 and against_jax < 0.12


def test_smollm2_loads_with_its_perplexity(monkeypatch, standard_promotion, quick_compiles):
    """Fitting it takes minutes, so under `make test-all` distilgpt2 stands in for that below."""
    needs_the_extras()
    from examples.pretrained import smollm

    for file in ("model.safetensors", "tokenizer.json"):
        published(smollm.REPOSITORY, file)
    monkeypatch.setenv("JAX_OPS_DATA", "")
    task = smollm.task("smollm2", argparse.Namespace(text=None, small=True, embedding_bits=8))
    assert 5 < task.score(functools.partial(predict, task.model))["perplexity"] < 40


def test_distilgpt2_keeps_its_perplexity_in_jax_and_in_onnxruntime(
    standard_promotion, quick_compiles
):
    needs_the_extras()
    import onnxruntime
    from tokenizers import Tokenizer

    from examples.pretrained import smollm, texts

    tokenizer = Tokenizer.from_file(published(distilgpt2.REPOSITORY, "tokenizer.json")).compile()
    rows = np.int32(tokenizer.encode(texts.pythons_manual()).ids[:2048]).reshape(-1, 2, 64)
    model, seen, unseen = distilgpt2.load(), list(rows[:8]), list(rows[8:])
    exact = smollm.perplexity(functools.partial(predict, model), unseen)
    for kinds, most in [("linear", 0.03), ("all", 0.06)]:
        quantized = quantize_model(model, weight_bits=8, input_bits=8, kinds=kinds)
        calibrate(quantized, seen[:2])
        rounded = smollm.perplexity(functools.partial(predict, quantized), unseen)
        assert 0 < abs(rounded - exact) < most * exact

    quantized = quantize_model(model, weight_bits=4)
    nearest = smollm.perplexity(functools.partial(predict, quantized), unseen)
    assert nearest < 1.2 * exact
    if sampling.EXHAUSTIVE == "all":  # It takes minutes, and the ResNet above is always fitted.
        fit_rounding(quantized, seen)
        assert smollm.perplexity(functools.partial(predict, quantized), unseen) < nearest
    file = to_onnx(quantized, seen[0]).SerializeToString()
    (logits,) = onnxruntime.InferenceSession(file).run(None, {"in_0": unseen[0]})
    assert (
        len(file) < 65e6 and logit_error(logits, np.asarray(predict(quantized, unseen[0]))) < 1e-5
    )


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
