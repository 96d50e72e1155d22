"""Quantises a published model from a few unlabelled samples, and measures what it loses."""
