"""The layout of audio clips, whose rows differ in their number of frames."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from unifiedig._explanation.grouping import Groups
from unifiedig._explanation.layouts.base import ArrayFunction, Entries, FrameColumns, Layout
from unifiedig._explanation.layouts.ragged import RaggedLayout, pack_rows
from unifiedig._explanation.text_units import TextUnit
from unifiedig._ir import Array
from unifiedig._ir.labels import format_time_ranges

_GROUP_HINT = "pass an integer array with a label for each frame."


@dataclass(frozen=True, eq=False, kw_only=True)
class AudioLayout(RaggedLayout):
    """A row of `values` has shape (frames, *outputs), and a row of `data` each frame's root-mean-square amplitude."""

    #: For each row, the start and end of each frame in seconds, shape (frames, 2).
    times: Array

    def take_rows(self, indices: Array) -> Self:
        return replace(super().take_rows(indices), times=self.times[indices])

    def append_rows(self, others: Sequence[Self]) -> Self:
        return replace(super().append_rows(others), times=np.concatenate([part.times for part in (self, *others)]))

    def add_values(self, other: Self) -> Self:
        if not all(map(np.array_equal, self.data, other.data)):
            raise ValueError("The two explanations have different frames; explain the same clips in both.")
        return super().add_values(other)

    def group_features(self, groups: Groups) -> Layout:
        raise TypeError(f"groups is a dict, but audio clips have no features in common; {_GROUP_HINT}")

    def group_tokens(self, unit: TextUnit, *, has_remainder: bool) -> Self:
        raise ValueError(f"group({unit!r}) requires an explanation of texts, but this one is of audio; {_GROUP_HINT}")

    def group_regions(self, labels: Any) -> Self:
        labels = np.asarray(labels)
        shapes = sorted({amplitudes.shape for amplitudes in self.data})
        if labels.dtype.kind not in "iub" or any(shape != labels.shape for shape in shapes):
            raise ValueError(
                f"groups has shape {labels.shape} and dtype {labels.dtype}; expected an integer for each frame, and "
                f"the rows have shapes {shapes}. If they differ, group one at a time, as in explanation[0]."
            )
        order = np.argsort(labels, kind="stable")
        _, starts = np.unique(labels[order], return_index=True)

        def reduce_regions(array: Array, operation: np.ufunc = np.add) -> Array:
            return operation.reduceat(array[order], starts)

        def merge_times(times: Array) -> Array:
            return np.column_stack([reduce_regions(times[:, 0], np.minimum), reduce_regions(times[:, 1], np.maximum)])

        def merge_amplitudes(amplitudes: Array, times: Array) -> Array:
            durations = times[:, 1] - times[:, 0]
            return np.sqrt(reduce_regions(amplitudes**2 * durations) / reduce_regions(durations))

        times = pack_rows(map(merge_times, self.times))
        return replace(
            self,
            values=pack_rows(map(reduce_regions, self.values)),
            data=pack_rows(map(merge_amplitudes, self.data, self.times)),
            feature_names=list(map(format_time_ranges, times)),
            standard_error=None,
            times=times,
        )

    def find_top_candidates(self, k: int, sort_key: ArrayFunction) -> Entries:
        return super().find_top_candidates(k, sort_key)._replace(data=self._list_amplitudes())

    def to_frame_columns(self, *, include_data: bool) -> FrameColumns:
        start, end = np.concatenate([np.empty((0, 2)), *self.times]).T
        data = pd.DataFrame({"data": self._list_amplitudes()}) if include_data else None
        columns = super().to_frame_columns(include_data=False)
        return columns._replace(span_columns={"start": start, "end": end}, data=data)

    def to_shap_arguments(self, image: bool | None) -> dict[str, Any]:
        raise ValueError("SHAP has no plot for audio; plot the attribution column of to_frame() against start.")

    def _list_tokens(self) -> Array:
        """Return the name of every frame, by which `importance` and `top` identify it."""
        return np.array([name for names in self.feature_names for name in names], object)

    def _list_amplitudes(self) -> Array:
        return np.concatenate([np.empty(0), *self.data])
