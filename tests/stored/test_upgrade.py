"""Models that earlier releases trained give the same outputs, and train on."""

import pickle

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from jax_ops import linen
from jax_ops.nnx import LSQ, QuantLinear, calibrate, export_quantized, quantize_model, upgrade_state
from tests.stored import record_training as recipes
from tests.support.arrays import assert_close, assert_equal
from tests.support.data import DATA

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")

FILES = sorted(DATA.glob("trained/*/*.pickle"))
each_nnx_file = pytest.mark.parametrize(
    "path",
    [p for p in FILES if p.stem in recipes.MODELS],
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)


def read(name, release="fa016b6"):
    return pickle.loads((DATA / "trained" / release / f"{name}.pickle").read_bytes())


def variables(state):
    return [variable for _, variable in nnx.to_flat_state(state)]


def fresh(name):
    (model := recipes.MODELS[name][0](nnx.Rngs(1))).eval()
    return model


@each_nnx_file
def test_a_checkpoint_and_a_pickled_model(path):
    stored, call = read(path.stem, path.parent.name), nnx.jit(recipes.MODELS[path.stem][1])
    model, state = fresh(path.stem), upgrade_state(stored["state"])
    if (path.parent.name, path.stem) == ("7098379", "never_called"):
        # It has no step, and that release would have taken the paper's.
        model = QuantLinear(8, 3, weight_bits=4, init="lsq", rngs=nnx.Rngs(1))
    own = nnx.state(model, nnx.Not(nnx.RngState))
    assert jax.tree.structure(nnx.to_pure_dict(state)) == jax.tree.structure(nnx.to_pure_dict(own))
    assert [type(v) for v in variables(state)] == [type(v) for v in variables(own)]
    nnx.update(model, upgrade_state(state))
    unpickled = pickle.loads(stored["model"])
    for restored in (model, unpickled, pickle.loads(pickle.dumps(unpickled))):
        assert_close(call(restored), stored["y"])


def test_the_steps_keep_their_bits_and_count_as_learned():
    old, model = read("convolutional")["state"], fresh("convolutional")
    before = jax.tree.structure(old)
    nnx.update(model, upgrade_state(old))
    assert jax.tree.structure(old) == before
    first = nnx.to_pure_dict(old)["layers"][0]["weight_quantizer"]
    step = export_quantized(model)["layers.0"]["step"]
    assert_equal(step, np.abs(first["initial_scale"] + first["scale"]))
    with pytest.raises(ValueError, match="overwrite must be True"):
        calibrate(model, [recipes.X])


def test_an_orbax_checkpoint_with_its_optimiser_trains_on(tmp_path):
    stored, model = read("convolutional"), fresh("convolutional")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", {"model": stored["state"], **stored["optimizer"]})
        checkpointer.wait_until_finished()
        checkpointer.save(tmp_path / "new", upgrade_state(checkpointer.restore(tmp_path / "old")))
        checkpointer.wait_until_finished()
        optimizer = nnx.Optimizer(model, recipes.OPTIMIZER, wrt=nnx.Param)
        target = {"model": nnx.state(model), **nnx.to_pure_dict(nnx.state(optimizer))}
        new = checkpointer.restore(tmp_path / "new", target)
    nnx.update(model, new.pop("model"))
    nnx.update(optimizer, new)
    assert_close(model(recipes.X), stored["y"])
    moments = optimizer.opt_state[0].mu["layers"]
    assert moments[1]["scale"][...].all() and not moments[3]["log_scale"][...].any()
    recipes.train_nnx(model, optimizer, recipes.on_images, 3)
    assert recipes.loss_of(model(recipes.X)) < recipes.loss_of(stored["y"])


@pytest.mark.parametrize("release", ["7098379", "fa016b6"])
def test_a_linen_train_state(release):
    stored, target = read("linen", release), recipes.fresh_linen_state()
    with pytest.raises(ValueError, match="keys do not match"):
        flax.serialization.from_bytes(target, stored["state"])
    old = flax.serialization.msgpack_restore(stored["state"])
    state = flax.serialization.from_state_dict(target, linen.upgrade_state(old))
    assert_close(recipes.call_linen(state), stored["y"])
    assert recipes.train_linen(state).step == 6
    variables = {name: getattr(target, name) for name in ("params", "batch_stats")}
    overlaid = unflatten_dict(
        flatten_dict(variables) | flatten_dict({k: old[k] for k in variables})
    )
    with pytest.raises(ValueError, match=r"format 1.*`upgrade_state`"):
        recipes.LinenModel().apply(overlaid, recipes.X)


def test_an_old_checkpoint_never_loads_as_it_is():
    old = read("convolutional")["state"]
    for state in (old, nnx.to_pure_dict(old), nnx.filter_state(old, nnx.Param)):
        with pytest.raises(ValueError, match=r"format 1.*`upgrade_state`"):
            nnx.update(fresh("convolutional"), state)
    # A partial restore takes only the names that both formats have.
    model, common = fresh("convolutional"), nnx.filter_state(old, nnx.BatchStat)
    nnx.update(model, common)
    with pytest.raises(ValueError, match=r"format 1.*`upgrade_state`"):
        model(recipes.X)
    # This goes by position, not by name.
    with pytest.raises(ValueError, match="leaves"):
        nnx.merge(nnx.graphdef(fresh("convolutional")), old)


def test_a_state_that_is_split_into_parameters_and_the_rest():
    stored, model = read("convolutional"), fresh("convolutional")
    params, rest = nnx.split_state(stored["state"], nnx.Param, ...)
    nnx.update(model, *upgrade_state({"params": params, "rest": rest}).values())
    assert_close(model(recipes.X), stored["y"])


def test_a_pickled_layer_that_was_trained_in_evaluation_without_a_step():
    stored = read("trained_in_evaluation")
    assert_close(pickle.loads(stored["model"])(recipes.X), stored["y"])


def test_steps_by_channel_in_a_layer_with_blocks_name_the_remedy():
    model = quantize_model(nnx.Linear(72, 3, rngs=nnx.Rngs(0)), weight_bits=4)
    nnx.update(model, upgrade_state(read("weights_alone")["state"])["layers"][1])
    with pytest.raises(ValueError, match="give block_size=None"):
        model(np.ones(72, np.float32))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_step_that_went_through_zero_in_half_precision(dtype):
    old = {"initial_scale": np.float32([0.5, 0.5, 0]), "scale": jax.numpy.array([-2, 0, 0], dtype)}
    layer = LSQ(4, axis=0, num_features=3, param_dtype=dtype)
    nnx.update(layer, upgrade_state(old))
    assert_close(layer.step, [1.5, 0.5, 1e-8], 1e-6)
    assert layer.log_scale.dtype == dtype and (layer.log_scale[...] != 0).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (lambda state: nnx.filter_state(state, nnx.Param), "hold the batch statistics too"),
        (lambda state: nnx.filter_state(state, nnx.BatchStat), "hold the parameters too"),
        (lambda state: jax.eval_shape(lambda: state), "hold arrays"),
        (lambda state: fresh("convolutional"), "be an nnx.State or nested dicts, got Sequential"),
    ],
)
def test_what_cannot_be_upgraded(part, message):
    with pytest.raises((ValueError, TypeError), match=f"^upgrade_state: state must {message}"):
        upgrade_state(part(read("convolutional")["state"]))
