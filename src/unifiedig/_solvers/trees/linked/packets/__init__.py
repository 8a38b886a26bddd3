"""Boosters under a link, in packets of 64 paths. One traversal gives the jumps and the coalition values of every tie.

`crossings` ranks each path's crossings by time. `forest` or `oblivious` then adds the leaves to the sums in `events`,
`tiles` turns those into link inputs, and `solver` attributes the changes of the link's output.
"""
