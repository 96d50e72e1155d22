"""Runs OpenPCDet's VoxelBackBone8x on a scan, compares it with spconv, and trains it a little.

With one linear layer on top, it learns the scene's height in the view from above.
"""

import importlib.util
import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

import jax_ops.nnx
from examples import command
from examples.backbone import in_spconv, scans
from examples.backbone.model import VoxelBackBone8x
from jax_ops import voxels


class Heights(nnx.Module):
    def __init__(self, backbone: VoxelBackBone8x, rngs: nnx.Rngs) -> None:
        self.backbone = backbone
        self.head = nnx.Linear(256, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: Any, grid: voxels.Grid) -> tuple[jax.Array, jax.Array]:
        """The features from above, as a detector's head takes them, and the heights."""
        from_above = jnp.concatenate(jnp.unstack(self.backbone(x, grid), axis=1), axis=-1)[0]
        return from_above, self.head(from_above)[..., 0]


def compare_with_spconv(backbone: VoxelBackBone8x, x: np.ndarray, grid: voxels.Grid) -> None:
    """The backbone takes the weights of spconv's."""
    importlib.import_module("torch").manual_seed(0)
    theirs = in_spconv.backbone(x.shape[1]).requires_grad_(False).eval()
    jax_ops.nnx.load_torch_state(backbone, theirs.state_dict())
    with in_spconv.one_thread():
        expected = in_spconv.dense(theirs(in_spconv.tensor_of(x, grid))).numpy()
    with jax.default_matmul_precision("highest"):
        found = nnx.jit(VoxelBackBone8x.__call__)(
            nnx.view(backbone, use_running_average=True), x, grid
        )
    error = np.abs(found - expected).max() / np.abs(expected).max()
    print(f"The dense output {found.shape} is within {error:.1e} of spconv's")


def highest_points(x: np.ndarray, grid: voxels.Grid) -> np.ndarray:
    """For each cell of the view from above. An empty one has NaN."""
    heights = np.full(np.array(grid.shape[1:]) // 8, np.nan, np.float32)
    np.fmax.at(heights, tuple(grid.indices[:, 2:].T // 8), x[:, 2])
    return heights


def train(model: Heights, x: np.ndarray, grid: voxels.Grid, target: np.ndarray, steps: int) -> Any:
    """A step is one compiled program, which builds the grids and their tables too."""
    optimizer = nnx.Optimizer(model, optax.adam(2e-3), wrt=nnx.Param)

    def loss(model: Heights, x: jax.Array, grid: voxels.Grid) -> tuple[jax.Array, Any]:
        features, heights = model(x, grid)
        squares = (heights - np.nan_to_num(target)) ** 2
        return jnp.sqrt(squares.mean(where=np.isfinite(target))), (features, heights)

    @nnx.jit
    def step(model: Heights, optimizer: Any, x: Any, grid: voxels.Grid) -> Any:
        result, gradients = nnx.value_and_grad(loss, has_aux=True)(model, x, grid)
        optimizer.update(model, gradients)
        return result

    errors = []
    for _ in trange(steps, desc="training"):
        error, views = step(model, optimizer, x, grid)
        errors.append(float(error))
    print(f"The heights' error falls from {errors[0]:.3f} m to {errors[-1]:.3f} m")
    return views


def draw(target: np.ndarray, features: Any, heights: Any, bounds: Any) -> Figure:
    figure = Figure((13, 4.6), layout="constrained")
    scale = {"vmin": np.nanmin(target), "vmax": np.nanmax(target)}
    strength = np.linalg.norm(features, axis=-1)
    views = {
        "the scan's height, m": (target, scale),
        "the size of the backbone's features": (np.where(strength > 0, strength, np.nan), {}),
        "the learnt height, m": (np.where(np.isfinite(target), heights, np.nan), scale),
    }
    extent = bounds[0], bounds[3], bounds[1], bounds[4]
    for axes, (title, (view, limits)) in zip(figure.subplots(1, 3), views.items(), strict=True):
        figure.colorbar(axes.imshow(view, origin="lower", extent=extent, **limits), shrink=0.8)
        axes.set(title=title, xlabel="forward, m", ylabel="left, m")
    figure.suptitle("The view from above")
    return figure


def main() -> None:
    parser = command.parser(__doc__, "backbone")
    parser.add_argument("--scan", type=pathlib.Path, help="a KITTI .bin; default: a stereo scan")
    parser.add_argument("--steps", type=command.count, default=40, help="default: 40")
    options = parser.parse_args()
    try:
        points = scans.read_kitti(options.scan) if options.scan else scans.motorcycle()
        kitti = scans.KITTI_VOXEL, scans.KITTI_BOUNDS
        voxel_size, bounds = kitti if options.scan else scans.space_round(points, 256)
        x, grid = scans.voxelize(points, voxel_size, bounds)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {options.scan}: {error}")
    print(f"{len(points)} points make {len(x)} voxels, in a grid of {grid.shape}")

    rngs = nnx.Rngs(0)
    backbone = VoxelBackBone8x(x.shape[1], rngs)
    print("Capacities:", jax_ops.nnx.plan_capacity(backbone, [(x, grid)]))
    if importlib.util.find_spec("spconv"):
        compare_with_spconv(backbone, x, grid)
    else:
        print("To compare with spconv, install it with `make peers`")
    target = highest_points(x, grid)
    features, heights = train(Heights(backbone, rngs), x, grid, target, options.steps)
    command.save(draw(target, features, heights, bounds), options.out)


if __name__ == "__main__":
    main()
