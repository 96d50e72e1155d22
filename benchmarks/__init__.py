"""Times the ops beside plain JAX. Run `python -m benchmarks --help`."""
