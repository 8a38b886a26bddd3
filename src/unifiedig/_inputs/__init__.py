"""Validation of input tables and backgrounds, and their conversion to the model's layout."""
