"""The residual block of diffusers, in Flax's own layers."""

import jax
from flax import nnx


class PlainBlock(nnx.Module):
    def __init__(
        self,
        first: int,
        last: int,
        *,
        epsilon: float,
        temb_features: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.out_features = last
        self.norm1, self.norm2 = (
            nnx.GroupNorm(n, epsilon=epsilon, rngs=rngs) for n in (first, last)
        )
        self.conv1, self.conv2 = (nnx.Conv(n, last, (3, 3), rngs=rngs) for n in (first, last))
        self.conv_shortcut = nnx.Conv(first, last, (1, 1), rngs=rngs) if first != last else None
        self.time_emb_proj = nnx.Linear(temb_features, last, rngs=rngs) if temb_features else None

    def __call__(self, x: jax.Array, temb: jax.Array | None = None) -> jax.Array:
        h = self.conv1(nnx.silu(self.norm1(x)))
        if self.time_emb_proj and temb is not None:
            h += self.time_emb_proj(nnx.silu(temb))[:, None, None]
        h = self.conv2(nnx.silu(self.norm2(h)))
        return h + (self.conv_shortcut(x) if self.conv_shortcut else x)


class PlainNormSiLU(nnx.GroupNorm):
    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        return nnx.silu(super().__call__(x))
