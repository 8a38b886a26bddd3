"""The solver for step functions under a link: sort the jumps by time, and evaluate the link after each one.

This general solver reads any step function's list of jumps. `packets` is faster for a single booster.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from unifiedig._ir import (
    Array,
    Estimate,
    Function,
    Jumps,
    Paths,
    Solver,
    StepFunction,
    Ties,
    compute_even_chunk_size,
    iter_chunks,
    to_dense,
)
from unifiedig._ir.coalitions import Coalitions
from unifiedig._ir.functions.affine import Identity
from unifiedig._ir.functions.combine import make_slices, map_input_stages
from unifiedig._ir.memory import BATCH_ELEMENTS, CACHE_ELEMENTS, compute_batch_size
from unifiedig._solvers.shapley import hash_paths
from unifiedig._solvers.trees.forest import Forest
from unifiedig._solvers.trees.linked.packets.models import get_packet_model
from unifiedig._solvers.trees.linked.packets.solver import accumulate_packets
from unifiedig._solvers.trees.linked.smooth_members import SmoothMembers, split_member
from unifiedig._solvers.trees.linked.ties import Accumulator, TieEvents, TieGames, attribute_ties
from unifiedig._solvers.trees.linked.timeline import (
    TIED_COLUMN,
    Timeline,
    accumulate_untied_jumps,
    build_timeline,
    sort_jumps,
)
from unifiedig._solvers.trees.linked.vectorized_links import vectorize_link
from unifiedig._solvers.trees.solver import create_step_solver

#: A *pass* lists the jumps of one batch of the tree kernel, limited to `_PASS_ELEMENTS` array elements.
_PASS_PATHS = 1024
_PASS_ELEMENTS = 4 * BATCH_ELEMENTS
_PASSES_PER_BLOCK = 4
#: Packets are faster than passes, and the sampled ties of a whole block are solved together.
_PASSES_PER_PACKET_BLOCK = 16
#: The link is evaluated on tiles of about this many elements, which fit in the CPU cache.
_TILE_ELEMENTS = 4 * CACHE_ELEMENTS
#: The elements per timeline entry in a tile, in addition to its link inputs.
_ENTRY_OVERHEAD = 5
#: Smooth members are integrated over a whole pass at once, so the pass is smaller by this factor.
_SMOOTH_PASS_DIVISOR = 16
#: The completeness tolerance where smooth members cross the kinks of a link.
_KINKED_RTOL = 1e-2


def create_linked_solver(function: Function) -> Solver:
    linked = _LinkedStepFunction(function)
    solvers = [create_step_solver(step) for step, _, _ in linked.steps]
    method = " + ".join(dict.fromkeys(solver.method for solver in solvers)) + " through a link"
    rtol = max(solver.rtol for solver in solvers)
    hints = [solver.hint for solver in solvers]
    if linked.smooth_members:
        method += ", with quadrature of smooth members"
        rtol = max(linked.smooth_members.rtol, _KINKED_RTOL if linked.link.has_kinks else 0)
        hints.append(
            "A steep smooth member in an ensemble with trees is integrated on a coarse grid; "
            "explain each member separately."
        )
    return Solver(
        method,
        linked.attribute,
        linked.pass_size * (_PASSES_PER_BLOCK if linked.packet_model is None else _PASSES_PER_PACKET_BLOCK),
        rtol,
        " ".join(hints).strip(),
        all(solver.is_thread_safe for solver in solvers),
    )


class _LinkedStepFunction:
    """A function decomposed into its step functions and the smooth function that follows them, the *link*.

    The link's inputs are the outputs of the step functions and of any smooth members. A path maps to a polyline in
    these inputs: at a jump only the step functions change, and between jumps only the smooth members change.
    """

    def __init__(self, function: Function) -> None:
        input_stages: list[tuple[Function, slice]] = []

        def extract_input_stage(input_stage: Function, columns: slice) -> Function:
            input_stage, remaining_stages = (
                (input_stage, Identity(input_stage.n_outputs)) if input_stage.has_steps else split_member(input_stage)
            )
            input_stages.append((input_stage, columns))
            return remaining_stages

        self.link = map_input_stages(function, extract_input_stage)
        link_slices = make_slices([input_stage.n_outputs for input_stage, _ in input_stages])
        members = [
            (input_stage, columns, link_columns)
            for (input_stage, columns), link_columns in zip(input_stages, link_slices, strict=True)
        ]
        self.steps = [
            (input_stage, columns, link_columns)
            for input_stage, columns, link_columns in members
            if isinstance(input_stage, StepFunction)
        ]
        smooth = [member for member in members if not member[0].has_steps]
        self.smooth_members = SmoothMembers(smooth) if smooth else None
        self.vectorized_link = vectorize_link(self.link)
        self.packet_model = get_packet_model(self.steps[0][0]) if self._has_single_member else None
        jump_count = sum(step.cost for step, _, _ in self.steps)
        if self.smooth_members:
            segment_elements = 4 * self.link.n_inputs * self.link.n_outputs
            gradient_elements = self.link.n_outputs * len(self.smooth_members.columns)
            per_path = (
                _SMOOTH_PASS_DIVISOR
                * (
                    jump_count * (3 + segment_elements)
                    + self.smooth_members.panel_count * (segment_elements + gradient_elements)
                )
                / 4
            )
        else:
            per_path = sum(step.cost * (3 + _get_jump_output_count(step)) for step, _, _ in self.steps) / 4
        self.pass_size = min(compute_batch_size(per_path, _PASS_ELEMENTS), _PASS_PATHS)

    def attribute(self, paths: Paths) -> Estimate:
        paths = replace(paths, rows=to_dense(paths.rows), baselines=to_dense(paths.baselines))
        values = np.zeros((len(paths.result_ids), self.link.n_outputs, paths.rows.shape[1]))
        variance = np.zeros(len(values))
        row = np.arange(len(values)).repeat(paths.path_count // len(values))
        weight = np.ones(len(row)) if paths.per_path else paths.expand_baselines(paths.weights)
        accumulator = Accumulator(row, weight, values, variance)
        if self.packet_model is None:
            self._accumulate_paths(paths, accumulator)
        elif len(remaining := accumulate_packets(self.packet_model, self.vectorized_link, paths, accumulator)):
            self._accumulate_paths(paths.select_paths(remaining), accumulator.select_paths(remaining))
        if resolution := max(step.resolution for step, _, _ in self.steps):
            variance += (resolution * np.abs(values).sum(axis=(1, 2))) ** 2
        return Estimate(values, variance=variance if variance.any() else None)

    def _accumulate_paths(self, paths: Paths, accumulator: Accumulator) -> None:
        """Call `_accumulate_pass` for each pass of `paths`."""
        starts = np.zeros((len(paths.weights), self.link.n_inputs))
        for step, columns, link_columns in self.steps:
            starts[:, link_columns] = step(paths.baselines[:, columns])
        starts = paths.expand_baselines(starts)
        path_indices = np.arange(paths.path_count).reshape(paths.n_rows, -1)
        size = compute_even_chunk_size(paths.baselines_per_row, self.pass_size)
        for baselines in iter_chunks(paths.baselines_per_row, size):
            for rows in iter_chunks(paths.n_rows, compute_even_chunk_size(paths.n_rows, self.pass_size // size)):
                indices = path_indices[rows, baselines].ravel()
                self._accumulate_pass(
                    paths.select_block(rows, baselines), starts[indices], accumulator.select_paths(indices)
                )

    def _accumulate_pass(self, paths: Paths, starts: Array, accumulator: Accumulator) -> None:
        """Add one pass to `accumulator`. `starts` (paths, link inputs) holds the link inputs at the baselines."""
        row, weight, values, variance = accumulator
        parts = [step.compute_jumps(self._select_step_columns(paths, columns)) for step, columns, _ in self.steps]
        jumps = self._concatenate_jumps(parts, paths.path_count)
        order = sort_jumps(jumps, paths.path_count)
        source = np.arange(values.shape[2]) if paths.source is None else paths.source
        row_ids = paths.expand_rows(paths.row_ids)
        per_path = (len(order.keys) / paths.path_count + 1) * (self.link.n_inputs + _ENTRY_OVERHEAD)
        tie_events = []
        for span in iter_chunks(
            paths.path_count, paths.path_count if self.smooth_members else compute_batch_size(per_path, _TILE_ELEMENTS)
        ):
            timeline = build_timeline(jumps, order, span, starts[span], source)
            entry_row_ids = row_ids[span].repeat(np.diff(timeline.bounds))
            before = timeline.link_inputs[:-1]
            if self.smooth_members:
                before, smooth_values, error = self.smooth_members.integrate(self.link, paths, order, timeline)
                indices = row[:, None], self.smooth_members.columns
                np.add.at(values.swapaxes(1, 2), indices, weight[:, None, None] * smooth_values)
                np.add.at(variance, row, (weight * error) ** 2)
            link_outputs = self.vectorized_link(timeline.link_inputs, entry_row_ids)
            outputs_before = (
                self.vectorized_link(before, entry_row_ids[:-1]) if self.smooth_members else link_outputs[:-1]
            )
            accumulate_untied_jumps(
                timeline.column, timeline.bounds, outputs_before, link_outputs[1:], row[span], weight[span], values
            )
            tie_events.append(_find_tie_events(timeline, before, span.start))
        events = TieEvents(*map(np.concatenate, zip(*tie_events, strict=True)))
        if not len(events.path):
            return

        games = TieGames(
            link=self.vectorized_link,
            evaluate_coalitions=partial(self._compute_coalition_values, paths, parts),
            get_player_ids=partial(_get_player_ids, jumps, source),
            compute_seeds=partial(hash_paths, paths),
            row_ids=row_ids,
            path_weights=paths.expand_baselines(paths.weights),
        )
        attribute_ties(games, jumps, order, events, accumulator)

    @staticmethod
    def _select_step_columns(paths: Paths, columns: slice) -> Paths:
        return paths if columns == slice(0, paths.rows.shape[1]) else paths.select_columns(columns)

    def _compute_coalition_values(self, paths: Paths, parts: list[Jumps], ties: Ties, coalitions: Coalitions) -> Array:
        """Return the link inputs of each tie's coalitions, up to a constant. `ties` indexes the concatenated
        `parts`.
        """
        if self._has_single_member:
            return self.steps[0][0].compute_coalition_values(paths, parts[0], ties, coalitions)
        link_inputs = np.zeros((len(ties.path), coalitions.count, self.link.n_inputs))
        jump_slices = make_slices([len(part.path) for part in parts])
        for (step, columns, link_columns), part, jump_slice in zip(self.steps, parts, jump_slices, strict=True):
            is_in_part = (jump_slice.start <= ties.jump) & (ties.jump < jump_slice.stop)
            preceding_count = np.r_[0, is_in_part.cumsum()].astype(np.int32)
            part_ties = ties._replace(
                first=preceding_count[ties.first],
                last=preceding_count[ties.last],
                jump=ties.jump[is_in_part] - jump_slice.start,
                player_index=ties.player_index[is_in_part],
            )
            link_inputs[..., link_columns] = step.compute_coalition_values(
                paths.select_columns(columns), part, part_ties, coalitions
            )
        return link_inputs

    @property
    def _has_single_member(self) -> bool:
        return len(self.steps) == 1 and not self.smooth_members

    def _concatenate_jumps(self, parts: list[Jumps], n_paths: int) -> Jumps:
        """Concatenate the step functions' jumps, reindexed to the whole function's columns and the link's inputs."""
        if self._has_single_member:
            return parts[0]
        output_count = max(part.amount.shape[1] for part in parts)
        reindexed = []
        for part_index, (part, (_, columns, link_columns)) in enumerate(zip(parts, self.steps, strict=True)):
            # Amounts with fewer outputs are zero-padded, on the left if they would exceed the last link input.
            output = part.output + np.int32(link_columns.start)
            first = np.minimum(output, np.int32(self.link.n_inputs - output_count))
            amount = np.zeros((len(output), output_count))
            np.put_along_axis(amount, (output - first)[:, None] + np.arange(part.amount.shape[1]), part.amount, axis=1)
            player = part.column if part.player is None else part.player
            player = np.where(player < 0, player * len(parts) - part_index, player + columns.start)
            fraction = np.ones(len(output)) if part.fraction is None else part.fraction
            column = part.column + np.int32(columns.start)
            reindexed.append(Jumps(part.path, part.time_index, column, first, amount, first, player, fraction))
        if self.smooth_members:
            edges = self.smooth_members.create_panel_edges(n_paths, output_count)
            reindexed.append(edges._replace(player=edges.column, fraction=np.ones(len(edges.path))))
        return Jumps(*map(np.concatenate, zip(*reindexed, strict=True)))


def _get_jump_output_count(step: StepFunction) -> int:
    """Return the maximum number of outputs that one jump changes."""
    return step.value.shape[1] if isinstance(step, Forest) else step.n_outputs


def _find_tie_events(timeline: Timeline, before: Array, first_path: int) -> TieEvents:
    tied = np.flatnonzero(timeline.column == TIED_COLUMN)
    path = (timeline.bounds.searchsorted(tied) + (first_path - 1)).astype(np.int32)
    return TieEvents(path, timeline.last[tied - 1], timeline.last[tied], before[tied - 1], timeline.link_inputs[tied])


def _get_player_ids(jumps: Jumps, source: Array, jump_indices: Array) -> Array:
    """Return the player id of each of `jump_indices`: its feature's first column, or a larger id for a projection."""
    _, first, feature = np.unique(source, return_index=True, return_inverse=True)
    if jumps.player is None:
        return first[feature].take(jumps.column[jump_indices])
    player = jumps.player[jump_indices]
    return np.where(player < 0, len(source) - player, first[feature][player.clip(min=0)])
