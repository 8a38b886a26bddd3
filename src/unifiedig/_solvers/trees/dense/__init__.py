"""The kernel for small trees, which visits every node for a *block* of paths, one per SIMD lane.

The paths of a block share their *fixed* endpoint: they are one baseline with several rows, or one row with several
baselines. The order in which they visit a split's children is therefore the same in all lanes, and the kernel needs no
gathers and no branches to find the interval of time that each path spends in each leaf (`intervals`). Each visit to a
leaf then adds the leaf's value to the feature by which the path enters, and subtracts it from the one by which it
leaves (`visits`).

`patterns` is a second kernel on the same arrays, for paths on which all features switch at the midpoint.
"""
