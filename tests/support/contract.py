"""The contract that every op keeps, on its kernel and on its plain-JAX twin.

An op's test file subclasses `Contract`. Every result is compared with that file's NumPy reference.
"""

import dataclasses
import functools
import importlib
import itertools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_ops
from jax_ops._core.ffi import backends
from tests.support.helpers import (
    assert_close,
    assert_equal,
    compile_as_users_do,
    f64,
    kernel_calls,
    normal,
    own_kernels,
    runs_cuda_kernels,
)
from tests.support.mismatches import assert_mismatches_are_refused
from tests.support.sharding import ShardingContract
from tools.gpu.check import OPS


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


@pytest.mark.usefixtures("quick_compiles")
class Contract(ShardingContract):
    cases: dict[str, Case]  # Go through every transformation.
    edges: dict[str, Case]  # Empty inputs, odd sizes and other options: values and gradients.
    larges: dict[str, Case]  # Sizes that fill a GPU.

    @pytest.mark.transformation
    def test_eager(self, case, implementation, rng):
        inputs, expected = case.sample(rng)
        function = case.function(implementation)
        assert_close(function(*inputs[1:]), expected[0])
        case.check(case.with_gradients(function)(*inputs), expected, inputs)

    @pytest.mark.transformation
    def test_without_jit(self, case, rng):
        inputs, expected = case.sample(rng)
        with jax.disable_jit():
            found = case.with_gradients(case.function("ffi"))(*map(jnp.asarray, inputs))
        case.check(found, expected, inputs)

    @pytest.mark.numerics
    def test_every_dtype_under_jit(self, case, implementation, dtype, rng):
        inputs, expected = case.sample(rng, dtype)
        run = jax.jit(case.with_gradients(case.function(implementation)))
        case.check(run(*inputs), expected, inputs)

    @pytest.mark.transformation
    @pytest.mark.parametrize("name", ["float32", "bfloat16"])
    def test_with_the_default_flags(self, case, implementation, name, rng):
        inputs, expected = case.sample(rng, jnp.dtype(name))
        run = jax.jit(case.with_gradients(case.function(implementation)))
        case.check(compile_as_users_do(run.lower(*inputs))(*inputs), expected, inputs)

    def test_a_compiled_function_runs_again_on_new_buffers(self, case, rng):
        """On a GPU, XLA may replay it as a CUDA graph."""
        run = jax.jit(case.with_gradients(case.function("ffi")))
        samples = [case.sample(rng) for _ in range(4)]
        results = [run(*inputs) for inputs, _ in samples]
        for found, (inputs, expected) in zip(results, samples, strict=True):
            case.check(found, expected, inputs)

    @pytest.mark.transformation
    def test_float32_stays_float32_under_x64(self, case, implementation, x64, rng):
        inputs, expected = case.sample(rng)
        run = jax.jit(case.with_gradients(case.function(implementation)))
        case.check(run(*inputs), expected, inputs)

    @pytest.mark.numerics
    def test_edges_on_the_kernel(self, edge, dtype, rng):
        inputs, expected = edge.sample(rng, dtype)
        edge.check(jax.jit(edge.with_gradients(edge.function("ffi")))(*inputs), expected, inputs)

    @pytest.mark.large
    def test_large_sizes_match_the_twin(self, large, rng):
        """Too large for the NumPy reference."""
        for dtype in map(jnp.dtype, ("float32", "bfloat16")):
            args = large.make(rng, dtype)
            dy = normal(rng, jax.eval_shape(large.function("ffi"), *args).shape, dtype)
            kernel, twin = (
                jax.jit(large.with_gradients(large.function(i))) for i in ("ffi", "xla")
            )
            found = kernel(dy, *args)
            for array, again, expected in zip(
                found, kernel(dy, *args), twin(dy, *args), strict=True
            ):
                if large.roundings == 1:  # A chain has XLA's convolutions, which promise less.
                    assert_equal(array, again)
                # Both sides sum in float32, and in half precision both round.
                own = 1e-4 if array.dtype == np.float32 else 2**-8
                assert_close(array, expected, large.tolerance(dtype) or own)

    @pytest.mark.one_in(2)
    def test_edges_on_the_twin(self, edge, rng):
        inputs, expected = edge.sample(rng)
        edge.check(jax.jit(edge.with_gradients(edge.function("xla")))(*inputs), expected, inputs)

    def test_compiled_gradient_calls_the_kernels(self, case, rng):
        inputs, _ = case.sample(rng)

        def compiled(implementation):
            run = jax.jit(case.with_gradients(case.function(implementation)))
            return run.lower(*inputs).compile().as_text()

        assert own_kernels(compiled("auto")) == sorted(case.kernels_here)
        assert not case.kernels or kernel_calls(compiled("xla")) == []

    def test_vmap_over_each_subset_is_one_call(self, case, implementation, rng):
        indices = range(case.arity)
        alone = jax.jit(case.with_gradients(case.function(implementation)))
        loops = alone.lower(*case.sample(rng)[0]).as_text().count("stablehlo.while")
        subsets = (itertools.combinations(indices, count + 1) for count in indices)
        for mapped in itertools.chain(*subsets):
            inputs, expected = case.batch(rng, mapped)
            axes = tuple(0 if index in mapped else None for index in indices)
            run = case.with_gradients(jax.vmap(case.function(implementation), axes))
            lowered = jax.jit(run).lower(*inputs)
            compiled = lowered.compile()
            case.check(compiled(*inputs), case.summed(expected, mapped), inputs)
            assert lowered.as_text().count("stablehlo.while") == loops
            if implementation == "ffi":
                assert own_kernels(compiled.as_text()) == sorted(case.kernels_here)
            elif case.kernels:
                assert kernel_calls(compiled.as_text()) == []

    @pytest.mark.transformation
    def test_vmap_of_grad_on_the_last_axis(self, case, implementation, rng):
        inputs, expected = case.batch(rng, range(case.arity))
        run = jax.vmap(case.with_gradients(case.function(implementation)), -1)
        found = jax.jit(run)(*(np.moveaxis(array, 0, -1) for array in inputs))
        case.check(found, expected, inputs)

    @pytest.mark.numerics
    def test_nested_vmap(self, case, implementation, rng):
        """The data follows the inner axis, and every other argument the outer one."""
        (_, data, *_), _ = case.batch(rng, [0], size=2)
        (_, _, *rest), _ = case.batch(rng, range(case.arity))
        samples = [
            [case.sample(rng, args=[x, *(arg[outer] for arg in rest)]) for x in data]
            for outer in range(3)
        ]
        dy = np.array([[inputs[0] for inputs, _ in row] for row in samples])
        run = case.with_gradients(case.function(implementation))
        run = jax.vmap(jax.vmap(run, (0, 0, *[None] * len(rest))), (0, None, *[0] * len(rest)))
        for index, found in enumerate(jax.jit(run)(dy, data, *rest)):
            assert_close(found, [[expected[index] for _, expected in row] for row in samples])

    def test_vmap_over_nothing(self, case, implementation, rng):
        (dy, data, *rest), expected = case.batch(rng, [0], size=1)
        run = jax.vmap(case.function(implementation), (0, *[None] * len(rest)))
        inputs = dy[:0], data[:0], *rest
        expected = case.summed([array[:0] for array in expected], [0])
        case.check(jax.jit(case.with_gradients(run))(*inputs), expected, inputs)

    @pytest.mark.transformation
    def test_scan(self, case, implementation, rng):
        inputs, expected = case.batch(rng, [0])

        def scanned(data, *rest):
            step = lambda _, x: (None, case.function(implementation)(x, *rest))  # noqa: E731
            return jax.lax.scan(step, None, data)[1]

        found = jax.jit(case.with_gradients(scanned))(*inputs)
        case.check(found, case.summed(expected, [0]), inputs)

    @pytest.mark.transformation
    def test_checkpoint(self, case, implementation, rng):
        inputs, expected = case.sample(rng)
        run = case.with_gradients(jax.checkpoint(case.function(implementation)))
        case.check(jax.jit(run)(*inputs), expected, inputs)

    def test_forward_mode_on_the_twin(self, case, x64, rng):
        (dy, *args), (_, *gradients) = case.sample(rng, np.float64)
        for index, gradient in zip(case.differentiable, gradients, strict=True):
            tangent = normal(rng, args[index].shape, np.float64)

            def function(arg, index=index):
                return case.op(*args[:index], arg, *args[index + 1 :], implementation="xla")

            _, change = jax.jvp(function, [args[index]], [tangent])
            np.testing.assert_allclose(np.vdot(change, dy), np.vdot(gradient, tangent), rtol=1e-9)

    @pytest.mark.transformation
    def test_second_derivatives_match_the_twin(self, case, x64, rng):
        (_, *args), _ = case.sample(rng, np.float64)
        point = [args[index] for index in case.differentiable]
        direction = [normal(rng, array.shape, np.float64) for array in point]

        def products(implementation):
            def loss(moving):
                given = dict(zip(case.differentiable, moving, strict=True))
                filled = (given.get(index, arg) for index, arg in enumerate(args))
                return jnp.sin(case.op(*filled, implementation=implementation)).sum()

            def slope(moving):
                return sum(map(jnp.vdot, jax.grad(loss)(moving), direction))

            both = lambda at: jax.jvp(jax.grad(loss), [at], [direction])[1] + jax.grad(slope)(at)  # noqa: E731
            return jax.jit(both)(point)

        for found, expected in zip(products("ffi"), products("xla"), strict=True):
            assert_close(found, expected, 1e-10)

    @pytest.mark.transformation
    def test_mixed_second_derivatives(self, case, x64, rng):
        """Forward mode along one argument, of the gradient for another."""
        (_, *args), _ = case.sample(rng, np.float64)
        first, last = case.differentiable[0], case.differentiable[-1]
        for inner, outer in {(first, last), (last, first)}:
            tangent = normal(rng, args[outer].shape, np.float64)

            def product(implementation, inner=inner, outer=outer, tangent=tangent):
                def loss(*args):
                    return jnp.sin(case.op(*args, implementation=implementation)).sum()

                def gradient(moving):
                    return jax.grad(loss, inner)(*args[:outer], moving, *args[outer + 1 :])

                return jax.jit(lambda at: jax.jvp(gradient, [at], [tangent])[1])(args[outer])

            assert_close(product("ffi"), product("xla"), 1e-10)

    @pytest.mark.transformation
    def test_hessians_with_scan_match_those_on_the_twin(self, case, x64, rng):
        """On a plane through all the arguments, so that the Hessian is small."""
        (_, *args), _ = case.sample(rng, np.float64)
        planes = {i: normal(rng, (*args[i].shape, 2), np.float64) / 99 for i in case.differentiable}
        points, weights = np.array([[0.5, -1], [0.25, 0.75]]), np.array([1.0, 2.0])

        def loss(at, implementation):
            moved = (x + planes[i] @ at if i in planes else x for i, x in enumerate(args))
            return jnp.sin(case.op(*moved, implementation=implementation)).sum()

        def scanned(shift, implementation):
            return weights @ jax.lax.map(lambda at: loss(at + shift, implementation), points)

        plain = jax.jit(jax.hessian(functools.partial(loss, implementation="xla")))
        expected = np.stack([plain(at) for at in points])
        assert np.abs(expected).min() > 0
        inside = functools.partial(jax.hessian(loss), implementation="ffi")
        assert_close(jax.lax.map(inside, points), expected, 1e-10)
        # A chain of kernels takes long to compile, and its parts' twins have their own tests.
        for implementation in ("ffi", "xla")[: 1 + (case.roundings == 1)]:
            outside = jax.jit(jax.hessian(scanned), static_argnums=1)(np.zeros(2), implementation)
            assert_close(outside, np.tensordot(weights, expected, 1), 1e-10)

    @pytest.mark.numerics
    @pytest.mark.one_in(2)
    def test_handlers_refuse_mismatched_buffers(self, case, rng, monkeypatch):
        if not case.kernels:
            pytest.skip("it is plain JAX")
        step = case.with_gradients(case.function("ffi"))
        assert_mismatches_are_refused(step, case.sample(rng)[0], case.free_axes, monkeypatch)

    @pytest.mark.transformation
    def test_export_round_trip(self, case, rng):
        inputs, expected = case.sample(rng)
        run = jax.jit(case.with_gradients(case.function("auto")))
        exported = jax.export.export(run, disabled_checks=jax_ops.export_checks())(*inputs)
        case.check(jax.export.deserialize(exported.serialize()).call(*inputs), expected, inputs)

    @pytest.mark.transformation
    def test_export_for_two_platforms(self, case, rng):
        if "cuda" not in backends.BACKENDS:
            pytest.skip("built without nvcc")
        inputs, expected = case.sample(rng)
        run = jax.jit(case.with_gradients(case.function("auto")))
        options = {"platforms": ("cpu", "cuda"), "disabled_checks": jax_ops.export_checks()}
        case.check(jax.export.export(run, **options)(*inputs).call(*inputs), expected, inputs)

    @pytest.mark.transformation
    def test_a_symbolic_shape_works_or_is_named(self, case, implementation, rng):
        """Each axis of the data in turn, with every other axis of that size."""
        (_, *args), (expected, *_) = case.sample(rng)

        def run(*args):
            y = case.op(*args, implementation=implementation)
            return case.with_gradients(case.function(implementation))(y, *args)

        export = jax.export.export(jax.jit(run), disabled_checks=jax_ops.export_checks())
        (symbol,) = jax.export.symbolic_shape("symbol")
        for size in set(args[0].shape):
            shapes = ([symbol if n == size else n for n in arg.shape] for arg in args)
            try:
                exported = export(*map(jax.ShapeDtypeStruct, shapes, (arg.dtype for arg in args)))
            except ValueError as error:
                assert re.search("needs static shapes|must .*symbol", str(error))
            else:
                assert_close(exported.call(*args)[0], expected)

    @pytest.mark.transformation
    def test_checkify_finds_no_fault(self, case, implementation, rng):
        """On finite input: some cases put NaN on padding, which is a fault to checkify."""
        args = [np.nan_to_num(arg) for arg in case.make(rng, np.dtype(np.float32))]
        inputs, expected = case.sample(rng, args=args)
        run = case.with_gradients(case.function(implementation))
        error, found = jax.jit(checkify.checkify(run, checkify.all_checks))(*inputs)
        assert error.get() is None
        case.check(found, expected, inputs)

    @pytest.mark.transformation
    def test_lowering_for_cuda_finds_its_kernels(self, case, rng):
        if "cuda" not in backends.BACKENDS:
            pytest.skip("built without nvcc")
        inputs, _ = case.sample(rng)
        called = set(own_kernels(lowered_for("cuda", case, "ffi", inputs)))
        assert set(case.kernels) == called <= set(backends.BACKENDS["cuda"].module.handlers)

    @pytest.mark.transformation
    def test_other_platforms_get_plain_jax(self, case, rng):
        inputs, _ = case.sample(rng)
        assert kernel_calls(lowered_for("tpu", case, "auto", inputs)) == []
        if case.kernels:
            with pytest.raises(ValueError, match="must be 'auto' or 'xla' on tpu, where"):
                lowered_for("tpu", case, "ffi", inputs)


def lowered_for(platform, case, implementation, inputs):
    traced = jax.jit(case.with_gradients(case.function(implementation))).trace(*inputs)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def from_every_contract(table):
    """The entries of a table, such as "cases", of every op."""
    modules = {op: importlib.import_module(f"test_{op}") for op in OPS}
    return {
        f"{op}-{name}": entry
        for op, module in modules.items()
        for name, entry in getattr(module.TestContract, table).items()
    }
