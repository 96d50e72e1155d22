"""An op's derivative as one linear primitive, which serves both modes of differentiation.

Reverse mode transposes it, and so runs the op's backward kernels. Forward mode evaluates it, as
the transpose of those kernels' twins. Either way it needs only what the backward pass saves.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jax_ops._core.unpromised import Primitive, ShapedArray, ad, batching, mlir

# Takes the saved arrays and a cotangent for each result, and gives one for each tangent.
PullBack = Callable[[Sequence[Any], Sequence[Any]], list[jax.Array]]

# Type checkers cannot read JAX's type of a tree's structure.
_flatten: Callable[[Any], tuple[list[Any], Any]] = jax.tree.flatten


def tangent_of(y: Any, backward: Callable[..., Any], saved: Any, tangents: Any) -> Any:
    """The tangent of `y`, by the linear map whose transpose is `backward(saved, dy)`.

    All are pytrees. Integer results, and tangents that are symbolic zeros, stay out of the map.
    """
    results, result_tree = _flatten(y)
    saved_arrays, saved_tree = _flatten(saved)
    tangents, argument_tree = _flatten(tangents)
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]
    floats = [i for i, result in enumerate(results) if jnp.issubdtype(result.dtype, jnp.inexact)]
    # JAX keeps `pull_back` after this trace has ended, so it must hold no array.
    types = [jax.typeof(tangents[i]) for i in moving]

    def pull_back(saved_arrays: Sequence[Any], cotangents: Sequence[Any]) -> list[jax.Array]:
        given = dict(zip(floats, cotangents, strict=True))
        dy = result_tree.unflatten(map(given.get, range(result_tree.num_leaves)))
        gradients = tuple(backward(saved_tree.unflatten(saved_arrays), dy))
        like = argument_tree.unflatten(range(argument_tree.num_leaves))
        leaves = argument_tree.flatten_up_to(
            jax.tree.broadcast(gradients, like, is_leaf=lambda gradient: gradient is None)
        )
        return [
            ad.instantiate_zeros(ad.Zero(own)) if leaves[i] is None else leaves[i]
            for i, own in zip(moving, types, strict=True)
        ]

    changes = [zero_from_primal(result, symbolic_zeros=True) for result in results]
    if moving:
        pushed = _push_forward_p.bind(
            *saved_arrays,
            *(tangents[i] for i in moving),
            pull_back=pull_back,
            num_saved=len(saved_arrays),
            types=tuple(jax.typeof(results[i]).to_tangent_aval() for i in floats),
        )
        for i, change in zip(floats, pushed, strict=True):
            changes[i] = change
    return result_tree.unflatten(changes)


def _evaluate(
    *operands: Any, pull_back: PullBack, num_saved: int, types: Sequence[ShapedArray]
) -> list[jax.Array]:
    saved, tangents = operands[:num_saved], operands[num_saved:]
    # A linear function has the same derivative everywhere. XLA drops its value at these zeros.
    zeros = [ad.instantiate_zeros(ad.Zero(own)) for own in types]
    _, transpose = jax.vjp(functools.partial(pull_back, saved), zeros)
    return transpose(list(tangents))[0]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, pull_back: PullBack, num_saved: int, **_: Any
) -> list[Any]:
    gradients = pull_back(operands[:num_saved], list(map(ad.instantiate_zeros, cotangents)))
    pairs = zip(operands, [*[None] * num_saved, *gradients], strict=True)
    return [gradient if ad.is_undefined_primal(operand) else None for operand, gradient in pairs]


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [index for index, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def evaluate(*values: jax.Array) -> list[jax.Array]:
        given = dict(zip(moving, values, strict=True))
        return _evaluate(*(given.get(i, x) for i, x in enumerate(operands)), **params)

    return jax.jvp(evaluate, [operands[i] for i in moving], [tangents[i] for i in moving])


def _batch(
    operands: Sequence[Any],
    axes: Sequence[int | None],
    pull_back: PullBack,
    num_saved: int,
    types: Sequence[ShapedArray],
) -> tuple[list[jax.Array], list[int]]:
    """Every member gets tangents of its own. The saved arrays that members share are not copied."""
    saved_axes = tuple(axes[:num_saved])
    tangents = jax.vmap(lambda *member: member[num_saved:], tuple(axes))(*operands)
    size = tangents[0].shape[0]

    def pull_back_each(saved: Sequence[Any], cotangents: Sequence[Any]) -> list[jax.Array]:
        return jax.vmap(pull_back, (saved_axes, 0))(tuple(saved), cotangents)

    def stacked(own: ShapedArray) -> ShapedArray:
        spec = jax.P(jax.typeof(tangents[0]).sharding.spec[0], *own.sharding.spec)
        return own.update(shape=(size, *own.shape), sharding=own.sharding.update(spec=spec))

    results = _push_forward_p.bind(
        *operands[:num_saved],
        *tangents,
        pull_back=pull_back_each,
        num_saved=num_saved,
        types=tuple(map(stacked, types)),
    )
    return results, [0] * len(results)


_push_forward_p = Primitive("jax_ops_push_forward")
_push_forward_p.multiple_results = True
_push_forward_p.def_impl(_evaluate)
_push_forward_p.def_abstract_eval(lambda *operands, types, **_: types)
ad.primitive_jvps[_push_forward_p] = _jvp
ad.primitive_transposes[_push_forward_p] = _transpose
batching.primitive_batchers[_push_forward_p] = _batch
mlir.register_lowering(_push_forward_p, mlir.lower_fun(_evaluate, multiple_results=True))
