"""Attribute the paths of one step function under a link, a tile of link inputs at a time."""

from functools import cache

import numpy as np

from unifiedig._ir import Array, Function, Paths, iter_chunks
from unifiedig._numba.kernels import kernel
from unifiedig._solvers.shapley import MAX_EXACT_PLAYERS, compute_shapley_weights
from unifiedig._solvers.trees.linked.packets.crossings import PACKET_SIZE, allocate_crossings, build_endpoints
from unifiedig._solvers.trees.linked.packets.events import allocate_event_sums
from unifiedig._solvers.trees.linked.packets.large_ties import LargeTieSolver
from unifiedig._solvers.trees.linked.packets.models import PacketModel
from unifiedig._solvers.trees.linked.packets.tiles import Tile, TileSize, allocate_tile, append_paths
from unifiedig._solvers.trees.linked.ties import Accumulator
from unifiedig._solvers.trees.linked.timeline import accumulate_untied_jumps

_EMPTY_SIZE = TileSize(0, 0, 0, 0)


def accumulate_packets(model: PacketModel, link: Function, paths: Paths, accumulator: Accumulator) -> Array:
    """Add the attributions of `paths` to `accumulator`, and return the indices of those left to the general solver."""
    splits = model.splits
    test_count = len(splits.threshold)
    endpoints = build_endpoints(splits, paths, model.categorical, model.has_single_split)
    crossings = allocate_crossings(splits, model.player_codes)
    sums = allocate_event_sums(test_count, len(model.bias), model.max_term_count)
    tile = allocate_tile(test_count, len(model.bias), paths.path_count)
    sum_packet = model.create_kernel()
    large_ties = LargeTieSolver(link, paths, accumulator)
    row_ids = paths.expand_rows(paths.row_ids)
    is_solved = np.empty(paths.path_count, bool)

    size = _EMPTY_SIZE
    first = last = 0
    for packet in iter_chunks(paths.path_count, PACKET_SIZE):
        sum_packet(splits, endpoints, packet.start, crossings, sums)
        while last < packet.stop:
            lanes = last - packet.start, packet.stop - packet.start
            first_tie = size.tie_count
            size = TileSize(*append_paths(splits.feature, model.bias, crossings, sums, lanes, tile, size))
            large_ties.collect_ties(tile, slice(first_tie, size.tie_count), first, sums)
            last = first + size.path_count
            if last < packet.stop or last == paths.path_count:
                span = slice(first, last)
                is_solved[span] = _accumulate_tile(link, tile, size, row_ids[span], accumulator.select_paths(span))
                size = _EMPTY_SIZE
                first = last
    large_ties.solve_ties()
    return np.flatnonzero(~is_solved)


def _accumulate_tile(link: Function, tile: Tile, size: TileSize, row_ids: Array, accumulator: Accumulator) -> Array:
    """Add the attributions of the paths in `tile` to `accumulator`, and return the mask of those with entries."""
    row, weight, values, _ = accumulator
    bounds = tile.bounds[: size.path_count + 1]
    entry_counts = bounds[1:] - bounds[:-1]
    is_solved = entry_counts > 0
    if size.entry_count:
        outputs = link(tile.entries[:, : size.entry_count].T, row_ids.repeat(entry_counts))
        solved_bounds = np.append(bounds[:-1][is_solved], size.entry_count)
        accumulate_untied_jumps(
            tile.column, solved_bounds, outputs[:-1], outputs[1:], row[is_solved], weight[is_solved], values
        )
    if size.coalition_count:
        ties = tile.ties[: size.tie_count]
        coalition_row_ids = row_ids[ties["path"]].repeat(ties["coalition_count"])
        outputs = link(tile.coalitions[:, : size.coalition_count].T, coalition_row_ids)
        scratch = np.empty(1 << MAX_EXACT_PLAYERS)
        _accumulate_ties(ties, np.ascontiguousarray(outputs.T), _build_weights(), row, weight, scratch, values)
    return is_solved


@cache
def _build_weights() -> Array:
    """Return, at index ``2**n + coalition``, a coalition's weight for its members plus that for its non-members."""
    weights = compute_shapley_weights(MAX_EXACT_PLAYERS + 1)
    parts = [np.zeros(1)]
    for player_count in range(MAX_EXACT_PLAYERS + 1):
        sizes = np.bitwise_count(np.arange(1 << player_count))
        parts.append(weights[sizes, player_count - sizes] + weights[player_count - sizes, sizes])
    return np.concatenate(parts)


@kernel(_nrt=False, fastmath={"reassoc"})
def _accumulate_ties(
    ties: Array, outputs: Array, weights: Array, row: Array, weight: Array, scratch: Array, values: Array
) -> None:
    """Add the Shapley values of `ties` to `values`, from the link's `outputs` (outputs, coalitions).

    A player's value is the weighted sum over its coalitions, less a constant that makes the values sum to the jump.
    """
    for tie in ties:
        if not tie.coalition_count:
            continue
        count = np.uint64(1 << tie.player_count)
        first = np.uint64(tie.first_coalition)
        for k in range(len(outputs)):
            before = outputs[k, first]
            for i in range(count):
                scratch[i] = weights[count + i] * (outputs[k, first + i] - before)
            excess = before - outputs[k, first + count - np.uint64(1)]
            for player in range(tie.player_count - 1, -1, -1):
                half = np.uint64(1 << player)
                total = 0.0
                for i in range(half):
                    total += scratch[half + i]
                    scratch[i] += scratch[half + i]
                scratch[half] = total
                excess += total
            for player in range(tie.player_count):
                shapley_value = scratch[1 << player] - excess / tie.player_count
                values[row[tie.path], k, tie.features[player]] += weight[tie.path] * shapley_value
