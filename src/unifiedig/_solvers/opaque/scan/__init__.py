"""Grid search for the jumps of opaque step functions (``fallback="tree_numeric"``)."""
