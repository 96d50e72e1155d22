"""Runs workloads: checks that the contestants agree, times them, and records the results."""
