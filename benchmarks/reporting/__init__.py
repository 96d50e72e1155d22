"""Results as text, comparisons and charts."""
