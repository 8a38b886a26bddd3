"""Algorithms that integrate a function along paths."""
