"""Step functions: trees of every library, their kernels, and the solvers that sum their jumps."""
