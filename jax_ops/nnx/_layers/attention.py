"""Flax's attention, with our dropout on its weights."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import attention, dtypes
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
    precision: jax.lax.PrecisionLike = None,
    module: nnx.Module | None = None,
    *,
    implementation: Implementation = "auto",
    **options: Any,
) -> jax.Array:
    """An `attention_fn` for `nnx.MultiHeadAttention` that drops with `jax_ops.dropout`.

    It draws other masks than Flax's, and saves none. With nothing to drop, it is Flax's function.

    Args:
        query: `(..., queries, heads, depth)`.
        key: `(..., keys, heads, depth)`. Fewer heads than the query's are shared by groups.
        value: `(..., keys, heads, value depth)`, likewise.
        bias: Added to the logits, `(..., heads, queries, keys)`.
        mask: False where a query may not look, in the same shape.
        broadcast_dropout: Whether all examples and heads share one mask.
        dropout_rng: The key of the mask.
        dropout_rate: The probability of dropping a weight.
        deterministic: True in evaluation.
        dtype: The dtype of the computation. By default, that of the inputs.
        precision: Of the two products, as in `jax.lax`.
        module: Where to sow the weights, before any is dropped.
        implementation: Of the dropout: "auto", "ffi" (the native kernel) or "xla" (plain JAX).
        **options: The other keywords of `nnx.dot_product_attention`.

    Returns:
        `(..., queries, heads, value depth)`.

    Examples:
        >>> ours = dict(attention_fn=jax_ops.nnx.dot_product_attention, dropout_rate=0.1)
        >>> layer = nnx.MultiHeadAttention(2, 8, **ours, decode=False, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 5, 8)), deterministic=False).shape
        (1, 5, 8)
    """
    # By keyword, since jax2onnx replaces Flax's function by one with another order.
    options |= {
        "bias": bias,
        "mask": mask,
        "dtype": dtype,
        "precision": precision,
        "module": module,
    }
    if deterministic or dropout_rate == 0:
        return nnx.dot_product_attention(query, key, value, **options)
    promote = options.get("promote_dtype", dtypes.promote_dtype)
    query, key, value = promote((query, key, value), dtype=dtype)
    weights = attention.dot_product_attention_weights(query, key, **options)
    weights = drop_attention(weights, dropout_rng, dropout_rate, broadcast_dropout, implementation)
    if (group := query.shape[-2] // value.shape[-2]) > 1:
        value = jnp.repeat(value, group, axis=-2)
    return jnp.einsum("...hqk,...khd->...qhd", weights, value, precision=precision)
