"""Meshes, and how an op may be laid out on one."""

import collections
import dataclasses
import re
from collections.abc import Callable

import jax
import pytest

from tests.support.arrays import normal


@dataclasses.dataclass(frozen=True)
class Layout:
    """An op, and the two axes along which it promises not to gather. `axes` calls them i and j."""

    op: Callable  # op(*args, implementation=...)
    make: Callable  # make(rng, i, j) gives the arguments for those sizes. Each may be a pytree.
    axes: str  # The leading axes of the arguments and the result, as in "i.j,j->i.j".
    shared_gradients: int  # How many gradients are sums over devices, at most.
    # Under shard_map a shard gets the plain call's result, which for dropout is not a slice.
    local: bool = False

    def specs(self, i, j):
        """Of the result, and then of each argument."""
        arguments, result = self.axes.split("->")
        names = {"i": i, "j": j, ".": None}
        return [jax.P(*map(names.get, axes)) for axes in (result, *arguments.split(","))]

    def on_both_axes(self):
        return self.specs("a", "b") if "j" in self.axes else self.specs(("a", "b"), None)

    def sample(self, rng, i, j):
        args = self.make(rng, i, j)
        y = jax.eval_shape(lambda *args: self.op(*args, implementation="xla"), *args)
        return normal(rng, y.shape), *args


def mesh_of(kind, shape=(4,), names=("a",)):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    types = (getattr(jax.sharding.AxisType, kind),) * len(shape)
    return jax.make_mesh(shape, names, axis_types=types, devices=jax.devices()[:4])


def collectives(compiled):
    """How many arrays the program passes to each kind of collective."""
    kinds = (
        "all-gather|all-reduce|all-to-all|collective-permute|collective-broadcast|reduce-scatter"
    )
    counts = collections.Counter()
    for kind, operands in re.findall(rf" ({kinds})(?:-start)?\((.*?)\)", compiled.as_text()):
        counts[kind] += operands.count("%")
    return counts


def with_gradients(function):
    """(dy, *args) -> (y, the gradients of all floating-point leaves)."""

    def run(dy, *args):
        y, vjp = jax.vjp(function, *args)
        return y, [g for g in jax.tree.leaves(vjp(dy)) if g.dtype != jax.dtypes.float0]

    return run
