"""Represents fitted transformers as a tree of sequential and parallel parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import DictVectorizer, FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, HashingVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import _safe_indexing

from unifiedig._adapters.sklearn.fitted import get_feature_names
from unifiedig._inputs.columns import apply_column_names, is_numeric
from unifiedig._inputs.frames import get_column_names, to_table
from unifiedig._ir import Table, format_names, to_dense


@dataclass(frozen=True)
class Leaf:
    #: The path to the step, as in ``"outer__inner"``.
    name: str
    transformer: BaseEstimator
    #: The number of output columns, if the adjacent steps record it.
    output_count: int | None = None

    def transform(self, data: Any) -> Any:
        if isinstance(self.transformer, DictVectorizer | FeatureHasher) and isinstance(data, pd.DataFrame):
            data = data.to_dict("records")
        return self.transformer.transform(to_fitted_input(self.transformer, data))

    def __str__(self) -> str:
        return f"step {self.name!r} ({type(self.transformer).__name__})"


@dataclass(frozen=True)
class Sequential:
    """Parts applied in order. With no parts it is the identity."""

    name: str
    parts: tuple["Part", ...] = ()

    def transform(self, data: Any) -> Any:
        for part in self.parts:
            data = part.transform(data)
        return data


class Branch(NamedTuple):
    part: "Part"
    #: Column indices. A scalar selects the column as a vector, and None selects all columns.
    columns: Any
    weight: float | None = None

    def select_inputs(self, data: Any) -> Any:
        return data if self.columns is None else _safe_indexing(data, self.columns, axis=1)

    def apply_weight(self, outputs: Any) -> Any:
        return outputs if self.weight is None else outputs * self.weight


@dataclass(frozen=True)
class Parallel:
    """Branches with concatenated outputs. `transformer` is the scikit-learn object, or None after a split."""

    name: str
    branches: tuple[Branch, ...]
    transformer: BaseEstimator = None
    #: Whether the result is sparse; None if that depends on the branches' results.
    sparse: bool | None = None

    def transform(self, data: Any) -> Any:
        if self.transformer is not None:
            return self.transformer.transform(to_fitted_input(self.transformer, data))
        results = [branch.apply_weight(branch.part.transform(branch.select_inputs(data))) for branch in self.branches]
        return concatenate_results(results, self.sparse)


type Part = Leaf | Sequential | Parallel


def concatenate_results(results: list[Any], is_sparse: bool | None = None) -> Table:
    """Concatenate step outputs by column. By default the result is sparse if any output is."""
    tables = [to_step_table(result) for result in results]
    if is_sparse or (is_sparse is None and any(map(sparse.issparse, tables)) and all(map(is_numeric, tables))):
        return sparse.hstack([sparse.csr_array(table.astype(float)) for table in tables], format="csr")
    if all(map(is_numeric, tables)):
        return np.hstack([to_dense(table) for table in tables])
    frames = [pd.DataFrame(to_dense(table)).reset_index(drop=True) for table in tables]
    return pd.concat(frames, axis=1, ignore_index=True).infer_objects()


def parse_transformer(transformer: BaseEstimator, name: str, output_count: int | None = None) -> Part:
    """Return the tree of `transformer`. `output_count` is its number of output columns, if known."""
    # The samplers of imbalanced-learn act only in training.
    if transformer is None or isinstance(transformer, str) or hasattr(transformer, "fit_resample"):
        return Sequential(name)
    if isinstance(transformer, FrozenEstimator):
        return parse_transformer(transformer.estimator, name, output_count)
    transform_method = getattr(type(transformer), "transform", None)
    if isinstance(transformer, Pipeline) and type(transformer).__module__ == Pipeline.__module__:
        return parse_steps([(join_step_names(name, key), step) for key, step in transformer.steps], name, output_count)
    if transform_method is ColumnTransformer.transform:
        return Parallel(name, _parse_column_branches(transformer, name), transformer, transformer.sparse_output_)
    if transform_method is FeatureUnion.transform:
        weights = transformer.transformer_weights or {}
        members = [(key, member) for key, member in transformer.transformer_list if member != "drop"]
        branches = (
            Branch(parse_transformer(member, join_step_names(name, key)), None, weights.get(key))
            for key, member in members
        )
        return Parallel(name, tuple(branches), transformer)
    return Leaf(name, transformer, output_count or getattr(transformer, "_n_features_out", None))


def parse_steps(steps: list[tuple[str, Any]], name: str, output_count: int | None) -> Sequential:
    """Return the tree of `steps`, which holds the full name and the transformer of each step."""
    parts: list[Part] = []
    for key, step in reversed(steps):
        parts.insert(0, parse_transformer(step, key, output_count))
        if transformers := list_transformers(parts[0]):
            first = transformers[0]
            output_count = 1 if is_text_vectorizer(first) else getattr(first, "n_features_in_", None)
    return Sequential(name, tuple(parts))


def join_step_names(outer: str, inner: str) -> str:
    return f"{outer}__{inner}" if outer else inner


def _parse_column_branches(transformer: BaseEstimator, name: str) -> tuple[Branch, ...]:
    weights = transformer.transformer_weights or {}
    branches = []
    for key, member, selection in transformer.transformers_:
        indices = list(transformer._transformer_to_input_indices[key])
        if member != "drop" and indices:
            columns = indices[0] if np.isscalar(selection) else indices
            span = transformer.output_indices_[key]
            part = parse_transformer(member, join_step_names(name, key), span.stop - span.start)
            branches.append(Branch(part, columns, weights.get(key)))
    return tuple(branches)


def list_descendants(part: Part) -> list[Part]:
    """Return `part` and all its descendants in preorder."""
    if isinstance(part, Leaf):
        return [part]
    children = part.parts if isinstance(part, Sequential) else [branch.part for branch in part.branches]
    return [part, *(descendant for child in children for descendant in list_descendants(child))]


def list_leaves(part: Part) -> list[Leaf]:
    return [member for member in list_descendants(part) if isinstance(member, Leaf)]


def format_leaves(leaves: Sequence[Leaf]) -> str:
    """Return the noun phrase that names `leaves` in an error message."""
    return f"the pipeline's {' or '.join(dict.fromkeys(map(str, leaves)))}"


def list_transformers(part: Part) -> list[Any]:
    """Return the transformer objects of `part` in preorder. The first one takes the part's input."""
    descendants = (getattr(member, "transformer", None) for member in list_descendants(part))
    return [transformer for transformer in descendants if transformer is not None]


def is_text_vectorizer(transformer: BaseEstimator) -> bool:
    return isinstance(transformer, CountVectorizer | HashingVectorizer)


def to_fitted_input(estimator: BaseEstimator, data: Any) -> Any:
    """Return `data` with the estimator's fitted column names, as a copy since a step may work in place."""
    data = data.copy() if hasattr(data, "copy") else data
    is_table = isinstance(data, pd.DataFrame | np.ndarray) and data.ndim == 2
    return order_columns(data, get_feature_names(estimator)) if is_table else data


def order_columns(table: Table, names: Sequence[str] | None) -> Table:
    """Return `table` with the column names `names`. Raise if it has the same names in a different order."""
    actual_names = get_column_names(table)
    if names is None or actual_names == tuple(names):
        return table
    if actual_names and set(actual_names) == set(names):
        raise ValueError(
            f"The pipeline's first step does not record its columns, and a later one receives "
            f"{format_names(actual_names)}; expected {format_names(names)}. Give the background the order of columns "
            "that the training data had."
        )
    return apply_column_names(table, names)


def to_step_table(data: Any) -> Table:
    """Convert a step's output to a two-dimensional `Table`."""
    if sparse.issparse(data):
        return sparse.csr_array(data)
    if np.ndim(data[:1] if isinstance(data, list) else data) == 1:
        return np.asarray(data, object)[:, None]
    return np.asarray(data) if isinstance(data, np.ndarray) else to_table(data, "A step's result")
