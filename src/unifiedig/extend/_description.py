"""What all descriptions share, and their translation to a `TableModel`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from unifiedig._adapters.one_hot import build_one_hot_encoding
from unifiedig._inputs.columns import apply_column_names, to_float_matrix
from unifiedig._ir import (
    EPS32,
    EPS64,
    Array,
    Function,
    Outputs,
    Table,
    TableModel,
    Verifier,
    format_names,
    to_dense,
)
from unifiedig._ir.functions.combine import chain
from unifiedig._ir.functions.elementwise import EXP, SIGMOID, Elementwise
from unifiedig.extend._validation import is_positive_integer, require

_INVERSE_LINKS = {"log": EXP, "logit": SIGMOID}


@dataclass(frozen=True, kw_only=True)
class Description:
    """What `Forest`, `Affine` and `Gradient` share.

    Parameters
    ----------
    predict : callable
        The model's own prediction, from a float64 array (n, n_features) to (n,) or (n, n_outputs). Every
        explanation is checked against it.
    n_features : int
    feature_names : sequence of str, optional
        Frames are matched to these.
    kind : {"regression", "scores", "probabilities"}, default "regression"
        What `predict` returns. A binary classifier may return one margin.
    labels : sequence, optional
        Class labels, or the names of a regressor's outputs.
    float32 : bool, default False
        The model rounds its input to float32 and computes in it.
    link : {"identity", "log", "logit"}, default "identity"
        A `Forest` or an `Affine` map gives the logarithm or the log-odds of a regressor's prediction.
    categories : mapping, optional
        From a feature's name or position to its categories. To a `Forest` or an `Affine` map, that feature is one 0/1
        column for each category, at its position. A missing value or unknown category is zero in all of them.
    frames : bool, default False
        `predict` takes a pandas frame with the `feature_names` as its columns. It always does if there are categories.
    """

    predict: Callable[[Any], Any]
    n_features: int
    feature_names: Sequence[str] | None = None
    kind: Literal["regression", "scores", "probabilities"] = "regression"
    labels: Sequence[Any] | None = None
    float32: bool = False
    link: Literal["identity", "log", "logit"] = "identity"
    categories: Mapping[str | int, Sequence[Any]] | None = None
    frames: bool = False

    def _build_function(self, column_count: int) -> Function:
        raise NotImplementedError

    def _supports_missing_values(self) -> bool:
        return False

    def _predict_outputs(self, table: Table) -> Array:
        rows = table.copy() if self.categories else np.array(to_dense(to_float_matrix(table, missing=True)))
        if self.frames or self.categories:
            rows = pd.DataFrame(apply_column_names(rows, self.feature_names))
        return np.asarray(self.predict(rows), float).reshape(len(rows), -1)

    def _build_model(self) -> TableModel:
        require(
            is_positive_integer(self.n_features), f"n_features must be a positive integer, but is {self.n_features!r}"
        )
        require(callable(self.predict), f"predict must be a function, but is {self.predict!r}")
        names = None if self.feature_names is None else tuple(map(str, self.feature_names))
        require(
            names is None or len(names) == len(set(names)) == self.n_features,
            f"feature_names must have {self.n_features} distinct entries, but holds {format_names(names or ())}",
        )
        encoding = build_one_hot_encoding(
            self.n_features, self._resolve_categories(names), missing=self._supports_missing_values()
        )
        function = self._apply_link(self._build_function(len(encoding.source)))
        label_count = function.n_outputs if self.kind == "regression" else max(function.n_outputs, 2)
        require(
            self.kind in ("regression", "scores", "probabilities"),
            f"kind {self.kind!r} is not 'regression', 'scores' or 'probabilities'",
        )
        require(self.kind != "probabilities" or function.n_outputs > 1, "probabilities need one output for each class")
        require(
            self.labels is None or len(self.labels) == label_count,
            f"labels must have {label_count} entries, but is {self.labels!r}",
        )

        def predict(table: Table) -> Array:
            outputs = self._predict_outputs(table)
            require(
                outputs.shape[1] == function.n_outputs,
                f"predict must return {function.n_outputs} outputs for each row, but returns {outputs.shape[1]}",
            )
            return outputs

        labels = None if self.labels is None else tuple(np.asarray(self.labels).tolist())
        outputs = Outputs(self.kind, function.n_outputs, labels, EPS32 if self.float32 else EPS64)
        return TableModel(function, encoding, Verifier(predict), outputs, self.n_features, names)

    def _resolve_categories(self, names: tuple[str, ...] | None) -> dict[int, list[Any]]:
        index_by_key = {key: index for keys in (range(self.n_features), names or ()) for index, key in enumerate(keys)}
        categories_by_index = {}
        for feature, categories in (self.categories or {}).items():
            require(feature in index_by_key, f"categories lists {feature!r}, which is no feature's name or position")
            require(
                0 < len(categories) == len(set(categories)),
                f"the categories of {feature!r} must be nonempty and distinct",
            )
            categories_by_index[index_by_key[feature]] = list(categories)
        return categories_by_index

    def _apply_link(self, scores: Function) -> Function:
        if self.link == "identity":
            return scores
        require(self.link in _INVERSE_LINKS, f"link {self.link!r} is not 'identity', 'log' or 'logit'")
        require(
            self.kind == "regression",
            f"link={self.link!r} needs kind='regression', but kind is {self.kind!r}; "
            "describe a classifier by its scores",
        )
        return chain(scores, Elementwise(_INVERSE_LINKS[self.link], scores.n_outputs))
