"""The encoding of a model that passes numeric features through and one-hot encodes categorical ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unifiedig._inputs.category_codes import FittedCategoryEncoder, encode_table
from unifiedig._inputs.columns import build_identity_encoding, to_float_matrix
from unifiedig._ir import Encoding, Points, Table, to_dense


def build_one_hot_encoding(n_features: int, categories: Mapping[int, list[Any]], *, missing: bool) -> Encoding:
    """Build the encoding from the `categories` of each column index. `missing` allows NaN in numeric columns."""
    if not categories:
        return build_identity_encoding(n_features, missing=missing, keeps_sparse=False)
    encoders = {j: FittedCategoryEncoder(values) for j, values in categories.items()}
    source = np.repeat(np.arange(n_features), [len(categories.get(j, [0])) for j in range(n_features)])
    categorical = np.isin(source, list(categories))
    code = np.arange(len(source)) - np.searchsorted(source, source)

    def encode(table: Table) -> Points:
        matrix = encode_table(to_dense(table), encoders)
        matrix[:, list(categories)] = np.nan_to_num(matrix[:, list(categories)], nan=-1)
        columns = to_float_matrix(matrix, missing=missing)[:, source]
        return Points(np.where(categorical, columns == code, columns))

    return Encoding(encode, source, categorical)
