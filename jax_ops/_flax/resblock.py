"""What the NNX and the Linen `ResBlock` share."""

from typing import Any, Protocol

import jax
from jax.typing import ArrayLike

from jax_ops._core.checks import Checks
from jax_ops._flax.common import NormConfig, Shapes, norm_shapes, promote
from jax_ops._ops.dropout.op import parse_rate
from jax_ops._ops.group_norm.op import parse_groups
from jax_ops._ops.resblock.block import Hooks
from jax_ops._ops.resblock.op import TimeEmbeddingNorm, parse_scale_shift, with_hooks


class Config(NormConfig, Protocol):
    out_features: int
    precision: jax.lax.PrecisionLike
    time_embedding_norm: TimeEmbeddingNorm
    output_scale_factor: float
    use_bias: bool
    use_shortcut: bool
    use_shortcut_bias: bool | None

    @property
    def dropout_rate(self) -> float: ...


def shapes(layer: Config, in_features: int, temb_features: int | None) -> dict[str, Shapes]:
    """Of each part's parameters. It checks the layer's options too."""
    check = Checks("ResBlock")
    first = check.integer("in_features", in_features, 1)
    last = check.integer("out_features", layer.out_features, 1)
    parse_groups(check, layer.num_groups, first, last)
    parse_rate(check, layer.dropout_rate, "dropout_rate")
    check.positive("output_scale_factor", layer.output_scale_factor)
    check.flag("use_bias", layer.use_bias)
    for name in ("use_shortcut", "use_shortcut_bias"):
        if getattr(layer, name) is not None:
            check.flag(name, getattr(layer, name))

    def linear(*kernel: int, use_bias: bool = layer.use_bias) -> Shapes:
        return {"kernel": kernel, "bias": kernel[-1:]} if use_bias else {"kernel": kernel}

    layers = {"norm1": norm_shapes(first), "conv1": linear(3, 3, first, last)}
    layers |= {"norm2": norm_shapes(last), "conv2": linear(3, 3, last, last)}
    if first != last or layer.use_shortcut:
        use_bias = layer.use_bias if layer.use_shortcut_bias is None else layer.use_shortcut_bias
        layers["conv_shortcut"] = linear(1, 1, first, last, use_bias=use_bias)
    scale_shift = parse_scale_shift(check, layer.time_embedding_norm)
    if temb_features is not None:
        features = check.integer("temb_features", temb_features, 1)
        layers["time_emb_proj"] = linear(features, 2 * last if scale_shift else last, use_bias=True)
    elif scale_shift:
        check.refuse("a time embedding", "be given with time_embedding_norm='scale_shift'", None)
    return layers


def apply(
    layer: Config,
    x: ArrayLike,
    params: Any,
    temb: ArrayLike | None,
    key: jax.Array | None,
    hooks: Hooks | None = None,
) -> jax.Array:
    """Without a key, nothing is dropped."""
    x, params = promote(layer, x, params)
    return with_hooks(
        hooks or {},
        x,
        params,
        temb,
        epsilon=layer.epsilon,
        num_groups=layer.num_groups,
        precision=layer.precision,
        implementation=layer.implementation,
        time_embedding_norm=layer.time_embedding_norm,
        output_scale_factor=layer.output_scale_factor,
        dropout_rate=0.0 if key is None else layer.dropout_rate,
        key=key,
    )
