"""Inputs of opaque steps: code that is evaluated along the paths because it cannot be parsed."""
