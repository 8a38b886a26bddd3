"""The work of one GPU thread: one path through every tree. Numba compiles this source for CUDA and for the CPU.

The traversal is depth first and tracks the time interval that the path spends in the current node. At a split, the
*near* child is the one on the baseline's side and the *far* child is the other. A split that the path crosses within
the interval is a *fork*: both children are visited, and only forks take a stack frame.

A leaf yields two terms. The *entering* term is its value's Shapley value for each feature that crosses at the start of
the interval, and the *leaving* term is the negated one for the end. A fork's jump is the far child's entering term
minus the near child's leaving term.
"""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._ir.paths import MIDPOINT, TIME_STEPS
from unifiedig._numba.kernels import portable
from unifiedig._solvers.trees.crossing_time import compute_crossing_time, is_midpoint_switch
from unifiedig._solvers.trees.nodes import has_category

#: Each thread's stack has this many frames.
MAX_DEPTH = 64
#: The fields of a frame. The far child becomes `_VISITED` once it is entered; the next four describe its interval.
_NODE, _FAR_CHILD, _START, _END, _ENTERING_COUNT, _LEAVING_COUNT = range(6)
_VISITED = -1
FRAMES_SHAPE = MAX_DEPTH, _LEAVING_COUNT + 1
#: The near child's terms are kept for each frame while the far child is visited.
_ENTERING, _LEAVING = range(2)
TERMS_SHAPE = MAX_DEPTH, _LEAVING + 1
_BEFORE_PATH = -1
_AFTER_PATH = TIME_STEPS + 1
_ALREADY_CROSSED = _BEFORE_PATH - 1
_NEVER_CROSSES = _AFTER_PATH + 1


class DeviceForest(NamedTuple):
    """A `PackedForest` with an array for each field of its nodes. The CUDA compiler reads records byte by byte."""

    left: Array
    right: Array
    column: Array
    feature: Array
    repeats: Array
    effective_threshold: Array
    threshold: Array
    missing_left: Array
    word: Array
    n_words: Array
    value: Array
    roots: Array
    output: Array
    category_words: Array
    shapley_weights: Array


class DevicePaths(NamedTuple):
    """Adjacent threads have adjacent rows and the same baseline, which determines the layouts."""

    rows: Array  # (columns, rows)
    row_switch_codes: Array
    baselines: Array  # (baselines, columns)
    baseline_switch_codes: Array
    weights: Array  # (baselines,)
    baselines_per_row: int
    stride: int  # as in `Paths`


def add_atomically(values: Array, index: int, amount: float) -> None:
    """Add `amount` to ``values[index]``. Each compilation target supplies its implementation."""
    raise NotImplementedError("add_atomically can only be called in a kernel.")


@portable
def attribute_path(
    trees: DeviceForest, paths: DevicePaths, row: int, baseline_offset: int, frames: Array, terms: Array, values: Array
) -> None:
    """Add the weighted jumps of one path to `values`.

    Parameters
    ----------
    row, baseline_offset
        The path ends at this row, and starts at this one of the row's baselines.
    frames, terms
        Scratch arrays of `FRAMES_SHAPE` (int32) and `TERMS_SHAPE` (float64).
    values : array of shape (rows, entries, outputs, columns)
        A row has either one entry, which its paths share, or one for each baseline.
    """
    baseline = row * paths.stride + baseline_offset
    entry = baseline_offset % values.shape[1]
    for tree in range(len(trees.roots)):
        for leaf_output in range(trees.value.shape[1]):
            column_values = values[row, entry, trees.output[tree] + leaf_output]
            _traverse_tree(trees, paths, trees.roots[tree], leaf_output, row, baseline, frames, terms, column_values)


@portable
def _traverse_tree(
    trees: DeviceForest,
    paths: DevicePaths,
    root: int,
    leaf_output: int,
    row: int,
    baseline: int,
    frames: Array,
    terms: Array,
    column_values: Array,
) -> None:
    """Add the weighted jumps of one output of one tree to `column_values`, of shape (columns,)."""
    weight = paths.weights[baseline]
    index = np.uint32(root)  # An unsigned index needs no check for negative values.
    frame_count = 0
    start = _BEFORE_PATH
    end = _AFTER_PATH
    # A path's endpoint counts as one feature, whose Shapley value is attributed to no split.
    entering_count = 1
    leaving_count = 1
    while True:
        while trees.left[index] >= 0:
            near_child, far_child, time = _find_crossing(trees, paths, index, row, baseline)
            if (time == start or time == end) and trees.repeats[index]:  # noqa: SIM109  # `in` allocates on a GPU.
                time = _resolve_repeated_feature(trees, frames, frame_count, index, time)
            if start <= time <= end:
                frames[frame_count, _NODE] = index
                frames[frame_count, _FAR_CHILD] = far_child
                frames[frame_count, _START] = time
                frames[frame_count, _END] = end
                frames[frame_count, _ENTERING_COUNT] = entering_count + 1 if time == start else 1
                frames[frame_count, _LEAVING_COUNT] = leaving_count
                frame_count += 1
                leaving_count = leaving_count + 1 if time == end else 1
                end = time
            index = np.uint32(far_child if time < start else near_child)

        leaf_value = weight * trees.value[index, leaf_output]
        entering = leaf_value * trees.shapley_weights[entering_count, leaving_count if start == end else 0]
        leaving = leaf_value * trees.shapley_weights[leaving_count, entering_count if start == end else 0]

        while frame_count > 0 and frames[frame_count - 1, _FAR_CHILD] == _VISITED:
            frame_count -= 1
            near_entering = terms[frame_count, _ENTERING]
            near_leaving = terms[frame_count, _LEAVING]
            add_atomically(column_values, trees.column[frames[frame_count, _NODE]], entering - near_leaving)
            entering = near_entering + entering if frames[frame_count, _ENTERING_COUNT] > 1 else near_entering
            if frames[frame_count, _START] == frames[frame_count, _END]:
                leaving += near_leaving
        if frame_count == 0:
            return

        top = frame_count - 1
        terms[top, _ENTERING] = entering
        terms[top, _LEAVING] = leaving
        index = np.uint32(frames[top, _FAR_CHILD])
        frames[top, _FAR_CHILD] = _VISITED
        start = frames[top, _START]
        end = frames[top, _END]
        entering_count = frames[top, _ENTERING_COUNT]
        leaving_count = frames[top, _LEAVING_COUNT]


@portable
def _find_crossing(
    trees: DeviceForest, paths: DevicePaths, index: int, row: int, baseline: int
) -> tuple[int, int, int]:
    """Return the near child of the split `index`, its far child, and the time index at which the path crosses it."""
    column = trees.column[index]
    start_value = paths.baselines[baseline, column]
    end_value = paths.rows[column, row]
    starts_left = _is_routed_left(trees, index, start_value)
    if starts_left == _is_routed_left(trees, index, end_value):
        time = _NEVER_CROSSES
    elif is_midpoint_switch(paths.baseline_switch_codes[baseline, column], paths.row_switch_codes[column, row]):
        time = MIDPOINT
    else:
        time = compute_crossing_time(trees.threshold[index], start_value, end_value)
    if starts_left:
        return trees.left[index], trees.right[index], time
    return trees.right[index], trees.left[index], time


@portable
def _is_routed_left(trees: DeviceForest, index: int, x: float) -> bool:
    if x != x:
        return trees.missing_left[index]
    if trees.n_words[index]:
        return has_category(trees.category_words, trees.word[index], trees.n_words[index], x)
    return x <= trees.effective_threshold[index]


@portable
def _resolve_repeated_feature(trees: DeviceForest, frames: Array, frame_count: int, index: int, time: int) -> int:
    """Return `time`, unless a fork above the split `index` has the same feature and time.

    A feature is one player in a tie, so the child that is being visited at that fork decides whether it has crossed.
    """
    for k in range(frame_count):
        if frames[k, _START] == time and trees.feature[frames[k, _NODE]] == trees.feature[index]:
            return _ALREADY_CROSSED if frames[k, _FAR_CHILD] == _VISITED else _NEVER_CROSSES
    return time


#: The CUDA compiler must be told about each function that `attribute_path` calls.
HELPERS = (
    attribute_path,
    _traverse_tree,
    _find_crossing,
    _resolve_repeated_feature,
    _is_routed_left,
    has_category,
    compute_crossing_time,
    is_midpoint_switch,
)
