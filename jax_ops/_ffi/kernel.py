"""A native kernel as a JAX primitive: its types, batching, derivative and choice of platform."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ops._ffi import backends, custom_call


@dataclasses.dataclass(frozen=True)
class Options:
    """The static arguments of an op. Each op adds its own."""

    implementation: str

    def attributes(self) -> Mapping[str, int | float]:
        """What the op's native kernels are told."""
        return {}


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
    A `cpu_only` one runs as its twin on CUDA.
    """

    def __init__(
        self,
        name: str,
        *,
        twin: Callable[..., tuple[jax.Array, ...]],
        results: Callable[..., Sequence[tuple[Sequence[int], Any]]],
        indexed: bool = False,
        cpu_only: bool = False,
    ) -> None:
        self.name, self._twin, self._results, self._indexed = name, twin, results, indexed
        self._cpu_only = cpu_only
        self._primitive = primitive = Primitive(backends.TARGET_PREFIX + name)
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._result_types)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp
        mlir.register_lowering(primitive, functools.partial(self._lower, None))
        for platform in ("cpu", "cuda"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)

    def __call__(self, *operands: jax.Array, options: Options, split: int = 0) -> list[jax.Array]:
        return self._primitive.bind(*operands, options=options, split=split, mapped=0)

    def _run_eagerly(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        with jax.disable_jit(False):
            return _bind_jitted(self._primitive, *operands, **params)

    def _result_types(
        self, *operands: ShapedArray, options: Options, split: int, mapped: int
    ) -> list[ShapedArray]:
        batch = jax.lax.broadcast_shapes(*(operand.shape[:mapped] for operand in operands))
        members = [jax.ShapeDtypeStruct(aval.shape[mapped:], aval.dtype) for aval in operands]
        # Under shard_map, results vary over the mesh axes that any operand varies over.
        like = max(operands, key=lambda aval: len(aval.manual_axis_type.varying))
        sharding = like.sharding.update(spec=jax.P())
        return [
            like.update(shape=(*batch, *shape), dtype=dtype, weak_type=False, sharding=sharding)
            for shape, dtype in self._results(*members, options)
        ]

    def _batch(
        self, operands: Sequence[jax.Array], axes: Sequence[int | None], mapped: int, **params: Any
    ) -> tuple[list[jax.Array], list[int]]:
        operands = [
            jnp.expand_dims(operand, 0) if axis is None else jnp.moveaxis(operand, axis, 0)
            for operand, axis in zip(operands, axes, strict=True)
        ]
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

    def _lower(
        self,
        platform: str | None,
        ctx: mlir.LoweringRuleContext,
        *operands: Any,
        options: Options,
        split: int,
        mapped: int,
    ) -> Any:
        run: Callable[..., Sequence[jax.Array]]
        if options.implementation == "xla" or (self._cpu_only and platform == "cuda"):
            run = functools.partial(self._run_twin, options=options, split=split, mapped=mapped)
        elif platform is not None and platform in backends.BACKENDS:
            call = custom_call.CustomCall(
                backend=backends.BACKENDS[platform],
                kernel=self.name,
                attributes=tuple(options.attributes().items()),
                mapped=mapped,
                split=split,
                indexed=self._indexed,
                devices=custom_call.automatic_devices(ctx),
            )
            run = functools.partial(call.run, results=ctx.avals_out)
        else:
            self._report_missing(platform, ctx, options)
            run = functools.partial(self._run_twin, options=options, split=split, mapped=mapped)
        return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)

    def _report_missing(
        self, platform: str | None, ctx: mlir.LoweringRuleContext, options: Options
    ) -> None:
        if options.implementation == "ffi":
            where = platform or ", ".join(ctx.platforms or ctx.module_context.platforms)
            raise ValueError(
                f"jax_ops: implementation must be 'auto' or 'xla' on {where}, where there is no "
                f"{self.name} kernel, got 'ffi'." + (f" {_NO_CUDA}" if platform == "cuda" else "")
            )
        if platform == "cuda":
            _warn_of_plain_jax()


_NO_CUDA = (
    "This build of jax_ops has no CUDA kernels. To get them, put nvcc on the PATH and run "
    "`JAX_OPS_CUDA=ON pip install .` in its source folder."
)


@functools.cache
def _warn_of_plain_jax() -> None:
    warnings.warn(f"{_NO_CUDA} Until then its ops run as plain JAX on the GPU.", stacklevel=1)


@functools.partial(jax.jit, static_argnums=0, static_argnames=("options", "split", "mapped"))
def _bind_jitted(primitive: Primitive, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    return primitive.bind(*operands, **params)
