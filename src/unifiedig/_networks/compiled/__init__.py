"""Networks of frameworks that recompile a function for each shape of its arguments, such as JAX and TensorFlow.

A framework implements the `compiler` interface. `network` runs its functions on batches that `padding` brings to a few
fixed sizes, and `cache` keeps them between calls.
"""
