"""Making octrees: on the host, under `jit`, and from other octrees."""
