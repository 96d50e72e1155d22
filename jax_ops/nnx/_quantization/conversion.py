"""Gives a float model's layers their quantisers."""

import dataclasses
import fnmatch
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import jax.numpy as jnp
from flax import nnx

from jax_ops._core.checks import Checks, Implementation
from jax_ops._flax.rule import BlockSize, Rule
from jax_ops._ops.lsq.grid import Init
from jax_ops.nnx._layers.lsq import LSQ, Label
from jax_ops.nnx._layers.resblock import ResBlock
from jax_ops.nnx._quantization import paths
from jax_ops.nnx._quantization.kinds import (
    FORMS,
    Kind,
    QuantBlockLayer,
    Weights,
    count,
    weights_of,
)
from jax_ops.nnx._quantization.paths import Model

Pattern = str | Sequence[str | int] | nnx.Module

# A tied embedding gives the logits, and four bits there more than double a perplexity.
_LEAST_BITS_OF_EMBEDDINGS = 8
_FLOAT_SHARE_TO_WARN_OF = 0.1
# By each keyword that `overrides` takes, its field in a `Rule`.
_FIELDS = {
    "weight_bits": "weight_bits",
    "input_bits": "input_bits",
    "per_channel": "per_channel",
    "block_size": "block_size",
    "init": "init_method",
    "axis_name": "axis_name",
    "implementation": "implementation",
}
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
    common_rule = Rule(
        weight_bits=weight_bits,
        input_bits=input_bits,
        per_channel=per_channel,
        block_size=block_size,
        init_method=init,
        axis_name=axis_name,
        convention="lsq",
        implementation=implementation,
    )
    rules = _default_rules(copy, weights, chosen, common_rule)
    _apply_overrides(model, rules, overrides)
    deterministic = _mode_of(model)
    for path, rule in rules.items():
        _convert(path, chosen[path].layer, rule, deterministic)
    _label_users_quantizers(copy)
    _check_spectral_norms(copy)
    _check_residual_blocks(copy)
    _warn_of_float_weights([own for own in candidates if own.kind is None], weights)
    return copy


def _label_users_quantizers(model: nnx.Module) -> None:
    """So that errors name the path of an `LSQ` that the user has placed."""
    for path, lsq in paths.modules(model, LSQ).items():
        if lsq._label is LSQ._label and path:
            lsq._label = Label(f"the layer {path!r}")


def _warn_of_float_weights(unknown: list[Weights], all_weights: list[Weights]) -> None:
    """`unknown` are those that no kind covers, and that the user has not skipped."""
    share = count(unknown) / max(count(all_weights), 1)
    if share > _FLOAT_SHARE_TO_WARN_OF:
        warnings.warn(
            f"quantize_model: {share:.0%} of the weights stay in floating point: "
            f"{_describe(unknown)}. Round them with an `LSQ` of your own, or list them in `skip`.",
            stacklevel=3,
        )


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


def _default_rules(
    model: nnx.Module, weights: list[Weights], chosen: Mapping[str, Weights], common_rule: Rule
) -> dict[str, Rule]:
    """The rule of each chosen layer, before any overrides."""
    embeddings = {id(own.variable) for own in weights if own.kind == "embed"}
    normalised = {
        id(layer)
        for wrapper in paths.modules(model, nnx.SpectralNorm).values()
        for layer in paths.modules(wrapper).values()
    }
    rules = {}
    for path, own in chosen.items():
        rule = common_rule
        if id(own.variable) in embeddings:
            bits = max(
                _check.integer("weight_bits", rule.weight_bits, 2), _LEAST_BITS_OF_EMBEDDINGS
            )
            # A language model's last state has a few huge features, which no one step can serve.
            rule = dataclasses.replace(rule, weight_bits=bits, input_bits=None)
        if id(own.layer) in normalised and rule.block_size == "auto":
            rule = dataclasses.replace(rule, block_size=None)
        rules[path] = rule
    return rules


def _check_spectral_norms(model: nnx.Module) -> None:
    """It would normalise every parameter that has two axes or more, also one of steps."""
    for path, wrapper in paths.modules(model, nnx.SpectralNorm).items():
        for lsq in paths.modules(wrapper, LSQ).values():
            if lsq.block_size is not None:
                expected = "be in skip or have no blocks, since it is a SpectralNorm"
                _check.refuse(repr(path), expected, f"blocks of {lsq.block_size}")


def _check_residual_blocks(model: nnx.Module) -> None:
    """Only `ResBlock.__call__` hands its layers' input quantisers to the op."""
    for path, block in paths.modules(model, ResBlock).items():
        layers = paths.modules(block, QuantBlockLayer).values()
        rounds_inputs = any(layer.input_quantizer is not None for layer in layers)
        if rounds_inputs and type(block).__call__ is not ResBlock.__call__:
            expected = "be in skip or have no input_bits, since it is not a plain ResBlock"
            _check.refuse(repr(path), expected, type(block).__name__, TypeError)


def _mode_of(model: nnx.Module) -> bool | None:
    """Whether it is in evaluation. Without a dropout or a batch norm, `eval()` leaves no trace."""
    flags = [
        flag
        for module in paths.modules(model).values()
        for name in ("deterministic", "use_running_average")
        if isinstance(flag := getattr(module, name, None), bool)
    ]
    return all(flags) if flags else None


def _apply_overrides(model: nnx.Module, rules: dict[str, Rule], overrides: Any) -> None:
    if overrides is not None and not isinstance(overrides, Mapping):
        _check.refuse("overrides", "be a mapping", type(overrides).__name__, TypeError)
    for pattern, changes in (overrides or {}).items():
        name = f"overrides[{pattern!r}]"
        if not isinstance(changes, Mapping) or not changes.keys() <= _FIELDS.keys():
            _check.refuse(name, f"be a dict with keys among {list(_FIELDS)}", repr(changes))
        matches = paths.select(_check, "overrides", model, pattern) & rules.keys()
        if not matches:
            _check.refuse(
                name, "match a layer that is quantised", "only skipped ones or other kinds"
            )
        fields = {_FIELDS[keyword]: value for keyword, value in changes.items()}
        for path in matches:
            rules[path] = dataclasses.replace(rules[path], **fields)


def _convert(path: str, layer: Any, rule: Rule, deterministic: bool | None) -> None:
    if type(layer) not in FORMS:
        plain = next(base.__name__ for base in FORMS if isinstance(layer, base))
        expected = f"be in skip, since it is not a plain {plain}"
        _check.refuse(repr(path), expected, type(layer).__name__, TypeError)
    paths.change_class(layer, FORMS[type(layer)].quantized)
    if isinstance(layer, QuantBlockLayer):
        layer.taps = () if path.endswith("time_emb_proj") else layer._weights.shape[-4:-2]
    layer._add_quantizers(rule)
    layer._label_quantizers(path)
    for quantizer in filter(None, (layer.weight_quantizer, layer.input_quantizer)):
        quantizer.deterministic = deterministic
        for _, variable in nnx.to_flat_state(nnx.state(quantizer)):
            variable.set_value(jnp.zeros(layer._stacked_axes + variable.shape, variable.dtype))
