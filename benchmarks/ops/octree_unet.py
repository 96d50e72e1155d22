"""A training step of the octree UNet, beside ocnn's with the same weights."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks import harness, peers
from benchmarks.ops.octree import DEPTH, cloud, queries_of

CLASSES = 8


def _ocnn_steps(model: Any, points: np.ndarray, *arrays: np.ndarray) -> list[harness.Contestant]:
    import torch

    from jax_ops.nnx import load_torch_state

    theirs = peers.import_ocnn().models.UNet(arrays[0].shape[1], CLASSES, nempty=True)
    load_torch_state(model, theirs.state_dict())
    tree, (x, queries, labels) = peers.ocnn_octree([points], DEPTH), map(torch.tensor, arrays)

    def step(method: str) -> tuple[np.ndarray, np.ndarray]:
        for layer in theirs.modules():
            if hasattr(layer, "explicit_gemm"):
                layer.method = method
        theirs.zero_grad()
        logits = theirs(x, tree, DEPTH, queries.clone())  # It scales the points in place.
        torch.nn.functional.cross_entropy(logits, labels).backward()
        squares = torch.stack([p.grad.square().sum() for p in theirs.parameters()])
        return logits.detach().numpy(), squares.sum().sqrt().numpy()

    return [
        harness.Contestant(
            f"ocnn, {m}", harness.Role.PEER, functools.partial(step, m), (), jit=False
        )
        for m in ("block_gemm", "explicit_gemm")
    ]


def workload(dtype: str) -> harness.Workload:
    from flax import nnx  # Here, so that the other workloads run without it.

    from jax_ops.nnx import OctreeUNet

    name, points = cloud()
    tree, queries = jax_ops.build_octree(points, DEPTH), queries_of(points)
    x = np.asarray(tree.input_features("LP", nonempty=True))
    labels = np.random.default_rng(0).integers(CLASSES, size=len(queries))
    model = OctreeUNet(x.shape[1], CLASSES, nonempty=True, dtype=dtype, rngs=nnx.Rngs(0))
    about = f"{name}, depth {DEPTH}, {len(x)} non-empty rows, {len(queries)} points"
    rivals = []
    if dtype != "float32" or jax.default_backend() != "cpu":
        about += "; ocnn runs only in float32 on the CPU"
    elif peers.import_ocnn():
        rivals = _ocnn_steps(model, points, x, queries, labels)
    else:
        about += "; ocnn is missing (see `make peers`)"

    def step(model: Any, x: jax.Array, tree: Any, queries: jax.Array, labels: jax.Array) -> Any:
        def loss(model: Any) -> tuple[jax.Array, jax.Array]:
            logits = model(x, tree, DEPTH, queries)
            return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, CLASSES)).sum(
                1
            ).mean(), logits

        gradients, logits = nnx.grad(loss, has_aux=True)(model)
        return logits, jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(gradients)))

    arguments = model, *jax.device_put((x, tree, queries, labels))
    ours = harness.Contestant("jax_ops", harness.Role.OURS, step, arguments)
    return harness.Workload(about, [ours, *rivals])


WORKLOADS = {"unet": workload}
SMALL: list[Any] = []
