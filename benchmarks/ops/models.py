"""A training step of a transformer block, in which our dropout is a small part."""

import importlib.util
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.workload import (
    Contestant,
    Role,
    Workload,
    gradient_norm,
    normal,
)
from benchmarks.ops._steps import check_sizes


def _contestant(name: str, role: Role, model: Any, x: jax.Array) -> Contestant:
    """Its step gives the result, and the norm of the gradients of the result's mean square."""
    from flax import nnx  # Here, so that the other workloads run without it.

    graph, *states = nnx.split(model, nnx.Param, ...)

    def forward(params: Any, rest: Any, x: jax.Array) -> jax.Array:
        return nnx.merge(graph, params, rest, copy=True)(x)

    def step(params: Any, rest: Any, x: jax.Array) -> Any:
        def loss(params: Any) -> tuple[jax.Array, jax.Array]:
            y = forward(params, rest, x).astype(np.float32)
            return jnp.mean(y**2), y

        gradients, y = jax.grad(loss, has_aux=True)(params)
        return y, gradient_norm(gradients)

    return Contestant(name, role, (*states, x), forward, step, check=check_sizes)


def transformer(dtype: str, batch: int = 4, tokens: int = 512, width: int = 768) -> Workload:
    """BERT's block, which drops the attention's weights and the result of each half."""
    from flax import nnx

    from jax_ops import nnx as our_nnx

    class Block(nnx.Module):
        def __init__(self, dropout: Any, attention: Any, rngs: nnx.Rngs) -> None:
            options: Any = {"dtype": dtype, "rngs": rngs}
            self.attention = nnx.MultiHeadAttention(
                width // 64,
                width,
                dropout_rate=0.1,
                broadcast_dropout=False,
                deterministic=False,
                decode=False,
                attention_fn=attention,
                **options,
            )
            self.up = nnx.Linear(width, 4 * width, **options)
            self.down = nnx.Linear(4 * width, width, **options)
            self.norm1, self.norm2 = (
                nnx.LayerNorm(width, **options),
                nnx.LayerNorm(width, **options),
            )
            self.drop = dropout(0.1, rngs=rngs)

        def __call__(self, x: jax.Array) -> jax.Array:
            x = x + self.drop(self.attention(self.norm1(x)))
            return x + self.drop(self.down(nnx.gelu(self.up(self.norm2(x)))))

    x = normal(0, (batch, tokens, width), dtype)

    def contestant(name: str, role: Role, layers: Any, generator: str) -> Contestant:
        rngs = nnx.Rngs(params=0, dropout=jax.random.key(1, impl=generator))
        model = Block(layers.Dropout, layers.dot_product_attention, rngs)
        return _contestant(name, role, model, x)

    contestants = [
        contestant("jax_ops", Role.OURS, our_nnx, "threefry2x32"),
        *(contestant(f"Flax, {name}", Role.PLAIN, nnx, name) for name in ("threefry2x32", "rbg")),
    ]
    return Workload(f"a block of BERT on x {x.shape}", contestants, x.nbytes)


STANDARD = {"transformer": transformer} if importlib.util.find_spec("flax") else {}
