"""Gives a float model's layers their quantisers."""

import fnmatch
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import jax.numpy as jnp
from flax import nnx

from jax_ops._core.checks import Checks, Implementation
from jax_ops._flax.quantized import BlockSize
from jax_ops._ops.lsq.grid import Init
from jax_ops.nnx._layers.lsq import LSQ, Label
from jax_ops.nnx._layers.quantized import Quantized
from jax_ops.nnx._layers.resblock import ResBlock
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

Pattern = str | Sequence[str | int] | nnx.Module

# A tied embedding gives the logits, and four bits there more than double a perplexity.
_LEAST_BITS_OF_EMBEDDINGS = 8
_check = Checks("quantize_model")


def quantize_model(
    model: Model,
    *,
    weight_bits: int,
    input_bits: int | None = None,
    skip: Iterable[Pattern] = (),
    per_channel: bool = True,
    axis_name: Hashable | None = None,
    kinds: Sequence[Kind] | Kind | Literal["all"] = "all",
    block_size: BlockSize = "auto",
    init: Init = "auto",
    overrides: Mapping[Any, Mapping[str, Any]] | None = None,
    implementation: Implementation = "auto",
) -> Model:
    """A copy of `model` in which the layers are quantised, with their weights kept.

    The steps are not set yet: `calibrate` sets them, or else the first training batch does. The
    copy is in the model's mode. It warns if over a tenth of the weights are in layers of no known
    kind.

    Args:
        model: An NNX module.
        weight_bits: The bits of each kernel's codes. Embeddings keep at least 8, unless `overrides`
            names other bits for them.
        input_bits: The bits of each layer's input. None leaves the inputs as they are. The query
            of a tied embedding is rounded only if `overrides` says so.
        skip: Submodules to leave as they are, with all that is in them: each a path such as
            "blocks.0.conv" or `("blocks", 0, "conv")`, a glob such as "blocks.*.conv", or the
            module itself. A path or glob may also name a matrix in a layer of your own.
        per_channel: Whether each kernel has a step for each output channel.
        axis_name: A mapped axis whose members share the inputs' steps.
        kinds: "all", or some of "linear", "conv", "attention" (`LinearGeneral` and `Einsum`),
            "embed", "conv_transpose", "resblock" and "octree".
        block_size: For a step in each block of so many input features, in each channel. "auto" is
            64 for matrices of 4 bits or fewer without `input_bits`. None gives no blocks.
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
        layers = "a Linear, a Conv or the like" if kinds == "all" else f"a layer of kinds {kinds!r}"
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
    by_path = _defaults(copy, chosen, keywords)
    _apply_overrides(model, by_path, overrides)
    deterministic = _mode_of(model)
    for path, own in by_path.items():
        _convert(path, chosen[path].layer, own, deterministic)
    for path, lsq in paths.modules(copy, LSQ).items():
        if lsq._label is LSQ._label and path:
            lsq._label = Label(f"the layer {path!r}")
    _check_spectral_norms(copy)
    for path, block in paths.modules(copy, ResBlock).items():
        _unfuse_if_needed(path, block)

    # Whoever names the kinds has asked for the other kinds to stay as they are.
    unasked = [own for own in candidates if own.kind is None]
    if 10 * count(unasked) > count(weights):
        warnings.warn(
            f"quantize_model: {count(unasked) / count(weights):.0%} of the weights stay in "
            f"floating point: {_describe(unasked)}. Round them with an `LSQ` of your own, or "
            "list them in `skip`.",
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


def _defaults(
    model: nnx.Module, chosen: Mapping[str, Weights], keywords: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """The keywords of each chosen layer, before any overrides."""
    embeddings = {id(own.variable) for own in weights_of(model) if own.kind == "embed"}
    normalised = {
        id(layer)
        for wrapper in paths.modules(model, nnx.SpectralNorm).values()
        for layer in paths.modules(wrapper).values()
    }
    by_path = {path: dict(keywords) for path in chosen}
    for path, own in chosen.items():
        if id(own.variable) in embeddings:
            bits = _check.integer("weight_bits", keywords["weight_bits"], 2)
            by_path[path]["weight_bits"] = max(bits, _LEAST_BITS_OF_EMBEDDINGS)
            # A language model's last state has a few huge features, which no one step can serve.
            by_path[path]["input_bits"] = None
        if id(own.layer) in normalised and keywords["block_size"] == "auto":
            by_path[path]["block_size"] = None
    return by_path


def _check_spectral_norms(model: nnx.Module) -> None:
    """It would normalise every parameter that has two axes or more, also one of steps."""
    for path, wrapper in paths.modules(model, nnx.SpectralNorm).items():
        for lsq in paths.modules(wrapper, LSQ).values():
            if lsq.block_size is not None:
                expected = "be in skip or have no blocks, since it is a SpectralNorm"
                _check.refuse(repr(path), expected, f"blocks of {lsq.block_size}")


def _mode_of(model: nnx.Module) -> bool | None:
    """Whether it is in evaluation. Without a dropout or a batch norm, `eval()` leaves no trace."""
    flags = [
        flag
        for module in paths.modules(model).values()
        for name in ("deterministic", "use_running_average")
        if isinstance(flag := getattr(module, name, None), bool)
    ]
    return all(flags) if flags else None


def _apply_overrides(model: nnx.Module, by_path: dict[str, dict[str, Any]], overrides: Any) -> None:
    keywords = next(iter(by_path.values()))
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


def _convert(path: str, layer: Any, keywords: dict[str, Any], deterministic: bool | None) -> None:
    if type(layer) not in FORMS:
        plain = next(base.__name__ for base in FORMS if isinstance(layer, base))
        expected = f"be in skip, since it is not a plain {plain}"
        _check.refuse(repr(path), expected, type(layer).__name__, TypeError)
    paths.change_class(layer, FORMS[type(layer)].quantized)
    if isinstance(layer, QuantBlockLayer):
        layer.taps = () if path.endswith("time_emb_proj") else layer._weights.shape[-4:-2]
    layer._quantize(**keywords, convention="lsq")
    layer._label_quantizers(path)
    for quantizer in filter(None, (layer.weight_quantizer, layer.input_quantizer)):
        quantizer.deterministic = deterministic
        for _, variable in nnx.to_flat_state(nnx.state(quantizer)):
            variable.set_value(jnp.zeros(layer._stacked_axes + variable.shape, variable.dtype))


def _unfuse_if_needed(path: str, block: ResBlock) -> None:
    if all(own.input_quantizer is None for own in paths.modules(block, Quantized).values()):
        return
    if type(block) not in (ResBlock, UnfusedResBlock):
        expected = "be in skip or have no input_bits, since it is not a plain ResBlock"
        _check.refuse(repr(path), expected, type(block).__name__, TypeError)
    paths.change_class(block, UnfusedResBlock)
