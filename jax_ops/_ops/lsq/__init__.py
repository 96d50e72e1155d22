"""Learned step size quantisation, and the choice of first steps."""
