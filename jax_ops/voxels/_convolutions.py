"""spconv's three convolutions, as functions of a grid and their parameters."""

import dataclasses
from typing import Any

import jax

from jax_ops._core import ffi
from jax_ops._core.checks import Checks, Implementation
from jax_ops._ops import sparse_conv
from jax_ops.voxels import _strides, _tables
from jax_ops.voxels._geometry import Window
from jax_ops.voxels._grid import Grid, parse_grid


@dataclasses.dataclass(frozen=True)
class Convolution:
    check: Checks
    window: Window
    kernel: jax.Array  # (taps, Cin, Cout)
    bias: jax.Array | None
    precision: jax.lax.PrecisionLike
    implementation: Implementation

    def submanifold(self, x: Any, grid: Grid) -> jax.Array:
        x = self._parse(x, grid)
        table = _tables.onto_itself(grid, self.window, self.implementation)
        return self._apply(x, table, grid, symmetric=True)

    def strided(self, x: Any, grid: Grid, capacity: int | None) -> tuple[jax.Array, Grid]:
        x, choice = self._parse(x, grid), self.implementation
        coarse, _ = _strides.coarsen(self.check, grid, self.window, capacity, "error", choice)
        table = _tables.between(self.check, grid, coarse, self.window, False, choice)
        return self._apply(x, table, coarse), coarse

    def inverse(self, x: Any, grid: Grid, onto: Grid) -> jax.Array:
        x, onto = self._parse(x, grid), parse_grid(self.check, "onto", onto)
        table = _tables.between(self.check, onto, grid, self.window, True, self.implementation)
        return self._apply(x, table, onto)

    def _parse(self, x: Any, grid: Grid) -> Any:
        x, rows = self.check.floats("x", x), parse_grid(self.check, "grid", grid).indices.shape[0]
        self.check.shape("x", x, rows, self.kernel.shape[1], why="for this grid and this layer")
        return x

    def _apply(self, x: Any, table: jax.Array, onto: Grid, symmetric: bool = False) -> jax.Array:
        options = sparse_conv.Options(
            self.implementation, self.precision, x.shape[0], symmetric=symmetric, rounds_weight=True
        )
        return _convolve(x, self.kernel, table, self.bias, onto.mask, options=options)


@ffi.jit_op(keeps_sharding_of="no axes")
def _convolve(
    x: Any, kernel: Any, table: Any, bias: Any, mask: Any, options: sparse_conv.Options
) -> jax.Array:
    return sparse_conv.convolve(x, kernel, table, bias, mask, options)
