"""One translation per model library. The registry finds the classes that a module reads in its ``ADAPTERS``."""
