"""The `attention_fn`s that use our dropout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_ops.linen
import jax_ops.nnx
from tests.support.arrays import assert_close, f64, normal
from tests.support.kernels import own_kernels

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")
KEY = jax.random.key(3)


@pytest.fixture(autouse=True)
def without_tf32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize(
    ("ours", "key_heads"), [(jax_ops.nnx, 4), (jax_ops.nnx, 2), (jax_ops.linen, 4)]
)
def test_the_weights_get_our_mask(ours, key_heads, broadcast, rng):
    query, (key, value) = normal(rng, (2, 5, 4, 3)), normal(rng, (2, 2, 6, key_heads, 3))
    bias, visible = normal(rng, (2, 4, 5, 6)), np.tri(5, 6, dtype=bool)[None, None]
    found = ours.dot_product_attention(query, key, value, bias, visible, broadcast, KEY, 0.25)

    key, value = (f64(array).repeat(4 // key_heads, 2) for array in (key, value))
    weights = np.exp(np.einsum("nqhd,nkhd->nhqk", query, key) / 3**0.5 + bias) * visible
    weights /= weights.sum(3, keepdims=True)
    kept = jax_ops.dropout_mask(KEY, weights.shape, 0.25, axis=(2, 3) if broadcast else None)
    assert_close(found, np.einsum("nhqk,nkhd->nqhd", weights * f64(kept) / 0.75, value))


def in_nnx(x, deterministic, **options):
    layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0), **options)
    return layer(x, deterministic=deterministic, is_causal=True)


def in_linen(x, deterministic, **options):
    layer = linen.MultiHeadAttention(2, deterministic=deterministic, **options)
    return layer.init_with_output({"params": KEY, "dropout": KEY}, x)[0]


@pytest.mark.parametrize(("run", "ours"), [(in_nnx, jax_ops.nnx), (in_linen, jax_ops.linen)])
def test_flaxs_layers_reach_the_kernel_only_in_training(run, ours, rng):
    x, options = normal(rng, (2, 5, 8)), {"dropout_rate": 0.5, "broadcast_dropout": False}
    with_ours = options | {"attention_fn": ours.dot_product_attention}
    assert_close(run(x, True, **with_ours), run(x, True, **options))
    training = jax.jit(lambda x: run(x, False, **with_ours))
    assert own_kernels(training.lower(x).as_text()) == ["dropout"]
    assert jnp.abs(training(x) - run(x, True, **options)).max() > 0.1


@pytest.mark.parametrize("ours", [jax_ops.nnx, jax_ops.linen])
def test_forward_mode_on_the_twin(ours, rng):
    query, key, value = normal(rng, (3, 2, 5, 4, 3))
    options = {"dropout_rng": KEY, "dropout_rate": 0.25, "implementation": "xla"}

    def attend(value):
        return ours.dot_product_attention(query, key, value, **options)

    assert_close(jax.jvp(attend, [value], [key])[1], attend(key))  # It is linear in the values.
