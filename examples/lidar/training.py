"""The network, its data-parallel training, and its predictions for a whole scan."""

import pathlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from tqdm import tqdm

from examples.lidar import crops
from examples.lidar.crops import Batch, Tile
from jax_ops import octree
from jax_ops.nnx import OctreeUNet

CROPS_PER_DEVICE = 3


def make_model() -> OctreeUNet:
    return OctreeUNet(
        crops.FEATURES,
        1,
        nonempty=True,
        encoder_features=(16, 24, 32, 48, 64),
        decoder_features=(48, 32, 24, 16),
        encoder_blocks=1,
        decoder_blocks=1,
        head_features=16,
        momentum=0.95,
        axis_name="data",
        rngs=nnx.Rngs(0),
    )


def save(model: OctreeUNet, voxel: float, path: pathlib.Path) -> None:
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path.resolve(), {"model": nnx.state(model), "voxel": voxel}, force=True)


def restore(model: OctreeUNet, path: pathlib.Path) -> float:
    """Gives the voxel size that the model was trained with."""
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.restore(path.resolve(), {"model": nnx.state(model), "voxel": 0.0})
    nnx.update(model, saved["model"])
    return saved["voxel"]


def _logits(model: OctreeUNet, batch: Batch) -> jax.Array:
    x = batch.tree.input_features("LF", nonempty=True)
    return model(x, batch.tree, crops.DEPTH, batch.queries)[:, 0]


def train(model: OctreeUNet, tiles: Sequence[Tile], steps: int, size: int) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    rng = np.random.default_rng(0)
    samples = (crops.random_crops(tiles, CROPS_PER_DEVICE, rng) for _ in range(40))
    capacity = octree.plan_capacity(map(crops.build, samples), headroom=1)

    def one_batch(rng: np.random.Generator) -> Batch:
        while True:
            try:
                return crops.make_batch(
                    crops.random_crops(tiles, CROPS_PER_DEVICE, rng), capacity, size
                )
            except octree.CapacityError:
                continue  # A batch can be larger than all the samples at some depth.

    def batch_for_each_device(step: int) -> Batch:
        trees, *rest = zip(
            *map(one_batch, np.random.default_rng(step).spawn(mesh.size)), strict=True
        )
        return Batch(octree.stack(trees), *map(np.stack, rest))

    schedule = optax.warmup_cosine_decay_schedule(0, 5e-3, steps // 20, steps)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule, weight_decay=0.05), wrt=nnx.Param)
    graph, state = nnx.split((model, optimizer))

    @jax.jit(donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def train_step(state: Any, batches: Batch) -> tuple[Any, jax.Array]:
        (model, optimizer), batch = nnx.merge(graph, state), jax.tree.map(lambda x: x[0], batches)

        def loss(model: OctreeUNet) -> jax.Array:
            real = batch.queries[:, 3] >= 0
            each = optax.sigmoid_binary_cross_entropy(_logits(model, batch), batch.ground)
            return jax.lax.pmean(jnp.mean(each, where=real), "data")

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), value

    state = jax.device_put(state, jax.NamedSharding(mesh, jax.P()))
    title = f"training on {mesh.size} {jax.default_backend()} device{'s' * (mesh.size > 1)}"
    progress = tqdm(crops.in_background(batch_for_each_device, range(steps)), title, steps)
    for batches in progress:
        state, value = train_step(state, batches)
        progress.set_postfix_str(f"loss {float(value):.3f}", refresh=False)
    nnx.update((model, optimizer), jax.device_get(state))


def predict(model: OctreeUNet, tiles: Sequence[Tile], size: int) -> list[np.ndarray]:
    """Whether each point is ground. Crops overlap, and count for less towards their edges."""
    work = [(index, crop) for index, tile in enumerate(tiles) for crop in tile.cover()]
    capacity = octree.plan_capacity((crops.build([crop]) for _, crop in work), headroom=1)
    batches = crops.in_background(lambda item: crops.make_batch([item[1]], capacity, size), work)
    frozen, run = nnx.view(model, use_running_average=True), jax.jit(_logits)
    votes = [np.zeros(len(tile.points)) for tile in tiles]
    for (index, crop), batch in zip(tqdm(work, "predicting"), batches, strict=True):
        count = len(crop.indices)
        votes[index][crop.indices] += np.asarray(run(frozen, batch))[:count] * np.linspace(
            1, 0.01, count
        )
    return [own > 0 for own in votes]
