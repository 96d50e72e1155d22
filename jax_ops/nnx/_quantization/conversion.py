"""Gives a float model's layers their quantisers."""

import fnmatch
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import jax.numpy as jnp
from flax import nnx

from jax_ops._checks import Checks, Implementation
from jax_ops._layers.quantizer import Init
from jax_ops.nnx._layers import ResBlock
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.kinds import (
    FORMS,
    Kind,
    QuantBlockLayer,
    UnfusedResBlock,
    Weights,
    count,
    weights_of,
)
from jax_ops.nnx._quantization.paths import Model
from jax_ops.nnx._quantized import Quantized

Pattern = str | Sequence[str | int] | nnx.Module

_DEFAULT_KINDS: Sequence[Kind] = ("linear", "conv")
_check = Checks("quantize_model")


def quantize_model(
    model: Model,
    *,
    weight_bits: int,
    input_bits: int | None = None,
    skip: Iterable[Pattern] = (),
    per_channel: bool = True,
    axis_name: Hashable | None = None,
    kinds: Sequence[Kind] | Kind | Literal["all"] = _DEFAULT_KINDS,
    block_size: int | None = None,
    init: Init = "auto",
    overrides: Mapping[Any, Mapping[str, Any]] | None = None,
    implementation: Implementation = "auto",
) -> Model:
    """A copy of `model` in which the layers of some kinds are quantised, with their weights kept.

    The steps are not set yet: `calibrate` sets them, or else the first training batch does. It
    warns if over a tenth of the weights stay in floating point without your asking.

    Args:
        model: An NNX module.
        weight_bits: The bits of each kernel's codes.
        input_bits: The bits of each layer's input. None leaves the inputs as they are.
        skip: Submodules to leave as they are, with all that is in them: each a path such as
            "blocks.0.conv" or `("blocks", 0, "conv")`, a glob such as "blocks.*.conv", or the
            module itself. A path or glob may also name a matrix in a layer of your own.
        per_channel: Whether each kernel has a step for each output channel.
        axis_name: A mapped axis whose members share the inputs' steps.
        kinds: "all", or some of "linear", "conv", "attention" (`LinearGeneral` and `Einsum`),
            "embed", "conv_transpose", "resblock" and "octree".
        block_size: For a step in each block of so many input features, in each channel.
        init: How the first steps are chosen, as in `LSQ`.
        overrides: Maps paths and globs to other values of these keywords, for the layers there:
            all but `skip`, `kinds` and `overrides`. For each keyword, the last match wins.
        implementation: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Examples:
        >>> model = nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)))
        >>> quantized = jax_ops.nnx.quantize_model(model, weight_bits=4)
        >>> jax_ops.nnx.export_quantized(quantized)["layers.0"]["codes"].dtype
        dtype('int8')
    """
    paths.check_model(_check, model)
    wanted = _parse_kinds(kinds)
    skipped = _parse_skip(model, skip)
    copy = nnx.clone(model)
    weights = weights_of(copy)
    candidates = [own for own in weights if not {own.owner, own.path} & skipped]
    chosen = {own.path: own for own in candidates if own.kind in wanted}
    if not chosen:
        layers = "a Linear or Conv" if kinds is _DEFAULT_KINDS else f"a layer of kinds {kinds!r}"
        _check.refuse(
            "model", f"have {layers} that is not skipped", _describe(candidates) or "none"
        )
    keywords = {
        "weight_bits": weight_bits,
        "input_bits": input_bits,
        "per_channel": per_channel,
        "block_size": block_size,
        "init": init,
        "axis_name": axis_name,
        "implementation": implementation,
    }
    for path, own in _apply_overrides(model, list(chosen), keywords, overrides).items():
        _convert(path, chosen[path].layer, own)
    for path, block in paths.modules(copy, ResBlock).items():
        _unfuse_if_needed(path, block)

    # Whoever names the kinds has asked for the other kinds to stay as they are.
    left = [own for own in candidates if not (own.kind and isinstance(own.layer, Quantized))]
    unasked = [own for own in left if kinds is _DEFAULT_KINDS or own.kind is None]
    if 10 * count(unasked) > count(weights):
        warnings.warn(
            f"quantize_model: {count(unasked) / count(weights):.0%} of the weights stay in "
            f"floating point: {_describe(unasked)}. Name the kinds that you want in `kinds`, or "
            "list what should stay in `skip`.",
            stacklevel=2,
        )
    return copy


def _parse_kinds(kinds: Any) -> Sequence[Kind]:
    names = [kinds] if isinstance(kinds, str) or not isinstance(kinds, Iterable) else kinds
    chosen: Any = [_check.choice("kinds", name, (*get_args(Kind), "all")) for name in names]
    return get_args(Kind) if "all" in chosen else chosen


def _parse_skip(model: nnx.Module, skip: Any) -> set[str]:
    """The paths of modules, and of parameters that no kind covers."""
    loose = [own.path for own in weights_of(model) if own.kind is None]
    skipped: set[str] = set()
    for pattern in [skip] if isinstance(skip, str | nnx.Module) else skip:
        parameters = fnmatch.filter(loose, pattern) if isinstance(pattern, str) else []
        skipped.update(parameters, paths.select(_check, "skip", model, pattern, not parameters))
    return skipped


def _describe(weights: list[Weights]) -> str:
    kinds = sorted({own.kind for own in weights if own.kind})
    others = [own.path for own in weights if not own.kind]
    parts = [f"layers of the kinds {kinds}"] if kinds else []
    if others:
        parts.append(f"parameters that no kind covers, such as {others[0]!r}")
    return " and ".join(parts)


def _apply_overrides(
    model: nnx.Module, chosen: list[str], keywords: dict[str, Any], overrides: Any
) -> dict[str, dict[str, Any]]:
    """The keywords of each chosen layer."""
    by_path = {path: dict(keywords) for path in chosen}
    if overrides is not None and not isinstance(overrides, Mapping):
        _check.refuse("overrides", "be a mapping", type(overrides).__name__, TypeError)
    for pattern, changes in (overrides or {}).items():
        name = f"overrides[{pattern!r}]"
        if not isinstance(changes, Mapping) or not changes.keys() <= keywords.keys():
            _check.refuse(name, f"be a dict with keys among {list(keywords)}", repr(changes))
        matches = paths.select(_check, "overrides", model, pattern) & by_path.keys()
        if not matches:
            _check.refuse(
                name, "match a layer that is quantised", "only skipped ones or other kinds"
            )
        for path in matches:
            by_path[path].update(changes)
    return by_path


def _convert(path: str, layer: Any, keywords: dict[str, Any]) -> None:
    if type(layer) not in FORMS:
        plain = next(base.__name__ for base in FORMS if isinstance(layer, base))
        expected = f"be in skip, since it is not a plain {plain}"
        _check.refuse(repr(path), expected, type(layer).__name__, TypeError)
    paths.change_class(layer, FORMS[type(layer)].quantized)
    if isinstance(layer, QuantBlockLayer):
        layer.taps = () if path.endswith("time_emb_proj") else layer._weights.shape[-4:-2]
    layer._quantize(**keywords, convention="lsq")
    for quantizer in filter(None, (layer.weight_quantizer, layer.input_quantizer)):
        for _, variable in nnx.to_flat_state(nnx.state(quantizer)):
            variable.set_value(jnp.zeros(layer._stacked_axes + variable.shape, variable.dtype))


def _unfuse_if_needed(path: str, block: ResBlock) -> None:
    if all(own.input_quantizer is None for own in paths.modules(block, Quantized).values()):
        return
    if type(block) not in (ResBlock, UnfusedResBlock):
        expected = "be in skip or have no input_bits, since it is not a plain ResBlock"
        _check.refuse(repr(path), expected, type(block).__name__, TypeError)
    paths.change_class(block, UnfusedResBlock)
