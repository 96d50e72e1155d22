"""A file for each op, which defines its `ENTRY`. tests/support/registry.py finds them."""
