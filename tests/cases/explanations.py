"""Small explanations of each layout, with values that are known independently."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import unifiedig as uig
from tests.cases.data import make_labels, make_table
from unifiedig._explanation import ExplanationRecord, create_layout, wrap_record
from unifiedig._explanation.layouts.ragged import pack_rows
from unifiedig._ir.request import TOKEN_SPAN_DTYPE, AssembledResult, InputInfo

FRAME, Y = make_table()
ROWS = FRAME[:5].set_axis(list("vwxyz"))
#: Each of `ROWS` minus the mean of the background `FRAME`.
DELTAS = (ROWS - FRAME.mean()).to_numpy()

LAYOUTS = ["dense", "sparse", "ragged", "multi_input"]
FEATURE_NAMES = ["a", "b", "c", "d"]
INDEX = pd.Index([2, 0, 1])
DATA = np.arange(1.0, 13).reshape(3, 4)


def fit_classifier(class_labels):
    model = LogisticRegression().fit(FRAME, make_labels(Y, class_labels))
    return model, uig.Explainer(model, FRAME)


def build_stored_explanation():
    values = pd.DataFrame([[1.0, -3.0, 2.0], [-4.0, 0.5, 1.0]], ["ann", "bob"], ["age", "<b>town</b>", "debt"])
    data = pd.DataFrame({"debt": [7, 8], "age": [30, 40], "<b>town</b>": ["Ash", "<i>Bay"]}, values.index)
    return uig.Explanation(values=values, base_values=10, data=data, output_scale="prediction")


def draw_values(output_shape=(), seed=0):
    return np.random.default_rng(seed).normal(size=(*DATA.shape, *output_shape))


def build_explanation(layout, values, output_names=("x", "y", "z")):
    """Store `values`, of shape (3, 4) or (3, 4, 3), in `layout`. The standard error is ``abs(values) / 10``."""
    output_shape = values.shape[2:]
    features = _build_features(layout, values)
    standard_error = _build_features(layout, np.abs(values) / 10).values
    record = ExplanationRecord(
        layout=create_layout(features, output_shape, standard_error),
        base_values=values[:, 0] + 5,
        completeness_error=values[:, 1] * 1e-9,
        integration_error=np.array([0.01, 0.02, 0.03]),
        background_error=0.1,
        output_names=list(output_names) if output_shape else ["prediction"],
        output_labels=tuple(output_names) if output_shape else (),
        output_scale="prediction",
        method="test",
        index=INDEX,
    )
    return wrap_record(record)


def to_array(values):
    """Convert the values of any layout of `build_explanation` to shape (rows, features, *outputs)."""
    if isinstance(values, dict):
        return np.concatenate(list(values.values()), axis=1)
    if sparse.issparse(values):
        return values.toarray()
    return np.stack(list(values)) if values.dtype == object else values


def _build_features(layout, values):
    if layout == "dense":
        return AssembledResult(values, pd.DataFrame(DATA, INDEX, FEATURE_NAMES), FEATURE_NAMES)
    if layout == "sparse":
        array_type = sparse.csr_array if values.ndim == 2 else sparse.coo_array
        return AssembledResult(array_type(values), sparse.csr_array(DATA), FEATURE_NAMES)
    if layout == "ragged":
        # The tokens of "ab c d": the first word has two subwords.
        spans = np.array([(0, 0, 1, 0), (0, 1, 2, 0), (0, 3, 4, 1), (0, 5, 6, 2)], TOKEN_SPAN_DTYPE)
        tokens = pack_rows([np.array(FEATURE_NAMES, object)] * len(values))
        substrings = [["a", "b ", "c ", "d"]] * len(values)
        return AssembledResult(pack_rows(values), tokens, substrings, spans=pack_rows([spans] * len(values)))
    inputs = {"left": InputInfo("left", False, ("a",)), "right": InputInfo("right", False, ("b", "c", "d"))}
    data = {"left": DATA[:, :1], "right": DATA[:, 1:]}
    return AssembledResult({"left": values[:, :1], "right": values[:, 1:]}, data, None, inputs=inputs)
