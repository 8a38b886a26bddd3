"""Batches of a network's paths, with the outputs at their endpoints."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from unifiedig._inputs.pairing import Pairs
from unifiedig._ir import (
    Array,
    Batch,
    Paths,
    iter_chunks,
)
from unifiedig._networks.arrays import count_rows, format_input_name, take_rows
from unifiedig._networks.attribution_points import (
    MIXED_IDS,
    format_hold_hint,
    get_all_input_points,
)
from unifiedig._networks.black_box import build_input_black_box, build_layer_black_box
from unifiedig._networks.contract import (
    Inputs,
)
from unifiedig._networks.endpoints import NetworkEndpoints
from unifiedig._networks.function import NetworkFunction, flatten_points
from unifiedig._networks.missing_codes import InputCodes
from unifiedig._networks.obstacles import BLACK_BOX_HINT
from unifiedig._networks.probe import exceeds_rounding
from unifiedig._networks.tensor_features import FeatureLayout

#: Maps the row count and the maximum paths per batch to batches of rows with their paired baselines.
type PairBatches = Callable[[int, int], Iterator[Pairs]]

_IDS_BYPASS_EMBEDDING = (
    "The model uses the ids in X outside its embedding layers, such as to index a table or to compute a mask, so "
    "moving the embeddings does not reach its output on the background. Pass a padding mask as an input of its own "
    "named 'mask', look the ids up with embedding layers only, or pass fallback='black_box'."
)


class _RowGroup(NamedTuple):
    """The rows of one batch, with their baselines."""

    #: Ascending positions in X.
    row_ids: Array
    #: Shared by all rows, or one consecutive block per row if `is_paired`.
    baselines: Inputs
    weights: Array
    is_paired: bool


@dataclass(frozen=True)
class TensorBatches:
    """Builds the batches of one call."""

    endpoints: NetworkEndpoints
    function: NetworkFunction
    #: None unless baselines are paired with rows.
    pairs: PairBatches | None
    layout: FeatureLayout
    #: (columns,) The feature of each column of `function`, or -1.
    column_features: Array
    input_codes: InputCodes | None
    #: The result of `NetworkEndpoints.find_integer_compatible_inputs`.
    integer_inputs: Inputs
    has_gradients: bool
    allows_black_box: bool
    #: (rows, columns) Receives the output of `attribute_after` for each row; None without that option.
    layer_outputs: Array | None
    #: The input `OutputSelection.ENTRIES`, if outputs are selected.
    entries: Inputs = field(default_factory=dict)

    @property
    def has_layer(self) -> bool:
        return self.layer_outputs is not None

    def iter_batches(self) -> Iterator[Batch]:
        groups = self._group_paired_rows(self.pairs) if self.pairs else self._group_rows()
        if not self.has_gradients:
            yield from map(self._build_black_box_batch, groups)
            return

        batch = None
        for group in groups:
            batch = self._build_batch(group, None if group.is_paired else batch)
            yield batch

    def _group_rows(self) -> Iterator[_RowGroup]:
        endpoints = self.endpoints
        batch_size = (
            1 if self._has_per_row_layer_baselines else self.function.compute_rows_per_batch(len(endpoints.weights))
        )
        for span in iter_chunks(count_rows(self.endpoints.rows), batch_size):
            yield _RowGroup(np.arange(span.start, span.stop), endpoints.baselines, endpoints.weights, is_paired=False)

    def _group_paired_rows(self, pair_batches: PairBatches) -> Iterator[_RowGroup]:
        for row_ids, indices, weights in pair_batches(
            count_rows(self.endpoints.rows), self.function.compute_rows_per_batch(1)
        ):
            yield _RowGroup(row_ids, take_rows(self.endpoints.baselines, indices), weights, is_paired=True)

    @property
    def _has_per_row_layer_baselines(self) -> bool:
        """A layer's output at a baseline depends on the row's held inputs, such as its mask."""
        return self.has_layer and len(self.endpoints.baselines) < len(self.endpoints.rows)

    def _build_batch(self, group: _RowGroup, previous: Batch | None) -> Batch:
        """Return the batch that integrates gradients. `previous` has the same baselines, so its results are reused."""
        function = self.function
        is_reusable = previous is not None and not self._has_per_row_layer_baselines
        starts = previous.paths.baselines if previous and is_reusable else self._compute_starts(group)
        paths = self._build_paths(
            group,
            function.compute_points(take_rows(self.endpoints.rows, group.row_ids)),
            starts,
            self.column_features,
        )
        self._require_constant_unmapped_columns(paths)
        if self.layer_outputs is not None:
            self.layer_outputs[group.row_ids] = paths.rows

        if previous and not function.by_row:
            baseline_outputs = previous.baseline_outputs
        else:
            baseline_outputs = self._compute_baseline_outputs(group, paths)
        predict = partial(self._predict, group.row_ids)
        batch = Batch(function, paths, predict, baseline_outputs, is_translated=False, diagnose=self._diagnose)
        return (
            replace(batch, fallback=partial(self._build_fallback_batch, group, batch))
            if self.allows_black_box
            else batch
        )

    def _compute_starts(self, group: _RowGroup) -> Array:
        """Return the attribution points' values at the baselines, each with the held inputs of one of its rows."""
        count = count_rows(group.baselines)
        owners = group.row_ids if group.is_paired else group.row_ids[:1]
        row_ids = owners.repeat(count // len(owners))
        return self.function.compute_points(self._combine_inputs(self.endpoints.rows, row_ids, group.baselines))

    @staticmethod
    def _combine_inputs(rows: Inputs, row_ids: Array, baselines: Inputs) -> Inputs:
        return {key: baselines[key] if key in baselines else part[row_ids] for key, part in rows.items()}

    def _build_paths(self, group: _RowGroup, rows: Array, starts: Array, column_features: Array) -> Paths:
        features = (
            None
            if np.array_equal(column_features, np.arange(self.layout.feature_count))
            else column_features.clip(min=0)
        )
        paths = Paths(rows, starts, group.weights, group.row_ids, features, self.layout.feature_count)
        if self.input_codes:
            paths = self.input_codes.mark_paths(paths, group.baselines, column_features)
        return replace(paths, paired=group.is_paired)

    def _compute_baseline_outputs(self, group: _RowGroup, paths: Paths) -> Array:
        """Return `Batch.baseline_outputs` from the unmodified model call, verified against the starts of the paths."""
        function = self.function
        if self.has_layer:
            # What bypasses the layer stays at the row's value, so no unmodified call gives this.
            return function.compute_baseline_outputs(paths)
        if all(point.layer_output_index is None for point in function.attribution_points):
            return self._predict_baselines(group, paths)

        at_starts = function.compute_baseline_outputs(paths)
        try:
            expected = np.broadcast_to(self._predict_baselines(group, paths), at_starts.shape)
        except RuntimeError:
            expected = np.full_like(at_starts, np.nan)
        # A model that masks padding may be undefined on a baseline of padding only. The row's mask then stays fixed.
        expected = np.where(np.isfinite(expected), expected, at_starts)
        if exceeds_rounding(expected, at_starts, function.eps) and not self.allows_black_box:
            raise ValueError(_IDS_BYPASS_EMBEDDING)
        return expected

    def _predict_baselines(self, group: _RowGroup, paths: Paths) -> Array:
        """Return the unmodified model's outputs at the baselines: (1 or rows, baselines per row, outputs)."""
        rows = self.endpoints.rows | self.entries
        row_count = paths.n_rows if paths.paired or len(group.baselines) < len(rows) else 1
        outputs = []
        for span in iter_chunks(row_count * paths.baselines_per_row, self.function.batch_size):
            row_indices, baseline_indices = paths.get_endpoint_indices(np.arange(span.start, span.stop))
            baselines = take_rows(group.baselines, baseline_indices)
            outputs.append(self.function.predict(self._combine_inputs(rows, paths.row_ids[row_indices], baselines)))
        return np.concatenate(outputs).reshape(row_count, paths.baselines_per_row, -1)

    def predict_replaced(self, row_ids: Array, replaced: Inputs) -> Array:
        """Return the plain call's outputs for `row_ids`, with the inputs in `replaced` instead of the rows' own."""
        return self.function.predict(self._combine_inputs(self.endpoints.rows | self.entries, row_ids, replaced))

    def _build_black_box_batch(self, group: _RowGroup) -> Batch:
        """Return the batch that only calls the model, with every input that has a background as its columns."""
        origins = get_all_input_points(self.endpoints)
        points = list(origins)
        rows = flatten_points(points, take_rows(self.endpoints.rows, group.row_ids), ())
        paths = self._build_paths(
            group, rows, flatten_points(points, group.baselines, ()), self.layout.map_columns(origins)
        )
        function = build_input_black_box(self.function, self.endpoints.rows | self.entries, points)
        predict = partial(self._predict, group.row_ids)
        return Batch(function, paths, predict, self._predict_baselines(group, paths), is_translated=False)

    def _build_fallback_batch(self, group: _RowGroup, batch: Batch, row_ids: Array) -> Batch:
        """Return the rows `row_ids` of `batch` as a black box."""
        if self.has_layer:
            batch = replace(batch, function=build_layer_black_box(self.function), diagnose=None)
        else:
            batch = self._build_black_box_batch(group)
        indices = np.searchsorted(group.row_ids, row_ids)
        outputs = batch.baseline_outputs
        return replace(
            batch,
            paths=batch.paths.select_block(indices),
            predict=partial(self._predict, row_ids),
            baseline_outputs=outputs[indices] if len(outputs) > 1 else outputs,
        )

    def _diagnose(self, row_ids: Array) -> str | None:
        row_ids = row_ids[:1]
        cause = self.function.diagnose(self.function.compute_points(take_rows(self.endpoints.rows, row_ids)), row_ids)
        return cause and f"{cause} {BLACK_BOX_HINT}"

    def _predict(self, row_ids: Array) -> Array:
        """Return the outputs for `row_ids`. Raise if casting an integer or boolean input to float changes them."""
        rows = take_rows(self.endpoints.rows | self.entries, row_ids)
        outputs = self.function.predict(rows)
        for key, part in self.integer_inputs.items():
            if exceeds_rounding(self.function.predict(rows | {key: part[row_ids]}), outputs, self.function.eps):
                raise ValueError(
                    f"The model reads {format_input_name('X', key)} otherwise as real numbers than as {part.dtype}, "
                    f"so it cannot move along a path.{format_hold_hint(key)}"
                )
        return outputs

    def _require_constant_unmapped_columns(self, paths: Paths) -> None:
        """Raise unless columns without a feature, such as a class token's, are equal at both endpoints."""
        unmapped = np.concatenate(
            [paths.rows[:, self.column_features < 0], paths.baselines[:, self.column_features < 0]]
        )
        if (unmapped != unmapped[0]).any():
            raise ValueError(MIXED_IDS.format("X"))
