"""Smooth ensemble members under the same link as step functions. Their outputs vary continuously between jumps."""

from collections.abc import Sequence

import numpy as np

from unifiedig._ir import EPS64, TIME_STEPS, Array, Function, Jumps, Paths
from unifiedig._ir.functions.affine import Affine, Identity
from unifiedig._ir.functions.combine import chain, concat, get_leaves, get_stages
from unifiedig._solvers.quadrature.chords import SUBINTERVAL_RTOL, ChordSampler, integrate_chords
from unifiedig._solvers.quadrature.segments import Segments, Tolerance, divide_or_zero
from unifiedig._solvers.trees.linked.timeline import START_COLUMN, JumpOrder, Timeline

#: A path may hold thousands of jumps, so a member that is not linear is evaluated at the edges of this many panels
#: instead, and taken to be linear within each. It divides `TIME_STEPS`.
_PANEL_COUNT = 48
#: The link is cheap to evaluate, and the residuals of a path's many segments accumulate.
_LINK_TOLERANCE = Tolerance(SUBINTERVAL_RTOL, node_limit=0, eps=EPS64, residual_rtol=1e-7)
#: The completeness tolerances that the panels allow for linear, smooth and kinked members.
_LINEAR_RTOL = 1e-5
_SMOOTH_RTOL = 3e-3
_KINKED_RTOL = 0.03
#: The covariance of two unit steps within one panel is at most this.
_COVARIANCE_FACTOR = 1 / 4


def split_member(member: Function) -> tuple[Function, Function]:
    """Split `member` into the part interpolated on panels and its low-dimensional final stages.

    The final stages join the link, since they are cheap and may be too steep for the panels.
    """
    stages = get_stages(member)
    max_input_count = max(member.n_outputs, 2)
    k = len(stages)
    while k > 1 and max(leaf.n_inputs for leaf in get_leaves(stages[k - 1])) <= max_input_count:
        k -= 1
    return chain(*stages[:k]), chain(Identity(stages[k - 1].n_outputs), *stages[k:])


class SmoothMembers:
    """Each of `members` is a tuple of a function, its input columns, and the link inputs that it produces."""

    def __init__(self, members: Sequence[tuple[Function, slice, slice]]) -> None:
        functions, columns, link_columns = zip(*members, strict=True)
        self.function = concat(functions)
        self.columns = np.r_[columns]
        self.link_columns = np.r_[link_columns]
        self.panel_count = 1 if isinstance(self.function, Affine) else _PANEL_COUNT
        self.rtol = _LINEAR_RTOL if self.panel_count == 1 else _KINKED_RTOL if self.function.has_kinks else _SMOOTH_RTOL

    def create_panel_edges(self, n_paths: int, output_count: int) -> Jumps:
        """Return jumps of size zero, which end a segment at each boundary between panels."""
        time_indices = np.arange(1, self.panel_count, dtype=np.int32) * np.int32(TIME_STEPS // self.panel_count)
        path = np.arange(n_paths, dtype=np.int32).repeat(len(time_indices))
        column = np.full_like(path, self.columns[0])
        zero_indices = np.zeros_like(path)
        return Jumps(
            path,
            np.tile(time_indices, n_paths),
            column,
            zero_indices,
            np.zeros((len(path), output_count)),
            zero_indices,
        )

    def integrate(
        self, link: Function, paths: Paths, order: JumpOrder, timeline: Timeline
    ) -> tuple[Array, Array, Array]:
        """Integrate each segment between consecutive jumps, and write the members' outputs to
        `timeline.link_inputs`.

        Return the link inputs at the end of every segment but the last, the members' attributions (paths, columns,
        outputs), and each path's estimated absolute L1 error.
        """
        panels = self.panel_count
        start = paths.expand_baselines(paths.baselines[:, self.columns])
        end = paths.expand_rows(paths.rows[:, self.columns])
        path = np.arange(paths.path_count).repeat(np.diff(timeline.bounds))
        row_ids = paths.expand_rows(paths.row_ids)[path]
        start_time = np.zeros(len(path))
        is_jump = timeline.column != START_COLUMN
        start_time[is_jump] = order.get_time_indices(timeline.last[is_jump] - 1) / (TIME_STEPS // panels)
        end_time = np.r_[np.where(timeline.column[1:] == START_COLUMN, panels, start_time[1:]), panels]
        panel = np.minimum(start_time.astype(int), panels - 1)

        times = np.linspace(0, 1, panels + 1)
        sampler = ChordSampler(Segments.from_endpoints(self.function, start, end, paths.expand_rows(paths.row_ids)))
        grid = sampler.compute_outputs(np.arange(paths.path_count), times[:, None].repeat(paths.path_count, axis=1))
        panel_start = grid[panel, path]
        panel_change = np.diff(grid, axis=0)[panel, path]
        segment_ends = timeline.link_inputs.copy()
        timeline.link_inputs[:, self.link_columns] = panel_start + panel_change * (start_time - panel)[:, None]
        segment_ends[:, self.link_columns] = panel_start + panel_change * (end_time - panel)[:, None]

        link_integral = integrate_chords(
            Segments.from_endpoints(link, timeline.link_inputs, segment_ends, row_ids), _LINK_TOLERANCE
        )
        slopes = link_integral.jacobian[..., self.link_columns] * (end_time - start_time)[:, None, None]
        seeds = np.add.reduceat(slopes, np.searchsorted(path * panels + panel, np.arange(paths.path_count * panels)))
        spans = np.tile([times[:-1], times[1:]], paths.path_count)
        gradients = sampler.integrate_jacobian(np.arange(paths.path_count).repeat(panels), spans, seeds=seeds)
        values = gradients.reshape(paths.path_count, panels, link.n_outputs, -1) * (end - start)[:, None, None]

        segment_magnitudes = np.abs(np.einsum("rkl,rl->rk", slopes, panel_change)).sum(axis=1)
        error = np.bincount(path, link_integral.relative_error * segment_magnitudes, paths.path_count)
        if panels > 1:
            error += _estimate_panel_error(values, seeds.reshape(*values.shape[:3], -1), np.diff(grid, axis=0))
        return segment_ends[:-1], values.sum(axis=1).swapaxes(1, 2), error


def _estimate_panel_error(values: Array, slopes: Array, changes: Array) -> Array:
    """Estimate each path's L1 error from treating the members as linear within a panel.

    Parameters
    ----------
    values : (paths, panels, outputs, columns)
        The members' values in each panel.
    slopes : (paths, panels, outputs, members' outputs)
        The link's mean Jacobian in each panel.
    changes : (panels, paths, members' outputs)
        The change in the members' outputs over each panel.
    """
    # Two nodes per panel miss a kink or a steep region by about the residual, in each column that takes part in it.
    residuals = np.abs(np.einsum("pnkl,npl->pnk", slopes, changes) - values.sum(axis=3)).sum(axis=2)
    quadrature_error = np.linalg.norm(residuals, axis=1) * np.sqrt(values.shape[3])

    # A product of panel means omits the covariance of the link's slope and the members' gradient within the panel.
    slope_sizes = np.abs(slopes).sum(axis=(2, 3))
    slope_changes = np.abs(np.diff(slopes, axis=1)).sum(axis=(2, 3))
    rates = divide_or_zero(values, slope_sizes[..., None, None])
    rate_changes = np.abs(np.diff(rates, axis=1)).sum(axis=(2, 3))
    covariances = _COVARIANCE_FACTOR * slope_changes * rate_changes
    return quadrature_error + np.linalg.norm(covariances, axis=1)
