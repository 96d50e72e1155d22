"""OpenPCDet's VoxelBackBone8x beside spconv's. Both build their tables in every call."""

import functools
import importlib.util
from typing import Any

import jax
import numpy as np

from benchmarks.harness import peers
from benchmarks.harness.workload import (
    Contestant,
    Peers,
    Role,
    Workload,
    check_close,
    gradient_norm,
)
from benchmarks.ops import _scans
from jax_ops import voxels


def _ours(model: Any, x: np.ndarray, grid: voxels.Grid) -> Contestant:
    from flax import nnx  # Here, so that the other workloads run without it.

    def forward(model: Any, x: jax.Array, grid: voxels.Grid) -> jax.Array:
        return nnx.view(model, use_running_average=True)(x, grid)

    def step(model: Any, x: jax.Array, grid: voxels.Grid) -> Any:
        loss, gradients = nnx.value_and_grad(lambda model: (model(x, grid) ** 2).mean())(model)
        return loss, gradient_norm(gradients)

    arguments = model, *jax.device_put((x, grid))
    return Contestant("jax_ops", Role.OURS, arguments, forward, step, is_whole_model=True)


def _tables_alone(model: Any, grid: voxels.Grid) -> Contestant:
    def tables(grid: voxels.Grid) -> list[jax.Array]:
        found: list[jax.Array] = []
        for block in (
            model.conv2.layers[0],
            model.conv3.layers[0],
            model.conv4.layers[0],
            model.conv_out,
        ):
            layer = block.layers[0]
            sizes = layer.kernel_size, layer.stride, layer.padding
            coarse, _ = voxels.downsample(grid, *sizes, capacity=layer.capacity)
            found += voxels.neighbors(grid, 3), voxels.neighbors(grid, *sizes, onto=coarse)
            grid = coarse
        return found

    arguments = [jax.device_put(grid)]
    return Contestant("its tables", Role.VARIANT, arguments, tables, tables, check=None)


def _in_spconv(theirs: Any, x: np.ndarray, grid: voxels.Grid) -> Peers:
    from examples.backbone import in_spconv

    torch = peers.load("torch")
    theirs, tensor = theirs.to(peers.device()), in_spconv.tensor_of(x, grid, peers.device())

    def forward() -> Any:
        with torch.no_grad():
            return in_spconv.dense(theirs.eval()(tensor))

    def step() -> Any:
        loss = in_spconv.dense(theirs.train()(tensor)).square().mean()
        gradients = torch.autograd.grad(loss, list(theirs.parameters()))
        return peers.to_numpy(loss), peers.to_numpy(torch.nn.utils.get_total_norm(gradients))

    def check(_: Any, expected: Any) -> None:
        """It is timed on all its threads, although a few of its rows are then wrong."""
        with in_spconv.one_thread():
            check_close(step(), expected)

    return [Contestant("spconv", Role.PEER, (), forward, step, check=check, jit=False)]


def workload(dtype: str, scan: str, length: int) -> Workload:
    from flax import nnx

    import jax_ops.nnx
    from examples.backbone import in_spconv, scans
    from examples.backbone.model import VoxelBackBone8x

    name, points = _scans.load(scan)
    points = np.column_stack([points, np.cos(99 * points[:, 0])])
    x, grid = scans.voxelize(points, *scans.space_round(points, length))
    model, x = VoxelBackBone8x(4, nnx.Rngs(0)), x.astype(dtype)
    if theirs := peers.load("spconv") and in_spconv.backbone(4):
        jax_ops.nnx.load_torch_state(model, theirs.state_dict())
    jax_ops.nnx.plan_capacity(model, [(x, grid)])
    return Workload(
        f"{name}, {len(x)} voxels in {'x'.join(map(str, grid.shape))}",
        [_ours(model, x, grid), _tables_alone(model, grid)],
        x.nbytes,
        peers=lambda: peers.using("spconv", lambda _: _in_spconv(theirs, x, grid)),
    )


_WORKLOADS = {
    "backbone-room": functools.partial(workload, scan="room_scan1", length=704),
    "backbone-camera": functools.partial(workload, scan="kinect_bottles", length=256),
    "backbone-airborne": functools.partial(workload, scan="samp12", length=704),
}
VOXELS = _WORKLOADS if all(map(importlib.util.find_spec, ("flax", "skimage"))) else {}
