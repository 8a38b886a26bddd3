"""Numerical integration of any differentiable function."""

from typing import NamedTuple

import numpy as np

from unifiedig._ir import EPS32, Estimate, Function, Options, Paths, Solver, to_dense
from unifiedig._ir.device import HOST, Device, DeviceFunction
from unifiedig._ir.functions.affine import Affine
from unifiedig._ir.functions.combine import chain, get_leaves, get_max_size, get_stages, has_discontinuity
from unifiedig._ir.memory import BATCH_ELEMENTS, CACHE_ELEMENTS, STATE_ELEMENTS
from unifiedig._solvers.quadrature.bisection import STORED_ELEMENTS
from unifiedig._solvers.quadrature.chords import compute_max_segments
from unifiedig._solvers.quadrature.rule import QuadratureRule
from unifiedig._solvers.quadrature.segments import Segments
from unifiedig._solvers.quadrature.tanh_stack import TanhStack, fuse_tanh_layers

#: A network with more inputs than this takes images or embeddings.
_WIDE_INPUT_COUNT = 2048
#: Its tolerance if it is smooth. The actual error of a vision transformer's pixel values is then under 1%.
_WIDE_RTOL = 0.025
#: A network of wider layers than this runs faster in its own framework than in NumPy.
_MAX_HOST_LAYER_SIZE = 512
#: The maximum size of the seeds of one pass: points * explained outputs * intermediate outputs.
_MAX_SEED_ELEMENTS = STATE_ELEMENTS // 2
#: The maximum number of attribution values in one block, and of paths in one block for a network.
_MAX_BLOCK_VALUES = BATCH_ELEMENTS // 2
_MAX_NETWORK_PATHS = 4096
#: A block on a GPU may hold more paths, as long as one pass takes this many nodes of each.
_MIN_NODES_PER_PASS = 8
#: Elements that bisection stores for each node and output, besides the gradient.
_PANEL_ELEMENTS = 8
#: The size of the largest array in a pass on the host, which should fit the cache, and the limits of its batch size.
_PASS_ELEMENTS = CACHE_ELEMENTS // 2
_HOST_BATCH_SIZE_RANGE = 64, 1 << 14
#: A leading affine map is applied once per path instead of at every node if its outputs / inputs is at most this.
_MAX_SIZE_RATIO = 0.5
_MAX_SIZE_RATIO_BEFORE_TANH = 4


class _SamplingPlan(NamedTuple):
    """`inner` is evaluated on `device`, along the images of the paths under `input_stage`."""

    input_stage: Affine | None
    inner: Function
    device: Device
    batch_size: int
    is_network: bool = False


def _plan_sampling(function: Function, max_batch_size: int | None) -> _SamplingPlan:
    """Choose the device and the batch size. Small dense tanh networks run on the host, in fused kernels."""
    if has_discontinuity(function):
        return _SamplingPlan(None, function, HOST, _compute_host_batch_size(function))
    first, *rest = stages = list(get_stages(function))
    dtype: type = np.float64
    if isinstance(first, DeviceFunction):
        dtype = np.float32 if first.eps >= EPS32 else dtype
        stages = list(get_stages(chain(first.dense_equivalent or first, *rest)))
        if (
            first.eps > EPS32
            or get_max_size(chain(*stages)) > _MAX_HOST_LAYER_SIZE
            or not fuse_tanh_layers(stages, dtype)
        ):
            return _SamplingPlan(None, function, first.device, first.batch_size, is_network=True)
    first, *rest = fuse_tanh_layers(stages, dtype) or stages
    max_size_ratio = _MAX_SIZE_RATIO_BEFORE_TANH if rest and isinstance(rest[0], TanhStack) else _MAX_SIZE_RATIO
    input_stage = (
        first if isinstance(first, Affine) and rest and first.n_outputs <= max_size_ratio * first.n_inputs else None
    )
    inner = chain(*rest) if input_stage else chain(first, *rest)
    return _SamplingPlan(
        input_stage,
        inner,
        Device(dtype),
        min(_compute_host_batch_size(inner), max_batch_size or _HOST_BATCH_SIZE_RANGE[1]),
    )


def build_quadrature_solver(function: Function, options: Options) -> Solver:
    """Return a solver that integrates the gradient of `function` numerically."""
    input_stage, inner, device, batch_size, is_network = _plan_sampling(function, options.gradient_batch_size)
    input_count = function.n_inputs
    output_count = function.n_outputs
    batch_size = min(
        batch_size, max(1, _MAX_SEED_ELEMENTS // (output_count * max(part.n_outputs for part in get_leaves(inner))))
    )
    wide = is_network and input_count > _WIDE_INPUT_COUNT
    rule = QuadratureRule(
        options,
        _get_max_eps(function),
        input_count,
        kinked=function.has_kinks,
        is_discontinuous=has_discontinuity(function),
        wide=wide,
        min_bisection_rtol=_WIDE_RTOL if wide else 0.0,
    )

    def attribute(paths: Paths) -> Estimate:
        baselines = to_dense(paths.baselines)
        displacements = paths.compute_displacements()
        row = paths.expand_rows(paths.row_ids)
        if rule.uses_chords:
            segments = Segments.from_endpoints(
                inner, paths.expand_baselines(baselines), paths.expand_rows(to_dense(paths.rows)), row
            )
        else:
            start, step = (
                (input_stage(baselines), displacements @ input_stage.weights)
                if input_stage
                else (baselines, displacements)
            )
            start = paths.expand_baselines(start.astype(device.dtype))
            step = step.astype(device.dtype, copy=False)
            segments = Segments(
                inner, device, batch_size, start, step, row, segments_per_endpoint=paths.baselines_per_row
            )
        with device.activate(), np.errstate(invalid="ignore", over="ignore"):  # Verification reports non-finite values.
            if input_stage:
                scale = (np.abs(displacements) @ abs(input_stage.weights)).astype(device.dtype, copy=False)
                integral = rule.integrate(segments, scale, None, paths)
                jacobian = input_stage.pullback(baselines[:1])[1](integral.jacobian)
            else:
                integral = rule.integrate(segments, np.abs(segments.step), paths.source, paths)
                jacobian = integral.jacobian
            return rule.build_estimate(jacobian * displacements[:, None], integral, paths)

    max_block_paths = max(_MAX_NETWORK_PATHS, batch_size // _MIN_NODES_PER_PASS) if is_network else 2 * batch_size
    max_block_paths = min(max_block_paths, _MAX_BLOCK_VALUES // (output_count * input_count))
    if rule.uses_chords:
        max_block_paths = min(max_block_paths, compute_max_segments(inner))
    if rule.uses_bisection:
        # On average a path uses at most half of its node limit.
        path_elements = rule.tolerance.node_limit // 2 * output_count * (inner.n_inputs + _PANEL_ELEMENTS)
        max_block_paths = min(max_block_paths, STORED_ELEMENTS // path_elements)
    return Solver(
        rule.method,
        attribute,
        max(max_block_paths, 1),
        rule.completeness_rtol,
        rule.hint,
        is_thread_safe=not is_network,
    )


def _get_max_eps(function: Function) -> float:
    return max(part.eps for part in get_leaves(function))


def _compute_host_batch_size(function: Function) -> int:
    """Return the number of points for which the largest intermediate array fits the cache."""
    return int(np.clip(_PASS_ELEMENTS // (get_max_size(function) * function.n_outputs**0.5), *_HOST_BATCH_SIZE_RANGE))
