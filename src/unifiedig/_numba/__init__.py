"""Decorators and SIMD vectors for Numba kernels."""
