"""Checks attributions against the library's own predictions, and decides when their error deserves a warning."""

from collections.abc import Callable

import numpy as np

from unifiedig._engine.endpoints import ROUNDING_FACTOR, BaselineCache, Endpoints, pool_outputs, require_agreement
from unifiedig._engine.scales import Scale
from unifiedig._ir import EPS64, Array, Batch, Estimate, Options, Outputs, Solver
from unifiedig._ir.errors import warn_user

#: The warning threshold of every solver: the estimated L1 error of a row's values, relative to their L1 norm.
WARNING_THRESHOLD = 0.1
#: Relative tolerance of exact solvers, which lose digits where a divided difference cancels.
_EXACT_RTOL = 1e-9
#: The fraction of the change in output that rounding may account for without a warning.
_MAX_ROUNDING_FRACTION = 0.01
#: Where terms cancel, their sum counts as at least this fraction of their magnitude in a relative tolerance.
_CANCELLATION_FLOOR = 0.1
#: Relative rounding error of the mean of equal outputs.
_MEAN_RTOL = 4 * EPS64
#: These scales subtract raw outputs, whose rounding error remains if they cancel.
_DIFFERENCE_SCALES = "margin", "centered_score"
_MAX_LISTED_ROWS = 8
_EXACT_HINT = "This solver is exact up to rounding, so loosen completeness_atol or completeness_rtol."


class CompletenessCheck:
    """Collects the base values, completeness residuals and integration errors of one call, and checks them."""

    def __init__(self, n_rows: int, output_count: int, outputs: Outputs, options: Options) -> None:
        self._outputs = outputs
        self._options = options
        self.base_values = np.empty((n_rows, output_count))
        #: The completeness residual, (rows, outputs).
        self.completeness_error = np.empty_like(self.base_values)
        #: The estimated relative L1 error of each row's values.
        self.integration_error = np.zeros(n_rows)
        #: Whether every result so far is proven exact.
        self.is_exact = True
        #: Rows whose residual exceeds the completeness tolerance.
        self._is_incomplete = np.zeros(n_rows, bool)
        #: The incomplete rows whose residual is within the model's own rounding error.
        self._is_rounding = np.zeros(n_rows, bool)
        #: Rows whose estimated error exceeds `WARNING_THRESHOLD`.
        self._is_inaccurate = np.zeros(n_rows, bool)
        #: From the first batch that fails for a reason other than rounding.
        self._get_hint: Callable[[], str] | None = None

    def check_estimate(
        self,
        batch: Batch,
        scale: Scale,
        solver: Solver,
        raw: Array,
        span: slice,
        estimate: Estimate,
        baseline_cache: BaselineCache | None = None,
    ) -> Array:
        """Check the `estimate` for the rows `span` of a batch, and return the absolute residual, (rows, outputs).

        `raw` is the library's output for the whole batch.
        """
        endpoints = Endpoints(batch, scale, self._outputs, span, baseline_cache)
        rows = endpoints.row_ids
        _require_finite(raw[span], rows, "The model's output is not finite for row {} of X.")
        output = scale.function(raw[span], rows)
        baselines = endpoints.summarize_baselines()
        size = _sum_features(np.abs(estimate.values))
        _require_finite(size, rows, "The model's output or gradient is not finite on a path to row {} of X.")

        net_change = output - baselines.mean
        error = net_change - _sum_features(estimate.values)
        self.base_values[rows] = baselines.mean
        self.completeness_error[rows] = error
        residual = np.abs(error)
        change = self._pool_outputs(np.abs(net_change) + baselines.spread)
        magnitude = baselines.magnitude
        if solver.rtol and self._outputs.kind == "scores" and scale.name in _DIFFERENCE_SCALES:
            magnitude = np.maximum(magnitude, np.abs(raw[span]).max(axis=1, keepdims=True))
        rounding = ROUNDING_FACTOR * self._outputs.eps * self._pool_outputs(np.abs(output) + magnitude + size)

        if not solver.rtol:
            # An exact solver adds no error, so the residual is the difference from the library.
            rounding = self._verify_rows(endpoints, residual, change, rounding)
        elif batch.is_translated:
            is_large = bool((residual > solver.rtol * change + rounding).any())
            difference = np.abs(output - endpoints.evaluate_rows())
            rounding = self._verify_rows(endpoints, difference, change, rounding, needs_bound=is_large)
        if batch.is_translated:
            endpoints.verify_baselines(_EXACT_RTOL * change + rounding, is_exact=not solver.rtol)

        excess = residual - self._compute_tolerance(solver, change, estimate.values)
        if self._options.completeness_atol is not None:
            self._is_incomplete[rows] = (excess > self._options.completeness_atol).any(axis=1)
        elif not (excess <= np.minimum(rounding, _MAX_ROUNDING_FRACTION * change)).all():
            allowed_rounding = self._limit_rounding(
                solver, rounding, change, self._pool_outputs(size), self._pool_outputs(magnitude)
            )
            self._is_incomplete[rows] = (excess > allowed_rounding).any(axis=1)
            self._is_rounding[rows] = self._is_incomplete[rows] & (excess <= rounding).all(axis=1)

        if solver.rtol or (estimate.variance is not None and estimate.variance.any()):
            self.is_exact = False
            estimated = np.zeros(len(rows)) if estimate.variance is None else np.sqrt(estimate.variance)
            norm = size.sum(axis=1)
            noise = rounding.sum(axis=1)
            self._is_inaccurate[rows] = estimated > self._compute_error_limit(norm, change.sum(axis=1)) + noise
            if solver.rtol:
                # Whatever the solver estimates, the values are off by at least their residual and their rounding.
                estimated = np.maximum(estimated, np.maximum(residual.sum(axis=1), EPS64 * norm))
            self.integration_error[rows] = _compute_relative_error(estimated, norm, net_change, noise)

        if self._get_hint is None and len(failed := rows[self._find_solver_failures(rows)]):
            self._get_hint = lambda: (batch.diagnose and batch.diagnose(failed)) or solver.hint or _EXACT_HINT
        return residual

    def _pool_outputs(self, values: Array) -> Array:
        return pool_outputs(values, self._outputs)

    def _verify_rows(
        self, endpoints: Endpoints, difference: Array, change: Array, rounding: Array, *, needs_bound: bool = False
    ) -> Array:
        """Raise if `difference` from the library exceeds rounding, and return the bound on rounding that was used.

        `rounding` is a cheap bound. The full one is added only if that fails, or if `needs_bound`.
        """
        if needs_bound or not (difference <= _EXACT_RTOL * change + rounding).all():
            rounding = rounding + ROUNDING_FACTOR * self._pool_outputs(endpoints.bound_rounding())
            require_agreement(difference, _EXACT_RTOL * change + rounding, endpoints.row_ids)
        return rounding

    def _compute_tolerance(self, solver: Solver, change: Array, values: Array) -> Array:
        """Return the relative part of the completeness tolerance, as an absolute amount for each row and output."""
        if self._options.completeness_rtol is not None:
            return self._options.completeness_rtol * change
        if not solver.rtol:
            return _EXACT_RTOL * change
        # Values that cancel leave a small change, but carry an error in proportion to their own norm.
        norm = self._pool_outputs(np.linalg.norm(values, axis=2))
        return max(solver.rtol, _EXACT_RTOL) * (change + norm)

    def _compute_error_limit(self, norm: Array, change: Array) -> Array:
        """Return the absolute L1 error above which a row warns. Tolerances that the user loosened raise it."""
        rtol = max(WARNING_THRESHOLD, self._options.completeness_rtol or 0.0)
        return rtol * np.maximum(norm, _CANCELLATION_FLOOR * change) + (self._options.completeness_atol or 0.0)

    def _limit_rounding(self, solver: Solver, rounding: Array, change: Array, size: Array, magnitude: Array) -> Array:
        """Return the part of `rounding` that passes without a warning. `size` is the L1 norm of the values."""
        limit = _MAX_ROUNDING_FRACTION * np.maximum(change, _CANCELLATION_FLOOR * size)
        # A relative limit is meaningless if every value is zero, as for a row equal to its baseline, or if the output
        # is constant and the values hold only the solver's own rounding.
        solver_rounding = rounding if solver.rtol else rounding * EPS64 / self._outputs.eps
        is_constant = change <= _MEAN_RTOL * magnitude
        is_trivial = (size == 0) | (is_constant & (size <= solver_rounding))
        return np.where(is_trivial, rounding, np.minimum(rounding, limit))

    def _find_solver_failures(self, rows: Array | slice) -> Array:
        """Return a mask of the `rows` that fail for a reason other than the model's rounding."""
        return (self._is_incomplete[rows] & ~self._is_rounding[rows]) | self._is_inaccurate[rows]

    def retract_failures(self, rows: Array) -> Array:
        """Return those of `rows` that their solver failed on, and clear their failures so they can be added again."""
        failed = rows[self._find_solver_failures(rows)]
        self._is_incomplete[failed] = False
        self._is_inaccurate[failed] = False
        if not self._find_solver_failures(slice(None)).any():
            self._get_hint = None
        return failed

    def report_failures(self) -> None:
        """Warn or raise, once, if any row is incomplete or has a large estimated error."""
        affected = np.flatnonzero(self._is_incomplete | self._is_inaccurate)
        if not self._options.check_completeness or not len(affected):
            return

        findings = []
        if self._is_incomplete.any():
            findings.append(
                f"the completeness error reaches {np.abs(self.completeness_error[self._is_incomplete]).max():.3g}"
            )
        if self._is_inaccurate.any():
            max_error = self.integration_error[self._is_inaccurate].max()
            findings.append(f"the values' estimated relative error reaches {max_error:.2g}")
        hints = []
        if self._is_rounding.any():
            hints.append(_format_rounding_hint(np.abs(self.completeness_error[self._is_rounding]).max()))
        if self._get_hint:
            hints.append(self._get_hint())

        listed = ", ".join(map(str, affected[:_MAX_LISTED_ROWS]))
        ellipsis = ", ..." if len(affected) > _MAX_LISTED_ROWS else ""
        message = (
            f"Attributions missed their completeness or accuracy tolerance on {len(affected)} of "
            f"{len(self.completeness_error)} "
            f"rows ({listed}{ellipsis}): {' and '.join(findings)}. {' '.join(hints)}"
        )
        if self._options.on_incomplete == "raise":
            raise RuntimeError(message)
        warn_user(message, RuntimeWarning)


def report_interaction_errors(error: Array, norm: Array, path_norm: Array, options: Options, hint: str) -> None:
    """Warn or raise if a row's interactions with one feature are inaccurate. `hint` is the solver's suggested fix.

    `error` is their largest absolute L1 error beyond rounding, `norm` the L1 norm of the row's matrix, and `path_norm`
    the mean norm of the attributions of its paths. All three have shape (rows,).
    """
    rtol = max(WARNING_THRESHOLD, options.completeness_rtol or 0.0)
    magnitude = np.maximum(np.maximum(norm, _CANCELLATION_FLOOR * path_norm), error)
    is_inaccurate = error > rtol * magnitude + (options.completeness_atol or 0.0)
    if not (options.check_completeness and is_inaccurate.any()):
        return
    message = (
        f"Interactions missed their accuracy tolerance on {is_inaccurate.sum()} of {len(error)} rows: the estimated "
        f"relative error from holding one feature reaches {(error[is_inaccurate] / magnitude[is_inaccurate]).max():.2g}"
        f"; expected at most {rtol:.2g}. {hint}"
    )
    if options.on_incomplete == "raise":
        raise RuntimeError(message)
    warn_user(message, RuntimeWarning)


def _compute_relative_error(error: Array, norm: Array, net_change: Array, rounding: Array) -> Array:
    """Return `error` (rows,) relative to a lower bound on the L1 norm of the true values.

    `norm`, that of the computed values, overstates it where a node hit a spike and is zero where gradients are missing.
    """
    true_norm = np.maximum(np.maximum(norm - error, _CANCELLATION_FLOOR * norm), np.abs(net_change).sum(axis=1))
    is_trivial = (norm == 0) & (error <= rounding)
    # If nothing is known about the true norm, the error is all there is.
    return np.divide(error, np.where(true_norm > 0, true_norm, error), out=np.zeros(len(error)), where=~is_trivial)


def _format_rounding_hint(error: float) -> str:
    # Twice the error, so that the tolerance still covers it when printed with one digit.
    return (
        f"The model's own rounding is more than {_MAX_ROUNDING_FRACTION:.0%} of the change explained, and the values "
        "are no more precise than that. Run the model in float64, or fit it on a centered target and centered "
        f"features. To accept the rounding, pass completeness_atol={2 * error:.1g}."
    )


def _sum_features(values: Array) -> Array:
    """Sum over the last axis; `np.sum` is several times slower on a short one."""
    return np.einsum("nkd->nk", values)


def _require_finite(values: Array, rows: Array, message: str) -> None:
    if not np.isfinite(values).all():
        row = rows[np.isfinite(values).all(axis=1).argmin()]
        raise ValueError(message.format(row) + " Choose rows and a background between which the model is defined.")
