"""Group normalisation fused with SiLU."""
