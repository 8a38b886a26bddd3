"""The kernel for the attributions of oblivious trees, on the blocks of paths of `trees.dense`.

A tree's *state* is the bitmask of its slots (see `oblivious.packet`) whose result is 1. The slot of a hashed category
is 0 with the baseline's value and 1 with the row's. All lanes start in the same state, and each slot flips at its
crossing time.
"""
