"""Sort a step function's jumps along each path, and accumulate them into the link's inputs."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, Jumps
from unifiedig._numba.kernels import inline, kernel

#: A sort key packs the path, the time index and the jump index. The time index is two radix digits.
_INDEX_BITS = 28
_DIGIT_BITS = 10
_PATH_SHIFT = _INDEX_BITS + 2 * _DIGIT_BITS
_INDEX_MASK = (1 << _INDEX_BITS) - 1
_DIGIT_MASK = (1 << _DIGIT_BITS) - 1
#: Sentinel columns: a path's first timeline entry, and an entry at which several features cross.
START_COLUMN = -1
TIED_COLUMN = -2
#: A running sum below this fraction of its maximum is the rounding error of an exact zero, such as a probability.
ZERO_RTOL = 1e-12


class JumpOrder(NamedTuple):
    """Jumps in a stable order by path and time index."""

    keys: Array  # (jumps,)
    bounds: Array  # (paths + 1,) where each path's keys begin

    def get_jump_indices(self, entries: Array) -> Array:
        return self.keys[entries] & _INDEX_MASK

    def get_time_indices(self, entries: Array) -> Array:
        return (self.keys[entries] >> _INDEX_BITS & (1 << 2 * _DIGIT_BITS) - 1).astype(np.int32)


class Timeline(NamedTuple):
    """The link inputs of several paths, concatenated: an entry for each path's start and for each time with a jump."""

    link_inputs: Array  # (entries, link inputs)
    column: Array  # (entries,) the column that crosses, or START_COLUMN or TIED_COLUMN
    last: Array  # (entries,) the end index of the entry's jumps in the `JumpOrder`
    bounds: Array  # (paths + 1,) the index of each path's first entry


def sort_jumps(jumps: Jumps, n_paths: int) -> JumpOrder:
    order = JumpOrder(np.empty(len(jumps.path), np.int64), np.zeros(n_paths + 1, np.int64))
    digit_offsets = np.zeros((2, _DIGIT_MASK + 2), np.int64)
    scratch = np.empty(len(jumps.path) + n_paths + 1, np.int64)
    _radix_sort(jumps.path, jumps.time_index, order, digit_offsets, scratch)
    return order


@kernel(_nrt=False)
def _radix_sort(path: Array, time_index: Array, order: JumpOrder, digit_offsets: Array, scratch: Array) -> None:
    """Fill `order`. Its `bounds` and `digit_offsets` start as zeros, and `scratch` has shape (jumps + paths + 1,)."""
    keys, bounds = order
    low_offsets = digit_offsets[0]
    high_offsets = digit_offsets[1]
    for i in range(len(path)):
        low_offsets[(time_index[i] & _DIGIT_MASK) + 1] += 1
        high_offsets[(time_index[i] >> _DIGIT_BITS & _DIGIT_MASK) + 1] += 1
        bounds[np.uint32(path[i] + 1)] += 1
    for digit in range(1, len(low_offsets)):
        low_offsets[digit] += low_offsets[digit - 1]
        high_offsets[digit] += high_offsets[digit - 1]
    for i in range(len(path)):
        _append_to_bucket(
            keys,
            low_offsets,
            time_index[i] & _DIGIT_MASK,
            np.int64(path[i]) << _PATH_SHIFT | time_index[i] << _INDEX_BITS | i,
        )
    for key in keys:
        _append_to_bucket(scratch, high_offsets, key >> (_INDEX_BITS + _DIGIT_BITS) & _DIGIT_MASK, key)
    next_indices = scratch[len(keys) :]
    next_indices[0] = 0
    for i in range(1, len(bounds)):
        bounds[i] += bounds[i - 1]
        next_indices[i] = bounds[i]
    for i in range(len(keys)):
        _append_to_bucket(keys, next_indices, scratch[i] >> _PATH_SHIFT, scratch[i])


@inline
def _append_to_bucket(keys: Array, next_indices: Array, digit: int, key: int) -> None:
    """Write `key` at the next free index of the bucket for `digit`."""
    write_index = next_indices[np.uint64(digit)]
    next_indices[np.uint64(digit)] = write_index + 1
    keys[np.uint64(write_index)] = key


def build_timeline(jumps: Jumps, order: JumpOrder, paths: slice, starts: Array, source: Array) -> Timeline:
    """Build the timeline of `paths`.

    `starts` (paths, link inputs) holds the link inputs at the baselines, and `source` (columns,) each column's
    feature.
    """
    bounds = order.bounds[paths.start : paths.stop + 1]
    max_entries = bounds[-1] - bounds[0] + len(starts)
    # Each link input is contiguous, since NumPy is slow on a short inner axis.
    link_inputs = np.empty((starts.shape[1], max_entries))
    column, last = np.empty((2, max_entries), np.int32)
    entry_bounds = np.empty_like(bounds)
    sorted_jumps = _SortedJumps(
        *_gather_jumps(jumps.column, jumps.output, jumps.amount, order.keys[bounds[0] : bounds[-1]])
    )
    _fill_timeline(
        sorted_jumps, source, JumpOrder(order.keys, bounds), starts, Timeline(link_inputs, column, last, entry_bounds)
    )
    entry_count = entry_bounds[-1]
    return Timeline(link_inputs[:, :entry_count].T, column[:entry_count], last[:entry_count], entry_bounds)


class _SortedJumps(NamedTuple):
    """A range of jumps in sorted order."""

    column: Array
    output: Array
    amount: Array  # (leaf outputs, jumps)


@kernel(strided=["amount"])
def _gather_jumps(column: Array, output: Array, amount: Array, keys: Array) -> tuple[Array, Array, Array]:
    """Gather the jumps indexed by `keys`. Separate simple loops let the CPU overlap the cache misses."""
    n = len(keys)
    sorted_jumps = _SortedJumps(np.empty(n, np.int32), np.empty(n, np.int32), np.empty((amount.shape[1], n)))
    for i in range(n):
        sorted_jumps.column[i] = column[keys[i] & _INDEX_MASK]
        sorted_jumps.output[i] = output[keys[i] & _INDEX_MASK]
    for k in range(amount.shape[1]):
        for i in range(n):
            sorted_jumps.amount[k, i] = amount[keys[i] & _INDEX_MASK, k]
    return sorted_jumps.column, sorted_jumps.output, sorted_jumps.amount


@kernel()
def _fill_timeline(
    sorted_jumps: _SortedJumps, source: Array, order: JumpOrder, starts: Array, timeline: Timeline
) -> None:
    """Fill `timeline`, whose `link_inputs` are transposed to (link inputs, entries)."""
    sums = np.empty(starts.shape[1])
    link_input = np.empty(starts.shape[1])
    timeline.bounds[0] = 0
    for path in range(len(starts)):
        # Slice assignment would take a second to compile, for the formatting of its error message.
        for k in range(len(sums)):
            sums[k] = link_input[k] = starts[path, k]
        # Constant counts let the compiler eliminate the loops over outputs.
        if len(link_input) == 1:
            _append_path_entries(
                sorted_jumps, source, order, path, sums, link_input, timeline, np.int64(1), np.int64(1)
            )
        else:
            _append_path_entries(
                sorted_jumps, source, order, path, sums, link_input, timeline, len(link_input), len(sorted_jumps.amount)
            )


@inline
def _append_path_entries(
    sorted_jumps: _SortedJumps,
    source: Array,
    order: JumpOrder,
    path: int,
    sums: Array,
    link_input: Array,
    timeline: Timeline,
    input_count: int,
    output_count: int,
) -> None:
    """Append the entries of `path` to `timeline`.

    `sums` and `link_input` (link inputs,) start at the baseline's values. `sums` is the running sum, and
    `link_input` is the same with rounding errors of zero removed.
    """
    entry = timeline.bounds[path]
    max_magnitude = 0.0
    for k in range(input_count):
        timeline.link_inputs[k, entry] = link_input[k]
        max_magnitude = max(max_magnitude, abs(link_input[k]))
    timeline.column[entry] = START_COLUMN
    timeline.last[entry] = order.bounds[path]
    first = order.bounds[0]
    previous_time = -1
    previous_feature = -1
    tied = np.int64(0)
    # A branch on whether a jump starts a new entry is unpredictable, so every jump overwrites its entry instead.
    for i in range(order.bounds[path], order.bounds[path + 1]):
        key = order.keys[np.uint64(i)]
        jump = np.uint64(i - first)
        is_new_entry = np.int64(key >> _INDEX_BITS != previous_time)
        column = sorted_jumps.column[jump]
        jump_feature = source[np.uint32(column)]
        tied = (tied | -np.int64(jump_feature != previous_feature)) & (is_new_entry - 1)
        previous_time = key >> _INDEX_BITS
        previous_feature = jump_feature
        entry += is_new_entry
        for k in range(output_count):
            input_index = np.uint32(sorted_jumps.output[jump] + k if input_count > 1 else 0)
            total = sums[input_index] + sorted_jumps.amount[k, jump]
            sums[input_index] = total
            max_magnitude = max(max_magnitude, abs(total))
            link_input[input_index] = 0.0 if abs(total) < ZERO_RTOL * max_magnitude else total
        write_index = np.uint64(entry)
        for k in range(input_count):
            timeline.link_inputs[k, write_index] = link_input[k]
        timeline.last[write_index] = i + 1
        timeline.column[write_index] = TIED_COLUMN & tied | column & ~tied
    timeline.bounds[path + 1] = entry + 1


@kernel(strided=["before", "after"], _nrt=False)
def accumulate_untied_jumps(
    columns: Array, bounds: Array, before: Array, after: Array, row: Array, weight: Array, values: Array
) -> None:
    """Add each change of the link's output that a single feature causes to `values` (rows, outputs, columns).

    `columns` and `bounds` are those of a `Timeline`. `before` and `after` (entries - 1, outputs) omit its first entry.
    `row` and `weight` have shape (paths,).
    """
    for path in range(len(row)):
        path_weight = weight[path]
        for k in range(after.shape[1]):
            output_values = values[row[path], k]
            for entry in range(np.uint32(bounds[path]), np.uint32(bounds[path + 1] - 1)):
                column = columns[entry + 1]
                if column >= 0:
                    output_values[column] += path_weight * (after[entry, k] - before[entry, k])
