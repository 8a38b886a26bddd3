"""Closed-form solvers for smooth and piecewise-linear functions."""
