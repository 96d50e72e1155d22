"""One module for each op: its workloads, and the best ways to write it without jax_ops."""
