"""Octrees, their ops and their networks."""
