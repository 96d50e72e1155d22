"""The outer layers of an op: `jit`, the types that meshes give to arrays, and `custom_vjp`."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import jax

Function = Callable[..., jax.Array]


def jit_op(sharded_like_first: Callable[..., int]) -> Callable[[Function], Function]:
    """Wraps `function(*arrays, options)`, so that it is called as `op(*arrays, options=options)`.

    Under explicit sharding, the result's first `sharded_like_first(*arrays)` axes are sharded as
    those of the first array are, and the rest are whole. An array may be None.
    """

    def decorate(function: Function) -> Function:
        def op(*arrays: Any, options: Hashable) -> jax.Array:
            def run(*arrays: Any) -> jax.Array:
                return function(*_vary_together(arrays), options)

            meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays))
            mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
            if mesh is None:
                return run(*arrays)
            spec = jax.typeof(arrays[0]).sharding.spec[: sharded_like_first(*arrays)]
            with jax.sharding.use_abstract_mesh(mesh):
                automatic = jax.sharding.auto_axes(
                    run, axes=mesh.explicit_axes, out_sharding=jax.P(*spec)
                )
                # Residuals from inside have the wrong mesh for `scan` and `shard_map`, so save the
                # inputs. XLA drops the second forward pass, or merges it with the first.
                return jax.checkpoint(automatic, prevent_cse=False)(*arrays)

        op.__name__ = op.__qualname__ = function.__name__.lstrip("_")
        return jax.jit(op, static_argnames="options")

    return decorate


def differentiable(
    forward: Callable[..., tuple[Any, Any]], backward: Callable[..., tuple[Any, ...]]
) -> Function:
    """The `jax.custom_vjp` of `forward(*arrays, options)` and `backward(options, saved, dy)`.

    Both must call kernels and not the op, or `jax.hessian` would find no forward-mode rule.
    """
    count = len(inspect.signature(forward).parameters)
    function = jax.custom_vjp(lambda *args: forward(*args)[0], nondiff_argnums=(count - 1,))
    function.defvjp(forward, backward)
    return function


def keep_whole(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Stops XLA from sharding `x` along these axes, where the mesh is known."""
    mesh = jax.sharding.get_abstract_mesh()
    mesh = jax.typeof(x).sharding.mesh if mesh.empty else mesh
    if not mesh.auto_axes:
        return x
    spec = jax.P(*(None if axis in axes else jax.P.UNCONSTRAINED for axis in range(x.ndim)))
    return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, spec))


def _vary_together(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """Under `shard_map`, the transpose of this cast sums a replicated parameter's gradient."""

    def varying(array: jax.Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    axes = functools.reduce(frozenset.union, map(varying, jax.tree.leaves(arrays)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(sorted(axes - varying(x), key=str)), to="varying"), arrays
    )
