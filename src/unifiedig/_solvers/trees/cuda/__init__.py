"""Tree kernels for `device="cuda"`. Only `runtime` imports the CUDA compiler."""
