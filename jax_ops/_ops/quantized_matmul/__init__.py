"""Products with weights that are packed as small integers."""
