"""The residual block's options, in the function, the layers and the loaders, against diffusers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_ops.linen
from jax_ops import resblock, resblock_params_from_torch
from jax_ops.nnx import ResBlock, load_torch_state, quantize_model
from tests.layers import diffusers_blocks
from tests.layers.diffusers_blocks import BLOCKS, KEY, SHARED, TIME_FEATURES
from tests.support.arrays import assert_close, assert_equal
from tests.support.data import DATA, load, state_dict
from tests.support.outside import peer

pytestmark = pytest.mark.usefixtures("quick_compiles")
close = functools.partial(assert_close, tolerance=2e-5)


@pytest.fixture(autouse=True)
def without_tf32():
    with jax.default_matmul_precision("highest" if jax.default_backend() == "gpu" else None):
        yield


def recording(name):
    return load(DATA / "resblock_options" / f"{name}.npz")


def images(data, *keys):
    return [np.moveaxis(data[key], 1, -1) for key in keys]


def check_function(name, data, **extra):
    x, dy, y, dx = images(data, "x", "grad_out", "out", "grad_x")
    params, grads = (resblock_params_from_torch(state_dict(data, k)) for k in ("param", "grad"))
    options = {key: value for key, value in BLOCKS[name][2].items() if not key.startswith("use_")}
    op = functools.partial(resblock, **SHARED, **options, key=KEY, **extra)
    found, vjp = jax.vjp(op, x, params, data["temb"])
    jax.tree.map(close, (found, *vjp(dy)), (y, dx, grads, data["grad_temb"]))


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize(
    "extra", [{}, {"precision": "highest"}, {"implementation": "xla"}], ids=str
)
def test_the_function_against_recordings(name, extra):
    check_function(name, recording(name), **extra)


@pytest.mark.parametrize("name", BLOCKS)
def test_the_function_against_diffusers_itself(name):
    peer("diffusers")
    check_function(name, diffusers_blocks.run(name, seed=1, size=(3, 9, 4)))


def nnx_block(name):
    first, last, options = BLOCKS[name]
    block = ResBlock(
        first, last, temb_features=TIME_FEATURES, **SHARED, **options, rngs=nnx.Rngs(0)
    )
    load_torch_state(block, state_dict(recording(name)))
    return block


@pytest.mark.parametrize("name", BLOCKS)
def test_the_nnx_layer_and_its_unfused_form(name, standard_promotion):
    block, data = nnx_block(name), recording(name)
    x, y = images(data, "x", "out")
    close(block(x, data["temb"], rngs=KEY), y)
    fine = quantize_model(block, weight_bits=20, input_bits=20)
    fine.train()
    assert_close(fine(x, data["temb"], rngs=KEY), y, 1e-4)


@pytest.mark.parametrize("name", BLOCKS)
def test_the_linen_layer(name, monkeypatch):
    data, (_, last, options) = recording(name), BLOCKS[name]
    block = jax_ops.linen.ResBlock(last, **SHARED, **options)
    (x, y), params = images(data, "x", "out"), resblock_params_from_torch(state_dict(data))
    made = jax.eval_shape(lambda: block.init(jax.random.key(0), x, data["temb"], True))
    assert jax.tree.map(np.shape, made["params"]) == jax.tree.map(np.shape, params)
    monkeypatch.setattr(type(block), "make_rng", lambda _, stream: {"dropout": KEY}[stream])
    close(block.apply({"params": params}, x, data["temb"], deterministic=False), y)


def test_the_layers_dropout_follows_its_mode():
    block, data = nnx_block("dropout"), recording("dropout")
    (x,), params = images(data, "x"), resblock_params_from_torch(state_dict(data))
    run, undropped = (
        nnx.jit(lambda block: block(x, data["temb"])),
        resblock(x, params, data["temb"], **SHARED),
    )
    assert jnp.abs(run(block) - run(block)).max() > 0.1 and block.conv_shortcut.bias is None
    close(block(x, data["temb"], deterministic=True), undropped)
    block.eval()
    close(run(block), undropped)
    block.train()
    assert jnp.abs(run(block) - undropped).max() > 0.1


def test_the_layers_rate_is_that_of_its_dropout():
    options = {"epsilon": 1e-5, "num_groups": 2, "dropout_rate": 0.5, "rng_collection": "noise"}
    rngs, x = nnx.Rngs(params=0, noise=1), jnp.sin(jnp.arange(64.0)).reshape(1, 4, 4, 4)
    block = ResBlock(4, 4, **options, deterministic=True, rngs=rngs)
    undropped = block(x)
    block.train()
    assert jnp.abs(block(x) - undropped).max() > 0.1
    block.set_attributes(rate=0.0)
    assert_equal(block(x), undropped)
    with pytest.raises(TypeError, match=r"^ResBlock: use_shortcut must be a static bool"):
        ResBlock(4, 4, **options, use_shortcut="false", rngs=rngs)


def test_a_traced_rate_a_typed_key_and_a_bias_of_none():
    data = recording("dropout")
    (x, y), params = images(data, "x", "out"), resblock_params_from_torch(state_dict(data))
    params["conv_shortcut"]["bias"] = None
    block = functools.partial(resblock, x, params, data["temb"], **SHARED)
    run = jax.vmap(lambda rate: block(dropout_rate=rate, key=jax.random.wrap_key_data(KEY)))
    none, some, every = run(jnp.float32([0, 0.25, 1]))
    close(none, block())
    close(some, y)
    close(
        every,
        x @ params["conv_shortcut"]["kernel"][0, 0] + params["conv2"]["bias"][None, None, None],
    )


def test_no_mask_is_saved():
    data = recording("dropout")
    (x,), params = images(data, "x"), resblock_params_from_torch(state_dict(data))

    def saved_bytes(**options):
        block = functools.partial(resblock, params=params, **SHARED, **options)
        saved = jax.eval_shape(lambda x: jax.vjp(block, x)[1], x)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(saved))

    assert_equal(
        saved_bytes(dropout_rate=0.1, key=KEY) - saved_bytes(), 16 + 4
    )  # The key and the rate.
