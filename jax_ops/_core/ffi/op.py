"""The outer layers of an op: `jit`, the types that meshes give to arrays, and its derivative."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal

import jax

from jax_ops._core.checks import Checks
from jax_ops._core.ffi.sums import batched_together
from jax_ops._core.ffi.tangents import tangent_of
from jax_ops._core.unpromised import varying_axes

Function = Callable[..., Any]


# How many leading axes each choice of `keeps_sharding_of` means.
_LEADING_AXES = {"no axes": 0, "the batch": 1, "all axes": None}


def jit_op(
    *,
    keeps_sharding_of: Literal["no axes", "the batch", "all axes"] | Function,
    whole_results: int = 0,
) -> Callable[[Function], Function]:
    """Wraps `function(*arrays, options)`, so that it is called as `op(*arrays, options=options)`.

    Under explicit sharding, the result is sharded as the first array is along the axes that
    `keeps_sharding_of` names, and is whole along the rest. That may also be a function, which gives
    the result's spec from the arrays and the options. An array may be None. With `whole_results`,
    the function gives a tuple of that result and so many that are not sharded.
    """

    def decorate(function: Function) -> Function:
        def op(*arrays: Any, options: Hashable) -> jax.Array:
            def run(*arrays: Any) -> jax.Array:
                result = function(*_vary_together(arrays), options)
                for array in jax.tree.leaves(result):
                    Checks(op.__name__).addressable("the result", array.shape, array.dtype)
                return result

            meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
            mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
            if mesh is None:
                return run(*arrays)
            if callable(keeps_sharding_of):
                spec = keeps_sharding_of(*arrays, options)
            else:
                spec = jax.typeof(arrays[0]).sharding.spec[: _LEADING_AXES[keeps_sharding_of]]
            specs = (jax.P(*spec), *[jax.P()] * whole_results) if whole_results else jax.P(*spec)
            with jax.sharding.use_abstract_mesh(mesh):
                automatic = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)
                # Residuals from inside have the wrong mesh for `scan` and `shard_map`, so save the
                # inputs. XLA drops the second forward pass, or merges it with the first.
                return jax.checkpoint(automatic, prevent_cse=False)(*arrays)

        op.__name__ = op.__qualname__ = function.__name__.lstrip("_")
        return jax.jit(op, static_argnames="options")

    return decorate


def differentiable(
    forward: Callable[..., tuple[Any, Any]], backward: Callable[..., tuple[Any, ...]]
) -> Function:
    """The op of `forward(*arrays, options)`, with the gradient `backward(options, saved, dy)`.

    They are as in `jax.custom_vjp`, but forward mode works too. `backward` gives None for an
    argument that has no gradient.

    Each array goes in twice. The kernels read the first, which `vmap` does not copy if its members
    share it. The second, which is never computed, takes the gradient and sums it in a fixed order.
    """

    @functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
    def function(values: Any, receivers: Any, options: Hashable) -> Any:
        return forward(*values, options)[0]

    def derivative(options: Hashable, primals: Any, tangents: Any) -> tuple[Any, Any]:
        y, saved = forward(*primals[0], options)
        return y, tangent_of(y, functools.partial(backward, options), saved, tangents[1])

    # Zeros that were arrays would be saved for the backward pass.
    function.defjvp(derivative, symbolic_zeros=True)

    def call(*arguments: Any) -> Any:
        values, options = arguments[:-1], arguments[-1]
        return function(values, batched_together(*values), options)

    return call


def _vary_together(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """Under `shard_map`, the transpose of this cast sums a replicated parameter's gradient."""
    axes = functools.reduce(frozenset.union, map(varying_axes, jax.tree.leaves(arrays)))

    def cast(x: jax.Array) -> jax.Array:
        return jax.lax.pcast(x, tuple(sorted(axes - varying_axes(x), key=str)), to="varying")

    return jax.tree.map(cast, arrays)
