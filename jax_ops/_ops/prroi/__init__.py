"""Precise RoI pooling."""
