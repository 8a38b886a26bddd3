"""The part that ``finite_difference`` and ``tree_numeric`` share: a model that is called on floats."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from unifiedig._adapters.fallbacks.comparison import compare_outputs, compute_magnitude, select_dtype_rtol
from unifiedig._adapters.fallbacks.outputs import infer_outputs, probe_outputs
from unifiedig._adapters.fallbacks.predictor import Predictor
from unifiedig._adapters.sklearn.fitted import get_feature_names
from unifiedig._inputs.bound_model import SchemalessModel
from unifiedig._inputs.columns import apply_column_names, get_dtypes
from unifiedig._inputs.compose import add_row_check
from unifiedig._inputs.probabilities import create_probability_call
from unifiedig._ir import (
    EPS32,
    Array,
    Encoding,
    Function,
    Outputs,
    Points,
    Table,
    TableModel,
    Verifier,
    to_dense,
)

#: Input of the trial call that finds the output shape. Logarithms, roots and log-odds are defined at it.
_TRIAL_VALUE = 0.5
_TRIAL_ROWS = 2


@dataclass(frozen=True)
class NumericFallback:
    """A fallback that calls the model on float64 inputs only."""

    predictor: Predictor
    #: The table as a dense array; it raises `ColumnError` for a column that the fallback cannot take.
    to_floats: Callable[[Table], Array]
    #: The function to integrate, from the model as a map of arrays, its number of columns, and its outputs.
    build_function: Callable[[Callable[[Array], Array], int, Outputs], Function]

    def build_translation(self) -> TableModel | SchemalessModel:
        fitted_names = get_feature_names(self.predictor.owner)
        if n_features := getattr(self.predictor.owner, "n_features_in_", None):
            return self._build_model(n_features, fitted_names)
        return SchemalessModel(
            self.predictor.name, lambda output_count, names: self._build_model(output_count, fitted_names or names)
        )

    def _build_model(self, n_features: int, names: tuple[str, ...] | None) -> TableModel:
        def call(points: Array) -> Array:
            # A copy, since the model may work in place.
            return self.predictor.predict_matrix(apply_column_names(points.copy(), names))

        # With as many rows as columns, a function of a single row would pass for one of a table.
        n_rows = _TRIAL_ROWS if n_features != _TRIAL_ROWS else _TRIAL_ROWS + 1
        trial_points = np.full((n_rows, n_features), _TRIAL_VALUE)
        results = self.predictor.run_trial(
            apply_column_names(trial_points.copy(), names),
            "a table of floats, the only input that this fallback passes",
            " If it takes categories or text, pass fallback='black_box'.",
        )
        outputs = infer_outputs(
            self.predictor, results, lambda: probe_outputs(call, trial_points, np.ones(n_features, bool))
        )
        function = self.build_function(call, n_features, outputs)
        row_check = self.predictor.build_row_check(lambda table: function(self.to_floats(table)))

        def predict(table: Table) -> Array:
            float_outputs = function(self.to_floats(table))
            self._require_same_on_user_dtypes(table, names, float_outputs, compute_magnitude(results))
            return float_outputs

        encoding = Encoding(
            lambda table: Points(self.to_floats(table)), np.arange(n_features), np.zeros(n_features, bool)
        )
        encoding = add_row_check(encoding, row_check.bind)
        model = TableModel(function, encoding, Verifier(predict), outputs, n_features, names)
        is_read_as_logits = self.predictor.options.needs_probabilities and outputs.kind == "scores"
        if not (is_read_as_logits and hasattr(self.predictor.model, "predict_proba")):
            return model

        public_call = create_probability_call(self.predictor.model.predict_proba, outputs)

        def predict_and_verify(table: Table) -> Array:
            scores = predict(table)
            rows = apply_column_names(self.to_floats(table).copy(), names)
            if public_call.measure_mismatch(rows, scores, EPS32) != 0:
                raise ValueError(
                    f"The scores of this {self.predictor.name} are not the logits of its predict_proba. Pass "
                    "fallback='black_box', which calls predict_proba itself."
                )
            return scores

        return model.replace_verifier(predict=predict_and_verify)

    def _require_same_on_user_dtypes(
        self, table: Table, names: tuple[str, ...] | None, float_outputs: Array, min_magnitude: float
    ) -> None:
        """Raise unless the model returns `float_outputs`, its outputs on float64, for `table` in the user's dtypes."""
        other_dtypes = get_dtypes(table) - {np.dtype(float)}
        if not other_dtypes:
            return
        rows = table.copy() if isinstance(table, pd.DataFrame) else to_dense(table).copy()
        expected = self.predictor.try_predict(apply_column_names(rows, names) if names else np.asarray(rows))
        if expected is None:
            return
        min_magnitude = max(min_magnitude, compute_magnitude(expected))
        if not compare_outputs(float_outputs, expected, select_dtype_rtol(table), min_magnitude).all():
            raise ValueError(
                f"The output of this {self.predictor.name} changes by "
                f"{np.nanmax(np.abs(float_outputs - expected)):.3g} "
                f"when columns of dtype {', '.join(sorted(map(str, other_dtypes)))} are passed as float64, the only "
                f"dtype that fallback={self.predictor.options.fallback!r} passes. Use fallback='black_box', which "
                "keeps the dtypes."
            )
