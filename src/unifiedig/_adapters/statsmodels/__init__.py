"""statsmodels' fitted results."""
