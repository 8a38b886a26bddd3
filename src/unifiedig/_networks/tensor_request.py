"""A request to explain a network on tensors: what moves along the paths, and the shape of the result."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from unifiedig._inputs.stacking import stack_dense
from unifiedig._ir import (
    Array,
    AssembledResult,
    Batch,
    Function,
    Options,
    ResultChunk,
)
from unifiedig._networks.arrays import count_rows
from unifiedig._networks.attribution_points import (
    Origins,
    drop_lookup_only_inputs,
    find_input_points,
    find_layer_point,
    get_float_input_points,
    require_gradient_or_constant,
)
from unifiedig._networks.contract import (
    Inputs,
    Key,
    NetworkTraits,
    NoGradientError,
    OutputSelection,
    restore_structure,
)
from unifiedig._networks.endpoints import NetworkEndpoints
from unifiedig._networks.function import AttributionPoint, NetworkFunction
from unifiedig._networks.missing_codes import InputCodes, require_table_inputs
from unifiedig._networks.tensor_batches import PairBatches, TensorBatches
from unifiedig._networks.tensor_features import FeatureLayout, Orders


class TensorRequest:
    """The rows of one call, with the attribution points that move along their paths."""

    def __init__(
        self,
        endpoints: NetworkEndpoints,
        result_template: AssembledResult,
        orders: Orders,
        options: Options,
        pairs: PairBatches | None,
    ) -> None:
        self._result_template = result_template
        layer = options.attribute_after
        allows_black_box = options.fallback == "black_box"
        require_table_inputs(endpoints.rows, options)
        has_codes = options.missing_values is not None
        input_codes = InputCodes(options, endpoints.rows, result_template.inputs, orders) if has_codes else None
        has_gradients = True
        try:
            origins, traits = _find_differentiable_points(endpoints, layer)
        except NoGradientError:
            if not allows_black_box:
                raise
            has_gradients = False
            origins, traits = _find_float_inputs(endpoints)

        points = list(origins)
        self.outputs = endpoints.probe.infer_outputs(points, traits.eps)
        output_count = self.outputs.output_count
        self._make_function = partial(
            NetworkFunction, endpoints.network, points, traits, max_batch_size=options.gradient_batch_size
        )
        may_use_closed_form = options.n_steps is None and has_gradients
        dense_equivalent = _extract_dense_function(endpoints, points, output_count) if may_use_closed_form else None
        function = self._make_function(output_count, endpoints.rows, dense_equivalent=dense_equivalent)

        shapes: dict[Key, tuple[int, ...]] = {key: endpoints.rows[key].shape[1:] for key in result_template.inputs}
        layout = FeatureLayout(shapes if layer is None else {None: points[0].shape}, orders)
        self.n_rows = count_rows(endpoints.rows)
        self.n_values = self.n_rows * layout.feature_count
        input_keys = (point.key for point in points if point.layer_output_index is None)
        self._batches = TensorBatches(
            endpoints,
            function,
            pairs,
            layout,
            layout.map_columns(origins),
            input_codes,
            endpoints.find_integer_compatible_inputs(input_keys),
            has_gradients=has_gradients,
            allows_black_box=allows_black_box,
            layer_outputs=None if layer is None else np.empty((self.n_rows, function.n_inputs)),
        )

    def select_outputs(self, entries: Array) -> "TensorRequest | None":
        if self._batches.function.dense_equivalent:
            return None
        output_count = entries.shape[1]
        selection: Inputs = {OutputSelection.ENTRIES: entries}
        function = self._make_function(output_count, self._batches.endpoints.rows | selection)
        request = copy(self)
        request.outputs = replace(self.outputs, output_count=output_count, labels=None, shape=None)
        request._batches = replace(self._batches, function=function, entries=selection)
        return request

    def iter_batches(self) -> Iterator[Batch]:
        return self._batches.iter_batches()

    def predict_replaced(self, row_ids: Array, replaced: Inputs) -> Array:
        """See `TensorBatches.predict_replaced`."""
        return self._batches.predict_replaced(row_ids, replaced)

    def assemble_result(self, chunks: Iterable[ResultChunk], output_shape: tuple[int, ...]) -> AssembledResult:
        layout = self._batches.layout
        values = layout.unflatten_features(stack_dense(chunks, (self.n_rows, layout.feature_count, *output_shape)))
        if self._batches.layer_outputs is None:
            return replace(self._result_template, values=restore_structure(values))
        data = layout.unflatten_features(self._batches.layer_outputs)
        return replace(self._result_template, values=values[None], data=data[None], names=None)


def _find_differentiable_points(
    endpoints: NetworkEndpoints, layer: str | None
) -> tuple[dict[AttributionPoint, Origins], NetworkTraits]:
    """Return the attribution points. Raise `NoGradientError` if gradients do not reach an input that matters."""
    if layer is not None:
        point = find_layer_point(endpoints.probe, layer)
        return {point: {}}, endpoints.probe.measure_traits([point])

    origins = find_input_points(endpoints)
    if not origins:
        require_gradient_or_constant(endpoints, ())
    traits = endpoints.probe.measure_traits(list(origins))
    origins = {point: origins[point] for point in drop_lookup_only_inputs(origins, traits.unused_inputs)}
    looked_up = {key for point, keys in origins.items() if point.layer_output_index is not None for key in keys}
    require_gradient_or_constant(
        endpoints, {key for keys in origins.values() for key in keys} - (traits.unused_inputs - looked_up)
    )
    return origins, traits


def _find_float_inputs(endpoints: NetworkEndpoints) -> tuple[dict[AttributionPoint, Origins], NetworkTraits]:
    """Return the floating-point inputs as attribution points, and the traits, for the black-box fallback."""
    origins = get_float_input_points(endpoints)
    return origins, endpoints.network.measure_traits(endpoints.probe.row, [point.key for point in origins], {})


def _extract_dense_function(
    endpoints: NetworkEndpoints, points: list[AttributionPoint], output_count: int
) -> Function | None:
    """Return the network as affine maps and activations of its only input, or None."""
    if len(endpoints.rows) > 1 or len(points) > 1 or points[0].layer_output_index is not None:
        return None
    function = endpoints.network.extract_dense_function(endpoints.probe.row)
    if function is None:
        return None
    # The sizes differ if its layers act along only one of several axes.
    return function if (function.n_inputs, function.n_outputs) == (prod(points[0].shape), output_count) else None
