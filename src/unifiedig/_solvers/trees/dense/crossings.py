"""The endpoints of blocks of paths, and the times at which a block crosses each distinct split."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array, Paths
from unifiedig._ir.paths import MIDPOINT, TIME_STEPS
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import (
    BLOCK_LANES,
    LANES,
    Vector,
    allocate_aligned,
    load,
    load_block,
    pack_mask,
    store,
    where,
)
from unifiedig._solvers.trees.crossing_time import TIME_ROUNDING_OFFSET, is_midpoint_switch, to_time_index
from unifiedig._solvers.trees.dense.packed_time import NEVER, TIME_SHIFT
from unifiedig._solvers.trees.nodes import compute_left_mask

_LANE_BITS = (1 << np.arange(BLOCK_LANES)).astype(np.int32)
#: The rows of `Crossings.lines`. A path crosses a threshold at ``(threshold - fixed value) * slope + intercept``.
_SLOPE, _INTERCEPT = range(2)
#: The time to prepare a fixed endpoint, relative to that of one block.
_FIXED_ENDPOINT_COST = 0.2
#: With fewer paths, or with a third of the lanes idle, the other kernels are faster.
_MIN_PATHS = 2 * BLOCK_LANES
_MIN_VARYING_ENDPOINTS = BLOCK_LANES * 2 // 3


class Tests(NamedTuple):
    """The distinct splits of some trees."""

    records: Array  # of `NODE_DTYPE`, whose `column` is an index into `columns`
    columns: Array  # the input columns that the tests read
    category_words: Array


class Endpoints(NamedTuple):
    """The rows or the baselines, padded to whole blocks."""

    size: int  # without the padding
    values: Array  # (test columns, padded size)
    switch_codes: Array  # from `Paths.compute_switch_codes`, with the same shape
    weights: Array  # (padded size,)
    left_lanes: Array  # (blocks, tests) a bit for each endpoint that goes left


class EndpointPairs(NamedTuple):
    """The paths between each of the `fixed` endpoints and each of the `varying` ones."""

    fixed: Endpoints
    varying: Endpoints
    is_row_fixed: bool


class Crossings(NamedTuple):
    """Buffers for one block."""

    lines: Array  # (test columns, 2, BLOCK_LANES)
    #: (tests * BLOCK_LANES,) Packed times without feature bits. A path that does not cross stays on the side of the
    #: fixed endpoint, so its time is `NEVER` if the baseline is fixed, and ``-NEVER`` if the row is.
    times: Array


def allocate_crossings(tests: Tests) -> Crossings:
    return Crossings(
        allocate_aligned((len(tests.columns), 2, BLOCK_LANES), float),
        allocate_aligned((len(tests.records) * BLOCK_LANES,), np.int32),
    )


def can_fill_blocks(paths: Paths) -> bool:
    """Return whether `paths` share their baselines, and are enough to repay a dense kernel's fixed cost."""
    varying_count = max(paths.n_rows, paths.baselines_per_row)
    return not paths.paired and paths.path_count >= _MIN_PATHS and varying_count >= _MIN_VARYING_ENDPOINTS


def pair_endpoints(tests: Tests, paths: Paths, switch_codes: tuple[Array, Array]) -> EndpointPairs:
    """Fix the rows or the baselines of `paths`, whichever leaves fewer idle lanes. `paths` must not be paired."""
    weights = np.ones(len(paths.weights)) if paths.per_path else paths.weights
    rows = build_endpoints(tests, paths.rows, switch_codes[0], np.ones(paths.n_rows))
    baselines = build_endpoints(tests, paths.baselines, switch_codes[1], weights)
    choices = EndpointPairs(baselines, rows, False), EndpointPairs(rows, baselines, True)
    return min(choices, key=lambda pairs: pairs.fixed.size * (len(pairs.varying.left_lanes) + _FIXED_ENDPOINT_COST))


def build_endpoints(tests: Tests, points: Array, switch_codes: Array, weights: Array) -> Endpoints:
    """Transpose and pad `points` and `switch_codes` (endpoints, columns), and apply `tests` to them."""
    size = len(weights)
    block_count = -(-size // BLOCK_LANES)
    shape = len(tests.columns), block_count * BLOCK_LANES
    left_lanes = np.empty((block_count, len(tests.records)), np.int32)
    endpoints = Endpoints(size, np.zeros(shape), np.zeros(shape, np.int8), np.zeros(shape[1]), left_lanes)
    endpoints.values[:, :size] = points.T[tests.columns]
    endpoints.switch_codes[:, :size] = switch_codes.T[tests.columns]
    endpoints.weights[:size] = weights
    _fill_left_lanes(tests, endpoints)
    return endpoints


@kernel(_nrt=False)
def _fill_left_lanes(tests: Tests, endpoints: Endpoints) -> None:
    """Fill `endpoints.left_lanes`. The bits of the padding are undefined."""
    for block in range(len(endpoints.left_lanes)):
        first = block * BLOCK_LANES
        for index in range(len(tests.records)):
            test = tests.records[index]
            offset = test.column * len(endpoints.weights) + first
            bits = 0
            for lane in range(0, min(BLOCK_LANES, endpoints.size - first), LANES):
                values = load(endpoints.values, offset + lane)
                bits |= pack_mask(compute_left_mask(tests.category_words, test, values)) << lane
            endpoints.left_lanes[block, index] = bits


@inline
def unpack_lanes(bits: int) -> Vector:
    """Return the mask of a block's lanes whose bit is set in `bits`."""
    return load_block(_LANE_BITS, 0) & bits != 0


@inline
def is_left_early(pairs: EndpointPairs, index: int, test: int) -> int:
    """Return 1 if the paths of the fixed endpoint `index` cross `test` from the left, and otherwise 0."""
    left_lanes = pairs.fixed.left_lanes[np.uint64(index // BLOCK_LANES), np.uint64(test)]
    return (left_lanes >> index % BLOCK_LANES & 1) ^ pairs.is_row_fixed


@inline
def fill_crossings(tests: Tests, pairs: EndpointPairs, index: int, block: int, crossings: Crossings) -> None:
    """Fill `crossings` for the paths between the fixed endpoint `index` and a block of the varying ones."""
    fixed = pairs.fixed
    varying = pairs.varying
    lines = crossings.lines
    signed_steps = -TIME_STEPS if pairs.is_row_fixed else TIME_STEPS
    fixed_time = TIME_STEPS * pairs.is_row_fixed + TIME_ROUNDING_OFFSET
    for column in range(len(lines)):
        for lane in range(0, BLOCK_LANES, LANES):
            source = column * len(varying.weights) + block * BLOCK_LANES + lane
            slope = signed_steps / (load(varying.values, source) - fixed.values[column, index])
            is_switch = is_midpoint_switch(load(varying.switch_codes, source), fixed.switch_codes[column, index])
            store(lines[column, _SLOPE], lane, where(is_switch, 0.0, slope))
            store(lines[column, _INTERCEPT], lane, where(is_switch, float(MIDPOINT), fixed_time))

    never = np.int32(-NEVER if pairs.is_row_fixed else NEVER)
    valid_lanes = (1 << min(BLOCK_LANES, varying.size - block * BLOCK_LANES)) - 1
    left_lanes = varying.left_lanes[block]
    for test_index in range(len(tests.records)):
        test = tests.records[test_index]
        is_fixed_left = is_left_early(pairs, index, test_index) ^ pairs.is_row_fixed
        crossing_lanes = (left_lanes[test_index] ^ -is_fixed_left) & valid_lanes
        crosses = unpack_lanes(crossing_lanes)
        if test.n_words:
            times = where(crosses, np.int32(0), never)
        else:
            line = lines[test.column]
            distance = test.threshold - fixed.values[test.column, np.uint64(index)]
            # A missing value or an infinite threshold is crossed at the midpoint, where the slope is zero.
            elapsed = load_block(line[_SLOPE], 0) * (distance if abs(distance) < np.inf else 0.0)
            time_index = to_time_index(elapsed + load_block(line[_INTERCEPT], 0))
            times = where(crosses, time_index - MIDPOINT << TIME_SHIFT, never)
        store(crossings.times, test_index * BLOCK_LANES, times)
