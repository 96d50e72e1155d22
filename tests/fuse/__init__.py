"""The fuse pass."""
