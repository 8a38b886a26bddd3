"""Seeded random models for each approximate method, with independent expected values; see test_calibration.py."""
