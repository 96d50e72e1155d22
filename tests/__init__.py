"""The tests. docs/building.md says how they are laid out and run."""
