"""The layout of one dense input: a table, an image or any other array."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np
import pandas as pd

from unifiedig._explanation import shap_format
from unifiedig._explanation.grouping import Groups, resolve_groups
from unifiedig._explanation.layouts.base import ArrayFunction, Entries, FrameColumns, Layout, check_same_shape
from unifiedig._explanation.regions import resolve_labels
from unifiedig._inputs.frames import match_columns
from unifiedig._ir import Array, Column

#: The `dtype.kind` of booleans, integers and floats.
_NUMERIC_KINDS = "biuf"


@dataclass(frozen=True, eq=False)
class DenseLayout(Layout):
    """`values` has shape (rows, *features, *outputs), and `data` has shape (rows, *features).

    A DataFrame stays one in `data`, which preserves its dtypes and takes less memory than an object array.
    """

    #: The indices of the features that are sums of several original features.
    group_indices: tuple[int, ...] = ()
    #: For heat maps, the images of shape (rows, height, width, channels); `data` is their mean over the channels.
    images: Array | None = None

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.data.shape[1:]

    def get_public_data(self) -> Array:
        return convert_frame_to_array(self.data) if isinstance(self.data, pd.DataFrame) else self.data

    def get_flat_names(self) -> list[str]:
        """Return a name for each element of a flattened row: `feature_names`, or ``x0``, ``x1_2`` and so on."""
        if self.feature_names is not None:
            return list(self.feature_names)
        return ["x" + "_".join(map(str, index)) for index in np.ndindex(self.feature_shape)]

    def flatten_values(self, values: Array) -> Array:
        """Reshape `self.values` or `self.standard_error` to (rows, features, outputs)."""
        return values.reshape(len(values), prod(self.feature_shape), self.output_count)

    def flatten_data(self) -> pd.DataFrame:
        """Return `data` as a frame of shape (rows, features) with a RangeIndex."""
        if isinstance(self.data, pd.DataFrame):
            return self.data.reset_index(drop=True).infer_objects()
        return pd.DataFrame(self.data.reshape(len(self.data), prod(self.feature_shape))).infer_objects()

    def take_rows(self, indices: Array) -> Self:
        errors = None if self.standard_error is None else self.standard_error[indices]
        images = None if self.images is None else self.images[indices]
        data = self.data.take(indices, axis=0)
        return replace(self, values=self.values[indices], data=data, standard_error=errors, images=images)

    def append_rows(self, others: Sequence[Self]) -> Self:
        parts = [self]
        for other in others:
            order = find_appended_feature_order(self, other)
            parts.append(other if order is None else other._take_features(order))

        if any(isinstance(part.data, pd.DataFrame) for part in parts):
            data = _concatenate_frames([pd.DataFrame(part.data) for part in parts])
        else:
            data = np.concatenate([part.data for part in parts])
        errors = None if self.standard_error is None else np.concatenate([part.standard_error for part in parts])
        images = [part.images for part in parts if part.images is not None]
        has_images = len(images) == len(parts) and len({array.shape[1:] for array in images}) == 1
        values = np.concatenate([part.values for part in parts])
        return replace(
            self, values=values, data=data, standard_error=errors, images=np.concatenate(images) if has_images else None
        )

    def _take_features(self, order: Array) -> Self:
        """Permute the feature axis of the arrays. The names are unchanged."""
        return replace(self._map_values_and_errors(lambda array: array[:, order]), data=self.data.take(order, axis=1))

    def add_values(self, other: Self) -> Self:
        values = other.values
        order = find_feature_order(self, other)
        if order is not None:
            values = values[:, order]
        check_same_shape(self.values, values)
        return replace(self, values=self.values + values, standard_error=None)

    def group_features(self, groups: Groups) -> "DenseLayout":
        grouping = resolve_groups(groups, self.get_flat_names(), self.group_indices)
        shape = len(self.values), len(grouping.names), *self.output_shape
        values = self.flatten_values(self.values)
        sums = np.stack([values[..., output] @ grouping.matrix for output in range(self.output_count)], axis=2)

        data = self.flatten_data()
        grouped_data = data.iloc[:, grouping.first_members].set_axis(grouping.names, axis=1)
        for index, members in grouping.merged_members.items():
            descriptions = [", ".join(map(str, row)) for row in data.iloc[:, members].astype(object).to_numpy()]
            grouped_data.isetitem(index, pd.Series(descriptions, dtype=object))

        errors = None
        if self.standard_error is not None:
            errors = self.flatten_values(self.standard_error)[:, grouping.first_members]
            # The standard error of a sum would require the covariances of its terms.
            errors[:, list(grouping.merged_members)] = np.nan
            errors = errors.reshape(shape)
        return DenseLayout(
            sums.reshape(shape), grouped_data, grouping.names, self.output_shape, errors, grouping.group_indices
        )

    def group_regions(self, labels: Any) -> "DenseLayout":
        names, matrix = resolve_labels(labels, self.feature_shape, self.feature_names)
        shape = len(self.values), len(names), *self.output_shape
        sizes = matrix.sum(axis=0)

        def sum_regions(values: Array) -> Array:
            flat = self.flatten_values(values)
            return np.stack([flat[..., output] @ matrix for output in range(self.output_count)], axis=2)

        data = self.get_public_data().reshape(len(self.values), matrix.shape[0])
        is_numeric = data.dtype.kind in _NUMERIC_KINDS
        means = data.astype(float) @ matrix / sizes if is_numeric else np.full(shape[:2], np.nan)
        errors = None
        if self.standard_error is not None:
            # The standard error of a sum would require the covariances of its terms.
            errors = np.where(sizes[:, None] == 1, sum_regions(self.standard_error), np.nan).reshape(shape)
        values = sum_regions(self.values).reshape(shape)
        return DenseLayout(values, means, names, self.output_shape, errors, tuple(range(len(names))))

    def compute_row_norms(self) -> Array:
        return np.abs(self.flatten_values(self.values)).sum(axis=(1, 2))

    def compute_importance(self, weights: Array) -> pd.DataFrame:
        means = np.einsum("r,rfo->fo", weights, np.abs(self.flatten_values(self.values))) / weights.sum()
        return pd.DataFrame(means, index=self.get_flat_names())

    def find_top_candidates(self, k: int, sort_key: ArrayFunction) -> Entries:
        values = self.flatten_values(self.values)
        top_features = np.argsort(sort_key(values), axis=1, kind="stable")[:, :k]
        is_candidate = np.zeros(values.shape[:2], bool)
        is_candidate[np.arange(len(values))[:, None, None], top_features] = True

        rows, columns = np.nonzero(is_candidate)
        names = np.array(self.get_flat_names(), object)
        return Entries(rows, names[columns], _take_elements(self.flatten_data(), rows, columns), values[rows, columns])

    def to_frame_columns(self, *, include_data: bool) -> FrameColumns:
        names = self.get_flat_names()
        data = self.flatten_data().set_axis([f"data[{name}]" for name in names], axis=1) if include_data else None
        return FrameColumns(
            row_indices=np.arange(len(self.values)),
            key_columns={},
            value_names=names,
            values=self.flatten_values(self.values),
            standard_error=None if self.standard_error is None else self.flatten_values(self.standard_error),
            span_columns={},
            data=data,
        )

    def to_shap_arguments(self, image: bool | None) -> dict[str, Any]:
        if self.images is not None and image is not False:
            return shap_format.format_heat_maps(self.values, self.images)
        if image or (image is None and shap_format.has_channel_axis(self.feature_shape)):
            return shap_format.format_images(self.values, self.data)
        if len(self.feature_shape) != 1:
            return {"values": self.values.copy(), "data": self.data.astype(float)}
        return shap_format.format_table(self.values, self.flatten_data(), self.get_flat_names(), self.group_indices)


def find_feature_order(first: Layout, second: Layout) -> Array | None:
    """Return the index in `second` of each feature of `first`; None if the names are equal or either has none."""
    if not (first.feature_names and second.feature_names) or first.feature_names == second.feature_names:
        return None
    return match_columns(second.feature_names, first.feature_names, "the second explanation", "those of the first")


def find_appended_feature_order(first: Layout, second: Layout) -> Array | None:
    """Check that the rows of `second` can be appended to `first`, and return `find_feature_order`."""
    if (first.feature_names is None) != (second.feature_names is None):
        raise ValueError("Only some explanations have feature_names; explain DataFrames in all, or arrays in all.")
    order = find_feature_order(first, second)
    if first.shape[1:] != second.shape[1:]:
        raise ValueError(
            f"The explanations have rows of shapes {first.shape[1:]} and {second.shape[1:]}; expected equal shapes. "
            "Explain the same features and outputs in all."
        )
    return order


def _concatenate_frames(frames: list[pd.DataFrame]) -> pd.DataFrame:
    """Join rows, matching columns by position. A column that is categorical in all frames stays categorical."""
    columns = frames[0].columns
    result = pd.concat([frame.set_axis(range(len(columns)), axis=1) for frame in frames])
    for position, dtypes in enumerate(zip(*(frame.dtypes for frame in frames), strict=True)):
        if all(isinstance(dtype, pd.CategoricalDtype) for dtype in dtypes):
            result[position] = result[position].astype("category")
    return result.set_axis(columns, axis=1)


def convert_frame_to_array(frame: pd.DataFrame) -> Array:
    """Copy `frame` to an array of its single numeric dtype, of floats if it has several, or else of objects."""
    dtypes = set(frame.dtypes)
    if any(dtype.kind not in _NUMERIC_KINDS for dtype in dtypes):
        return frame.to_numpy(object, copy=True)
    return frame.to_numpy(float if len(dtypes) > 1 else None, copy=True)


def _take_elements(data: pd.DataFrame, rows: Array, columns: Array) -> Column:
    """Gather ``data.iloc[rows[k], columns[k]]`` into one column that Parquet can store.

    The result is numeric if all columns of `data` are. Otherwise it has strings, and NaN for missing values.
    """
    if all(dtype.kind in _NUMERIC_KINDS for dtype in set(data.dtypes)):
        return convert_frame_to_array(data)[rows, columns]
    strings = np.empty(len(rows), object)
    for column, entries in pd.Series(columns).groupby(columns).indices.items():
        strings[entries] = data.iloc[rows[entries], column].astype("str").to_numpy(object)
    return pd.array(strings, dtype="str")
