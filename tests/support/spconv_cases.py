"""A small UNet with all three of spconv's layers, at seeded random sizes.

`python -m tests.support.spconv_cases` records a few of them in tests/data/spconv.
"""

import numpy as np

from examples.backbone import in_spconv
from jax_ops.voxels import Grid
from tests.support import voxels as brute_force
from tests.support.arrays import normal
from tests.support.data import DATA
from tests.support.outside import peer

SHAPE, CLOUDS, RECORDED = (9, 12, 10), 2, 3


def odd(kernel_size):
    return [size | 1 for size in kernel_size]


def run_in_spconv(seed, sizes=None, grid=None):
    torch, spconv, rng = peer("torch"), peer("spconv"), np.random.default_rng(seed)
    torch.manual_seed(seed)
    sizes = sizes or brute_force.random_sizes(rng)
    model = torch.nn.ModuleDict()
    model["same"] = spconv.SubMConv3d(3, 5, odd(sizes[0]), dilation=sizes[3])
    model["down"] = spconv.SparseConv3d(5, 4, *sizes, indice_key="down")
    model["up"] = spconv.SparseInverseConv3d(4, 2, sizes[0], indice_key="down")
    grid = grid or Grid(brute_force.random_indices(rng, SHAPE, CLOUDS, 150), SHAPE, CLOUDS)
    indices = grid.indices
    x, dy = (normal(rng, (len(indices), channels)) for channels in (3, 2))
    tensor = in_spconv.tensor_of(x, Grid(indices, grid.shape, CLOUDS))
    tensor.features.requires_grad_()
    with in_spconv.one_thread():
        coarse = model["down"](model["same"](tensor))
        y = model["up"](coarse).features
        y.backward(torch.tensor(dy))
    tensors = {"coarse": in_spconv.dense(coarse), "y": y, "dx": tensor.features.grad}
    for name, parameter in model.named_parameters():
        tensors |= {f"param:{name}": parameter, f"grad:{name}": parameter.grad}
    arrays = {name: own.detach().numpy() for name, own in tensors.items()}
    return arrays | {"sizes": np.array(sizes), "indices": indices, "x": x, "dy": dy}


if __name__ == "__main__":
    (DATA / "spconv").mkdir(exist_ok=True)
    for seed in range(RECORDED):
        np.savez_compressed(DATA / "spconv" / f"unet_{seed}.npz", **run_in_spconv(seed))
