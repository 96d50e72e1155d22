"""A published diffusion model on the fused residual block."""
