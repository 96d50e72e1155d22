"""A convolution's window on a voxel grid. Every triple is in z, y and x."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_ops._core.checks import Checks

Sizes = int | Sequence[int]
Triple = tuple[int, ...]

# With these, no coordinate on the way leaves int32, and a cell's number fits int64.
LONGEST_SIDE, LONGEST_REACH, MOST_CELLS = 2**30, 2**28, 2**62
MOST_ROWS = 2**31 - 1


class Window(NamedTuple):
    taps: Triple
    stride: Triple
    padding: Triple
    dilation: Triple

    @classmethod
    def parse(
        cls, check: Checks, kernel_size: Any, stride: Any, padding: Any, dilation: Any
    ) -> "Window":
        """A padding of None centres the window on its cell."""
        taps = check.integers("kernel_size", kernel_size, 3, 1, 2**10)
        dilation = check.integers("dilation", dilation, 3, 1, LONGEST_REACH // max(taps))
        if padding is None:
            padding = [(size - 1) * step // 2 for size, step in zip(taps, dilation, strict=True)]
        stride = check.integers("stride", stride, 3, 1, LONGEST_REACH)
        return cls(taps, stride, check.integers("padding", padding, 3, 0, LONGEST_REACH), dilation)

    @property
    def volume(self) -> int:
        return math.prod(self.taps)

    def coarse_shape(self, fine: Triple) -> Triple:
        """An extent is zero or less where the window does not fit."""
        return tuple(
            (extent + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for extent, taps, stride, padding, dilation in zip(fine, *self, strict=True)
        )

    @property
    def most_outputs(self) -> Triple:
        """Along each axis, how many outputs one input may reach."""
        sides = zip(self.taps, self.stride, self.dilation, strict=True)
        return tuple(-(-taps * math.gcd(stride, step) // stride) for taps, stride, step in sides)


class Geometry(NamedTuple):
    """The window slides over the fine grid, and gives the coarse one. The two may be the same."""

    window: Window
    clouds: int
    fine: Triple
    coarse: Triple

    def attributes(self) -> dict[str, int | float]:
        fields = dict(zip(("taps", "stride", "before", "dilation"), self.window, strict=True))
        fields |= {"fine": self.fine, "coarse": self.coarse}
        return {"clouds": self.clouds} | {
            f"{name}_{axis}": value
            for name, values in fields.items()
            for axis, value in zip("zyx", values, strict=True)
        }
