"""Records quantised models that have really been trained, in each form that users store.

`python tests/stored/record_training.py FOLDER` writes them with their outputs, and test_upgrade.py
loads them. It imports nothing from the tests, so that it runs with any release's package.
"""

import inspect
import pathlib
import pickle
import sys

import flax.linen as nn
import flax.serialization
import jax
import numpy as np
import optax
from flax import nnx
from flax.training.train_state import TrainState

import jax_ops
import jax_ops.linen
import jax_ops.nnx as ours

X = np.float32(np.sin(np.arange(6 * 5 * 8.0) ** 2)).reshape(6, 5, 8)
TREE = jax_ops.build_octree(X.reshape(-1, 3)[:20], 3, 1)
ROWS = np.resize(X, (TREE.num_rows(3), 4))
QUERIES = jax_ops.octree.pad_points([X.reshape(-1, 3)[:20]], 21)
OPTIMIZER = optax.adam(1e-2)


def convolutional(rngs):
    """Its norm has a `scale` that is no step, and it ends in an `LSQ` of the user's."""
    model = nnx.Sequential(
        nnx.Conv(8, 6, 3, rngs=rngs),
        nnx.RMSNorm(6, rngs=rngs),
        nnx.Linear(6, 4, rngs=rngs),
        ours.LSQ(5, axis=-1, num_features=4, learn_zero_point=True),
    )
    return ours.quantize_model(model, weight_bits=4, input_bits=6)


def weights_alone(rngs):
    model = nnx.Sequential(nnx.Linear(8, 72, rngs=rngs), nnx.Linear(72, 3, rngs=rngs))
    has_blocks = "block_size" in inspect.signature(ours.quantize_model).parameters
    return ours.quantize_model(model, weight_bits=4, **{"block_size": None} if has_blocks else {})


def attention(rngs):
    heads = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
    return ours.quantize_model(heads, weight_bits=4, input_bits=8, kinds="all", block_size=3)


def stack(rngs):
    make = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))
    return ours.quantize_model(make(jax.random.split(rngs(), 2)), weight_bits=3, input_bits=5)


def small_unet(rngs):
    sizes = {"encoder_features": (4, 8), "decoder_features": (4,), "encoder_blocks": 1}
    return ours.OctreeUNet(4, 3, **sizes, rngs=rngs)


def on_images(model):
    return model(X)


# By name: how to make the model and call it, and how many steps it has been trained for.
MODELS = {
    "convolutional": (convolutional, on_images, 5),
    "weights_alone": (weights_alone, on_images, 5),
    "attention": (attention, on_images, 5),
    "stack": (stack, lambda own: nnx.scan(lambda x, one: one(x), out_axes=nnx.Carry)(X, own), 5),
    "never_called": (lambda rngs: ours.QuantLinear(8, 3, weight_bits=4, rngs=rngs), on_images, 0),
    "octree": (small_unet, lambda own: own(ROWS, TREE, 3, QUERIES), 0),
}


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.RMSNorm()(jax_ops.linen.QuantConv(6, 3, weight_bits=4, input_bits=6)(x))
        return jax_ops.linen.LSQ(5)(jax_ops.linen.QuantDense(4, weight_bits=8, input_bits=8)(x))


class LinenState(TrainState):
    batch_stats: dict


def fresh_linen_state():
    variables = jax.jit(LinenModel().init)(jax.random.key(0), X)
    return LinenState.create(apply_fn=None, tx=OPTIMIZER, **variables)


def loss_of(y):
    return ((y - 0.5) ** 2).mean()


def train_nnx(model, optimizer, call, steps):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: loss_of(call(model)))(model))

    model.train()
    for _ in range(steps):
        step(model, optimizer)
    model.eval()


@jax.jit
def train_linen(state):
    def loss(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        y, changed = LinenModel().apply(variables, X, mutable="batch_stats")
        return loss_of(y), changed

    gradients, changed = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients, **changed)


def call_linen(state):
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    return jax.jit(LinenModel().apply)(variables, X)


def record_nnx(make, call, steps):
    model = make(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    train_nnx(model, optimizer, call, steps)
    stored = {"y": np.asarray(nnx.jit(call)(model))}
    stored["state"] = nnx.state(model, nnx.Not(nnx.RngState))
    if steps:
        stored["optimizer"] = nnx.to_pure_dict(nnx.state(optimizer))
    return stored | {"model": pickled(model)}


def record_trained_in_evaluation():
    """Its kernel's step was never stored, and its parameter was added to the kernel's own."""
    model = ours.QuantLinear(8, 3, weight_bits=3, rngs=nnx.Rngs(0))
    model.eval()
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    for _ in range(3):
        optimizer.update(model, nnx.grad(lambda model: loss_of(model(X)))(model))
    return {"y": np.asarray(model(X)), "model": pickled(model)}


def pickled(model):
    # Flax's own layers hold initialisers that only cloudpickle takes.
    for _, layer in nnx.iter_modules(model):
        for name in [name for name in vars(layer) if name.endswith("_init")]:
            vars(layer)[name] = None
    return pickle.dumps(model)


def record_linen():
    state = fresh_linen_state()
    for _ in range(5):
        state = train_linen(state)
    return {"y": np.asarray(call_linen(state)), "state": flax.serialization.to_bytes(state)}


def main(folder, *names):
    pathlib.Path(folder).mkdir(parents=True)
    others = {"linen": record_linen, "trained_in_evaluation": record_trained_in_evaluation}
    for name in names or [*MODELS, *others]:
        stored = others[name]() if name in others else record_nnx(*MODELS[name])
        pathlib.Path(folder, f"{name}.pickle").write_bytes(pickle.dumps(stored))


if __name__ == "__main__":
    main(*sys.argv[1:])
