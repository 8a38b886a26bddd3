"""Solvers for functions that can only be evaluated: black boxes and custom transformers."""
