"""Loading torch's state dicts into NNX modules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ops import resblock_params_from_torch
from jax_ops.nnx import QuantLinear, ResBlock, load_torch_state
from tests.support.arrays import assert_close, assert_equal, normal
from tests.support.data import load, recorded, state_dict
from tests.support.outside import peer

pytestmark = pytest.mark.usefixtures("quick_compiles")


def block_for(data, **options):
    last, first = data["param:conv1.weight"].shape[:2]
    timed = "param:time_emb_proj.weight" in data
    options |= {"epsilon": float(data["epsilon"]), "num_groups": int(data["num_groups"])}
    features = data["temb"].shape[1] if timed else None
    return ResBlock(first, last, temb_features=features, **options, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(**recorded("resblock"))
def test_a_block_gives_diffusers_output(path):
    data = load(path)
    block = block_for(data, precision="highest")
    load_torch_state(block, state_dict(data, prefix="mid.0.") | {"mid.01.x": None}, "mid.0")
    y = block(np.moveaxis(data["x"], 1, -1), data["temb"] if block.temb_features else None)
    assert_close(y, np.moveaxis(data["out"], 1, -1), 2e-5)


def test_a_quantised_layer_loads_a_float_ones_weights(rng):
    layer, weight = QuantLinear(2, 3, weight_bits=4, rngs=nnx.Rngs(0)), normal(rng, (3, 2))
    load_torch_state(layer, {"weight": weight, "bias": np.ones(3)})
    assert_equal(layer.kernel[...], weight.T)


@pytest.mark.parametrize("abstract", [False, True])
def test_loading_fits_the_steps_to_the_new_weights(abstract, standard_promotion, rng):
    def make():
        return QuantLinear(8, 4, weight_bits=8, input_bits=8, use_bias=False, rngs=nnx.Rngs(0))

    used, fresh = nnx.eval_shape(make) if abstract else make(), make()
    if not abstract:
        used(normal(rng, (2, 8)))
        used.weight_quantizer.log_scale[...] += 0.01
    weight, x = 100 * normal(rng, (4, 8)), 50 * normal(rng, (3, 8))
    load_torch_state(used, {"weight": weight})
    fresh.kernel[...] = jnp.asarray(weight.T)
    assert_equal(used(x), fresh(x))


def test_variables_keep_their_dtypes():
    data = load(recorded("resblock")["argvalues"][0])
    load_torch_state(block := block_for(data, param_dtype=jnp.bfloat16), state_dict(data))
    assert_equal(block.norm2.scale[...], data["param:norm2.weight"].astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conv2.bias": None, "extra": 1.0}, "missing: conv2.bias; left over: extra"),
        ({"conv2.weight": np.ones((3, 3))}, r"conv2.weight must have shape \(\d+, \d+, 3, 3\)"),
        ({"norm2.bias": np.ones(3, int)}, "norm2.bias must have dtype float32"),
    ],
)
def test_a_bad_entry_is_named_and_changes_nothing(changes, message):
    data = load(recorded("resblock")["argvalues"][0])
    entries = {key: v for key, v in (state_dict(data) | changes).items() if v is not None}
    with pytest.raises((ValueError, TypeError), match=f"^load_torch_state: .*{message}"):
        load_torch_state(block := block_for(data), entries)
    jax.tree.map(assert_equal, nnx.state(block), nnx.state(block_for(data)))


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(3, 3, rngs=rngs)
        self.same = self.embed
        self.key, self.value = (nnx.Linear(3, 2, use_bias=False, rngs=rngs) for _ in "kv")


def test_a_transform_renames_splits_and_drops_and_an_embedding_keeps_its_layout():
    def transform(name, array):
        if name == "both":
            return dict(zip(("key.weight", "value.weight"), np.split(array, 2), strict=True))
        return {} if name == "mask" else {"embed.weight": array}

    model, values = Tied(), np.arange(12, dtype=np.float32).reshape(4, 3)
    state = {"net.table": values[:3], "net.both": values, "net.mask": np.ones(2, bool), "other": 0}
    load_torch_state(model, state, "net", transform=transform)
    np.testing.assert_array_equal(model.same.embedding[...], values[:3])
    np.testing.assert_array_equal(model.value.kernel[...], values[2:].T)
    with pytest.raises(ValueError, match=r"must give 'embed.weight' once, got it for 'a' and 'b'"):
        load_torch_state(model, {"a": values, "b": values}, transform=transform)
    with pytest.raises(TypeError, match="transform's result must be a mapping, got ndarray"):
        load_torch_state(model, state, transform=lambda name, array: array)


class TiedHead(nnx.Module):
    """Two layers that share a variable, which torch lays out differently for each."""

    def __init__(self):
        self.embed = nnx.Embed(3, 3, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(3, 3, use_bias=False, rngs=nnx.Rngs(0))
        self.head.kernel = self.embed.embedding


@pytest.mark.parametrize("make", [Tied, TiedHead])
def test_a_tied_weight_takes_only_equal_values(make, rng):
    table, model = normal(rng, (3, 3)), make()
    table[0, 0] = np.nan
    if make is Tied:
        state = dict.fromkeys(("key.weight", "value.weight"), table[1:])
        name, same, other = "same.weight", table, table + 1e-6
    else:
        state, name, same, other = {}, "head.weight", table.T, table
    state["embed.weight"] = table
    with pytest.raises(ValueError, match=f"^load_torch_state: embed.weight and {name} must be eq"):
        load_torch_state(model, state | {name: other})
    jax.tree.map(assert_equal, nnx.state(model), nnx.state(make()))
    load_torch_state(model, state | {name: same})
    assert_equal(model.embed.embedding[...], table)


def test_two_variables_with_one_name_in_torch_are_refused():
    layer = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
    layer.scale = nnx.Param(jnp.ones((2, 2)))
    with pytest.raises(ValueError, match=r"^load_torch_state: weight must name one variable"):
        load_torch_state(layer, {"weight": np.ones((2, 2))})


@pytest.mark.parametrize(("dtype", "value"), [(jnp.float16, 7e4), (jnp.bfloat16, -1e39)])
def test_a_value_too_large_for_its_variable_is_refused(dtype, value):
    layer = nnx.Linear(1, 2, use_bias=False, param_dtype=dtype, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"^load_torch_state: weight must fit b?float16"):
        load_torch_state(layer, {"weight": np.array([[1], [value]])})
    load_torch_state(layer, {"weight": np.array([[1], [-np.inf]])})
    assert_equal(layer.kernel[...], [[1, -np.inf]])


@pytest.mark.parametrize("option", ["up", "down"])
def test_a_block_of_diffusers_that_resamples_is_refused(option):
    torch, _ = peer("torch"), peer("diffusers")
    from diffusers.models.resnet import ResnetBlock2D

    options = {"in_channels": 4, "temb_channels": None, "groups": 2}
    theirs = torch.nn.Sequential(*(ResnetBlock2D(**options, **{option: own}) for own in (0, 1)))
    block = ResBlock(4, 4, epsilon=1e-6, num_groups=2, rngs=nnx.Rngs(0))
    load_torch_state(block, theirs.state_dict(), "0")
    with pytest.raises(ValueError, match=f"^load_torch_state: 1 must .*{option}=True"):
        load_torch_state(block, theirs.state_dict(), "1")
    with pytest.raises(ValueError, match=f"^resblock_params_from_torch: 1 must .*{option}=True"):
        resblock_params_from_torch(theirs.state_dict(), "1")
