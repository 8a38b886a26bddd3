"""Integrated Gradients of a function that can only be called, along paths that move one feature at a time."""
