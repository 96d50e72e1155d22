"""An op at one size, with its reference."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.arrays import assert_close, f64, normal
from tests.support.kernels import runs_cuda_kernels


@dataclasses.dataclass(frozen=True)
class Case:
    op: Callable  # op(*args, implementation=...)
    make: Callable  # make(rng, dtype) gives the arguments, in NumPy. The first is the data.
    reference: Callable  # reference(*args) gives the result, and a function from dy to gradients.
    differentiable: tuple[int, ...]  # The arguments that those gradients belong to.
    kernels: tuple[str, ...] = ()  # What a forward and backward pass calls.
    shardable: int = 0  # How many leading axes of the data may be sharded.
    # For an op that is a chain of kernels: how many times half-precision values are rounded.
    roundings: int = 1
    # By kernel, the (buffer, axis) pairs whose size no other buffer fixes. Axes count from the end.
    free_axes: dict[str, set] = dataclasses.field(default_factory=dict)

    # Splits the gradient of an argument that packs several arrays, so that each has its own scale.
    unpack: dict[int, Callable] = dataclasses.field(default_factory=dict)
    fused_kernels: tuple[str, ...] = ()  # What the CPU calls in place of `kernels`, if it differs.
    symbolic: tuple[int, ...] = ()  # The axes of the data that the twin can export as symbols.
    repeats_a_result: bool = False  # Along those axes, which its kernels then never see.

    @property
    def kernels_here(self):
        return self.kernels if runs_cuda_kernels() else self.fused_kernels or self.kernels

    def function(self, implementation):
        return functools.partial(self.op, implementation=implementation)

    def with_gradients(self, function):
        """(dy, *args) -> (y, *gradients)."""

        def run(dy, *args):
            def partial(*moving):
                given = dict(zip(self.differentiable, moving, strict=True))
                return function(*(given.get(index, arg) for index, arg in enumerate(args)))

            y, vjp = jax.vjp(partial, *(args[index] for index in self.differentiable))
            return y, *vjp(dy)

        return run

    def sample(self, rng, dtype=np.float32, args=None):
        """The inputs of `with_gradients`, and what it should give."""
        args = self.make(rng, np.dtype(dtype)) if args is None else args
        y, vjp = self.reference(*args)
        dy = normal(rng, y.shape, dtype)
        return (dy, *args), (y, *vjp(f64(dy)))

    def check(self, found, expected, inputs):
        dtypes = [inputs[0].dtype] + [inputs[1 + index].dtype for index in self.differentiable]
        assert [array.dtype for array in found] == dtypes
        for index, *both in zip((None, *self.differentiable), found, expected, strict=True):
            split = self.unpack.get(index, lambda array: [array])
            for array, wanted in zip(*(split(np.asarray(each)) for each in both), strict=True):
                assert_close(array, wanted, self.tolerance(inputs[0].dtype))

    def tolerance(self, dtype):
        if self.roundings == 1 or dtype.itemsize > 2:
            return None
        return self.roundings * float(jnp.finfo(dtype).eps) / 2

    def batch(self, rng, mapped, size=3):
        """Stacked samples that share the arguments not in `mapped`."""
        shared = self.make(rng, np.dtype(np.float32))
        samples = []
        for _ in range(size):
            own = self.make(rng, np.dtype(np.float32))
            args = [own[index] if index in mapped else arg for index, arg in enumerate(shared)]
            samples.append(self.sample(rng, args=args))
        (dy, *args), expected = jax.tree.map(lambda *arrays: np.stack(arrays), *samples)
        args = [arg if index in mapped else shared[index] for index, arg in enumerate(args)]
        return (dy, *args), expected

    def summed(self, expected, mapped):
        """What a batch should give when the gradient is taken outside it."""
        y, *gradients = expected
        pairs = zip(self.differentiable, gradients, strict=True)
        return y, *(g if index in mapped else g.sum(0) for index, g in pairs)

    @property
    def arity(self):
        return len(self.make(np.random.default_rng(0), np.dtype(np.float32)))
