"""Implements `Explanation.top`."""

from collections.abc import Callable
from numbers import Integral

import numpy as np
import pandas as pd

from unifiedig._explanation.layouts.base import Entries
from unifiedig._explanation.per_token import sum_output_tokens, unify_output_tokens
from unifiedig._explanation.record import ExplanationRecord
from unifiedig._ir import Array

#: For each value of `by`, a key whose ascending order ranks attributions. It is negative for the requested sign.
_SORT_KEYS: dict[str, Callable[[Array], Array]] = {
    "size": lambda values: -np.abs(values),
    "increase": np.negative,
    "decrease": np.positive,
}


def find_top_features(record: ExplanationRecord, k: int, by: str) -> pd.DataFrame:
    """List at most `k` features for each row and output, as `Explanation.top` documents."""
    if not isinstance(k, Integral) or k < 1:
        raise ValueError(f"k must be a positive integer, but got {k!r}.")
    if by not in _SORT_KEYS:
        raise ValueError(f"by must be 'size', 'increase' or 'decrease', but got {by!r}.")
    if record.is_per_token:
        return _find_top_features_per_token(record, k, by)

    layout = record.layout
    candidates = layout.find_top_candidates(k, _SORT_KEYS[by])
    frames = [_rank_entries(candidates, output, k, by) for output in range(layout.output_count)]
    if layout.output_shape:
        frames = [frame.assign(output=name) for frame, name in zip(frames, record.output_names, strict=True)]
    top = pd.concat(frames).sort_index(kind="stable")
    return top.set_axis(record.row_labels[top.index])


def _find_top_features_per_token(record: ExplanationRecord, k: int, by: str) -> pd.DataFrame:
    """Rank each row separately, since rows may have different output tokens."""
    if not record.row_count:
        return find_top_features(sum_output_tokens(record), k, by).assign(output="")
    rows = (unify_output_tokens(record.take_rows(np.array([index]))) for index in range(record.row_count))
    return pd.concat([find_top_features(row, k, by) for row in rows])


def _rank_entries(entries: Entries, output: int, k: int, by: str) -> pd.DataFrame:
    """Return the top `k` entries of each row for the output at index `output`, indexed by row index."""
    values = entries.values[:, output]
    keys = _SORT_KEYS[by](values)
    order = np.lexsort((keys, entries.row_indices))
    ranks = np.arange(len(order)) - np.searchsorted(entries.row_indices, entries.row_indices) + 1

    is_selected = ranks <= k
    if by != "size":
        is_selected &= keys[order] < 0
    selected = order[is_selected]
    columns = {
        "rank": ranks[is_selected],
        "feature": entries.features[selected],
        "data": entries.data[selected],
        "attribution": values[selected],
    }
    return pd.DataFrame(columns, index=entries.row_indices[selected])
