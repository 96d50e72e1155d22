"""An NNX layer for each op."""
