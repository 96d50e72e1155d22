"""The way from an op to its kernel: loading, sharding, errors, threads and memory."""
