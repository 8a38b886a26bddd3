"""The change in a step function's outputs at each event of a packet, as a function of the players that have crossed.

The change is the sum of the *amounts* of these players, plus *terms* that depend on several players.
"""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import Array
from unifiedig._numba.kernels import inline
from unifiedig._numba.simd import LANES, WIDE_LANES, Vector, load_wide, store, where
from unifiedig._solvers.trees.linked.packets.crossings import PACKET_SIZE, Crossings

#: A term adds `amount` to `output` for the coalitions with all players of `present` and none of `absent`.
TERM_DTYPE = np.dtype(
    [("amount", "f8"), ("present", "u4"), ("absent", "u4"), ("next", "u2"), ("output", "u2")], align=True
)
MAX_EVENT_PLAYERS = np.iinfo(np.uint32).bits
#: Terms are indexed from one, and a term beyond a lane's capacity is written to this index.
NO_TERM = 0
MAX_TERM_COUNT = MAX_OUTPUT_COUNT = np.iinfo(np.uint16).max
#: The rank of a test that is not crossed.
NEVER_CROSSED = np.iinfo(np.int16).max
LANE_BITS = (1 << np.arange(WIDE_LANES)).astype(np.int16)


class EventSums(NamedTuple):
    """The buffers for one packet. The slot axes have `WIDE_LANES` elements of padding."""

    amounts: Array  # (outputs, lanes, slots); the amount of slot 0 is the output at the baseline, without the bias
    is_in_term: Array  # (lanes, slots) int16: nonzero if a term depends on the slot's player
    first_term: Array  # (lanes, slots) uint16: at an event's rank, the head of the linked list of its terms
    terms: Array  # (lanes, capacity) records of `TERM_DTYPE`
    term_counts: Array  # (lanes,) including any beyond the capacity


def allocate_event_sums(test_count: int, output_count: int, max_term_count: int) -> EventSums:
    shape = PACKET_SIZE, test_count + 1 + WIDE_LANES
    return EventSums(
        np.empty((output_count, *shape)),
        np.empty(shape, np.int16),
        np.empty(shape, np.uint16),
        np.empty((PACKET_SIZE, min(max_term_count, MAX_TERM_COUNT) + 1), TERM_DTYPE),
        np.empty(PACKET_SIZE, np.int64),
    )


@inline
def clear_event_sums(crossings: Crossings, sums: EventSums) -> None:
    """Clear the slots of each lane, and the next one, which stands for the end of the path."""
    for lane in range(PACKET_SIZE):
        sums.term_counts[lane] = 0
        first = lane * sums.first_term.shape[1]
        for i in range(first, first + crossings.lanes[lane].crossing_count + 2, LANES):
            store(sums.is_in_term, i, 0)
            store(sums.first_term, i, NO_TERM)
            for k in range(len(sums.amounts)):
                store(sums.amounts, k * sums.first_term.size + i, 0.0)


@inline
def append_term(sums: EventSums, lane: int, rank: int, present: int, absent: int, output: int, amount: float) -> None:
    """Add a term to the event `rank` of `lane`. The caller marks its players in `sums.is_in_term`."""
    index = sums.term_counts[lane] + 1
    sums.term_counts[lane] = index
    term = sums.terms[lane, np.uint64(index if index < sums.terms.shape[1] else NO_TERM)]
    term.amount = amount
    term.next = sums.first_term[lane, np.uint64(rank)]
    term.output = output
    term.present = present
    term.absent = absent
    sums.first_term[lane, np.uint64(rank)] = index


@inline
def unpack_lane_mask(lane_mask: int, lane: int) -> Vector:
    """Return `WIDE_LANES` bits of `lane_mask`, from `lane` on, as a vector."""
    bits = load_wide(LANE_BITS, 0)
    return bits & lane_mask >> lane == bits


@inline
def load_crossing(crossings: Crossings, test: int, crosses: int, lane: int) -> tuple[Vector, Vector]:
    """Return the ranks and player codes of `test` from `lane` on. Lanes not in the mask `crosses` never cross it."""
    rank = load_wide(crossings.ranks, 2 * (test * PACKET_SIZE + lane))
    player = load_wide(crossings.ranks, 2 * (test * PACKET_SIZE + lane) + WIDE_LANES)
    return where(unpack_lane_mask(crosses, lane), rank, NEVER_CROSSED), player
