"""The encoding and the function of a pipeline whose steps are all parsed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._adapters.sklearn.preprocessing import step_tree
from unifiedig._adapters.sklearn.preprocessing.effects import Recoding
from unifiedig._adapters.sklearn.preprocessing.input_stages import InputStage, attach_input_stage
from unifiedig._adapters.sklearn.preprocessing.lineage import (
    NodeCache,
    create_preset_node,
)
from unifiedig._adapters.sklearn.preprocessing.table_columns import TableColumns, to_final_input
from unifiedig._adapters.sklearn.preprocessing.trace import PipelineTrace, StepCheck
from unifiedig._inputs.compose import (
    AffineEncoding,
    OpaqueSteps,
    concatenate_points,
    get_slope_and_shift,
)
from unifiedig._inputs.steps.rows import sample_rows
from unifiedig._ir import (
    Array,
    ColumnError,
    Encoding,
    Function,
    Options,
    Points,
    Table,
    TableModel,
)
from unifiedig._ir.functions.combine import map_input_stages
from unifiedig._ir.model import PipelinePrediction

_ENCODING_FIELDS = "source", "categorical", "slope", "shift"


class PipelineEncoder:
    """Applies the steps and the final estimator's encoding, and extracts the path endpoints from the results."""

    def __init__(self, trace: PipelineTrace, inputs: TableColumns, final: TableModel, options: Options) -> None:
        self._trace = trace
        self._inputs = inputs
        self._final = final
        self._stages: list[tuple[InputStage, slice]] = []
        self.predict = PipelinePrediction(
            self._transform_table, partial(self._call_with_column_errors, final.verifier.predict)
        )
        recoding = Recoding(final.encoding.source, *get_slope_and_shift(final.encoding), final.encoding.categorical)
        self._encoded_node = create_preset_node()
        encoded = trace.output.apply_recoding(recoding, self._encoded_node)

        def attach_stage(function: Function, span: slice) -> Function:
            stage = attach_input_stage(function, encoded.select_columns(np.arange(span.start, span.stop)), options)
            self._stages.append((stage, span))
            return stage.function

        self.function = map_input_stages(final.function, attach_stage)
        columns = np.concatenate([stage.columns for stage, _ in self._stages])
        opaque_steps = None
        if trace.encoders:
            leaves, features = zip(*trace.encoders, strict=True)
            opaque_steps = OpaqueSteps(step_tree.format_leaves(leaves), features, is_columnwise=True)
        source, categorical, slope, shift = (columns[name].copy() for name in _ENCODING_FIELDS)
        encode = partial(self._encode_table, (), final.encoding)
        binder = self._bind_encoder if trace.has_checks or final.encoding.binder else None
        self.encoding = AffineEncoding(encode, source, categorical, slope, shift, opaque_steps, binder=binder)

    def _bind_encoder(self, background: Table) -> Callable[[Table], Points]:
        rows = self._inputs.to_step_input(sample_rows(background))
        checks = self._trace.bind_checks(rows)
        final_encoding = self._final.encoding
        if final_encoding.binder:
            transformed = self._get_final_input(self._trace.run_steps(rows))
            final_encoding = self._call_with_column_errors(final_encoding.bind, transformed)
        return partial(self._encode_table, checks, final_encoding)

    def _get_final_input(self, cache: NodeCache) -> Table:
        return to_final_input(cache[self._trace.output.node], self._final)

    def _encode_table(self, checks: Sequence[StepCheck], final_encoding: Encoding, table: Table) -> Points:
        cache = self._trace.run_steps(self._inputs.to_step_input(table), checks)
        has_steps = self.function.has_steps
        points = self._call_with_column_errors(final_encoding.apply, cache[self._get_final_input])
        cache[self._encoded_node] = points.values
        imputed = self._trace.find_imputed(cache, table.shape[0]) if has_steps else None
        stage_points = [
            Points(stage.get_endpoints(cache), _build_missing_mask(stage, span, points, imputed))
            for stage, span in self._stages
        ]
        peak_elements = max(result.size for result in cache.values() if _is_matrix(result)) // table.shape[0]
        combined = concatenate_points(stage_points, may_be_sparse=not has_steps)
        return combined._replace(
            peak_elements_per_row=max(peak_elements, points.peak_elements_per_row),
            transformed=cache[self._get_final_input],
        )

    def _transform_table(self, table: Table) -> Table:
        return self._get_final_input(self._trace.run_steps(self._inputs.to_step_input(table)))

    def _call_with_column_errors(self, call: Callable[[Table], Any], transformed: Table) -> Any:
        try:
            return call(transformed)
        except ColumnError as error:
            raise self._trace.output.map_error_to_column(error) from None


def _is_matrix(result: Any) -> bool:
    return isinstance(result, np.ndarray | pd.DataFrame) or sparse.issparse(result)


def _build_missing_mask(stage: InputStage, span: slice, points: Points, imputed: Array | None) -> Array | None:
    """Return the mask (rows, columns) of the entries of `stage` that are imputed or missing, if it has trees."""
    if not stage.function.has_steps or (imputed is None and points.missing is None):
        return None
    missing = np.zeros((len(points.values), len(stage.columns)), bool)
    if imputed is not None:
        missing |= imputed[:, stage.columns["source"]]
    if points.missing is not None:  # The leading columns are the final estimator's inputs.
        missing[:, : span.stop - span.start] |= points.missing[:, span]
    return missing
