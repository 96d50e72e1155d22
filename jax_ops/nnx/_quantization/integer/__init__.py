"""Models that hold their kernels as packed integers, and the files that store them."""
