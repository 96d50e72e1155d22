"""The example that saves a four-bit SmolLM2 and answers from its file."""

import jax
import numpy as np
import pytest
from flax import nnx

from examples.chat.decoding import Decoder, empty_cache, next_logits
from examples.pretrained import smollm_model
from jax_ops.nnx import quantize_model, to_integer
from tests.project.running import numbers
from tests.support.arrays import assert_close
from tests.support.outside import published
from tests.support.processes import run_python


def test_the_cache_gives_the_tokens_of_the_whole_text(
    monkeypatch, standard_promotion, quick_compiles
):
    monkeypatch.setattr(smollm_model, "BLOCKS", 2)
    monkeypatch.setattr(smollm_model, "TOKENS", 300)
    model = to_integer(quantize_model(smollm_model.SmolLm(nnx.Rngs(0)), weight_bits=4))
    prompt = [5, 200, 17, 9]
    answer = list(Decoder(model, len(prompt), 8).generate(prompt))
    tokens = np.int32(prompt + answer)
    (expected,) = nnx.jit(smollm_model.SmolLm.__call__)(model, tokens[None])
    assert answer == expected[len(prompt) - 1 : -1].argmax(1).tolist()
    cache, step = empty_cache(model, 15), jax.jit(next_logits)
    for start in range(0, 12, 4):
        logits, cache = step(model, tokens[start : start + 4], cache, start)
        assert_close(logits, expected[start + 3], 1e-4)


def test_a_new_process_answers_from_the_file(tmp_path):
    pytest.importorskip("tokenizers", reason="the extra pretrained is not installed")
    for name in ("model.safetensors", "tokenizer.json"):
        published("HuggingFaceTB/SmolLM2-135M-Instruct", name)
    file = tmp_path / "new" / "model.safetensors"
    arguments = "--quick", "--tokens=16", f"--file={file}", "What is the capital of France?"
    output = run_python("-m", "examples.chat", *arguments, JAX_OPS_DATA="").stdout
    assert "Paris" in output and numbers(r"came at (\S+) a second", output) > 0
    assert 80e6 < file.stat().st_size < 95e6

    file.write_bytes(file.read_bytes()[:-1])
    failed = run_python("-m", "examples.chat.answer", f"--file={file}", check=False)
    assert failed.returncode == 2 and "truncated" in failed.stderr
