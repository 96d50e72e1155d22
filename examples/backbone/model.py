"""The backbone in NNX, with OpenPCDet's attribute names, so that `load_torch_state` fills it."""

from typing import Any

import jax
from flax import nnx

from jax_ops import voxels
from jax_ops.nnx import OctreeBatchNorm, SparseConv3d, SubMConv3d


class Normed(nnx.Sequential):
    """A convolution, a batch norm and a ReLU. With a stride, the convolution makes a new grid."""

    def __init__(self, *sizes: Any, rngs: nnx.Rngs, **strided: Any) -> None:
        kind = SparseConv3d if strided else SubMConv3d
        convolution = kind(*sizes, **strided, use_bias=False, rngs=rngs)
        norm = OctreeBatchNorm(convolution.out_features, momentum=0.99, epsilon=1e-3)
        super().__init__(convolution, norm)

    def __call__(self, x: jax.Array, grid: voxels.Grid) -> tuple[jax.Array, voxels.Grid]:  # type: ignore[override]
        convolution, norm = self.layers
        if isinstance(convolution, SparseConv3d):
            x, grid = convolution(x, grid)
        else:
            x = convolution(x, grid)
        return norm(x, grid.mask, relu=True), grid


class VoxelBackBone8x(nnx.Module):
    """From a grid that is 41 cells high to one of 2, with an eighth of its length and width."""

    def __init__(self, in_features: int, rngs: nnx.Rngs) -> None:
        def stage(first: int, last: int, padding: Any) -> nnx.Sequential:
            halving = Normed(first, last, 3, stride=2, padding=padding, rngs=rngs)
            return nnx.Sequential(halving, *(Normed(last, last, 3, rngs=rngs) for _ in range(2)))

        self.conv_input = Normed(in_features, 16, 3, rngs=rngs)
        self.conv1 = nnx.Sequential(Normed(16, 16, 3, rngs=rngs))
        self.conv2 = stage(16, 32, padding=1)
        self.conv3 = stage(32, 64, padding=1)
        self.conv4 = stage(64, 64, padding=(0, 1, 1))
        self.conv_out = Normed(64, 128, (3, 1, 1), stride=(2, 1, 1), rngs=rngs)

    def __call__(self, x: Any, grid: voxels.Grid) -> jax.Array:
        """Gives `(clouds, z, y, x, 128)`."""
        for part in self.conv_input, self.conv1, self.conv2, self.conv3, self.conv4, self.conv_out:
            x, grid = part(x, grid)
        return voxels.to_dense(x, grid)
