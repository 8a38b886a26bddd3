"""Explains pilot rows against each candidate separately, on the output scale of the explainer."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.special import log_expit, log_softmax

from unifiedig._engine import scales
from unifiedig._engine.blocks import BlockExecutor
from unifiedig._engine.planner import plan_solver
from unifiedig._ir import TINY, Array, Batch, Options, Outputs, Request, Solver
from unifiedig._ir.device import DeviceFunction
from unifiedig._ir.functions.combine import chain, get_stages
from unifiedig._ir.functions.probability import build_class_logits, build_label_logits, build_probability_function

#: The number of quadrature nodes per path for a network without an exact solver.
PILOT_NODE_COUNT = 4
#: With more outputs than this, or if each output costs a backward pass, each pilot explains only one output.
_MAX_PILOT_OUTPUTS = 16
#: The size of a candidate's sketch of values over all pilots, and the minimum size per pilot.
_SKETCH_SIZE = 2048
_MIN_SKETCH_SIZE_PER_PILOT = 16
#: This fraction of the mean spread is added to each column's spread.
_SPREAD_FLOOR = 0.1


def compute_base_quantities(raw: Array, outputs: Outputs, options: Options, center: Array) -> Array:
    """Return (rows, quantities) whose means determine the base values for any target or label.

    `raw` is (rows, raw outputs), and `center` is a typical row of it.
    """
    if options.loss == "squared_error":
        return np.column_stack([raw, ((raw - center) ** 2).sum(axis=1)])
    floor = options.probability_floor
    if options.loss and outputs.is_multilabel:
        logits = build_label_logits(outputs, floor)(raw)
        return np.column_stack([logits, log_expit(logits).sum(axis=1)])
    if options.loss and not outputs.is_one_vs_all:
        return log_softmax(build_class_logits(outputs, floor)(raw), axis=1)
    if options.loss or options.output_scale == "log_probability":
        return build_probability_function(outputs, floor, logarithm=True)(raw)
    return scales.build_output_scale(outputs, options).function(raw)


def get_network_stage(batch: Batch) -> DeviceFunction | None:
    first = get_stages(batch.function)[0]
    return first if isinstance(first, DeviceFunction) else None


def plan_pilot_solver(request: Request, batch: Batch, options: Options) -> tuple[Solver, int]:
    """Return the solver for the pilots in `batch`, and its output count."""
    outputs = request.outputs
    scale = (
        _build_pilot_loss_scale(request, batch, options)
        if options.loss
        else scales.build_output_scale(outputs, options)
    )
    output_count = scale.function.n_outputs
    solver = None if output_count > _MAX_PILOT_OUTPUTS else plan_solver(chain(batch.function, scale.function), options)
    if solver is None or (solver.rtol and output_count > 1 and get_network_stage(batch)):
        targets = np.resize(np.random.default_rng(0).permutation(output_count), request.n_rows)
        scale = scales.build_target_scale(outputs, options, targets, None)
        solver = plan_solver(chain(batch.function, scale.function), options)
    if solver.rtol and get_network_stage(batch):
        solver = plan_solver(
            chain(batch.function, scale.function), replace(options, n_steps=PILOT_NODE_COUNT, estimates_error=False)
        )
    return solver, scale.function.n_outputs


def _build_pilot_loss_scale(request: Request, batch: Batch, options: Options) -> scales.Scale:
    """Build a loss scale with labels drawn from the model's predictions, since pilots have no labels."""
    assert options.loss
    outputs = request.outputs
    scales.check_loss(options.loss, outputs)
    expected = np.asarray(batch.predict(), float)
    if outputs.kind != "regression":
        expected = build_probability_function(outputs, options.probability_floor, logarithm=False)(expected)
    labels = np.zeros((request.n_rows, expected.shape[1]))
    labels[batch.paths.row_ids] = expected
    if outputs.kind == "regression":
        return scales.build_loss_scale(options.loss, outputs, options, labels, request.n_rows)
    draws = np.random.default_rng(0).random(labels.shape)
    if outputs.is_multilabel:
        return scales.build_loss_scale(options.loss, outputs, options, draws < labels, request.n_rows)
    classes = scales.get_output_labels(outputs)
    class_indices = (labels.cumsum(axis=1)[:, :-1] < draws[:, :1]).sum(axis=1)
    return scales.build_loss_scale(options.loss, outputs, options, [classes[k] for k in class_indices], request.n_rows)


def _iter_pilot_values(
    request: Request, options: Options, executor: BlockExecutor
) -> Iterator[tuple[int, slice, Array]]:
    """Yield a pilot index, a span of candidates, and the values against them (candidates, outputs * features)."""
    for batch in request.iter_batches():
        solver, output_count = plan_pilot_solver(request, batch, options)
        for pilots, candidates, values in executor.iter_path_values(
            solver, batch.paths, max(output_count, solver.inner_output_count)
        ):
            if not np.isfinite(values).all():
                raise ValueError(
                    "The model's output or gradient is not finite on a path between two rows of background, so "
                    "n_baselines cannot compare them. Remove the rows between which the model is not defined."
                )
            for pilot, pilot_values in zip(batch.paths.row_ids[pilots], values, strict=True):
                yield pilot, candidates, pilot_values


def compute_deviations(request: Request, weights: Array, options: Options, executor: BlockExecutor) -> Array:
    """Return (candidates, columns): the pilots' values against each candidate minus their mean under `weights`."""
    sketch_size = max(_MIN_SKETCH_SIZE_PER_PILOT, _SKETCH_SIZE // request.n_rows)
    sketches: dict[int, list[Array]] = defaultdict(list)
    for pilot, _, values in _iter_pilot_values(request, options, executor):
        sketches[pilot].append(_sketch_columns(values, sketch_size, seed=pilot))
    columns = np.vstack([np.vstack(sketches.pop(pilot)).T for pilot in sorted(sketches)])
    columns -= (columns @ weights)[:, None]
    spread = np.sqrt(np.einsum("dn,dn->d", columns, columns) / len(weights))
    is_varying = spread > 0
    if not is_varying.any():
        return np.zeros((len(weights), 1), np.float32)

    # Squared errors divided by the spread approximate the L1 error; unscaled, the largest values would dominate.
    scale = (spread + _SPREAD_FLOOR * spread[is_varying].mean()) ** -0.5
    columns *= scale[:, None] / np.linalg.norm(scale * spread)
    return columns.astype(np.float32)[is_varying].T


def _sketch_columns(values: Array, sketch_size: int, seed: int) -> Array:
    """Reduce `values` to at most `sketch_size` columns by a count sketch, which roughly preserves row distances."""
    count = values.shape[1]
    if count <= sketch_size:
        return values
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1.0, 1.0], count)
    return values @ sparse.csr_array(
        (signs, rng.permutation(count) % sketch_size, np.arange(count + 1)), (count, sketch_size)
    )


def compute_relative_error(
    request: Request, weights: Array, perturbed_weights: Array, options: Options, executor: BlockExecutor
) -> float:
    """Return the relative L1 distance between the values under `weights` and under each of `perturbed_weights`."""
    weight_sets = np.vstack([weights, perturbed_weights])
    sums: dict[int, Array] = {}
    for pilot, candidates, values in _iter_pilot_values(request, options, executor):
        sums[pilot] = sums.get(pilot, 0) + weight_sets[:, candidates] @ values
    error = sum(np.abs(means[1:] - means[0]).sum() for means in sums.values())
    norm = sum(np.abs(means[1:]).sum() for means in sums.values())
    return float(error / (norm + TINY))
