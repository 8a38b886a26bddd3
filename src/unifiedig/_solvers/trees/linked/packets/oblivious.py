"""Add the jumps of oblivious trees to the events of a packet.

The tests that a tree depends on are its *inputs* (the slots of `oblivious.packet`), and a set of them is a bitmask.
"""

from typing import NamedTuple

import numpy as np
from numba.types import Record

from unifiedig._ir import Array
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import (
    WIDE_LANES,
    allocate_aligned,
    count_trailing_zeros,
    load_wide,
    pack_mask,
    store,
    where,
)
from unifiedig._solvers.trees.linked.packets.crossings import (
    PACKET_SIZE,
    Crossings,
    Endpoints,
    fill_conditions,
    rank_crossings,
)
from unifiedig._solvers.trees.linked.packets.events import (
    MAX_EVENT_PLAYERS,
    NEVER_CROSSED,
    EventSums,
    append_term,
    clear_event_sums,
    load_crossing,
    unpack_lane_mask,
)
from unifiedig._solvers.trees.linked.packets.splits import SplitTable, build_split_table
from unifiedig._solvers.trees.oblivious.hashes import find_bin_offset
from unifiedig._solvers.trees.oblivious.packet import PackedTrees
from unifiedig._solvers.trees.oblivious.trees import ObliviousTrees

#: The maximum number of bits of a tree's levels and inputs. Masks are int16, and tables have an entry for each mask.
MAX_INPUT_BITS = 14
#: A truth table has a bit for each subset of a combination's tests, and is an int64.
MAX_COMBINATION_SIZE = 6
#: A player's code is its index in the event.
OBLIVIOUS_PLAYER_CODES = np.arange(MAX_EVENT_PLAYERS, dtype=np.int16)
#: `test` indexes the `SplitTable`, and `column` its columns.
_TEST_DTYPE = np.dtype([(name, "i8") for name in ("test", "column", "missing_condition")])
#: The lane masks of each test: its result is 1 at the baseline; the row has another result.
_MASK_COUNT = 2
_STARTS_RIGHT, _CROSSES = range(_MASK_COUNT)
#: The vectors of each input: its rank, its player's index, the inputs that have crossed before its event and after
#: it, and the leaves before and after it.
_FIELD_COUNT = 6
_RANK, _PLAYER, _CROSSED_BEFORE, _CROSSED_AFTER, _LEAF_BEFORE, _LEAF_AFTER = range(_FIELD_COUNT)
_INPUT_SIZE = _FIELD_COUNT * PACKET_SIZE
_COALITION_DTYPE = np.dtype([("value", "f8"), ("crossed", "u2"), ("leaf", "u2"), ("players", "u4")])


class ObliviousModel(NamedTuple):
    packed: PackedTrees  # the members of its combinations index `member_tests`
    tests: Array  # records of `_TEST_DTYPE`
    member_tests: Array  # (members,) the tests that combinations read
    comparisons: Array  # (comparisons, 3) the distinct (combination, statistic, rank) of the lookups, sorted
    comparison_bounds: Array  # (combinations + 1,)
    lookup_comparisons: Array  # (lookups,)


class ObliviousWorkspace(NamedTuple):
    test_masks: Array  # (tests, _MASK_COUNT)
    results: Array  # (2, members, lanes) int32: at the baseline and at the row
    #: (comparisons, lanes) Bit s is the result after the subset s of the combination's tests has crossed.
    truth_tables: Array
    start_sums: Array  # (outputs, lanes) the sum of the leaves at the baseline
    # Buffers for the current tree.
    start: Array  # (lanes,) int16: the inputs whose result is 1 at the baseline
    input_indices: Array  # (bits,) the index of the input at each bit position
    inputs: Array  # (inputs, _FIELD_COUNT, lanes) int16
    subsets: Array  # (lookups, masks) the subset of each lookup's combination that a mask of inputs contains
    coalitions: Array  # records of `_COALITION_DTYPE` for the players of one tie


def build_oblivious_model(trees: ObliviousTrees) -> tuple[ObliviousModel, SplitTable]:
    packed = trees._packed
    source = np.arange(trees.n_inputs) if trees.source is None else trees.source
    splits, test, column = build_split_table(
        trees.column, trees.effective_threshold, trees.threshold, trees.is_hash.astype(int), source
    )
    tests = np.zeros(len(test), _TEST_DTYPE)
    tests["test"] = test
    tests["column"] = splits.columns["last_test"].searchsorted(test)
    tests["missing_condition"] = column["missing_condition"]

    member_tests, members = np.unique(packed.statistics.members, return_inverse=True)
    statistics = packed.statistics._replace(members=members.astype(np.int32))
    lookups = np.column_stack([packed.lookups[name] for name in ("combination", "statistic", "rank")])
    comparisons, lookup_comparisons = np.unique(lookups, axis=0, return_inverse=True)
    comparison_bounds = comparisons[:, 0].searchsorted(np.arange(len(statistics.combinations) + 1))
    model = ObliviousModel(
        packed._replace(statistics=statistics), tests, member_tests, comparisons, comparison_bounds, lookup_comparisons
    )
    return model, splits


def allocate_oblivious_workspace(model: ObliviousModel) -> ObliviousWorkspace:
    return ObliviousWorkspace(
        np.empty((len(model.tests), _MASK_COUNT), np.int64),
        np.empty((2, len(model.member_tests), PACKET_SIZE), np.int32),
        np.empty((len(model.comparisons), PACKET_SIZE), np.int64),
        np.empty((model.packed.value.shape[1], PACKET_SIZE)),
        allocate_aligned((PACKET_SIZE,), np.int16),
        np.empty(MAX_INPUT_BITS, np.uint8),
        allocate_aligned((MAX_INPUT_BITS, _FIELD_COUNT, PACKET_SIZE), np.int16),
        np.empty((MAX_INPUT_BITS, 1 << MAX_INPUT_BITS), np.uint8),
        np.empty(1 << MAX_INPUT_BITS, _COALITION_DTYPE),
    )


@kernel(_nrt=False)
def sum_oblivious_trees(
    model: ObliviousModel,
    workspace: ObliviousWorkspace,
    splits: SplitTable,
    endpoints: Endpoints,
    first_path: int,
    crossings: Crossings,
    sums: EventSums,
) -> None:
    """Fill `crossings` and `sums` for the packet that starts at `first_path`."""
    packed = model.packed
    lane_count = min(PACKET_SIZE, len(endpoints.indices) - first_path)
    fill_conditions(splits, endpoints, first_path, crossings)
    _evaluate_tests(model, workspace, endpoints, first_path, crossings)
    _fill_truth_tables(model, workspace, lane_count)
    rank_crossings(splits, endpoints, first_path, crossings)
    clear_event_sums(crossings, sums)

    for i in range(workspace.start_sums.size):
        workspace.start_sums.flat[i] = 0.0
    for tree in packed.trees:
        _load_tree(model, workspace, tree, crossings)
        _fill_subsets(packed, workspace.subsets, tree)
        _add_start_leaves(model, workspace, tree, lane_count)
        for i in range(tree.n_slots):
            untied, tied = _group_inputs(packed, workspace, tree, i)
            _add_jumps(model, workspace, tree, workspace.inputs[i], untied, sums)
            while tied:
                _add_tie(model, workspace, tree, i, np.uint64(count_trailing_zeros(tied)), sums)
                tied &= tied - 1
    for k in range(len(sums.amounts)):
        for lane in range(lane_count):
            sums.amounts[k, lane, 0] = workspace.start_sums[k, lane]


@inline
def _evaluate_tests(
    model: ObliviousModel, workspace: ObliviousWorkspace, endpoints: Endpoints, first_path: int, crossings: Crossings
) -> None:
    """Fill the workspace's `test_masks` and `results`, and `crossings.is_crossed`."""
    lane_count = min(PACKET_SIZE, len(endpoints.indices) - first_path)
    for i in range(len(model.tests)):
        test = model.tests[i]
        missing_left = -np.int64(model.packed.tests[i].missing_left)
        starts_left = (
            crossings.conditions[test.test, 0] | crossings.conditions[test.missing_condition, 0] & missing_left
        )
        ends_left = crossings.conditions[test.test, 1] | crossings.conditions[test.missing_condition, 1] & missing_left
        workspace.test_masks[i, _STARTS_RIGHT] = ~starts_left
        workspace.test_masks[i, _CROSSES] = 0 if model.packed.tests[i].is_hash else starts_left ^ ends_left
    for result in range(len(model.member_tests)):
        i = model.member_tests[result]
        for lane in range(lane_count):
            start = workspace.test_masks[i, _STARTS_RIGHT] >> lane & 1
            end = start ^ workspace.test_masks[i, _CROSSES] >> lane & 1
            if model.packed.tests[i].is_hash:
                start = np.int64(endpoints.values[model.tests[i].column, endpoints.indices[first_path + lane, 0]])
                end = np.int64(endpoints.values[model.tests[i].column, endpoints.indices[first_path + lane, 1]])
                workspace.test_masks[i, _CROSSES] |= np.int64(start != end) << lane
            workspace.results[0, result, lane] = start
            workspace.results[1, result, lane] = end
    for i in range(len(model.tests)):
        crossings.is_crossed[model.tests[i].test] |= workspace.test_masks[i, _CROSSES]


@inline
def _fill_truth_tables(model: ObliviousModel, workspace: ObliviousWorkspace, lane_count: int) -> None:
    """Fill `workspace.truth_tables` for each subset of a combination's tests, in the lanes that cross them all."""
    for i in range(workspace.truth_tables.size):
        workspace.truth_tables.flat[i] = 0
    statistics = model.packed.statistics
    for index in range(len(statistics.combinations)):
        combination = statistics.combinations[index]
        for subset in range(1 << combination.size):
            lanes = np.int64(np.uint64(-1) >> np.uint64(PACKET_SIZE - lane_count))
            for j in range(combination.size):
                if subset >> j & 1:
                    lanes &= workspace.test_masks[
                        model.member_tests[statistics.members[combination.first_member + j]], _CROSSES
                    ]
            while lanes:
                lane = np.uint64(count_trailing_zeros(lanes))
                lanes &= lanes - 1
                bin_offset = find_bin_offset(statistics, index, workspace.results, lane, subset)
                for i in range(
                    np.uint64(model.comparison_bounds[index]), np.uint64(model.comparison_bounds[index + 1])
                ):
                    is_set = statistics.bins[np.uint64(bin_offset + model.comparisons[i, 1])] > model.comparisons[i, 2]
                    workspace.truth_tables[i, lane] |= np.int64(is_set) << subset


@inline
def _load_tree(model: ObliviousModel, workspace: ObliviousWorkspace, tree: Record, crossings: Crossings) -> None:
    """Fill `workspace.start`, and the rank and the player of each of `workspace.inputs`."""
    for i in range(tree.n_slots):
        workspace.input_indices[count_trailing_zeros(model.packed.slots[tree.first_slot + i].bit)] = i
    for lane in range(0, PACKET_SIZE, WIDE_LANES):
        start = load_wide(workspace.start, lane) & 0
        for i in range(tree.n_slots):
            slot = model.packed.slots[np.uint32(tree.first_slot + i)]
            masks = workspace.test_masks[np.uint32(slot.test)]
            rank, player = load_crossing(crossings, model.tests[np.uint32(slot.test)].test, masks[_CROSSES], lane)
            store(workspace.inputs, (i * _FIELD_COUNT + _RANK) * PACKET_SIZE + lane, rank)
            store(workspace.inputs, (i * _FIELD_COUNT + _PLAYER) * PACKET_SIZE + lane, player)
            start = start | where(unpack_lane_mask(masks[_STARTS_RIGHT], lane), np.int16(slot.bit), 0)
        store(workspace.start, lane, start)


@inline
def _fill_subsets(packed: PackedTrees, subsets: Array, tree: Record) -> None:
    for i in range(tree.n_lookups):
        lookup = packed.lookups[tree.first_lookup + i]
        subsets[i, 0] = 0
        bit = 1
        while bit <= packed.slots[tree.first_slot + tree.n_slots - 1].bit:
            members = np.int64(0)
            for j in range(packed.statistics.combinations[lookup.combination].size):
                members |= np.int64(packed.member_bits[lookup.first_member + j] == bit) << j
            for mask in range(bit):
                subsets[i, bit + mask] = subsets[i, mask] | members
            bit *= 2


@inline
def _add_start_leaves(model: ObliviousModel, workspace: ObliviousWorkspace, tree: Record, lane_count: int) -> None:
    leaves = workspace.inputs[0, _LEAF_BEFORE]
    for lane in range(0, PACKET_SIZE, WIDE_LANES):
        store(leaves, lane, load_wide(workspace.start, lane) & tree.leaf_bits)
    for i in range(np.uint32(tree.first_lookup), np.uint32(tree.first_lookup + tree.n_lookups)):
        truth_table = workspace.truth_tables[model.lookup_comparisons[i]]
        level = count_trailing_zeros(model.packed.lookups[i].bit)
        for lane in range(lane_count):
            leaves[lane] |= (truth_table[lane] & 1) << level
    values = model.packed.value[tree.first_leaf :]
    for k in range(values.shape[1]):
        for lane in range(lane_count):
            workspace.start_sums[k, lane] += values[np.uint16(leaves[lane]), k]


@inline
def _group_inputs(packed: PackedTrees, workspace: ObliviousWorkspace, tree: Record, index: int) -> tuple[int, int]:
    """Fill the remaining fields of ``workspace.inputs[index]``, without the leaf bits of lookups.

    Return two masks of the lanes in which it is the first input of its event: with one player, and with several.
    """
    inputs = workspace.inputs
    slot = packed.slots[np.uint32(tree.first_slot + index)]
    first = single = 0
    for lane in range(0, PACKET_SIZE, WIDE_LANES):
        offset = index * _INPUT_SIZE + lane
        rank = load_wide(inputs, offset + _RANK * PACKET_SIZE)
        before = crossing = rank & 0
        for i in range(tree.n_slots):
            bit = np.int16(packed.slots[np.uint32(tree.first_slot + i)].bit)
            other_rank = load_wide(inputs, i * _INPUT_SIZE + _RANK * PACKET_SIZE + lane)
            before = before | where(other_rank < rank, bit, 0)
            crossing = crossing | where(other_rank == rank, bit, 0)
        start = load_wide(workspace.start, lane)
        store(inputs, offset + _CROSSED_BEFORE * PACKET_SIZE, before)
        store(inputs, offset + _CROSSED_AFTER * PACKET_SIZE, before | crossing)
        store(inputs, offset + _LEAF_BEFORE * PACKET_SIZE, (start ^ before) & tree.leaf_bits)
        store(inputs, offset + _LEAF_AFTER * PACKET_SIZE, (start ^ before ^ crossing) & tree.leaf_bits)
        first |= pack_mask((rank != NEVER_CROSSED) & (crossing & slot.bit - 1 == 0)) << lane
        single |= pack_mask(crossing & ~slot.feature_mask == 0) << lane
    return first & single, first & ~single


@inline
def _add_jumps(
    model: ObliviousModel, workspace: ObliviousWorkspace, tree: Record, event: Array, lanes: int, sums: EventSums
) -> None:
    """Add the jump at `event` (_FIELD_COUNT, lanes) to its only player in this tree, for each of `lanes`."""
    for i in range(tree.n_lookups):
        truth_table = workspace.truth_tables[np.uint64(model.lookup_comparisons[np.uint32(tree.first_lookup + i)])]
        level = count_trailing_zeros(model.packed.lookups[np.uint32(tree.first_lookup + i)].bit)
        subsets = workspace.subsets[i]
        remaining = lanes
        while remaining:
            lane = np.uint64(count_trailing_zeros(remaining))
            remaining &= remaining - 1
            results = truth_table[lane]
            event[_LEAF_BEFORE, lane] |= (results >> subsets[np.uint16(event[_CROSSED_BEFORE, lane])] & 1) << level
            event[_LEAF_AFTER, lane] |= (results >> subsets[np.uint16(event[_CROSSED_AFTER, lane])] & 1) << level
    values = model.packed.value[tree.first_leaf :]
    for k in range(values.shape[1]):
        amounts = sums.amounts[k]
        remaining = lanes
        while remaining:
            lane = np.uint64(count_trailing_zeros(remaining))
            remaining &= remaining - 1
            jump = values[np.uint16(event[_LEAF_AFTER, lane]), k] - values[np.uint16(event[_LEAF_BEFORE, lane]), k]
            amounts[lane, np.uint64(event[_RANK, lane] + event[_PLAYER, lane])] += jump


@inline
def _list_coalitions(
    packed: PackedTrees, workspace: ObliviousWorkspace, tree: Record, index: int, lane: int, sums: EventSums
) -> int:
    """Fill `workspace.coalitions` for the tie whose first input is `index`, without lookups. Return their number."""
    coalitions = workspace.coalitions
    event = workspace.inputs[index]
    crossing = np.int64(event[_CROSSED_AFTER, lane] ^ event[_CROSSED_BEFORE, lane])
    coalitions[0].crossed = event[_CROSSED_BEFORE, lane]
    coalitions[0].leaf = (workspace.start[lane] ^ event[_CROSSED_BEFORE, lane]) & tree.leaf_bits
    coalitions[0].players = 0
    count = 1
    while crossing:
        i = np.int64(workspace.input_indices[count_trailing_zeros(crossing)])
        player_inputs = crossing & packed.slots[np.uint32(tree.first_slot + i)].feature_mask
        crossing ^= player_inputs
        player = workspace.inputs[np.uint64(i), _PLAYER, lane]
        sums.is_in_term[lane, np.uint64(event[_RANK, lane] + player)] = 1
        j = 0
        while j < count:
            without = coalitions[np.uint64(j)]
            including = coalitions[np.uint64(count + j)]
            including.crossed = without.crossed | player_inputs
            including.leaf = without.leaf ^ player_inputs & tree.leaf_bits
            including.players = without.players | 1 << player
            j += 1
        count *= 2
    return count


@inline
def _add_tie(
    model: ObliviousModel, workspace: ObliviousWorkspace, tree: Record, index: int, lane: int, sums: EventSums
) -> None:
    """Add the tree's value at a tie as a polynomial in its players, whose coefficients are the Möbius transform."""
    coalitions = workspace.coalitions
    count = _list_coalitions(model.packed, workspace, tree, index, lane, sums)
    for i in range(tree.n_lookups):
        results = workspace.truth_tables[np.uint64(model.lookup_comparisons[np.uint32(tree.first_lookup + i)]), lane]
        level = count_trailing_zeros(model.packed.lookups[np.uint32(tree.first_lookup + i)].bit)
        for j in range(count):
            coalitions[j].leaf |= (results >> workspace.subsets[i, coalitions[j].crossed] & 1) << level

    rank = np.int64(workspace.inputs[index, _RANK, lane])
    values = model.packed.value[tree.first_leaf :]
    for k in range(values.shape[1]):
        for j in range(count):
            coalitions[j].value = values[coalitions[j].leaf, k]
        player = 1
        while player < count:
            j = player
            while j < count:
                coalitions[np.uint64(j)].value -= coalitions[np.uint64(j - player)].value
                j = j + 1 | player
            player *= 2
        for j in range(1, count):
            players = np.int64(coalitions[j].players)
            if j & j - 1:
                append_term(sums, lane, rank, players, np.int64(0), k, coalitions[j].value)
            else:
                sums.amounts[k, lane, np.uint64(rank + count_trailing_zeros(players))] += coalitions[j].value
