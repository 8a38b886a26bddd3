"""A network as a function of its attention gates, each from 0 (the token is absent) to 1."""

from collections.abc import Iterator, Sequence

import numpy as np

from unifiedig._ir import (
    Array,
    Estimate,
    Function,
    Matrix,
    OpaqueFunction,
    Options,
    Paths,
    Solver,
    as_differentiable,
    compute_even_chunk_size,
    iter_chunks,
)
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.memory import compute_batch_size
from unifiedig._ir.progress import BLOCK_PROGRESS
from unifiedig._networks.function import NetworkFunction
from unifiedig._solvers.quadrature.gates import FIRST_NODE_COUNT, GatePaths, integrate_gates, integrate_gates_fixed
from unifiedig._solvers.quadrature.rule import BisectionDefaults, QuadratureRule

#: The key of a network's input that holds the logarithms of the gates, shape (n, gates).
LOG_GATES = "log_gates"
#: Stands for log(0). Its exponential underflows, and it is finite in half precision.
CLOSED_LOG_GATE = -1e4
_MAX_OUTPUTS = 4096

#: The error estimate, to which `rtol` applies, averages three times the actual error.
_DEFAULTS = BisectionDefaults(
    rtol=0.07,
    completeness_rtol=0.05,
    node_limit=257,
    hint="The model is very steep in its attention gates; run it in float32, or pass a background.",
)


def to_log_gates(gates: Array) -> Array:
    with np.errstate(divide="ignore"):
        return np.maximum(np.log(gates), CLOSED_LOG_GATE)


class GateFunction(OpaqueFunction):
    """From gates to outputs. Each path has one baseline, which is 0 for the gates that move and 1 for the others.

    Parameters
    ----------
    network
        A function of the log gates.
    output_count
        Outputs beyond the network's are zero, for rows whose continuations are shorter than others'.
    row_ids : (rows,)
        The ascending indices in X of the rows that `network` holds.
    endpoint_outputs : (2, rows, output_count)
        Their outputs at the baselines and with all gates at 1.
    unit_indices : (rows, gates), optional
        The tolerance applies to the sums over gates with equal indices; by default to the gates themselves.
    defaults
        The tolerances and the node limit.
    open_derivatives : (rows, network outputs, gates), optional
        The derivatives of `network` with all gates at 1, if they are known. That node then needs no pass.
    """

    def __init__(
        self,
        network: NetworkFunction,
        output_count: int,
        row_ids: Array,
        endpoint_outputs: Array,
        unit_indices: Array | None = None,
        defaults: BisectionDefaults = _DEFAULTS,
        open_derivatives: Array | None = None,
    ) -> None:
        self._network = network
        self._defaults = defaults
        self._open_derivatives = open_derivatives
        self._row_ids = row_ids
        self._endpoint_outputs = endpoint_outputs
        single_gates = np.broadcast_to(np.arange(network.n_inputs), (len(row_ids), network.n_inputs))
        self._unit_indices = single_gates if unit_indices is None else unit_indices
        self.n_inputs = network.n_inputs
        self.n_outputs = output_count
        self.eps = network.eps

    def __call__(self, x: Matrix, row: Array | None = None) -> Array:
        return pad_outputs(self._network(to_log_gates(x), row), self.n_outputs)

    def diagnose(self, row_ids: Array) -> str | None:
        """Return a sentence on what blocks the gradient at the first of the rows `row_ids`, or None."""
        cause = self._network.diagnose(np.zeros((1, self.n_inputs)), row_ids)
        return cause and f"{cause} It is in completeness_error; pass check_completeness=False to accept it."

    def create_solver(self, later_stages: Sequence[Function], options: Options) -> Solver:
        network = self._network
        is_padded = network.n_outputs < self.n_outputs
        stages = () if is_padded else later_stages
        function = chain(network, *stages)
        if function.n_outputs > _MAX_OUTPUTS:
            raise ValueError(f"Each of the model's {function.n_outputs} outputs costs a backward pass; pass a target.")
        rule = QuadratureRule(
            options,
            self.eps,
            self.n_inputs,
            kinked=True,
            is_discontinuous=False,
            wide=True,
            bisection_defaults=self._defaults,
        )

        def attribute(paths: Paths) -> Estimate:
            indices = np.searchsorted(self._row_ids, paths.row_ids)
            endpoints = self._endpoint_outputs[:, indices, : network.n_outputs]
            rounding = self.eps * np.abs(endpoints)
            for stage in stages:
                pairs = zip(endpoints, rounding, strict=True)
                rounding = np.array([stage.bound_rounding_error(*pair, self.eps, paths.row_ids) for pair in pairs])
                endpoints = np.array([stage(outputs, paths.row_ids) for outputs in endpoints])
            sampler = _DerivativeSampler(function, network, paths, options.n_steps or FIRST_NODE_COUNT)
            if self._open_derivatives is not None:
                sampler.open_results = endpoints[1], self._apply_stages(stages, indices)
            gate_paths = GatePaths(sampler.evaluate, endpoints, rounding.sum(axis=0), self._unit_indices[indices])
            with network.device.activate(), np.errstate(invalid="ignore", over="ignore"):
                if options.n_steps is None:
                    integral = integrate_gates(gate_paths, rule.tolerance)
                else:
                    integral = integrate_gates_fixed(gate_paths, options.n_steps)
            values = pad_outputs(integral.jacobian, self.n_outputs) if is_padded else integral.jacobian
            return rule.build_estimate(values, integral, paths)

        method = f"{'adaptive quadrature' if options.n_steps is None else rule.method} over attention gates"
        block_size = compute_batch_size(FIRST_NODE_COUNT * function.n_outputs * self.n_inputs)
        return Solver(method, attribute, block_size, rule.completeness_rtol, rule.hint, is_thread_safe=False)

    def _apply_stages(self, stages: Sequence[Function], indices: Array) -> Array:
        """Return the derivatives of the outputs of `stages` with all gates at 1, for the rows at `indices`."""
        assert self._open_derivatives is not None
        derivatives = self._open_derivatives[indices]
        outputs = self._endpoint_outputs[1, indices, : self._network.n_outputs]
        for stage in stages:
            derivatives = as_differentiable(stage).compute_jacobian(outputs, self._row_ids[indices]) @ derivatives
            outputs = stage(outputs, self._row_ids[indices])
        return derivatives


def iter_passes(
    function: Function, network: NetworkFunction, log_gates: Array, row_ids: Array
) -> Iterator[tuple[Array, Array]]:
    """Yield, for each pass, the outputs and the Jacobian of `function`, whose first stage is `network`."""

    def run_pass(part: slice) -> tuple[Array, Array]:
        """The activations are freed on return."""
        outputs, pullback = as_differentiable(function).pullback(log_gates[part], row_ids[part])
        seeds = np.broadcast_to(np.eye(outputs.shape[1]), (*outputs.shape, outputs.shape[1]))
        return outputs, network.device.to_host(pullback(seeds))

    return map(run_pass, iter_chunks(len(log_gates), compute_even_chunk_size(len(log_gates), network.batch_size)))


def pad_outputs(values: Array, output_count: int) -> Array:
    """Pad axis 1 of `values` with zeros to `output_count`."""
    return np.pad(values, [(0, output_count - values.shape[1] if axis == 1 else 0) for axis in range(values.ndim)])


class _DerivativeSampler:
    """Runs the passes of one block, and reports progress after each. A path takes about `typical_node_count` nodes."""

    def __init__(self, function: Function, network: NetworkFunction, paths: Paths, typical_node_count: int) -> None:
        self._function = function
        self._network = network
        self._row_ids = paths.row_ids
        self._is_moving = paths.compute_displacements() != 0
        self._typical_point_count = typical_node_count * paths.n_rows
        self._point_count = 0
        #: Each path's outputs and derivatives with all gates at 1, if they are known.
        self.open_results: tuple[Array, Array] | None = None

    def evaluate(self, path_indices: Array, log_gates: Array) -> tuple[Array, Array]:
        """See `GatePaths.evaluate`. The derivatives of fixed gates are zero."""
        is_moving = self._is_moving[path_indices]
        points = is_moving * log_gates[:, None]
        outputs = np.empty((len(points), self._function.n_outputs))
        derivatives = np.empty((*outputs.shape, points.shape[1]))
        is_known = np.zeros(len(points), bool)
        if self.open_results is not None:
            is_known = log_gates == 0
            outputs[is_known], derivatives[is_known] = (part[path_indices[is_known]] for part in self.open_results)

        pending = np.flatnonzero(~is_known)
        for results in iter_passes(
            self._function, self._network, points[pending], self._row_ids[path_indices[pending]]
        ):
            finished, pending = np.split(pending, [len(results[0])])
            outputs[finished], derivatives[finished] = results
            self._point_count += len(finished)
            # The number of nodes is not known in advance, so the fraction only approaches 1.
            fraction = 1 - 0.5 ** (self._point_count / self._typical_point_count)
            BLOCK_PROGRESS.get()(fraction * len(self._row_ids))
        return outputs, np.where(is_moving[:, None], derivatives, 0.0)
