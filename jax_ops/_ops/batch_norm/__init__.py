"""Batch normalisation over the rows of a mask."""
