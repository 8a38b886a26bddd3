"""Functions that jump at boundaries which mix features, as nearest neighbors do."""
