"""The ops on an octree's features."""
