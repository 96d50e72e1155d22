"""Each example runs, reaches its result and draws it."""

import functools
import importlib
import os
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from examples.diffusion import unet
from jax_ops.nnx import calibrate, quantize_model
from tests.support.helpers import normal, peer, run_python


@pytest.fixture
def run(tmp_path):
    def example(name, *arguments, flags="", **environment):
        picture = tmp_path / "new" / "picture.png"
        environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flags}".strip()
        result = run_python("-m", f"examples.{name}", "--out", picture, *arguments, **environment)
        assert picture.read_bytes().startswith(b"\x89PNG") and "Warning" not in result.stderr
        return result.stdout

    return example


def numbers(pattern, text):
    return np.float64(re.findall(pattern, text, re.M))


def test_the_quickstart_learns():
    output = run_python("-m", "examples.quickstart").stdout
    errors = numbers(r"error (\S+) -> (\S+)", output)
    assert len(errors) == 5 and (errors[:, 1] < errors[:, 0] / 3).all()
    assert "the gradient follows the mask: True" in output


def test_boxes_reach_their_target(run):
    ((before, after),) = numbers(r"(\S+) before, (\S+) after", run("boxes"))
    assert before < 0.55 and after > 0.9


def test_four_bits_are_within_a_point_of_float_and_export_exactly(run, tmp_path):
    output = run("quantize", "--bits", "4")
    (baseline,) = numbers(r"float32: (\S+)%", output)
    ((trained, exported),) = numbers(r"^ +4 +\S+% +(\S+)% +(\S+)%", output)
    assert baseline > 97 and trained > baseline - 1 and exported == trained
    with np.load(tmp_path / "new" / "picture_4_bits.npz") as arrays:
        assert set(np.unique(arrays["head.codes"])) <= set(range(-8, 8))


def run_pretrained(run, model, module):
    pytest.importorskip("jax2onnx", reason="the extra onnx is not installed")
    hub = pytest.importorskip("huggingface_hub", reason="the extra pretrained is not installed")
    task = importlib.import_module(f"examples.pretrained.{module}")
    try:
        hub.hf_hub_download(task.REPOSITORY, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download {task.REPOSITORY}: {type(error).__name__}")
    output = run("pretrained", "--model", model, "--small", "--steps", "1")
    assert "100.0% of the weights are quantised" in output
    return output, *numbers(r"^(?:float32|\d bits, \S+) +(\S+)$", output)


def test_resnet18_keeps_its_logits_at_8_bits_and_runs_on_integers(run):
    output, _, at_8_bits, *_ = run_pretrained(run, "resnet18", "resnet")
    ((size, convolutions, error, against_jax),) = numbers(
        r"^8_bits +(\S+) MB +(\d+) +\d+ +\d+ ms +(\S+) +(\S+)", output
    )
    assert at_8_bits < 0.17 and error < 0.2 and against_jax < 0.12
    assert size < 13 and convolutions == 20


def test_distilgpt2_keeps_its_perplexity_in_jax_and_in_onnxruntime(run):
    output, exact, at_8_bits, at_4_bits, fine_tuned = run_pretrained(run, "distilgpt2", "gpt2")
    assert exact < 150 and at_8_bits < 1.06 * exact and at_4_bits < 1.2 * exact
    ((size, deployed, against_jax),) = numbers(r"^4_bits +(\S+) MB .* ms +(\S+) +(\S+)", output)
    assert size < 65 and abs(deployed - fine_tuned) < 0.01 and against_jax < 1e-5


def test_distilgpt2s_linear_layers_keep_its_perplexity_at_8_bits(standard_promotion):
    from examples.pretrained import gpt2, task

    try:
        own = gpt2.task(small=True)
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    rng = np.random.default_rng(0)
    quantized = quantize_model(own.model, weight_bits=8, input_bits=8, kinds="linear")
    calibrate(quantized, [own.draw_to_calibrate(rng) for _ in range(2)])
    exact, rounded = (own.score(functools.partial(task.predict, m)) for m in (own.model, quantized))
    assert rounded < 1.03 * exact


def test_the_diffusion_blocks_train_as_plain_flaxs_do(run):
    ours, plain = numbers(r"loss (\S+) -> (\S+)", run("diffusion", "--size", "16"))
    assert ours[1] < ours[0]
    np.testing.assert_allclose(ours, plain, rtol=1e-3)


def published_ddpm():
    hub = pytest.importorskip("huggingface_hub", reason="the extra pretrained is not installed")
    try:
        return hub.hf_hub_download(unet.REPOSITORY, "diffusion_pytorch_model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download {unet.REPOSITORY}: {type(error).__name__}")


def test_the_published_ddpm_samples_and_fine_tunes(run):
    published_ddpm()
    small = "--samples=2", "--sampling-steps=2", "--steps=2", "--batch-size=2"
    ((before, after),) = numbers(r"loss (\S+) -> (\S+)", run("diffusion", *small))
    assert before < 0.2 and after < 0.2 and after != before  # Predicting no noise would give 1.


@pytest.mark.filterwarnings("ignore:The `local_dir_use_symlinks`")  # diffusers still passes it.
def test_the_published_ddpm_matches_diffusers(standard_promotion, rng):
    weights, torch = safetensors.numpy.load_file(published_ddpm()), peer("torch")
    theirs = peer("diffusers").UNet2DModel.from_pretrained(unet.REPOSITORY, low_cpu_mem_usage=False)
    x, times = normal(rng, (2, 32, 32, 3)), np.int32([7, 850])
    with torch.no_grad():
        expected = theirs(torch.tensor(x).movedim(3, 1), torch.tensor(times)).sample.movedim(1, 3)
    with jax.default_matmul_precision("highest" if jax.default_backend() == "gpu" else None):
        found = nnx.jit(unet.UNet.__call__)(unet.load(weights), x, times)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def test_the_diffusion_example_names_a_file_that_it_cannot_read(tmp_path):
    (path := tmp_path / "weights.safetensors").write_text("not weights")
    result = run_python("-m", "examples.diffusion", "--weights", path, check=False)
    assert result.returncode == 2 and f"cannot load {path}" in result.stderr


def test_completed_shapes_are_nearer_the_truth_than_their_parts(run):
    output = run("completion", "--small", "--steps", "300")
    ((seen, completed),) = numbers(r"(\S+) seen, (\S+) completed", output)
    assert completed > seen + 0.1


def test_the_segmenter_learns_on_two_devices_compiles_once_and_restores(run, tmp_path):
    log = tmp_path / "compiled"
    dump = f"--xla_dump_to={log} --xla_dump_hlo_as_text --xla_dump_hlo_module_re=train_step"
    # A program that came from the cache would not be dumped.
    variables = {"JAX_NUM_CPU_DEVICES": "2", "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    output = run("lidar", "--steps", "60", flags=dump, **variables)
    (accuracy,) = numbers(r"accuracy: (\S+)%", output)
    assert accuracy > 90
    (program,) = log.glob("*.before_optimizations.txt")
    assert "num_partitions=2" in program.read_text()
    restored = run("lidar", "--restore", tmp_path / "new" / "picture_checkpoint")
    assert numbers(r"accuracy: (\S+)%", restored) == accuracy
