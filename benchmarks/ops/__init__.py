"""One module for each op: its workloads, and the best ways to write it without jax_ops.

`WORKLOADS` maps names to functions of the dtype. `SMALL` lists such functions for the tests.
"""
