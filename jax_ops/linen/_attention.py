"""Flax's attention, with our dropout on its weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from jax_ops._core.checks import Implementation
from jax_ops._flax.common import drop_attention


def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: Any = None,
    module: nn.Module | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., jax.Array] | None = None,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    *,
    implementation: Implementation = "auto",
) -> jax.Array:
    """An `attention_fn` for `nn.MultiHeadAttention` that drops with `jax_ops.dropout`.

    It draws other masks than Flax's, and saves none. The rest is Flax's function.

    Args:
        query: `(..., queries, heads, depth)`.
        key: `(..., keys, heads, depth)`.
        value: `(..., keys, heads, value depth)`.
        bias: Added to the logits, `(..., heads, queries, keys)`.
        mask: False where a query may not look, in the same shape.
        broadcast_dropout: Whether all examples and heads share one mask.
        dropout_rng: The key of the mask.
        dropout_rate: The probability of dropping a weight.
        deterministic: True in evaluation.
        dtype: The dtype of the computation. By default, that of the inputs.
        precision: Of the two products, as in `jax.lax`.
        module: Where to sow the weights, before any is dropped.
        force_fp32_for_softmax: As in Flax.
        einsum_dot_general: The `dot_general` of both products.
        qk_attn_weights_einsum: Takes the place of `jnp.einsum` for the logits.
        attn_weights_value_einsum: Takes its place for the result.
        implementation: Of the dropout: "auto", "ffi" (the native kernel) or "xla" (plain JAX).

    Returns:
        `(..., queries, heads, value depth)`.
    """
    einsum = functools.partial(
        jnp.einsum, precision=precision, _dot_general=einsum_dot_general or jax.lax.dot_general
    )

    def drop_and_attend(equation: str, weights: jax.Array, value: jax.Array) -> jax.Array:
        if not deterministic and dropout_rate != 0:
            weights = drop_attention(
                weights, dropout_rng, dropout_rate, broadcast_dropout, implementation
            )
        return (attn_weights_value_einsum or einsum)(equation, weights, value)

    return nn.dot_product_attention(
        query,
        key,
        value,
        bias,
        mask,
        dtype=dtype,
        module=module,
        force_fp32_for_softmax=force_fp32_for_softmax,
        qk_attn_weights_einsum=qk_attn_weights_einsum or einsum,
        attn_weights_value_einsum=drop_and_attend,
    )
