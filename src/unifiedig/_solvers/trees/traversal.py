"""The forest kernel: a batch of paths traverses each tree, with a dense list of the paths that reach each node.

During the descent, each path carries the time interval [start, end] that it spends in the node, and the number of
features that cross exactly at either endpoint. At a split, the *near* child is the one on the baseline's side and
the *far* child is the other. A path that crosses within its interval is a *fork*: it visits both children. The lists
are partitioned one SIMD vector at a time and without branches, so the cost is proportional to the number of nodes
that each path visits, however much the paths diverge.

Ties are resolved per leaf. If `a` features cross at the start of the leaf's interval and `b` at its end, each of the
`a` gets value / a and each of the `b` gets -value / b. If start and end coincide, they get their Shapley weights in
the game "all of a and none of b". A subtree returns these terms summed over the leaves adjacent to its start
(*entering*) and to its end (*leaving*), so a split's jump is the far child's entering minus the near child's
leaving. Each path has a stack of (entering, leaving) pairs: a leaf pushes one and a fork merges two, so only forks
cost time during the ascent.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.types import Record

from unifiedig._ir.arrays import Array
from unifiedig._ir.paths import MIDPOINT, TIME_STEPS
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import LANE_NUMBERS, LANES, Vector, count_lanes, gather, load, store, store_compressed, where
from unifiedig._solvers.trees.crossing_time import compute_crossing_time, is_midpoint_switch
from unifiedig._solvers.trees.nodes import PackedForest, compute_left_mask

#: A *packed time* is a time index shifted left by this many bits. For each additional feature that crosses at that
#: time, the low bits of a start count up from zero, and those of an end count down from `MAX_TIED_FEATURES`.
_COUNT_BITS = 11
MAX_TIED_FEATURES = (1 << _COUNT_BITS) - 1
_ALREADY_CROSSED = -2 << _COUNT_BITS
_OPEN_START = -1 << _COUNT_BITS
_OPEN_END = (TIME_STEPS + 1) << _COUNT_BITS | MAX_TIED_FEATURES
_NEVER_CROSSES = (TIME_STEPS + 2) << _COUNT_BITS
#: Flags in the low bits of a crossing's packed time: the near child is the left one; the crossing ties with the
#: interval's start; it ties with the interval's end.
_NEAR_IS_LEFT = 1
_AT_START = 2
_AT_END = 4
_SIGN_BIT = 31
#: Converts the `_AT_START` (row 0) and `_AT_END` (row 1) flags to 0.0 or 1.0 without a branch.
_FLAG_FACTORS = np.array([[bool(flags & flag) for flags in range(2 * _AT_END)] for flag in (_AT_START, _AT_END)], float)
#: A depth-first stack frame: the node, the bounds of its path list and of its fork list, the traversal stage, and
#: whether a path may have tied at an ancestor.
FRAME_DTYPE = np.dtype([(name, "i8") for name in ("node", "first", "last", "first_fork", "last_fork", "stage", "tied")])
_VISIT_LEFT, _VISIT_RIGHT, _POST_ORDER = range(3)


class ColumnEndpoints(NamedTuple):
    rows: Array  # (columns, rows)
    baselines: Array  # (columns, baselines)
    row_switch_codes: Array  # from `Paths.compute_switch_codes`, also transposed
    baseline_switch_codes: Array
    has_midpoint_switch: Array  # (columns,) the column switches on some path
    row: Array  # (paths,)
    baseline: Array  # (paths,)


class TraversalWorkspace(NamedTuple):
    """Buffers for a batch of `size` paths. The lists are concatenated, with `LANES` elements of padding after each."""

    size: int
    frames: Array  # of FRAME_DTYPE
    path: Array  # the nodes' lists; the padding also holds valid path indices, since whole vectors are read
    start: Array
    end: Array
    fork_path: Array  # the splits' lists of forks
    fork_packed_time: Array
    packed_time: Array  # when each path of the current list crosses the current split
    stack_top: Array  # the last used slot of each path's stack, whose slots have stride `size`
    pairs: Array  # (slots, leaf outputs, 2), flattened: entering, leaving


class JumpSink(NamedTuple):
    """The destination of the jumps: they are listed in `keys` if it has nonzero capacity, else added to `values`."""

    values: Array  # (outputs, columns, entries)
    entry: Array  # (paths,)
    weight: Array  # (paths,)
    keys: Array  # (5, capacity) int32: path, time index, column, output, node index
    amounts: Array  # (leaf outputs, capacity)


class _Split(NamedTuple):
    """A copy of a node that stays in registers. The node record itself would be reloaded after every store."""

    effective_threshold: float
    threshold: float
    column: int
    word: int
    n_words: int
    missing_left: bool


class _Cursor(NamedTuple):
    """The read index in a split's path list, and the write indices in its left, right and fork lists."""

    read: int
    left: int
    right: int
    forks: int


@inline
def _compute_crossings(
    trees: PackedForest, endpoints: ColumnEndpoints, split: Record, paths: Vector, has_switch: bool
) -> tuple[Vector, Vector]:
    """Return the packed time at which each of `paths` crosses `split`, and whether its near child is the left.

    `has_switch` enables the slower handling of categories, missing values and other midpoint switches.
    """
    row = gather(endpoints.row, paths)
    baseline = gather(endpoints.baseline, paths)
    start_value = gather(endpoints.baselines[split.column], baseline)
    end_value = gather(endpoints.rows[split.column], row)
    time_index = compute_crossing_time(split.threshold, start_value, end_value)
    starts_left = start_value <= split.effective_threshold
    ends_left = end_value <= split.effective_threshold
    if has_switch:
        starts_left = compute_left_mask(trees.category_words, split, start_value)
        ends_left = compute_left_mask(trees.category_words, split, end_value)
        start_code = gather(endpoints.baseline_switch_codes[split.column], baseline)
        end_code = gather(endpoints.row_switch_codes[split.column], row)
        time_index = where(is_midpoint_switch(start_code, end_code), MIDPOINT, time_index)
    return where(starts_left ^ ends_left, time_index << _COUNT_BITS, _NEVER_CROSSES), starts_left


@inline
def _fill_crossing_times(
    trees: PackedForest,
    endpoints: ColumnEndpoints,
    workspace: TraversalWorkspace,
    node: Record,
    first: int,
    last: int,
    has_switch: bool,
) -> None:
    """Fill `workspace.packed_time` with the times at which paths `first:last` cross `node`."""
    split = _Split(node.effective_threshold, node.threshold, node.column, node.word, node.n_words, node.missing_left)
    for i in range(first, last, LANES):
        packed_time, starts_left = _compute_crossings(trees, endpoints, split, load(workspace.path, i), has_switch)
        store(workspace.packed_time, i - first, where(starts_left, packed_time | _NEAR_IS_LEFT, packed_time))


@inline
def _detect_ties(packed_time: Vector, start: Vector, end: Vector) -> tuple[Any, Any]:
    """Return the masks of the lanes whose time index equals that of `start`, and that of `end`."""
    time_upper = packed_time | MAX_TIED_FEATURES
    return time_upper == start | MAX_TIED_FEATURES, time_upper == end | MAX_TIED_FEATURES


@inline
def _resolve_repeated_features(
    trees: PackedForest, endpoints: ColumnEndpoints, workspace: TraversalWorkspace, depth: int, begin: int
) -> None:
    """Resolve crossings from list index `begin` on that coincide with an ancestor's split on the same feature.

    The ancestor's branch determines whether the feature has crossed, so the time becomes `_ALREADY_CROSSED` or
    `_NEVER_CROSSES`.
    """
    current = workspace.frames[depth]
    for ancestor_depth in range(depth):
        ancestor = workspace.frames[ancestor_depth]
        node = trees.nodes[ancestor.node]
        if node.feature != trees.nodes[current.node].feature:
            continue
        for i in range(begin, current.last, LANES):
            packed_time = load(workspace.packed_time, i - current.first)
            at_start, at_end = _detect_ties(packed_time, load(workspace.start, i), load(workspace.end, i))
            if count_lanes(at_start | at_end):
                ancestor_time, starts_left = _compute_crossings(
                    trees, endpoints, node, load(workspace.path, i), endpoints.has_midpoint_switch[node.column]
                )
                is_near = starts_left ^ (ancestor.stage == _POST_ORDER)
                resolved_time = where(is_near, np.int32(_NEVER_CROSSES), _ALREADY_CROSSED) | packed_time & _NEAR_IS_LEFT
                store(
                    workspace.packed_time,
                    i - current.first,
                    where(packed_time & ~MAX_TIED_FEATURES == ancestor_time, resolved_time, packed_time),
                )


@inline
def _append_paths(
    workspace: TraversalWorkspace, write_index: int, paths: Vector, start: Vector, end: Vector, mask: Vector
) -> int:
    """Write the lanes selected by `mask` at `write_index`, and return the next write index."""
    store_compressed(workspace.path, write_index, paths, mask)
    store_compressed(workspace.start, write_index, start, mask)
    store_compressed(workspace.end, write_index, end, mask)
    return write_index + count_lanes(mask)


@inline
def _partition_paths(workspace: TraversalWorkspace, first: int, last: int, cursor: _Cursor, tied: bool) -> _Cursor:
    """Partition paths `first:last` into the left, right and fork lists, resuming from `cursor`.

    If `tied` is false, stop at the first vector that contains a tie.
    """
    i, left, right, forks = cursor
    while i < last:
        paths = load(workspace.path, i)
        start = load(workspace.start, i)
        end = load(workspace.end, i)
        packed_time = load(workspace.packed_time, i - first)
        near_is_left = packed_time << _SIGN_BIT < 0
        at_start, at_end = _detect_ties(packed_time, start, end)
        time_lower = packed_time & ~MAX_TIED_FEATURES
        time_upper = packed_time | MAX_TIED_FEATURES
        near_end = where(time_upper < end, time_upper, end)
        far_start = where(time_lower > start, time_lower, start)
        if tied:
            near_end = where(at_end, near_end - 1, near_end)
            far_start = where(at_start, far_start + 1, far_start)
            packed_time = packed_time | where(at_start, np.int32(_AT_START), 0) | where(at_end, np.int32(_AT_END), 0)
        elif count_lanes(at_start | at_end):
            break
        in_near = time_upper > start
        in_far = time_lower < end
        in_left = where(near_is_left, in_near, in_far)
        in_right = where(near_is_left, in_far, in_near)
        left = _append_paths(
            workspace, left, paths, where(near_is_left, start, far_start), where(near_is_left, near_end, end), in_left
        )
        right = _append_paths(
            workspace, right, paths, where(near_is_left, far_start, start), where(near_is_left, end, near_end), in_right
        )
        store_compressed(workspace.fork_path, forks, paths, in_left & in_right)
        store_compressed(workspace.fork_packed_time, forks, packed_time, in_left & in_right)
        forks += count_lanes(in_left & in_right)
        i += LANES
    return _Cursor(i, left, right, forks)


@inline
def _split_node_paths(
    trees: PackedForest, endpoints: ColumnEndpoints, workspace: TraversalWorkspace, depth: int, left: int
) -> int:
    """Partition the paths of the node at `depth`, and return the end index of the left child's list.

    The left child's list starts at index `left`. The right child's list overwrites the node's list.
    """
    frame = workspace.frames[depth]
    node = trees.nodes[frame.node]
    first = frame.first
    last = frame.last
    # The lanes past the end of the list get an interval that reaches neither child.
    store(workspace.start, last, _NEVER_CROSSES + (1 << _COUNT_BITS))
    store(workspace.end, last, _ALREADY_CROSSED - 1)
    if endpoints.has_midpoint_switch[node.column]:
        _fill_crossing_times(trees, endpoints, workspace, node, first, last, np.bool_(True))
    else:
        _fill_crossing_times(trees, endpoints, workspace, node, first, last, np.bool_(False))
    cursor = _partition_paths(workspace, first, last, _Cursor(first, left, first, frame.first_fork), np.bool_(False))
    if cursor.read < last:
        frame.tied = True
        if node.repeats:
            _resolve_repeated_features(trees, endpoints, workspace, depth, cursor.read)
        cursor = _partition_paths(workspace, first, last, cursor, np.bool_(True))
    frame.last = cursor.right
    frame.last_fork = cursor.forks
    return cursor.left


@inline
def _push_leaf_values(
    trees: PackedForest, workspace: TraversalWorkspace, frame: Record, output_count: int, tied: bool
) -> None:
    """Push the leaf's (entering, leaving) pair on the stack of each path that reaches it."""
    leaf = np.uint64(frame.node)
    first_value = trees.value[leaf, 0]
    for i in range(np.uint64(frame.first), np.uint64(frame.last)):
        entering = leaving = 1.0
        if tied:
            # A path's endpoint counts as one feature, whose Shapley value is attributed to no split.
            start = workspace.start[i]
            end = workspace.end[i]
            entering_count = (start & MAX_TIED_FEATURES) + 1
            leaving_count = (~end & MAX_TIED_FEATURES) + 1
            is_instant = (start ^ end) >> _COUNT_BITS == 0
            entering = trees.shapley_weights[entering_count, leaving_count * is_instant]
            leaving = trees.shapley_weights[leaving_count, entering_count * is_instant]
        path = np.uint32(workspace.path[i])
        slot = np.uint32(workspace.stack_top[path] + workspace.size)
        workspace.stack_top[path] = slot
        for k in range(output_count):
            leaf_value = trees.value[leaf, k] if k else first_value
            workspace.pairs[np.uint64(2 * (slot * output_count + k))] = entering * leaf_value
            workspace.pairs[np.uint64(2 * (slot * output_count + k) + 1)] = leaving * leaf_value


@inline
def _pop_child_slots(workspace: TraversalWorkspace, path: int) -> tuple[np.uint32, np.uint32]:
    """Pop one slot from the stack of `path`, and return the slots of the left and the right child's pairs."""
    right = np.uint32(workspace.stack_top[path])
    left = np.uint32(right - workspace.size)
    workspace.stack_top[path] = left
    return left, right


@inline
def _merge_child_values(
    workspace: TraversalWorkspace, slots: tuple[int, int], packed_time: int, k: int, output_count: int, tied: bool
) -> float:
    """Merge the children's pairs for output `k`, and return the jump from the near child to the far child."""
    left = 2 * (slots[0] * output_count + k)
    right = 2 * (slots[1] * output_count + k)
    shift = (packed_time & _NEAR_IS_LEFT) * (2 * workspace.size * output_count)
    near = right - shift
    far = left + shift
    entering = workspace.pairs[np.uint64(near)]
    near_leaving = workspace.pairs[np.uint64(near + 1)]
    far_entering = workspace.pairs[np.uint64(far)]
    leaving = workspace.pairs[np.uint64(far + 1)]
    if tied:
        entering += _FLAG_FACTORS[0, packed_time & MAX_TIED_FEATURES] * far_entering
        leaving += _FLAG_FACTORS[1, packed_time & MAX_TIED_FEATURES] * near_leaving
    workspace.pairs[np.uint64(left)] = entering
    workspace.pairs[np.uint64(left + 1)] = leaving
    return far_entering - near_leaving


@inline
def _accumulate_attributions(
    workspace: TraversalWorkspace,
    sink: JumpSink,
    frame: Record,
    column: int,
    output: int,
    output_count: int,
    tied: bool,
) -> None:
    """Add the weighted jump of each fork of `frame` to `sink.values`."""
    for i in range(np.uint64(frame.first_fork), np.uint64(frame.last_fork)):
        path = np.uint32(workspace.fork_path[i])
        packed_time = workspace.fork_packed_time[i]
        slots = _pop_child_slots(workspace, path)
        for k in range(output_count):
            jump = _merge_child_values(workspace, slots, packed_time, k, output_count, tied)
            sink.values[np.uint64(output + k), column, sink.entry[path]] += sink.weight[path] * jump


@inline
def _record_jumps(
    workspace: TraversalWorkspace,
    sink: JumpSink,
    frame: Record,
    column: int,
    output: int,
    output_count: int,
    jump_count: int,
) -> int:
    """Append the jump of each fork of `frame` to the sink's list, and return the updated `jump_count`."""
    first = frame.first_fork
    fork_count = frame.last_fork - first
    capacity = sink.keys.shape[1]
    if jump_count + fork_count + LANES > capacity:  # After an overflow, jumps are only counted.
        for i in range(fork_count):
            _pop_child_slots(workspace, workspace.fork_path[first + i])
        return jump_count + fork_count
    for i in range(0, fork_count, LANES):
        store(sink.keys, jump_count + i, load(workspace.fork_path, first + i))
        store(sink.keys, capacity + jump_count + i, load(workspace.fork_packed_time, first + i) >> _COUNT_BITS)
        store(sink.keys, 2 * capacity + jump_count + i, column)
        store(sink.keys, 3 * capacity + jump_count + i, output)
        store(sink.keys, 4 * capacity + jump_count + i, frame.node)
    for i in range(fork_count):
        packed_time = workspace.fork_packed_time[np.uint64(first + i)]
        slots = _pop_child_slots(workspace, np.uint32(workspace.fork_path[np.uint64(first + i)]))
        for k in range(output_count):
            sink.amounts[k, np.uint64(jump_count + i)] = _merge_child_values(
                workspace, slots, packed_time, k, output_count, np.bool_(True)
            )
    return jump_count + fork_count


@inline
def _collect_jumps(
    trees: PackedForest,
    workspace: TraversalWorkspace,
    sink: JumpSink,
    frame: Record,
    output: int,
    output_count: int,
    jump_count: int,
) -> int:
    """Run the post-order step of a leaf or a split, and return the updated `jump_count`.

    Constant arguments let the compiler eliminate the unused branches.
    """
    node = trees.nodes[frame.node]
    if node.left < 0:
        if frame.tied:
            _push_leaf_values(trees, workspace, frame, output_count, np.bool_(True))
        else:
            _push_leaf_values(trees, workspace, frame, output_count, np.bool_(False))
    elif sink.keys.shape[1]:
        return _record_jumps(workspace, sink, frame, node.column, output, output_count, jump_count)
    elif frame.tied:
        _accumulate_attributions(workspace, sink, frame, node.column, output, output_count, np.bool_(True))
    else:
        _accumulate_attributions(workspace, sink, frame, node.column, output, output_count, np.bool_(False))
    return jump_count


@inline
def _initialize_frame(frame: Record, node: int, first: int, last: int, first_fork: int, tied: int) -> None:
    frame.node = node
    frame.first = first
    frame.last = last
    frame.first_fork = first_fork
    frame.stage = _VISIT_LEFT
    frame.tied = tied


@inline
def _traverse_tree(
    trees: PackedForest,
    endpoints: ColumnEndpoints,
    workspace: TraversalWorkspace,
    sink: JumpSink,
    output: int,
    jump_count: Any,
) -> Any:
    """Traverse one tree depth first from the root's frame, and return the updated `jump_count`."""
    output_count = trees.value.shape[1]
    depth: Any = np.int64(0)
    while depth >= 0:
        frame = workspace.frames[depth]
        node = trees.nodes[frame.node]
        if node.left < 0 or frame.stage == _POST_ORDER:
            if output_count == 1:
                jump_count = _collect_jumps(trees, workspace, sink, frame, output, np.int64(1), jump_count)
            else:
                jump_count = _collect_jumps(trees, workspace, sink, frame, output, output_count, jump_count)
            depth -= 1
            continue
        child = node.right
        first = frame.first
        last = frame.last
        if frame.stage == _VISIT_LEFT:
            child = node.left
            first = last + LANES
            last = _split_node_paths(trees, endpoints, workspace, depth, first)
        frame.stage += 1
        if last > first:
            depth += 1
            _initialize_frame(workspace.frames[depth], child, first, last, frame.last_fork, frame.tied)
    return jump_count


@kernel(_nrt=False)
def traverse_forest(
    trees: PackedForest, endpoints: ColumnEndpoints, workspace: TraversalWorkspace, sink: JumpSink
) -> Any:
    """Send the jumps of all paths to `sink`, and return the number listed, including any beyond its capacity."""
    zero = np.int64(0)
    jump_count = zero
    for begin in range(0, len(endpoints.row), workspace.size):
        size = min(workspace.size, len(endpoints.row) - begin)
        for tree in range(len(trees.roots)):
            for i in range(0, size, LANES):
                slots = load(LANE_NUMBERS, 0) + i
                store(workspace.path, i, where(slots < size, slots, 0) + begin)
                store(workspace.start, i, _OPEN_START)
                store(workspace.end, i, _OPEN_END)
                store(workspace.stack_top, begin + i, slots - workspace.size)
            _initialize_frame(workspace.frames[0], trees.roots[tree], zero, size, zero, zero)
            jump_count = _traverse_tree(trees, endpoints, workspace, sink, trees.output[tree], jump_count)
    return jump_count
