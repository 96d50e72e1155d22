"""Folds batch norms into the layers before them."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jax_ops._core.checks import Checks, wide_dtype
from jax_ops._core.unpromised import Tracer, subjaxprs
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.paths import Model

_check = Checks("fold_batch_norm")


def fold_batch_norm(model: Model, *example_inputs: Any) -> Model:
    """A copy of `model` without the batch norms that the layer before them can absorb.

    A `BatchNorm` is folded, with its running statistics, if its input is the output of a `Linear`
    or a `Conv` that is used nowhere else. The copy computes what the model does in evaluation.
    Fold before you quantise.

    Args:
        model: An NNX module.
        *example_inputs: The arguments of one call. The pairs are found by tracing it.

    Examples:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))
        >>> folded = jax_ops.nnx.fold_batch_norm(model, jnp.ones((1, 4)))
        >>> len(jax.tree.leaves(nnx.state(folded)))
        2
    """
    paths.check_model(_check, model)
    if quantized := paths.modules(model, Quantized):
        expected = "be in floating point: fold first, and then quantise"
        _check.refuse("model", expected, f"the quantised layer {next(iter(quantized))!r}")
    tagged, copy = _tagged(model), nnx.clone(model)
    pairs = _find_pairs(jax.make_jaxpr(lambda: _run(tagged, example_inputs))().jaxpr)
    modules = paths.modules(copy)
    for layer, norm in pairs:
        _fold(modules[layer], modules[norm])
    if pairs:
        _check_outputs(tagged, _tagged(copy), example_inputs)
    return copy


class FoldedBatchNorm(nnx.Module):
    """Stays in a folded norm's place, and does nothing but give the dtype that the norm gave."""

    dtype: Any
    statistics_dtype: Any

    def __call__(self, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return x.astype(self.dtype or jnp.promote_types(x.dtype, self.statistics_dtype))

    def set_view(self, use_running_average: bool | None = None) -> None:
        """`nnx.view` refuses a mode that no module takes."""


# Tracing. The layers of a copy put their paths on their outputs, and the norms on their inputs.


class _Tag(NamedTuple):
    role: str  # "layer" or "norm".
    path: str


_PREFIX = "jax_ops fold "


class _TaggedLayer(nnx.Module):
    tag: str

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        return checkpoint_name(super().__call__(*args, **kwargs), self.tag)  # type: ignore[misc]


class _TaggedLinear(_TaggedLayer, nnx.Linear):
    pass


class _TaggedConv(_TaggedLayer, nnx.Conv):
    pass


class _TaggedNorm(nnx.BatchNorm):
    tag: str

    def __call__(self, x: Any, use_running_average: bool | None = None, **kwargs: Any) -> Any:
        is_on_last_axis = self.axis in (-1, x.ndim - 1)
        # A second tag hides the layer's from this norm, whose features are not the layer's.
        x = x if is_on_last_axis else checkpoint_name(x, "another axis")
        return super().__call__(checkpoint_name(x, self.tag), True, **kwargs)


_TAGGED: dict[type, type] = {
    nnx.Linear: _TaggedLinear,
    nnx.Conv: _TaggedConv,
    nnx.BatchNorm: _TaggedNorm,
}


def _tagged(model: nnx.Module) -> nnx.Module:
    copy = nnx.clone(model)
    copy.eval()
    for path, module in paths.modules(copy).items():
        if type(module) in _TAGGED:
            module.tag = (
                f"{_PREFIX}{'norm' if isinstance(module, nnx.BatchNorm) else 'layer'} {path}"
            )
            paths.change_class(module, _TAGGED[type(module)])
    return copy


def _run(model: Any, inputs: tuple[Any, ...]) -> list[Any]:
    """On a clone, since a module may be changed only within the trace that made it."""
    with jax.default_matmul_precision("highest"):
        return jax.tree.leaves(nnx.clone(model)(*inputs))


def _tag_of(equation: Any) -> _Tag | None:
    name = equation.params["name"] if equation.primitive.name == "name" else ""
    return _Tag(*name.removeprefix(_PREFIX).split(" ", 1)) if name.startswith(_PREFIX) else None


def _links(jaxpr: Any) -> Iterator[tuple[_Tag | None, _Tag | None]]:
    """For each use of a value, the tags of what made it and of what uses it."""
    makers = {id(value): _tag_of(each) for each in jaxpr.eqns for value in each.outvars}
    for equation in jaxpr.eqns:
        yield from ((makers.get(id(value)), _tag_of(equation)) for value in equation.invars)
    yield from ((makers.get(id(value)), None) for value in jaxpr.outvars)
    for inner in subjaxprs(jaxpr):
        yield from _links(inner)


def _find_pairs(jaxpr: Any) -> list[tuple[str, str]]:
    """A layer and a norm that meet only each other, in all their calls."""
    users, makers = collections.defaultdict(set), collections.defaultdict(set)
    for maker, user in _links(jaxpr):
        users[maker].add(user)
        makers[user].add(maker)
    return [
        (layer.path, norm.path)
        for layer, (norm, *other_users) in users.items()
        if layer and layer.role == "layer" and norm and norm.role == "norm"
        if not other_users and makers[norm] == {layer}
    ]


# The arithmetic.


def _fold(layer: Any, norm: Any) -> None:
    kernel, wide = layer.kernel[...], wide_dtype(layer.kernel.dtype)

    def value(variable: Any, default: float) -> jax.Array:
        return (
            jnp.full(norm.mean.shape, default, wide)
            if variable is None
            else variable[...].astype(wide)
        )

    factor = value(norm.scale, 1) * jax.lax.rsqrt(value(norm.var, 1) + norm.epsilon)
    bias = (value(layer.bias, 0) - value(norm.mean, 0)) * factor + value(norm.bias, 0)
    # Layers that are stacked for `nnx.scan` have their first axes in common.
    factor = jnp.expand_dims(factor, tuple(range(factor.ndim - 1, kernel.ndim - 1)))
    # New variables, since another layer may be tied to the old ones.
    layer.kernel = layer.kernel.replace((kernel.astype(wide) * factor).astype(kernel.dtype))
    bias = bias.astype(kernel.dtype)
    layer.bias = nnx.data(nnx.Param(bias) if layer.bias is None else layer.bias.replace(bias))
    layer.use_bias = True

    variables = {name: own for name, own in vars(norm).items() if isinstance(own, nnx.Variable)}
    norm.statistics_dtype = jnp.result_type(*(own.dtype for own in variables.values()))
    for name in variables:
        delattr(norm, name)
    paths.change_class(norm, FoldedBatchNorm)


def _check_outputs(model: nnx.Module, folded: nnx.Module, inputs: tuple[Any, ...]) -> None:
    """Tracing does not show a model that reads a layer's kernel directly, as tied decoders do."""
    before, after = (jax.jit(lambda own: _run(own, inputs))(own) for own in (model, folded))
    if any(isinstance(leaf, Tracer) for leaf in before):
        return  # As under `nnx.eval_shape`, which makes the target of a checkpoint.
    dtypes = [own.dtype for own in paths.modules(model).values() if getattr(own, "dtype", None)]
    dtypes += [leaf.dtype for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))]
    tolerance = 0.1 if any(np.dtype(dtype).itemsize < 4 for dtype in dtypes) else 1e-3
    for old, new in zip(before, after, strict=True):
        if jnp.issubdtype(old.dtype, jnp.floating):
            old, new = (
                np.nan_to_num(np.asarray(own, np.float32), posinf=0, neginf=0) for own in (old, new)
            )
            if np.linalg.norm(new - old) > tolerance * max(float(np.linalg.norm(old)), 1e-3):
                expected = "use the weights of a layer before a BatchNorm only by calling the layer"
                _check.refuse("model", expected, "other outputs after folding")
