"""A window that slides over images. csrc/common/window.h is its native form."""

from collections.abc import Sequence
from typing import NamedTuple

Pair = tuple[int, int]


class Window(NamedTuple):
    """Each field has an entry for the height, and one for the width."""

    taps: Sequence[int]
    strides: Sequence[int]
    dilation: Sequence[int]
    padding: Sequence[Pair]

    @property
    def spans(self) -> list[int]:
        return [(taps - 1) * step + 1 for taps, step in zip(self.taps, self.dilation, strict=True)]

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        sides = zip(size, self.padding, self.spans, self.strides, strict=True)
        return tuple(
            max((extent + sum(padding) - span) // stride + 1, 0)
            for extent, padding, span, stride in sides
        )

    def attributes(self) -> dict[str, int | float]:
        fields = {"taps": self.taps, "stride": self.strides, "dilation": self.dilation}
        fields["before"] = [before for before, _ in self.padding]
        return {
            f"{name}_{side}": value
            for name, values in fields.items()
            for side, value in zip(("down", "across"), values, strict=True)
        }
