"""The layout of a network that takes a tuple or dict of inputs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from unifiedig._explanation.grouping import Groups
from unifiedig._explanation.layouts.base import ArrayFunction, Entries, FrameColumns, Layout
from unifiedig._explanation.layouts.dense import DenseLayout
from unifiedig._ir import Array
from unifiedig._ir.request import InputInfo


def map_inputs(function: ArrayFunction, inputs: Any) -> Any:
    """Apply `function` to each item of a tuple or dict, or to a single input. None stays None."""
    if inputs is None:
        return None
    if isinstance(inputs, dict):
        return {key: function(array) for key, array in inputs.items()}
    return tuple(map(function, inputs)) if isinstance(inputs, tuple) else function(inputs)


@dataclass(frozen=True, eq=False)
class MultiInputLayout(Layout):
    """`values` and `data` are tuples or dicts that hold, for each input, an array as in `DenseLayout`."""

    #: The description of each input, by its tuple index or dict key.
    inputs: Mapping[Any, InputInfo] = field(default_factory=dict)

    @property
    def shape(self) -> Any:
        return map_inputs(np.shape, self.values)

    def _map_arrays(self, function: ArrayFunction, arrays: Any) -> Any:
        return map_inputs(function, arrays)

    def to_dense(self) -> DenseLayout:
        """Flatten the inputs and concatenate them into one table."""
        parts = self._split_inputs()
        names = self._get_flat_names(parts)
        shape = len(next(iter(parts.values())).values), len(names), *self.output_shape

        def concatenate_inputs(arrays: Any) -> Array:
            flat_arrays = [part.flatten_values(arrays[key]) for key, part in parts.items()]
            return np.concatenate(flat_arrays, axis=1).reshape(shape)

        data = pd.concat([part.flatten_data() for part in parts.values()], axis=1).set_axis(names, axis=1)
        errors = None if self.standard_error is None else concatenate_inputs(self.standard_error)
        return DenseLayout(concatenate_inputs(self.values), data, names, self.output_shape, errors)

    def take_rows(self, indices: Array) -> Self:
        def select_rows(arrays: Any) -> Any:
            return map_inputs(lambda array: array[indices], arrays)

        return replace(
            self,
            values=select_rows(self.values),
            data=select_rows(self.data),
            standard_error=select_rows(self.standard_error),
        )

    def append_rows(self, others: Sequence[Self]) -> Self:
        def split_with_errors(layout: Self) -> dict[Any, DenseLayout]:
            errors = layout.standard_error
            return {
                key: replace(part, standard_error=None if errors is None else errors[key])
                for key, part in layout._split_inputs().items()
            }

        parts = split_with_errors(self)
        other_parts = list(map(split_with_errors, others))
        for other in other_parts:
            if other.keys() != parts.keys():
                raise ValueError(
                    f"The explanations have different inputs, {list(parts)} and {list(other)}; explain the same "
                    "inputs in all."
                )
        joined = {key: part.append_rows([other[key] for other in other_parts]) for key, part in parts.items()}
        layouts = joined if isinstance(self.values, dict) else tuple(joined.values())
        return replace(
            self,
            values=map_inputs(lambda part: part.values, layouts),
            data=map_inputs(lambda part: part.data, layouts),
            standard_error=None
            if self.standard_error is None
            else map_inputs(lambda part: part.standard_error, layouts),
        )

    def add_values(self, other: Self) -> Self:
        parts = self._split_inputs()
        other_parts = other._split_inputs()
        if parts.keys() != other_parts.keys():
            raise ValueError(
                f"The two explanations have different inputs, {list(parts)} and {list(other_parts)}; explain the same "
                "inputs in both."
            )
        sums = {key: part.add_values(other_parts[key]).values for key, part in parts.items()}
        values = sums if isinstance(self.values, dict) else tuple(sums.values())
        return replace(self, values=values, standard_error=None)

    def group_features(self, groups: Groups) -> DenseLayout:
        return self.to_dense().group_features(groups)

    def compute_row_norms(self) -> Array:
        return np.sum([part.compute_row_norms() for part in self._split_inputs().values()], axis=0)

    def compute_importance(self, weights: Array) -> pd.DataFrame:
        return self.to_dense().compute_importance(weights)

    def find_top_candidates(self, k: int, sort_key: ArrayFunction) -> Entries:
        return self.to_dense().find_top_candidates(k, sort_key)

    def to_frame_columns(self, *, include_data: bool) -> FrameColumns:
        return self.to_dense().to_frame_columns(include_data=include_data)

    def to_shap_arguments(self, image: bool | None) -> dict[str, Any]:
        attributed = [part for key, part in self._split_inputs().items() if not self.inputs[key].is_held]
        # An image processor returns the pixels together with a mask, which is held fixed and need not be plotted.
        is_single_array = len(attributed) == 1 and len(attributed[0].feature_shape) > 1
        return (attributed[0] if is_single_array else self.to_dense()).to_shap_arguments(image)

    def _split_inputs(self) -> dict[Any, DenseLayout]:
        """Return the layout of each input, without the standard error, by its tuple index or dict key."""
        parts = {}
        for key in self.values if isinstance(self.values, dict) else range(len(self.values)):
            data = self.data[key]
            columns = self.inputs[key].columns
            names = list(columns) if columns and data.shape[1:] == (len(columns),) else None
            parts[key] = DenseLayout(self.values[key], data, names, self.output_shape)
        return parts

    def _get_flat_names(self, parts: Mapping[Any, DenseLayout]) -> list[str]:
        """Name each element of the flattened inputs.

        A DataFrame keeps its column names, and an array's elements are named ``key_index``. A name that occurs twice
        gets the name of its input as a prefix.
        """
        pairs = []
        for key, part in parts.items():
            prefix = str(key) if isinstance(self.values, dict) else f"x{key}"
            names = part.feature_names or [
                "_".join([prefix, *map(str, index)]) for index in np.ndindex(part.feature_shape)
            ]
            pairs += [(self.inputs[key].name, name) for name in names]
        counts = Counter(name for _, name in pairs)
        return [f"{input_name}_{name}" if counts[name] > 1 else name for input_name, name in pairs]
