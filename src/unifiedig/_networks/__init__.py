"""Framework-independent support for networks: inputs, text, attribution points and dense graphs."""
