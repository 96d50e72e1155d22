"""Builds the package in other ways and for other machines, and checks it there."""
