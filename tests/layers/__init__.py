"""The Flax layers."""
