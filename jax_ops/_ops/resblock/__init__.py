"""The residual block of diffusion models, and the convolutions in it."""
