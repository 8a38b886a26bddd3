"""The layout of a sparse matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from unifiedig._explanation.grouping import Groups, resolve_groups
from unifiedig._explanation.layouts.base import ArrayFunction, Entries, FrameColumns, Layout, check_same_shape
from unifiedig._explanation.layouts.dense import DenseLayout, find_appended_feature_order, find_feature_order
from unifiedig._ir import Array, Matrix, to_dense


@dataclass(frozen=True, eq=False)
class SparseLayout(Layout):
    """`values` is a CSR array of shape (rows, features), or a COO array of shape (rows, features, outputs).

    `data` is a CSR array or a NumPy array of shape (rows, features).
    """

    #: The indices of the features that are sums of several original features.
    group_indices: tuple[int, ...] = ()

    def to_dense(self) -> DenseLayout:
        errors = to_dense(self.standard_error)
        return DenseLayout(
            to_dense(self.values),
            to_dense(self.data),
            self.feature_names,
            self.output_shape,
            errors,
            self.group_indices,
        )

    def combine_outputs(self, weights: Array) -> Self:
        rows, features, outputs = self.values.coords
        values = sparse.csr_array((self.values.data * weights[outputs], (rows, features)), shape=self.data.shape)
        return replace(self, values=values, output_shape=(), standard_error=None)

    def reorder_outputs(self, order: Array) -> Self:
        def reorder_array(array: Matrix) -> Matrix:
            rows, features, outputs = array.coords
            return sparse.coo_array((array.data, (rows, features, np.argsort(order)[outputs])), shape=self.shape)

        return self._map_values_and_errors(reorder_array)

    def take_rows(self, indices: Array) -> Self:
        def select_rows(array: Matrix) -> Matrix:
            return self._from_csr(self._to_csr(array)[indices])

        errors = None if self.standard_error is None else select_rows(self.standard_error)
        return replace(self, values=select_rows(self.values), data=self.data[indices], standard_error=errors)

    def append_rows(self, others: Sequence[Self]) -> Self:
        parts = [self, *others]
        orders = [find_appended_feature_order(self, part) for part in parts]
        features = [np.arange(self.shape[1]) if order is None else order for order in orders]

        def stack_values(arrays: list[Matrix]) -> Matrix:
            blocks = [
                self._to_csr(array)[:, self._get_csr_columns(order).ravel()]
                for array, order in zip(arrays, features, strict=True)
            ]
            return self._from_csr(sparse.vstack(blocks, format="csr").sorted_indices())

        tables = [part.data[:, order] for part, order in zip(parts, features, strict=True)]
        if any(map(sparse.issparse, tables)):
            data = sparse.vstack([sparse.csr_array(table) for table in tables], format="csr")
        else:
            data = np.concatenate(tables)
        errors = None if self.standard_error is None else stack_values([part.standard_error for part in parts])
        return replace(self, values=stack_values([part.values for part in parts]), data=data, standard_error=errors)

    def add_values(self, other: Self) -> Self:
        order = find_feature_order(self, other)
        check_same_shape(self.values, other.values)
        addend = other._to_csr(other.values)
        if order is not None:
            addend = addend[:, self._get_csr_columns(order).ravel()]
        return replace(self, values=self._from_csr(self._to_csr(self.values) + addend), standard_error=None)

    def group_features(self, groups: Groups) -> Self:
        names = self.feature_names or [f"x{index}" for index in range(self.shape[1])]
        grouping = resolve_groups(groups, names, self.group_indices)
        sums = self._to_csr(self.values) @ sparse.kron(grouping.matrix, sparse.eye_array(self.output_count))
        return replace(
            self,
            values=self._from_csr(sums.tocsr()),
            data=self.data @ grouping.matrix,
            feature_names=grouping.names,
            standard_error=None,
            group_indices=grouping.group_indices,
        )

    def compute_row_norms(self) -> Array:
        return abs(self._to_csr(self.values)).sum(axis=1)

    def compute_importance(self, weights: Array) -> pd.DataFrame:
        rows, features, values = self._list_stored_values()
        sums = pd.DataFrame(np.abs(values) * weights[rows, None]).groupby(self._get_labels(features), sort=False).sum()
        # An entry that is not stored is zero, so the mean is over all rows.
        return sums / weights.sum()

    def find_top_candidates(self, k: int, sort_key: ArrayFunction) -> Entries:
        rows, features, values = self._list_stored_values()
        return Entries(rows, self._get_labels(features), _take_elements(self.data, rows, features), values)

    def to_frame_columns(self, *, include_data: bool) -> FrameColumns:
        rows, features, values = self._list_stored_values()
        errors = None
        if self.standard_error is not None:
            columns = self._get_csr_columns(features).ravel()
            errors = _take_elements(self._to_csr(self.standard_error), rows.repeat(self.output_count), columns)
            errors = errors.reshape(len(rows), 1, self.output_count)
        return FrameColumns(
            row_indices=rows,
            key_columns={"feature": self._get_labels(features)},
            value_names=["attribution"],
            values=values[:, None],
            standard_error=errors,
            span_columns={},
            data=pd.DataFrame({"data": _take_elements(self.data, rows, features)}) if include_data else None,
        )

    def to_shap_arguments(self, image: bool | None) -> dict[str, Any]:
        return self.to_dense().to_shap_arguments(image)

    def _to_csr(self, array: Matrix) -> Matrix:
        """Reshape an array shaped like `values` to CSR of shape (rows, features * outputs)."""
        return array.reshape((array.shape[0], array.shape[1] * self.output_count)).tocsr()

    def _from_csr(self, array: Matrix) -> Matrix:
        """Invert `_to_csr`."""
        if not self.output_shape:
            return array
        return array.tocoo().reshape((array.shape[0], array.shape[1] // self.output_count, self.output_count))

    def _get_csr_columns(self, features: Array) -> Array:
        """Return the columns of `_to_csr` for each feature index, shape (len(features), outputs)."""
        return features[:, None] * self.output_count + np.arange(self.output_count)

    def _get_labels(self, features: Array) -> Array:
        """Return the names of the features at these indices, or the indices if features have no names."""
        return features if self.feature_names is None else np.array(self.feature_names, object)[features]

    def _list_stored_values(self) -> tuple[Array, Array, Array]:
        """Return the row index, feature index and values (entries, outputs) of each pair with a stored value."""
        stored = self._to_csr(self.values).tocoo()
        feature_count = self.shape[1]
        features, outputs = np.divmod(stored.col, self.output_count)
        pairs, entries = np.unique(stored.row.astype(np.int64) * feature_count + features, return_inverse=True)
        values = np.zeros((len(pairs), self.output_count))
        values[entries, outputs] = stored.data
        return pairs // feature_count, pairs % feature_count, values


def _take_elements(matrix: Matrix, rows: Array, columns: Array) -> Array:
    """Gather ``matrix[rows[k], columns[k]]``. For empty indices, SciPy would return a sparse array."""
    return to_dense(matrix[rows, columns]) if len(rows) else np.empty(0)
