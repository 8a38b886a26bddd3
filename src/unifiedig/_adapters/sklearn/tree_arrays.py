"""Conversion of scikit-learn's decision trees to a `Forest`, and of tables to their input format."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor
from sklearn.utils import get_tags

from unifiedig._adapters.sklearn.categories import NativeCategories, has_categories, read_left_categories
from unifiedig._adapters.sklearn.fitted import (
    copy_silent,
    copy_without_feature_names,
    describe_outputs,
    drop_column_names,
    get_feature_names,
    has_link,
)
from unifiedig._inputs.category_codes import encode_table, take_dense_columns
from unifiedig._inputs.columns import reject_entries, to_float_matrix
from unifiedig._inputs.native_input import to_native_input
from unifiedig._ir import Array, Encoding, Function, Points, Table, TableModel, Verifier, to_dense
from unifiedig._ir.functions.combine import chain
from unifiedig._solvers.trees.forest import Forest, compute_float32_threshold, join_trees

_TREE_TYPES = (DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeClassifier, ExtraTreeRegressor)


def are_single_trees(estimators: Sequence[BaseEstimator]) -> bool:
    """Return whether all `estimators` are single trees that leave any category encoding to their ensemble."""
    return all(type(tree) in _TREE_TYPES and getattr(tree, "_preprocessor", None) is None for tree in estimators)


def read_trees(
    model: BaseEstimator,
    trees: Sequence[BaseEstimator],
    value: Array,
    *,
    features: Sequence[Array] | None = None,
    output: Array | None = None,
    bias: Array | None = None,
) -> Forest:
    """Return the sum of `trees` as a `Forest`.

    Parameters
    ----------
    model
        The fitted estimator that contains the trees.
    trees
        The fitted decision trees.
    value : (nodes, values per node)
        The values of all nodes, in tree order.
    features
        For each tree, the indices of the table columns that it reads; by default all.
    output : (trees,)
        The index of the first output that each tree adds to; by default 0.
    bias : (outputs,)
        The constant term; by default 0.
    """
    nodes = [tree.tree_ for tree in trees]
    sizes = [tree.node_count for tree in nodes]
    categories: dict[int, Array] = {}
    if has_categories(model):
        for tree, root in zip(nodes, accumulate(sizes, initial=0), strict=False):
            categories |= read_left_categories(tree, root)

    def concatenate_field(field: str) -> Array:
        return np.concatenate([getattr(tree, field) for tree in nodes])

    if features is None:
        column = concatenate_field("feature")
    else:
        pairs = zip(nodes, features, strict=True)
        column = np.concatenate([tree_features[tree.feature.clip(0)] for tree, tree_features in pairs])
    threshold = concatenate_field("threshold")
    return join_trees(
        sizes,
        concatenate_field("children_left"),
        concatenate_field("children_right"),
        n_inputs=model.n_features_in_,
        bias=np.zeros(value.shape[1]) if bias is None else bias,
        output=np.zeros(len(trees), int) if output is None else output,
        column=column,
        effective_threshold=compute_float32_threshold(threshold),
        threshold=threshold,
        missing_left=concatenate_field("missing_go_to_left").astype(bool),
        value=value,
        categories=categories,
    )


def concatenate_node_values(trees: Sequence[BaseEstimator]) -> Array:
    """Return the node values: (nodes, outputs) for regressors, (nodes, classes) for classifiers."""
    return np.concatenate([tree.tree_.value.reshape(tree.tree_.node_count, -1) for tree in trees])


def build_predict_function(
    model: BaseEstimator, method: str, as_array: Callable[[Any], Array] = np.asarray
) -> Callable[[Table], Array]:
    """Return a function that calls `method` and returns (rows, outputs). `as_array` converts the method's result."""
    categories = NativeCategories(model) if has_categories(model) else None

    def predict(table: Table) -> Array:
        if categories:
            result = getattr(copy_silent(model), method)(categories.to_native_input(table))
        else:
            result = getattr(copy_without_feature_names(model), method)(drop_column_names(_to_tree_input(table)))
        return as_array(result).reshape(table.shape[0], -1)

    return predict


def build_mean_predict_function(
    model: BaseEstimator, method: str, as_array: Callable[[Any], Array] = np.asarray
) -> Callable[[Table], Array]:
    """Like `build_predict_function`, for a forest or a tree. It averages the trees without joblib's overhead."""
    if has_categories(model):
        return build_predict_function(model, method, as_array)

    def predict(table: Table) -> Array:
        rows = _to_tree_input(table)
        matrix = rows.astype(np.float32) if sparse.issparse(rows) else np.asarray(rows, np.float32)
        trees = getattr(model, "estimators_", [model])
        total = sum(as_array(getattr(tree, method)(matrix, check_input=False)) for tree in trees)
        return np.reshape(total, (table.shape[0], -1)) / len(trees)

    return predict


def build_tree_model(model: BaseEstimator, forest: Forest, method: str, *links: Function, **fields: Any) -> TableModel:
    """Build the model of an estimator whose `method` is `forest` followed by `links`. `fields` go to `Outputs`."""
    forest, used_columns = forest.drop_unused_columns()
    function = chain(forest, *links)
    categories = NativeCategories(model)
    allows_nan = get_tags(model).input_tags.allow_nan

    def encode_rows(table: Table) -> Points:
        if categories.encoders:
            table = encode_table(to_dense(table), categories.encoders)
        matrix = to_float_matrix(table, missing=allows_nan and not sparse.issparse(table))
        with np.errstate(over="ignore"):
            float32_matrix = matrix.astype(np.float32)
        reject_entries(
            float32_matrix, np.isinf, "contains a value that overflows float32, the dtype of these trees; rescale it."
        )
        return Points(take_dense_columns(matrix, used_columns))

    return TableModel(
        function,
        Encoding(encode_rows, used_columns, categories.mask[used_columns]),
        Verifier(
            build_predict_function(model, method),
            build_predict_function(model, "predict_proba") if has_link(model, method) else None,
        ),
        describe_outputs(model, function.n_outputs, method, **fields),
        model.n_features_in_,
        get_feature_names(model),
        missing_marker=categories.missing_marker,
    )


def _to_tree_input(table: Table) -> Table:
    rows = to_native_input(table)
    if sparse.issparse(rows):
        return sparse.csr_array((rows.data, *sparse.safely_cast_index_arrays(rows, np.int32)), shape=rows.shape)
    return rows
