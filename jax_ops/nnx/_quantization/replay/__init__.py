"""Runs a model on many batches one layer at a time, in floating point and quantised."""
