"""Translations of scikit-learn estimators."""
