"""Errors that depend on the values of arrays, and so may have to come from a compiled program.

The program branches on the faults, and only a branch that has one calls the handler that fails. So
all is as fast as before when there is none, and nothing calls back into Python, which would rule
out export and the compilation cache.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._core.ffi import backends
from jax_ops._core.ffi.collective_order import among_collectives
from jax_ops._core.unpromised import Primitive, ShapedArray, Tracer, batching, mlir, varying_axes

Arrays = TypeVar("Arrays")

_AFTERMATH = (
    "All results of this call are void, also the modules that `nnx.jit` hands back from it."
)


def refuse_if(
    faults: Mapping[str, ArrayLike], guarded: Arrays, error: type[Exception] = ValueError
) -> Arrays:
    """Raises the first message whose array holds a True, and otherwise gives `guarded` back.

    Where the values are known it raises `error` at once. Otherwise the compiled program raises
    JAX's runtime error. A compiler drops a check that nothing depends on, so use the result in
    place of `guarded`. Under `vmap`, one member's fault is the whole call's.
    """
    if all(map(is_known, faults.values())):
        for message, flags in faults.items():
            if np.asarray(flags).any():
                raise error(message)
        return guarded
    found = on_every_device(jnp.stack([jnp.any(flags) for flags in faults.values()]))
    if is_known(found):
        return refuse_if(dict(zip(faults, np.asarray(found), strict=True)), guarded, error)
    passed = _refuse_p.bind(found, messages=tuple(faults))
    return jax.tree.map(lambda array: jnp.where(passed, array, _spoilt(array.dtype)), guarded)


def is_known(array: Any) -> bool:
    """Whether this process can read its values now."""
    if isinstance(array, Tracer):
        return False
    return not isinstance(array, jax.Array) or (
        array.is_fully_addressable or array.is_fully_replicated
    )


def on_every_device(found: jax.Array) -> jax.Array:
    """Under `shard_map`, True where any shard's flag is. Shards must fail together, or hang."""
    manual_axes = jax.sharding.get_abstract_mesh().manual_axes
    tracks_variation = manual_axes and varying_axes(jax.lax.axis_index(manual_axes[0]))
    axes = [axis for axis in manual_axes if not tracks_variation or axis in varying_axes(found)]
    return jax.lax.pmax(found.astype(np.int32), tuple(axes)) > 0 if axes else found


def _spoilt(dtype: np.dtype) -> np.ndarray:
    """What a platform that cannot raise gives in place of each value."""
    return np.array(np.nan if jnp.issubdtype(dtype, jnp.floating) else -1).astype(dtype)


def _pass_or_raise(found: jax.Array, messages: Sequence[str]) -> jax.Array:
    def fail(message: str, found: jax.Array) -> jax.Array:
        return among_collectives(_fail_p.bind(found, message=f"{message}\n{_AFTERMATH}"))

    branches: list[Callable[..., jax.Array]] = [lambda found: ~found.any()]
    branches += (functools.partial(fail, message) for message in messages)
    return jax.lax.switch(jnp.where(found.any(), found.argmax() + 1, 0), branches, found)


def _lower_failure(ctx: mlir.LoweringRuleContext, found: Any, message: str) -> Any:
    return jax.ffi.ffi_lowering(backends.REFUSAL)(ctx, found, message=message)


def _one_flag(found: ShapedArray, **_: Any) -> ShapedArray:
    return found.update(shape=(), sharding=found.sharding.update(spec=jax.P()))


def _batch(operands: Sequence[Any], axes: Sequence[Any], messages: Sequence[str]) -> Any:
    """A `cond` on a mapped flag would run every branch, the failing ones too."""
    return _refuse_p.bind(operands[0].any(axes[0]), messages=messages), None


def _run_eagerly(found: jax.Array, messages: Sequence[str]) -> jax.Array:
    return refuse_if(dict(zip(messages, np.asarray(found), strict=True)), ~found.any())


# From a flag for each message to True, unless it raises.
_refuse_p = Primitive("jax_ops_refuse_if")
_refuse_p.def_impl(_run_eagerly)
_refuse_p.def_abstract_eval(_one_flag)
batching.primitive_batchers[_refuse_p] = _batch
mlir.register_lowering(_refuse_p, mlir.lower_fun(lambda found, **_: ~found.any(), False))
for _platform in backends.REFUSING_PLATFORMS:
    mlir.register_lowering(_refuse_p, mlir.lower_fun(_pass_or_raise, False), _platform)

# Exists only inside the other's lowering, so it needs no further rule.
_fail_p = Primitive("jax_ops_fail")
_fail_p.def_abstract_eval(_one_flag)
mlir.register_lowering(_fail_p, _lower_failure)
