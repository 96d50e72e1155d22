"""Checks of the CUDA kernels: on a card, and in their compiled code."""
