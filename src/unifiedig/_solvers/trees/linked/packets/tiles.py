"""List the link's inputs along the paths of packets: after each event, and for each coalition of a tie's players."""

from typing import NamedTuple

import numpy as np
from numba.types import Record

from unifiedig._ir import Array
from unifiedig._ir.memory import CACHE_ELEMENTS, compute_batch_size
from unifiedig._numba.kernels import inline, kernel
from unifiedig._numba.simd import (
    LANE_NUMBERS,
    LANES,
    allocate_aligned,
    count_bits,
    count_lanes,
    count_trailing_zeros,
    load,
    store,
    store_compressed,
    where,
)
from unifiedig._solvers.shapley import MAX_EXACT_PLAYERS
from unifiedig._solvers.trees.linked.packets.crossings import Crossings
from unifiedig._solvers.trees.linked.packets.events import MAX_EVENT_PLAYERS, NO_TERM, EventSums
from unifiedig._solvers.trees.linked.timeline import START_COLUMN, TIED_COLUMN, ZERO_RTOL

#: A tie ends at `entry`. `players` is the mask of the players of the event `rank` that affect an output, which the tie
#: indexes from zero. Its coalitions start at `first_coalition`, and are indexed by the mask of their members.
#: A tie of more than `MAX_EXACT_PLAYERS` players has no coalitions in the tile.
TIE_DTYPE = np.dtype(
    [("players", "u4"), ("null_players", "u4"), ("features", "i4", MAX_EVENT_PLAYERS)]
    + [(name, "i4") for name in ("path", "entry", "rank", "player_count", "first_coalition", "coalition_count")]
)
#: The lanes of one vector are the coalitions of the first `_VECTOR_PLAYERS` players.
_VECTOR_PLAYERS = LANES.bit_length() - 1
#: 1.0 at [present, absent, coalition] if the coalition has all players of `present` and none of `absent`.
_INDICATORS = (
    (LANE_NUMBERS | LANE_NUMBERS[:, None, None] == LANE_NUMBERS) & (LANE_NUMBERS & LANE_NUMBERS[:, None] == 0)
).astype(float)
_SIGNS = np.array([1.0, -1.0])


class Tile(NamedTuple):
    """The link inputs of consecutive paths. `entries` and `column` are those of a `Timeline`."""

    entries: Array  # (link inputs, entries + LANES)
    column: Array  # (entries,)
    coalitions: Array  # (link inputs, coalitions); a tie has at least `LANES`
    ties: Array  # records of `TIE_DTYPE`
    #: (paths + 1,) The index of each path's first entry. A path that is left to the general solver has none.
    bounds: Array
    active_slots: Array  # (slots + LANES,) int32 scratch buffer


class TileSize(NamedTuple):
    path_count: int
    entry_count: int
    coalition_count: int
    tie_count: int


def allocate_tile(test_count: int, input_count: int, path_count: int) -> Tile:
    capacity = compute_batch_size(input_count, CACHE_ELEMENTS)
    entry_capacity = max(capacity, test_count + 1)
    coalition_capacity = max(capacity, 4 << MAX_EXACT_PLAYERS)
    return Tile(
        np.empty((input_count, entry_capacity + LANES)),
        np.empty(entry_capacity, np.int32),
        allocate_aligned((input_count, coalition_capacity), float),
        np.empty(coalition_capacity // LANES, TIE_DTYPE),
        np.zeros(path_count + 1, np.int64),
        np.empty(test_count + 1 + LANES, np.int32),
    )


@kernel(_nrt=False)
def append_paths(
    features: Array,
    bias: Array,
    crossings: Crossings,
    sums: EventSums,
    lanes: tuple[int, int],
    tile: Tile,
    size: TileSize,
) -> tuple[int, int, int, int]:
    """Append the paths in the range `lanes` to `tile` until it is full, and return the fields of its new size.

    `features` is `SplitTable.feature`. A path gets no entries if it has overflowed or does not fit in an empty tile.
    """
    for lane in range(np.uint64(lanes[0]), np.uint64(lanes[1])):
        new_size = size
        if not crossings.lanes[lane].has_overflow and sums.term_counts[lane] < sums.terms.shape[1]:
            new_size = _list_events(features, crossings, sums, lane, tile, size)
            if new_size.entry_count > size.entry_count:
                _fill_link_inputs(bias, sums, lane, tile, size, new_size)
            elif size.entry_count:
                break
        size = TileSize(size.path_count + 1, new_size.entry_count, new_size.coalition_count, new_size.tie_count)
        tile.bounds[size.path_count] = size.entry_count
    return size.path_count, size.entry_count, size.coalition_count, size.tie_count


@inline
def _list_events(
    features: Array, crossings: Crossings, sums: EventSums, lane: int, tile: Tile, size: TileSize
) -> TileSize:
    """Append the `column` and `ties` of the path in `lane` to `tile`, and return the new size.

    The slot of each entry is left in `tile.active_slots`. The size is unchanged if the path does not fit.
    """
    active_count = _list_active_slots(sums, lane, np.int64(crossings.lanes[lane].crossing_count), tile.active_slots)
    path, first_entry, coalition_count, tie_count = size
    if first_entry + active_count > len(tile.column):
        return size
    tile.column[first_entry] = START_COLUMN
    entry = first_entry + 1
    i = 1
    while i < active_count:
        slot = tile.active_slots[np.uint64(i)]
        rank = crossings.slots[lane, np.uint32(slot)].rank
        tile.active_slots[np.uint64(entry - first_entry)] = slot
        tile.column[np.uint64(entry)] = features[crossings.slots[lane, np.uint32(slot)].test]
        player_count = 1
        while (
            i + player_count < active_count
            and crossings.slots[lane, np.uint32(tile.active_slots[np.uint64(i + player_count)])].rank == rank
        ):
            player_count += 1
        if player_count > 1:
            count = max(1 << player_count, LANES) if player_count <= MAX_EXACT_PLAYERS else 0
            if coalition_count + count > tile.coalitions.shape[1] or tie_count == len(tile.ties):
                return size
            tile.column[entry] = TIED_COLUMN
            tie = tile.ties[tie_count]
            tie.path = path
            tie.entry = entry
            tie.rank = rank
            tie.player_count = player_count
            tie.first_coalition = coalition_count
            tie.coalition_count = count
            tie.players = 0
            for player in range(player_count):
                slot = tile.active_slots[i + player]
                tie.players |= 1 << slot - rank
                tie.features[player] = features[crossings.slots[lane, slot].test]
            tie.null_players = (1 << slot - rank) - 1 & ~tie.players
            coalition_count += count
            tie_count += 1
        entry += 1
        i += player_count
    return TileSize(path, entry, coalition_count, tie_count)


@inline
def _list_active_slots(sums: EventSums, lane: int, last_slot: int, active_slots: Array) -> int:
    """Fill `active_slots` with slot 0 and the slots that affect an output, and return their number."""
    active_count = 0
    for i in range(0, last_slot + 1, LANES):
        slots = load(LANE_NUMBERS, 0) + i
        offset = np.int64(lane) * sums.is_in_term.shape[1] + i
        is_active = (load(sums.is_in_term, offset) != 0) | (slots == 0)
        for k in range(len(sums.amounts)):
            is_active = is_active | (load(sums.amounts, k * sums.is_in_term.size + offset) != 0)
        is_active = is_active & (slots <= last_slot)
        store_compressed(active_slots, active_count, slots, is_active)
        active_count += count_lanes(is_active)
    return active_count


@inline
def _fill_link_inputs(bias: Array, sums: EventSums, lane: int, tile: Tile, first: TileSize, last: TileSize) -> None:
    """Fill the `entries` and `coalitions` of the path that `_list_events` appended to `tile` from `first` to `last`."""
    entry_count = last.entry_count - first.entry_count
    for k in range(len(bias)):
        for i in range(entry_count):
            tile.entries[k, np.uint64(first.entry_count + i)] = sums.amounts[k, lane, np.uint32(tile.active_slots[i])]
    max_magnitude = 0.0
    for i in range(first.tie_count, last.tie_count):
        if tile.ties[i].coalition_count:
            max_magnitude = max(max_magnitude, _fill_coefficients(sums, lane, tile.ties[i], tile.coalitions))
            _sum_coefficients(tile, tile.ties[i])
        else:
            _fill_total_change(sums, lane, tile.ties[i], tile.entries)
    for k in range(len(bias)):
        total = bias[k]
        for entry in range(np.uint64(first.entry_count), np.uint64(last.entry_count)):
            total += tile.entries[k, entry]
            tile.entries[k, entry] = total
            max_magnitude = max(max_magnitude, abs(total))

    tolerance = ZERO_RTOL * max_magnitude
    for k in range(len(bias)):
        _shift_inputs(tile.entries, k * tile.entries.shape[1] + first.entry_count, entry_count, 0.0, tolerance)
        for i in range(first.tie_count, last.tie_count):
            tie = tile.ties[i]
            if not tie.coalition_count:
                continue
            count = 1 << tie.player_count
            shift = tile.entries[k, tie.entry - 1] - tile.coalitions[k, tie.first_coalition]
            _shift_inputs(tile.coalitions, k * tile.coalitions.shape[1] + tie.first_coalition, count, shift, tolerance)
            tile.coalitions[k, tie.first_coalition] = tile.entries[k, tie.entry - 1]
            tile.coalitions[k, tie.first_coalition + count - 1] = tile.entries[k, tie.entry]


@inline
def _fill_total_change(sums: EventSums, lane: int, tie: Record, entries: Array) -> None:
    """Write the change from the empty to the full coalition of `tie` to its entry."""
    for k in range(len(entries)):
        entries[k, tie.entry] = 0.0
        players = np.int64(tie.players)
        while players:
            entries[k, tie.entry] += sums.amounts[k, lane, np.uint64(tie.rank + count_trailing_zeros(players))]
            players &= players - 1
    index = sums.first_term[lane, tie.rank]
    while index != NO_TERM:
        term = sums.terms[lane, index]
        entries[term.output, tie.entry] += term.amount * (np.int64(term.absent == 0) - np.int64(term.present == 0))
        index = term.next


@inline
def _shift_inputs(inputs: Array, first: int, count: int, shift: float, tolerance: float) -> None:
    """Add `shift` to `count` elements of `inputs` from `first` on. A sum below `tolerance` becomes zero."""
    for i in range(first, first + count, LANES):
        shifted = load(inputs, i) + shift
        store(inputs, i, where((shifted < tolerance) & (shifted > -tolerance), 0.0, shifted))


@inline
def _fill_coefficients(sums: EventSums, lane: int, tie: Record, table: Array) -> float:
    """Write the amounts and terms of `tie` to `table` with `_add_term`, and return their maximum magnitude."""
    max_magnitude = 0.0
    for k in range(len(table)):
        offset = k * table.shape[1] + tie.first_coalition
        for i in range(0, 1 << tie.player_count, LANES):
            store(table, offset + i, 0.0)
        remaining = np.int64(tie.players)
        for player in range(tie.player_count):
            amount = sums.amounts[k, lane, np.uint64(tie.rank + count_trailing_zeros(remaining))]
            remaining &= remaining - 1
            max_magnitude = max(max_magnitude, abs(amount))
            _add_term(table, offset, 1 << player, np.int64(0), amount)

    null_players = np.int64(tie.null_players)
    index = sums.first_term[lane, tie.rank]
    while index != NO_TERM:
        term = sums.terms[lane, index]
        present = remove_bits(np.int64(term.present), null_players)
        absent = remove_bits(np.int64(term.absent), null_players)
        max_magnitude = max(max_magnitude, abs(term.amount))
        _add_term(table, term.output * table.shape[1] + tie.first_coalition, present, absent, term.amount)
        index = term.next
    return max_magnitude


@inline
def remove_bits(mask: int, removed: int) -> int:
    """Delete the bit positions `removed` from `mask`, shifting its higher bits down."""
    while removed:
        lower = (removed & -removed) - 1
        mask = mask & lower | mask >> 1 & ~lower
        removed = (removed & removed - 1) >> 1
    return mask


@inline
def _add_term(table: Array, offset: int, present: int, absent: int, amount: float) -> None:
    """Add `amount` for the coalitions with all players of `present` and none of `absent`, in `table` from `offset` on.

    The table is a polynomial in the players beyond `_VECTOR_PLAYERS`, in which an absent player is ``1 - x``.
    """
    amounts = load(_INDICATORS, ((present & LANES - 1) * LANES + (absent & LANES - 1)) * LANES) * amount
    offset += present & -LANES
    absent &= -LANES
    subset = np.int64(0)
    while True:
        store(table, offset + subset, load(table, offset + subset) + amounts * _SIGNS[count_bits(subset) & 1])
        subset = subset - absent & absent
        if not subset:
            return


@inline
def _sum_coefficients(tile: Tile, tie: Record) -> None:
    """Give each coalition of `tie` the sum over its subsets (the zeta transform), and its entry the total change."""
    table = tile.coalitions
    count = 1 << tie.player_count
    for k in range(len(table)):
        first = k * table.shape[1] + tie.first_coalition
        for player in range(_VECTOR_PLAYERS, tie.player_count):
            bit = 1 << player
            coalition = bit
            while coalition < count:
                store(table, first + coalition, load(table, first + coalition) + load(table, first + coalition - bit))
                coalition = coalition + LANES | bit
        tile.entries[k, tie.entry] = table[k, tie.first_coalition + count - 1] - table[k, tie.first_coalition]
