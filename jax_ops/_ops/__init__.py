"""The ops on arrays. Each has its checks, its plain-JAX twin, its kernels and its gradient."""
