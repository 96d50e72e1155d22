"""One module for each op: its workloads, and the best ways to do the same without jax_ops.

`STANDARD` and `NEIGHBOURS` map names to functions of the dtype that make a workload. Those of
`SWEEP`, `ODD` and `GPU` also take `size`, a multiple of the usual one. The tests run each sweep at
a small size. The arrays of `GPU` are several times an H100's 50 MB of cache.
"""
