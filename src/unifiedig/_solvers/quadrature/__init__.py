"""Numerical integration of smooth and kinked functions."""
