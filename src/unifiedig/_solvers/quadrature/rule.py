"""Selects the quadrature rule for a function, and its tolerances."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from unifiedig._ir import EPS32, Array, Estimate, Options, Paths
from unifiedig._ir.memory import STATE_ELEMENTS
from unifiedig._solvers.quadrature.bisection import integrate_bisection
from unifiedig._solvers.quadrature.cells import can_average_slopes, integrate_cells
from unifiedig._solvers.quadrature.chords import SUBINTERVAL_RTOL, integrate_chords
from unifiedig._solvers.quadrature.gauss_legendre import integrate_gauss_legendre, integrate_without_estimate
from unifiedig._solvers.quadrature.patterson import integrate_patterson
from unifiedig._solvers.quadrature.segments import ROUNDING_EPS, Integral, Segments, Tolerance
from unifiedig._solvers.quadrature.staggered import stagger_grids

#: Default relative tolerances of the values and of completeness: with kinks, with very many kinks, and on chords.
_KINKED_RTOLS = 3e-3, 0.03
_MANY_KINKS_RTOLS = 0.06, 0.1
_CHORD_RTOLS = 0.01, 0.01
#: Default relative tolerance of the values of a smooth function in float64.
_SMOOTH_RTOL = 1e-6
#: The completeness tolerance is at least this multiple of the values' tolerance where that follows from `eps`.
_COMPLETENESS_FACTOR = 4
#: Limits on the gradient evaluations of one path.
_MAX_BISECTION_NODES = 257
_MAX_SMOOTH_NODES = 4096
#: Bisection stores its gradients, so wide inputs lower its limit: to this many gradient elements, but not below
#: `_MIN_NODE_LIMIT` nodes.
_MAX_PATH_ELEMENTS = 8 * STATE_ELEMENTS
_MIN_NODE_LIMIT = 65
#: A `completeness_rtol` below the default multiplies the node limit by this.
_TIGHT_NODE_FACTOR = 16
#: The values' tolerance is at least this multiple of `eps`.
_MIN_RTOL_EPS = 16


class BisectionDefaults(NamedTuple):
    """Model-specific defaults for adaptive bisection. The other rules ignore them."""

    #: Relative tolerance of the values.
    rtol: float
    #: Relative tolerance of the completeness check.
    completeness_rtol: float
    #: A path may use this many gradient evaluations, or more where the general limit is higher.
    node_limit: int
    #: What the warning suggests when a tolerance is missed.
    hint: str


class QuadratureRule:
    """The quadrature rule for one function.

    Parameters
    ----------
    options : Options
    eps : float
        Machine epsilon of the function's gradients.
    input_count : int
    kinked : bool
        The gradient is discontinuous.
    is_discontinuous : bool
        The function itself jumps, or has too many kinks to sample its gradient.
    wide : bool
        It is a network on images or embeddings, where each node is expensive.
    bisection_defaults : BisectionDefaults, optional
    min_bisection_rtol : float
        Without `bisection_defaults`, a lower bound on the default tolerance of the values under bisection.
    """

    def __init__(
        self,
        options: Options,
        eps: float,
        input_count: int,
        *,
        kinked: bool,
        is_discontinuous: bool,
        wide: bool,
        bisection_defaults: BisectionDefaults | None = None,
        min_bisection_rtol: float = 0.0,
    ) -> None:
        self._n_steps = options.n_steps
        self._estimates_error = options.estimates_error
        # A large network is worth running only on several points at once.
        self._split_multiple = 2 if wide else 1
        # A deep network's gradient has sharp peaks even if it is smooth, and bisection resolves them in fewer nodes.
        is_peaked = kinked or (wide and eps >= EPS32)
        self.uses_chords = is_discontinuous and self._n_steps is None
        self.uses_bisection = is_peaked and not is_discontinuous and self._n_steps is None
        defaults = bisection_defaults if self.uses_bisection else None

        if defaults:
            rtol = defaults.rtol
            self.completeness_rtol = defaults.completeness_rtol
        elif self.uses_chords:
            rtol, self.completeness_rtol = _CHORD_RTOLS
        else:
            rtol, self.completeness_rtol = (
                _MANY_KINKS_RTOLS if wide and kinked else _compute_default_rtols(eps, is_peaked)
            )
            rtol = max(rtol, min_bisection_rtol) if self.uses_bisection else rtol
        node_limit = _compute_node_limit(options, self.completeness_rtol, input_count, is_peaked)
        node_limit = max(node_limit, defaults.node_limit) if defaults else node_limit
        self.tolerance = _build_tolerance(options, eps, rtol, self.completeness_rtol, node_limit)

        if self._n_steps is not None:
            self.method = f"Gauss-Legendre quadrature, {self._n_steps} nodes"
            self.hint = "Raise n_steps, or leave it out to use adaptive quadrature."
        elif self.uses_chords:
            subinterval_rtol = SUBINTERVAL_RTOL * self.tolerance.rtol / rtol
            self.tolerance = replace(self.tolerance, rtol=subinterval_rtol, residual_rtol=subinterval_rtol)
            self.method = "adaptive quadrature on chords"
            self.hint = "Try another background."
        else:
            self.method = "adaptive bisection" if self.uses_bisection else "adaptive quadrature"
            self.hint = defaults.hint if defaults else _format_adaptive_hint(node_limit)

    def integrate(self, segments: Segments, scale: Array, source: Array | None, paths: Paths) -> Integral:
        """Integrate the gradient along `segments`, one for each of `paths`.

        Parameters
        ----------
        scale : (segments, inputs)
            The weight of each input's mean gradient in the L1 norm of the values.
        source : (inputs,) or None
            The feature that each input belongs to.
        """
        tolerance = self.tolerance
        if self._n_steps is not None and not self._estimates_error:
            return integrate_without_estimate(segments, self._n_steps)
        if self._n_steps is not None:
            return integrate_gauss_legendre(segments, self._n_steps, scale, paths)
        if self.uses_chords:
            return integrate_chords(segments, tolerance)
        if not self.uses_bisection:
            return integrate_patterson(segments, tolerance, scale)

        features = np.arange(segments.function.n_inputs) if source is None else source
        grids = stagger_grids(paths, tolerance.rtol)
        if not can_average_slopes(segments):
            return integrate_bisection(segments, tolerance, features, grids, self._split_multiple)

        def bisect_segments(indices: Array) -> Integral:
            subset = segments.take(indices)
            return integrate_bisection(subset, tolerance, features, grids.take(indices), self._split_multiple)

        return integrate_cells(segments, tolerance, paths, bisect_segments)

    def build_estimate(self, values: Array, integral: Integral, paths: Paths) -> Estimate:
        """Reduce each path's `values` (paths, outputs, columns), and convert its relative error to a variance."""
        relative_error = np.maximum(integral.relative_error, ROUNDING_EPS * self.tolerance.eps)
        error = relative_error * np.einsum("pkd->p", np.abs(paths.sum_by_source(values)))
        return Estimate(paths.reduce(values), variance=paths.reduce(error**2, power=2))


def _compute_default_rtols(eps: float, is_peaked: bool) -> tuple[float, float]:
    """Return the relative tolerances of the values and of completeness. Low precision loosens them."""
    if is_peaked:
        return max(_KINKED_RTOLS[0], eps), max(_KINKED_RTOLS[1], _COMPLETENESS_FACTOR * eps)
    # About a quarter of the digits are lost in the sums of a deep network's gradient.
    rtol = max(_SMOOTH_RTOL, ROUNDING_EPS * eps**0.75)
    return rtol, _COMPLETENESS_FACTOR * rtol


def _compute_node_limit(options: Options, check_rtol: float, input_count: int, is_peaked: bool) -> int:
    limit = _MAX_BISECTION_NODES if is_peaked else _MAX_SMOOTH_NODES
    if options.completeness_rtol is not None and options.completeness_rtol < check_rtol:
        limit *= _TIGHT_NODE_FACTOR
    return min(limit, max(_MIN_NODE_LIMIT, _MAX_PATH_ELEMENTS // input_count)) if is_peaked else limit


def _build_tolerance(options: Options, eps: float, rtol: float, check_rtol: float, node_limit: int) -> Tolerance:
    # The residual gets half of the completeness tolerance, so that a path that just converges still passes the check.
    atol = (options.completeness_atol or 0.0) / 2
    user_rtol = options.completeness_rtol
    if user_rtol is None:
        return Tolerance(rtol, node_limit, eps, check_rtol / 2, atol)
    rtol = min(rtol, max(user_rtol, _MIN_RTOL_EPS * eps))
    return Tolerance(rtol, node_limit, eps, user_rtol / 2, atol, norm_weight=0.0)


def _format_adaptive_hint(node_limit: int) -> str:
    return (
        "The model may jump on these paths, as it does at rounding or at a baseline where it is undefined; try "
        f"another background. If it is only steep, pass n_steps above {node_limit}."
    )
