"""Dropout, and the random stream of its masks."""
