"""Parsers of the transformers that apply to path endpoints only: imputers, encoders, binning and text vectorizers."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from unifiedig._adapters.sklearn.preprocessing.effects import Recoding
from unifiedig._ir import Array, Table, to_dense


def find_marker(marker: Any, table: Table) -> Array:
    """Return the mask of the entries of `table` that equal the missing value `marker`."""
    values = np.asarray(to_dense(table))
    return pd.isna(values) if pd.isna(marker) else pd.DataFrame(values).isin([marker]).to_numpy()


def _build_imputer_recoding(imputer: BaseEstimator, *, is_empty: Array) -> Recoding:
    """`is_empty` marks columns that were all missing in training, which are dropped by default. Indicators are last."""
    kept = np.flatnonzero(~is_empty | imputer.keep_empty_features)
    indicated = imputer.indicator_.features_ if imputer.add_indicator else np.zeros(0, int)
    slope = np.r_[np.ones(len(kept)), np.zeros(len(indicated))]
    return Recoding(np.r_[kept, indicated], slope, find_missing=partial(find_marker, imputer.missing_values))


def _parse_simple_imputer(imputer: BaseEstimator, column_count: int) -> Recoding:
    return _build_imputer_recoding(imputer, is_empty=imputer.statistics_ != imputer.statistics_)


def _parse_knn_imputer(imputer: BaseEstimator, column_count: int) -> Recoding:
    return _build_imputer_recoding(imputer, is_empty=~imputer._valid_mask)


def _parse_iterative_imputer(imputer: BaseEstimator, column_count: int) -> Recoding:
    return _build_imputer_recoding(imputer, is_empty=np.isnan(imputer.initial_imputer_.statistics_.astype(float)))


def _parse_missing_indicator(indicator: BaseEstimator, column_count: int) -> Recoding:
    return Recoding(indicator.features_, 0.0, find_missing=partial(find_marker, indicator.missing_values))


def _build_categorical_recoding(column_count: int, counts: Any = 1) -> Recoding:
    """Return a recoding with `counts` output columns for each input column."""
    return Recoding(np.arange(column_count).repeat(counts), 0.0, categorical=True)


def _parse_target_encoder(encoder: BaseEstimator, column_count: int) -> Recoding:
    return _build_categorical_recoding(column_count, len(encoder.encodings_) // column_count)


def _parse_discretizer(binner: BaseEstimator, column_count: int) -> Recoding:
    return _build_categorical_recoding(column_count, 1 if binner.encode == "ordinal" else binner.n_bins_)


def _parse_count_vectorizer(vectorizer: BaseEstimator, column_count: int) -> Recoding:
    return _build_categorical_recoding(1, len(vectorizer.vocabulary_))


PARSERS = {
    "SimpleImputer": _parse_simple_imputer,
    "KNNImputer": _parse_knn_imputer,
    "IterativeImputer": _parse_iterative_imputer,
    "MissingIndicator": _parse_missing_indicator,
    "OneHotEncoder": lambda encoder, column_count: _build_categorical_recoding(column_count, encoder._n_features_outs),
    "OrdinalEncoder": lambda encoder, column_count: _build_categorical_recoding(column_count),
    "TargetEncoder": _parse_target_encoder,
    "KBinsDiscretizer": _parse_discretizer,
    "Binarizer": lambda binarizer, column_count: _build_categorical_recoding(column_count),
    "CountVectorizer": _parse_count_vectorizer,
    "TfidfVectorizer": _parse_count_vectorizer,
    "HashingVectorizer": lambda vectorizer, column_count: _build_categorical_recoding(1, vectorizer.n_features),
}
