"""A native kernel as a JAX primitive: its types, batching, derivative and choice of platform."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ops._core import unpromised
from jax_ops._core.checks import Checks, Implementation
from jax_ops._core.ffi import backends, cards, partitioner
from jax_ops._core.ffi.custom_call import CustomCall
from jax_ops._core.unpromised import Primitive, ShapedArray, ad, batching, mlir


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of an op. Each op adds its own."""

    implementation: Implementation

    def attributes(self) -> Mapping[str, int | float]:
        """What the op's native kernels are told."""
        return {}

    def under_vmap(self, is_mapped: Sequence[bool]) -> "Options":
        """The options of the call that a `vmap` over some of the operands makes."""
        return self


class Kernel:
    """A native kernel, with the plain-JAX twin that defines it.

    `twin(*operands, options)` and `results(*operands, options)` give a tuple of arrays, and of
    their (shape, dtype). The twin is the kernel's derivative, and stands in where there is none.

    A call's first `split` axes are independent, so the data may be sharded along them. Every
    operand and result has them; with size 1 an operand is shared along the axis, and a result is
    summed over it. `vmap` puts further such axes in front, so it is one call and copies nothing.

    With `implementation="xla"` it is the twin as a primitive. Unlike a `custom_jvp`, that keeps its
    rule for second derivatives through `scan`.

    An `indexed` kernel is also told the row-major index of its elements in the unsharded result.
    Zeros in all the operands must add nothing to a sum, since they replace XLA's padding.

    `platforms` have a native form. The twin runs on the other one without a warning, and wherever
    `suits(platform, *operands)` is false. That sees their types, with the axes of any `vmap`.
    """

    def __init__(
        self,
        name: str,
        *,
        twin: Callable[..., tuple[jax.Array, ...]],
        results: Callable[..., Sequence[tuple[Sequence[int], Any]]],
        indexed: bool = False,
        platforms: Sequence[str] = ("cpu", "cuda"),
        suits: Callable[..., bool] = lambda *_: True,
    ) -> None:
        self._platforms, self._suits = platforms, suits
        self.name, self._twin, self._results, self._indexed = name, twin, results, indexed
        self._primitive = primitive = Primitive(backends.TARGET_PREFIX + name)
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._result_types)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose_twin
        mlir.register_lowering(primitive, functools.partial(self._lower, None))
        for platform in ("cpu", "cuda"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)

    @classmethod
    def on_the_cpu(cls, name: str, twin: Any, results: Any, float64: bool = True) -> "Kernel":
        """One whose twin serves on a GPU. `float64` says whether its first operand may be that."""

        def suits(platform: str, first: Any, *_: Any) -> bool:
            # When the tests emulate CUDA, the CPU's back end holds only the CUDA kernels.
            exists = name in backends.BACKENDS["cpu"].module.handlers
            return exists and (float64 or first.dtype != jnp.float64)

        return cls(name, twin=twin, results=results, platforms=["cpu"], suits=suits)

    def __call__(self, *operands: jax.Array, options: Options, split: int = 0) -> list[jax.Array]:
        return self._primitive.bind(*operands, options=options, split=split, mapped=0)

    def make_linear(self, transpose: "Kernel") -> None:
        """For a kernel that is linear in its first operand. The twin serves for any others."""

        def jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
            others = (own for own in tangents[1:] if type(own) is not ad.Zero)
            if any(own.dtype != jax.dtypes.float0 for own in others):
                return self._jvp(operands, tangents, **params)
            change = self._primitive.bind(
                ad.instantiate_zeros(tangents[0]), *operands[1:], **params
            )
            return self._primitive.bind(*operands, **params), change

        def transposed(cotangents: Sequence[Any], first: Any, *rest: Any, **params: Any) -> Any:
            cotangent = ad.instantiate_zeros(cotangents[0])
            (gradient,) = transpose._primitive.bind(cotangent, *rest, **params)
            # The members of a `vmap` may share the operand.
            if shared := [a for a, n in enumerate(first.aval.shape) if n != gradient.shape[a]]:
                gradient = gradient.sum(shared, keepdims=True)
            return gradient, *[None] * len(rest)

        ad.primitive_jvps[self._primitive] = jvp
        ad.primitive_transposes[self._primitive] = transposed

    def transposes_to(self, transpose: "Kernel", constants: Callable[[Any], int]) -> None:
        """For a kernel that is linear in all but its first `constants(options)` operands.

        `transpose` takes those first operands, and then a cotangent for each result.
        """

        def transposed(cotangents: Sequence[Any], *operands: Any, **params: Any) -> Any:
            count = constants(params["options"])
            results = transpose._primitive.bind(
                *operands[:count], *map(ad.instantiate_zeros, cotangents), **params
            )
            pairs = zip(operands, [*[None] * count, *results], strict=True)
            return [own if ad.is_undefined_primal(operand) else None for operand, own in pairs]

        ad.primitive_transposes[self._primitive] = transposed

    def narrows_to(self, *parts: tuple["Kernel", slice, slice]) -> None:
        """Each part is a kernel, the operands that it takes, and the results that it gives.

        One takes this kernel's place in a program that uses no other results.
        """

        def narrowed(is_used: list[bool], equation: Any) -> tuple[list[bool], Any]:
            operands = range(len(equation.invars))
            if not any(is_used):
                return [False] * len(operands), None
            for kernel, taken, given in parts:
                if sum(is_used[given]) == sum(is_used):
                    own = {"invars": equation.invars[taken], "outvars": equation.outvars[given]}
                    part = equation.replace(primitive=kernel._primitive, **own)
                    return [place in operands[taken] for place in operands], part
            return [True] * len(operands), equation

        unpromised.register_pruning(self._primitive, narrowed)

    def _run_eagerly(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        with jax.disable_jit(False):
            return _bind_jitted(self._primitive, *operands, **params)

    def _result_types(
        self, *operands: ShapedArray, options: Options, split: int, mapped: int
    ) -> list[ShapedArray]:
        batch = jax.lax.broadcast_shapes(*(operand.shape[:mapped] for operand in operands))
        members = [jax.ShapeDtypeStruct(aval.shape[mapped:], aval.dtype) for aval in operands]
        # Under shard_map, results vary over the mesh axes that any operand varies over.
        like = max(operands, key=lambda aval: len(unpromised.varying_axes(aval)))
        sharding = like.sharding.update(spec=jax.P())
        results = [
            like.update(shape=(*batch, *shape), dtype=dtype, weak_type=False, sharding=sharding)
            for shape, dtype in self._results(*members, options)
        ]
        for result in results:
            Checks(self.name).addressable("the result", result.shape, result.dtype)
        return results

    def _batch(
        self, operands: Sequence[jax.Array], axes: Sequence[int | None], mapped: int, **params: Any
    ) -> tuple[list[jax.Array], list[int]]:
        operands = [
            jnp.expand_dims(operand, 0) if axis is None else jnp.moveaxis(operand, axis, 0)
            for operand, axis in zip(operands, axes, strict=True)
        ]
        params["options"] = params["options"].under_vmap([axis is not None for axis in axes])
        results = self._primitive.bind(*operands, mapped=mapped + 1, **params)
        return results, [0] * len(results)

    def _run_twin(
        self, *operands: jax.Array, options: Options, split: int, mapped: int
    ) -> tuple[jax.Array, ...]:
        if not mapped:
            return self._twin(*operands, options)
        (size,) = jax.lax.broadcast_shapes(*(operand.shape[:1] for operand in operands))
        axes = [0 if operand.shape[0] == size else None for operand in operands]
        inner = functools.partial(self._run_twin, options=options, split=split, mapped=mapped - 1)
        return jax.vmap(inner, tuple(axes))(
            *(x if axis == 0 else x[0] for x, axis in zip(operands, axes, strict=True))
        )

    def _jvp(
        self, operands: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        moving = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

        def twin(*values: jax.Array) -> tuple[jax.Array, ...]:
            given = dict(zip(moving, values, strict=True))
            return self._run_twin(*(given.get(i, x) for i, x in enumerate(operands)), **params)

        _, changes = jax.jvp(twin, [operands[i] for i in moving], [tangents[i] for i in moving])
        return self._primitive.bind(*operands, **params), list(changes)

    def _transpose_twin(self, cotangents: Sequence[Any], *operands: Any, **params: Any) -> Any:
        """For `linear_transpose` and the linear solvers. Gradients have kernels of their own."""

        def twin(linear: dict[int, jax.Array]) -> tuple[jax.Array, ...]:
            return self._run_twin(*(linear.get(i, x) for i, x in enumerate(operands)), **params)

        zeros = {
            index: ad.instantiate_zeros(ad.Zero(operand.aval))
            for index, operand in enumerate(operands)
            if ad.is_undefined_primal(operand)
        }
        (results,) = jax.linear_transpose(twin, zeros)(tuple(map(ad.instantiate_zeros, cotangents)))
        return [results.get(index) for index in range(len(operands))]

    def _lower(
        self,
        platform: str | None,
        ctx: mlir.LoweringRuleContext,
        *operands: Any,
        options: Options,
        split: int,
        mapped: int,
    ) -> Any:
        is_native = platform in self._platforms and self._suits(platform, *ctx.avals_in)
        if platform and is_native and self._uses_kernel(platform, ctx, options):
            attributes = dict(options.attributes())
            call = CustomCall(platform, self.name, attributes, mapped, split, self._indexed)
            return _lower_native(call, ctx, *operands)
        if not platform and options.implementation == "ffi":
            raise self._refusal(", ".join(ctx.platforms or ctx.module_context.platforms))
        twin = functools.partial(self._run_twin, options=options, split=split, mapped=mapped)
        return mlir.lower_fun(twin, multiple_results=True)(ctx, *operands)

    def _uses_kernel(self, platform: str, ctx: mlir.LoweringRuleContext, options: Options) -> bool:
        """Warns or raises if a kernel is wanted, and cannot run."""
        if options.implementation == "xla":
            return False
        if platform == "cuda" and (reason := cards.obstacle(unpromised.is_exporting(ctx))):
            if options.implementation == "ffi":
                raise self._refusal(platform, reason)
            cards.warn_of_plain_jax(reason)
            return False
        return True

    def _refusal(self, platform: str, reason: str = "") -> ValueError:
        return ValueError(
            f"jax_ops: implementation must be 'auto' or 'xla' on {platform}, where there is no "
            f"{self.name} kernel, got 'ffi'. {reason}".rstrip()
        )


def _lower_native(call: CustomCall, ctx: mlir.LoweringRuleContext, *operands: Any) -> Any:
    buffers: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    for buffer in buffers:
        Checks("jax_ops").static(call.kernel, buffer.shape)
    groups = unpromised.automatic_groups(ctx)
    if len(groups[0]) > 1 and math.prod(call.batch_shape(buffers)) > 1:
        return partitioner.lower_placeholder(call, groups, ctx, *operands)
    run = functools.partial(call.run, results=ctx.avals_out)
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


@functools.partial(jax.jit, static_argnums=0, static_argnames=("options", "split", "mapped"))
def _bind_jitted(primitive: Primitive, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    return primitive.bind(*operands, **params)
