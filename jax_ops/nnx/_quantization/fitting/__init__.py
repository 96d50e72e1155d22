"""Chooses a model's codes, steps and biases by their effect on its outputs."""
