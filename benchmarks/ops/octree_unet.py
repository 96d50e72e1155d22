"""A training step of the octree UNet, beside ocnn's with the same weights."""

import functools
import importlib.util
import warnings
from typing import Any

import jax
import numpy as np

import jax_ops
from benchmarks.harness import peers
from benchmarks.harness.workload import Contestant, Missing, Peers, Role, Workload, gradient_norm
from benchmarks.ops import _scans
from benchmarks.ops._scans import DEPTH

CLASSES = 8
# The sizes of the LiDAR example, where the norms weigh most.
NARROW: dict[str, Any] = {
    "encoder_features": (16, 24, 32, 48, 64),
    "decoder_features": (48, 32, 24, 16),
    "encoder_blocks": 1,
    "decoder_blocks": 1,
    "head_features": 16,
}


def _ocnns_unet(ocnn: Any, sizes: dict[str, Any], in_features: int) -> Any:
    class Resized(ocnn.models.UNet):
        def config_network(self) -> None:
            super().config_network()
            if sizes:
                down, up = sizes["encoder_features"], sizes["decoder_features"]
                self.encoder_channel, self.decoder_channel = down, (down[-1], *up)
                self.encoder_blocks = [sizes["encoder_blocks"]] * len(up)
                self.decoder_blocks = [sizes["decoder_blocks"]] * len(up)
                self.head_channel = sizes["head_features"]

    return Resized(in_features, CLASSES, nempty=True)


def _in_ocnn(ocnn: Any, sizes: Any, models: Any, points: np.ndarray, *arrays: np.ndarray) -> Peers:
    """Gives `models` the weights of ocnn's."""
    from jax_ops.nnx import load_torch_state

    torch, theirs = peers.load("torch"), _ocnns_unet(ocnn, sizes, arrays[0].shape[1])
    for model in models:
        load_torch_state(model, theirs.state_dict())
    tree = peers.ocnn_octree([points], DEPTH, on=peers.device())
    theirs, (x, queries, labels) = theirs.to(peers.device()), map(peers.tensor, arrays)

    def forward(method: str) -> Any:
        for layer in theirs.modules():
            if hasattr(layer, "explicit_gemm"):
                layer.method = layer.check_method(method)  # Triton serves only some layers.
        with warnings.catch_warnings(action="ignore"):  # torch's, about ocnn's sparse matrices.
            return theirs(x, tree, DEPTH, queries.clone())  # It scales the points in place.

    def step(method: str) -> tuple[np.ndarray, np.ndarray]:
        theirs.zero_grad()
        logits = forward(method)
        torch.nn.functional.cross_entropy(logits, labels).backward()
        squares = torch.stack([p.grad.square().sum() for p in theirs.parameters()])
        return peers.to_numpy(logits), peers.to_numpy(squares.sum().sqrt())

    peer = functools.partial(Contestant, forward=torch.no_grad()(forward), step=step, jit=False)
    methods = ["block_gemm", "explicit_gemm"] + ["triton"] * (peers.device() == "cuda")
    return [peer(f"ocnn, {method}", Role.PEER, [method]) for method in methods]


def workload(dtype: str, **sizes: Any) -> Workload:
    from flax import nnx  # Here, so that the other workloads run without it.

    from jax_ops.nnx import OctreeUNet

    name, points = _scans.load()
    tree, queries = jax_ops.build_octree(points, DEPTH), _scans.queries(points)
    x = np.asarray(tree.input_features("LP", nonempty=True))
    labels = np.random.default_rng(0).integers(CLASSES, size=len(queries))
    options: Any = {"nonempty": True, "dtype": dtype, **sizes}
    models = [
        OctreeUNet(x.shape[1], CLASSES, implementation=choice, rngs=nnx.Rngs(0), **options)
        for choice in ("auto", "xla")
    ]

    def others() -> Peers:
        if dtype != "float32":
            return [Missing("ocnn", "its UNet is compared in float32 only")]
        arrays = points, x, queries, labels
        return peers.using("ocnn", lambda ocnn: _in_ocnn(ocnn, sizes, models, *arrays))

    def forward(model: Any, x: jax.Array, tree: Any, queries: jax.Array, _: Any) -> jax.Array:
        return model(x, tree, DEPTH, queries)

    def step(model: Any, *inputs: Any) -> Any:
        def loss(model: Any) -> tuple[jax.Array, jax.Array]:
            logits = forward(model, *inputs)
            chosen = jax.nn.log_softmax(logits) * jax.nn.one_hot(inputs[-1], CLASSES)
            return -chosen.sum(1).mean(), logits

        gradients, logits = nnx.grad(loss, has_aux=True)(model)
        return logits, gradient_norm(gradients)

    inputs = jax.device_put((x, tree, queries, labels))
    ours = Contestant("jax_ops", Role.OURS, (models[0], *inputs), forward, step)
    twin = Contestant('implementation="xla"', Role.TWIN, (models[1], *inputs), forward, step)
    about = f"{name}, depth {DEPTH}, {len(x)} non-empty rows, {len(queries)} points"
    return Workload(about, [ours, twin], x.nbytes, peers=others)


_WORKLOADS = {"unet": workload, "unet-narrow": functools.partial(workload, **NARROW)}
STANDARD = _WORKLOADS if importlib.util.find_spec("flax") else {}
